"""The benchmark: each fast form beside the plain one that the tests use as its oracle. Run it on a quiet machine.

    bash run_all.sh speed                       # everything
    bash run_all.sh speed steps meta-test       # some parts

It needs a checkout, for the plain forms in tests/. Weights are random where their values make no difference.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.random import default_rng
from torch.utils.flop_counter import FlopCounterMode

import baselines
import meml
from common import Images, augmented_sets, groups
from fusion_tasks import Tasks
from support import flags
from support.device import Compute, adam, choose_compute, describe
from support.fingerprint import ROOT
from support.messages import UserError, run_command
from tests import plain_images

OMNIGLOT = argparse.Namespace(grey=True, filters=256)


def seconds(work: Callable[[], object], compute: Compute, repeats: int = 1, warm_up: int = 0) -> float:
    """The median time of a call."""
    times = []
    for _ in range(warm_up + repeats):
        start = time.perf_counter()
        work()
        if compute.device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:])


def compare(what: str, plain: float, fast: float) -> None:
    unit, scale = ("ms", 1000) if plain < 5 else ("s", 1)
    print(f"{what:<58} plain {plain * scale:8.1f} {unit:<2}  ours {fast * scale:7.1f} {unit:<2} {plain / fast:5.1f}x")


def random_images(classes: int) -> Images:
    return Images(torch.randint(64, (classes * 20, 1, 28, 28), dtype=torch.uint8), np.arange(classes).repeat(20))


def time_step(name: str, tasks: Tasks, compute: Compute) -> None:
    oml, memlx, rng = name == "OML", name == "MEMLX", default_rng(0)
    model = compute.place(meml.build_model(OMNIGLOT, 1100, attention=not oml))
    args, loss_of = argparse.Namespace(inner_lr=0.1, memlx=memlx), baselines.oml_loss if oml else meml.meml_loss
    step = meml.training_step(model, adam(model.parameters(), 1e-4), loss_of, args)
    fast = seconds(lambda: step(tasks.sample(rng), rng), compute, 20, 3)
    optimiser = torch.optim.Adam(model.parameters(), 1e-4)

    def plain_step() -> None:
        task = tasks.sample(rng)
        if memlx:
            support = plain_images.hardest(model, augmented_sets(task.support, rng), task.support_labels)
            query = plain_images.hardest(model, augmented_sets(task.query, rng), task.query_labels)
            task = task._replace(support=support, query=query)
        loss = (plain_images.oml_loss if oml else plain_images.meml_loss)(model, task, 0.1)
        plain_images.outer_step(model, optimiser, loss)

    compare(f"{name} step, 13 support and 17 query images", seconds(plain_step, compute, 7, 1), fast)
    if name == "MEML" and compute.device.type == "cpu":
        with FlopCounterMode(display=False) as counter:
            step(tasks.sample(rng), rng)
        matrix = torch.randn(1024, 1024, dtype=torch.bfloat16 if compute.bf16 else torch.float32)
        rate, work = 2 * 1024**3 / seconds(lambda: matrix @ matrix, compute, 9, 1), counter.get_total_flops()
        print(
            f"  its {work / 1e9:.1f} GFLOP at a large product's {rate / 1e9:.0f} GFLOP/s: {work / rate * 1000:.0f} ms"
        )


def steps(args: argparse.Namespace, compute: Compute) -> None:
    images = random_images(1100)
    tasks = Tasks(images.pixels.to(compute.device), groups(images.labels), np.full(1100, 20))
    for name in ("MEML", "MEMLX", "OML"):
        time_step(name, tasks, compute)


def meta_test(args: argparse.Namespace, compute: Compute) -> None:
    """Ours is timed at its worst, with another rate for each N that can have one. Neither includes choosing them."""
    model, images = compute.place(meml.build_model(OMNIGLOT, 1100)), random_images(423)
    rates = {10: 1e-3, 50: 3e-4, 75: 1e-4, 100: 3e-5, 150: 3e-5, 200: 3e-5}
    pools: list[meml.Pool] = []
    features = seconds(lambda: pools.append(meml.Pool(model, images, [0], compute.device)), compute)
    parts = meml.together(range(50), model)
    part = seconds(lambda: meml.finetune_draws(model, pools[0], parts[0], 423, rates), compute)
    draw = (images.pixels[:600].to(compute.device) / 255).view(30, 20, 1, 28, 28)
    last = meml.redraw(default_rng(0), 423, model.last_weight())
    plain = seconds(lambda: plain_images.finetune(model, last, draw[:, :15], draw[:, 15:], 1e-4), compute)
    what = "Meta-test, 50 draws at every N (scaled from a sample)"
    compare(what, plain / 30 * sum(rates) * 50, features + part * len(parts))


def launch(script: str, words: str, args: argparse.Namespace, out: Path) -> subprocess.Popen[bytes]:
    shared = ["--data-dir", args.data_dir, "--cache-dir", args.cache_dir, "--precision", args.precision, "--out", out]
    shared += ["--device", args.device] if args.device else []
    command = [sys.executable, ROOT / script, *words.split(), *shared]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)


def result_of(process: subprocess.Popen[bytes], out: Path) -> dict:
    log = process.communicate()[1].decode()
    if process.returncode:
        raise UserError(log.strip().splitlines()[-1].removeprefix("error: "))
    return json.loads((out / "result.json").read_text())


def command(args: argparse.Namespace, compute: Compute) -> None:
    """The headline command on Omniglot, cut to a few steps of each phase. The first run fills the cache."""
    words = "--dataset omniglot --memlx --embedding-steps 1 --test-draws 1"
    with tempfile.TemporaryDirectory() as folder:
        first = launch("meml.py", f"{words} --steps 100", args, Path(folder, "first"))
        peak = result_of(first, Path(folder, "first"))["environment"]["peak_megabytes"]
        start, log = time.perf_counter(), b""
        with launch("meml.py", words, args, Path(folder, "second")) as process:
            assert process.stderr
            while b"meta-train" not in log and (byte := process.stderr.read(1)):
                log += byte
            process.kill()
    print(f"Headline command: {time.perf_counter() - start:.1f} s to its first step; peak memory {peak} MB")


PARTS = {"steps": steps, "meta-test": meta_test, "command": command}


def main(argv: list[str]) -> None:
    parser = flags.Parser("speed", __doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)} (default: all)")
    args = parser.read(argv)
    flags.refuse(args, ["out", "seed", "accept_new_code"], "on the benchmark")
    if unknown := set(args.parts) - set(PARTS):
        raise UserError(f"the benchmark has no part named {unknown.pop()} (see --help)")
    compute = choose_compute(args.device, args.precision)
    print(", ".join(f"{key} {value}" for key, value in describe(compute).items()))
    for name in args.parts or PARTS:
        PARTS[name](args, compute)
        sys.stdout.flush()


if __name__ == "__main__":
    run_command(main)
