"""The parts of the benchmark that time whole commands, start-up included. They need Linux."""

import os
import pickle
import random
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
from PIL import Image

import beyond
from harness.device import Compute
from harness.fingerprint import ROOT
from harness.messages import UserError
from tests import tiny


def measure(*words: object) -> tuple[float, int]:
    """The seconds and the peak megabytes of `python WORDS`."""
    # A new process starts with its parent's peak, so a small one stands between.
    between = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], stdout=s.DEVNULL, check=True); "
    between += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss >> 10)"
    command, start = [sys.executable, "-c", between, sys.executable, *map(str, words)], time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    if done.returncode:
        raise UserError(f"python {' '.join(map(str, words))} failed: {done.stderr.partition('Traceback')[0][-200:]}")
    return time.perf_counter() - start, int(done.stdout)


def shared_flags(args: Namespace, compute: Compute) -> list[str]:
    folders = [f"--data-dir={args.data_dir}", f"--cache-dir={args.cache_dir}"]
    return [*folders, f"--device={compute.device}", f"--precision={args.precision}"]


def headline(args: Namespace, compute: Compute) -> None:
    """MEMLX on Omniglot, cut to a few steps of each phase. The first run fills the cache."""
    words = "--dataset omniglot --memlx --embedding-steps 1 --test-draws 1"
    command = [str(ROOT / "meml.py"), *words.split(), *shared_flags(args, compute)]
    with tempfile.TemporaryDirectory() as folder:
        _, peak = measure(*command, "--steps", 100, "--out", f"{folder}/first")
        start, log = time.perf_counter(), b""
        with subprocess.Popen([sys.executable, *command, "--out", f"{folder}/second"], stderr=subprocess.PIPE) as run:
            assert run.stderr
            while b"meta-train" not in log and (byte := run.stderr.read(1)):
                log += byte
            run.kill()
    print(f"Headline command: {time.perf_counter() - start:.1f} s to its first step; peak memory {peak} MB")


def write_photos(folder: Path, count: int) -> Path:
    """JPEGs of 64 x 64, a thousand to a folder. All but the first hundred are links to those."""
    rng = np.random.default_rng(0)
    paths = [folder / f"{i // 1000}" / f"{i}.jpg" for i in range(count)]
    for i, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if i < 100:
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((64, 64)).save(path)
        else:
            path.hardlink_to(paths[i % 100])
    return folder


def write_texts(path: Path, count: int) -> Path:
    rng = random.Random(0)
    lines = (" ".join(tiny.sentence(topic, rng) for topic in tiny.TOPICS) for _ in range(count))
    path.write_text("\n".join(["text", *lines]))
    return path


def predict(args: Namespace, compute: Compute) -> None:
    """With encoders so small that any time spent around them shows."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_photos(folder / "classes" / "a", 5), write_photos(folder / "classes" / "b", 5)
        beyond.learn(folder / "classes", folder / "photos", encoder=tiny.build_photo_encoder(folder / "vit"))
        examples = tiny.write_task(folder / "examples.csv", list(tiny.TOPICS), 3, 10)
        beyond.learn(examples, folder / "texts", encoder=tiny.build_encoder(folder / "bert"))
        for kind, write in (("photos", write_photos), ("texts", write_texts)):
            for count in (1, 10_000, 100_000):
                data = write(folder / f"{kind}-{count}", count)
                bare, _ = measure("-m", "tests.plain_predict", folder / kind / "encoder", data)
                ours, peak = measure("-m", "beyond", "predict", folder / kind, data, "--device", "cpu")
                print(f"predict {count:>7,} {kind:<7} bare {bare:5.1f} s, ours {ours:5.1f} s; peak memory {peak} MB")


def large_data(args: Namespace, compute: Compute) -> None:
    """All four phases, cut to a few steps each, from pickles laid out as the originals and an empty cache."""
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), np.random.default_rng(0)
        for part, classes in {"train": 64, "validation": 16, "test": 20}.items():
            images = rng.integers(0, 256, (600 * classes, 12, 12, 3), np.uint8).repeat(7, 1).repeat(7, 2)
            rows = {f"{part}{k}": list(range(600 * k, 600 * (k + 1))) for k in range(classes)}
            with (folder / f"mini-imagenet-cache-{part}.pkl").open("wb") as file:
                pickle.dump({"image_data": images, "class_dict": rows}, file, protocol=4)
        words = "--dataset mini_imagenet --memlx --embedding-steps 2 --steps 5 --test-draws 1 --device cpu"
        folders = ["--data-dir", folder, "--cache-dir", folder / "cache", "--out", folder / "run"]
        took, peak = measure(ROOT / "meml.py", *words.split(), *folders)
    print(f"meml.py on 60,000 colour images: peak memory {peak} MB, in {took:.0f} s")


def mnist(args: Namespace, compute: Compute) -> None:
    shared = shared_flags(args, compute)
    for method in ("er", "derpp", "meml"):
        with tempfile.TemporaryDirectory() as out:
            took, peak = measure("-m", "experiments.class_incremental", method, "--buffer", 500, *shared, "--out", out)
        print(f"Sequential MNIST, {method}, buffer 500: {took:.1f} s; peak memory {peak} MB")
