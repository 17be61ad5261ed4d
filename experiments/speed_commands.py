"""The parts of the benchmark that time whole commands, start-up included. They need Linux."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from harness import RunSettings, UserError
from harness.device import Compute
from harness.fingerprint import ROOT

HEADLINE = "meml --dataset omniglot --memlx --embedding-steps 1 --test-draws 1"
PREDICT_SIZES = (1, 10_000, 100_000)
CPU = torch.device("cpu")

# A new process starts with its parent's peak memory, so this small one stands between.
PRINT_PEAK = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)
sys.exit(status)
"""


def clock(device: torch.device) -> float:
    """The CPU time of this process and its finished children. On CUDA, the wall time."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        return time.perf_counter()
    return time.process_time() + os.times().children_user + os.times().children_system


def environment(device: torch.device) -> dict[str, str]:
    threads = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"} if device.type == "cpu" else {}
    return os.environ | threads | {"PYTHONPATH": str(ROOT)}


def measure(words: list, device: torch.device) -> tuple[float, int]:
    """The seconds and the peak megabytes of `python -m WORDS`."""
    command = [sys.executable, "-c", PRINT_PEAK, sys.executable, "-m", *words]
    start = clock(device)
    done = subprocess.run(command, capture_output=True, text=True, env=environment(device))
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise UserError(f"python -m {' '.join(map(str, words))} failed: {cause}")
    return clock(device) - start, int(done.stdout)


def run_flags(settings: RunSettings, compute: Compute, out: str) -> list[str]:
    folders = [f"--data-dir={settings.data_dir}", f"--cache-dir={settings.cache_dir}"]
    arithmetic = [f"--device={compute.device}", f"--precision={settings.precision}"]
    return [*folders, *arithmetic, f"--out={out}"]


def measure_run(words: list[str], settings: RunSettings, compute: Compute) -> tuple[float, int]:
    """Measure an experiment, and throw its run folder away."""
    with tempfile.TemporaryDirectory() as out:
        return measure([*words, *run_flags(settings, compute, out)], compute.device)


def headline(settings: RunSettings, compute: Compute) -> None:
    """MEMLX on Omniglot, cut to a few steps of each phase. The first run fills the cache."""
    _, peak = measure_run([*HEADLINE.split(), "--steps=100"], settings, compute)
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", *HEADLINE.split(), *run_flags(settings, compute, out)]
        start = clock(compute.device)
        process = subprocess.Popen(command, stderr=subprocess.PIPE, env=environment(compute.device))
        with process:
            log = b""
            while process.stderr and b"meta-train" not in log and process.poll() is None:
                log += process.stderr.read(1)
            process.kill()
    if b"meta-train" not in log:
        raise UserError(f"python -m {HEADLINE} ended before its first step")
    seconds = clock(compute.device) - start
    print(f"Headline command: {seconds:.1f} s to its first step; peak memory {peak} MB")


def write_photos(folder: Path, count: int, rng: np.random.Generator) -> Path:
    """JPEGs of 64 x 64, a thousand to a folder. All but the first hundred are links to those."""
    paths = [folder / f"{i // 1000}" / f"{i}.jpg" for i in range(count)]
    for i, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if i < 100:
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((64, 64)).save(path)
        else:
            path.hardlink_to(paths[i % 100])
    return folder


def predict(settings: RunSettings, compute: Compute) -> None:
    """On the CPU, with the tests' encoders, which are so small that any other work shows."""
    if not (ROOT / "tests/tiny.py").exists():
        raise UserError("the part named predict needs the tests folder: run it in a checkout")
    import beyond
    from tests import tiny

    rng = np.random.default_rng(0)
    words = " ".join(tiny.TOPICS.values()).split()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        encoders = {
            "photos": tiny.build_photo_encoder(folder / "vit"),
            "texts": tiny.build_encoder(folder / "bert"),
        }
        for label in "ab":
            write_photos(folder / "classes" / label, 5, rng)
        beyond.learn(folder / "classes", folder / "photos", encoder=encoders["photos"])
        examples = tiny.write_task(folder / "examples.csv", list(tiny.TOPICS), 3, 10)
        beyond.learn(examples, folder / "texts", encoder=encoders["texts"])
        for count in PREDICT_SIZES:
            photos = write_photos(folder / f"photos-{count}", count, rng)
            texts = folder / f"texts-{count}.csv"
            texts.write_text("\n".join(["text", *map(" ".join, rng.choice(words, (count, 32)))]))
            for kind, data in {"photos": photos, "texts": texts}.items():
                bare, _ = measure(["tests.plain_predict", encoders[kind], data], CPU)
                ours, peak = measure(
                    ["beyond", "predict", folder / kind, data, "--device=cpu"], CPU
                )
                times = f"bare {bare:5.1f} s, ours {ours:5.1f} s"
                print(f"predict {count:>7,} {kind:<7} {times}; peak memory {peak} MB")


def large_data(settings: RunSettings, compute: Compute, per_class: int = 600) -> None:
    """A few steps of each phase on the CPU, from pickles like the originals, with no cache."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        for part, classes in {"train": 64, "validation": 16, "test": 20}.items():
            coarse = rng.integers(0, 256, (classes * per_class, 12, 12, 3), np.uint8)
            rows = np.arange(len(coarse)).reshape(classes, per_class).tolist()
            content = {
                "image_data": coarse.repeat(7, axis=1).repeat(7, axis=2),
                "class_dict": {f"{part}{label}": rows[label] for label in range(classes)},
            }
            with Path(name, f"mini-imagenet-cache-{part}.pkl").open("wb") as file:
                pickle.dump(content, file, protocol=2)
        words = "meml --dataset mini_imagenet --memlx --embedding-steps 2 --steps 5 --test-draws 1"
        scratch = replace(settings, data_dir=Path(name), cache_dir=Path(name, "cache"))
        seconds, peak = measure_run(words.split(), scratch, replace(compute, device=CPU))
    print(f"meml.py on {100 * per_class:,} colour images: peak memory {peak} MB, {seconds:.0f} s")


def mnist(settings: RunSettings, compute: Compute) -> None:
    for method in ("er", "derpp", "meml"):
        words = ["experiments.class_incremental", method, "--buffer=500"]
        seconds, peak = measure_run(words, settings, compute)
        print(f"Sequential MNIST, {method}, buffer 500: {seconds:.1f} s; peak memory {peak} MB")
