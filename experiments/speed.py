"""The benchmark: each fast form beside the plain one that the tests use as its oracle. Run it on a quiet machine.

    bash run_all.sh speed                       # everything
    bash run_all.sh speed steps meta-test       # some parts

    steps       a MEML, a MEMLX and an OML step
    meta-test   50 draws at every N
    command     start-up time and memory of the headline command
    episode     a Meta-Aug episode with the memory full, and evaluation
    bert        that episode's time and memory with BERT-base
    predict     `beyond predict` on 1, 10,000 and 100,000 inputs, beside bare decoding and the network
    large-data  the memory of a run on 60,000 generated images, as many as the original Mini-ImageNet has
    mnist       whole commands of ER, DER++ and MEML on Sequential MNIST
    full-runs   both papers' headline commands, whole (only on CUDA)

It needs a checkout, for the plain forms in tests/. Weights are random where their values make no difference.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from numpy.random import default_rng
from torch.utils.flop_counter import FlopCounterMode

import baselines
import meml
import meta_aug
from common import Images, augmented_sets, groups
from fusion_tasks import Tasks
from harness import flags, text_sets
from harness.device import Compute, adam, choose_compute, describe, peak_megabytes
from harness.encoder import Encoder
from harness.fingerprint import ROOT
from harness.messages import UserError, run_command
from harness.runs import Run

try:
    from experiments import speed_commands
    from tests import plain_images, plain_texts
except ImportError:
    sys.exit("error: the benchmark needs the tests folder of a checkout. Run it there: bash run_all.sh speed")

OMNIGLOT = argparse.Namespace(grey=True, filters=256)
TEXT = argparse.Namespace(
    deviations=meta_aug.DEVIATIONS,
    inner_lr=1e-3,
    memory=5,
    max_tokens=200,
    seed=0,
    workers=0,
    no_augmentation=False,
    no_prototype_labels=False,
    no_synonyms=False,
    meta_augmentation="strong",
)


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


def text_mix(args: argparse.Namespace, each: int) -> list[str]:
    """As many texts from each of the five datasets, shuffled."""
    samples = [text_sets.sample(name, "train", each, args.data_dir, args.cache_dir)[0] for name in text_sets.DATASETS]
    return [text for rows in zip(*samples, strict=True) for text, _ in rows]


def full_memory(name: str, texts: list[str], compute: Compute) -> tuple[meta_aug.Model, Callable[[list[str]], None]]:
    """A model whose memory is `texts[:165]`, and a function that takes it through an unlabelled episode."""
    model = meta_aug.Model(Encoder(name, 200, compute), 33).to(compute.device)
    model.memory = {label: texts[5 * label : 5 * label + 5] for label in range(33)}
    model.counts.fill_(5)
    optimiser, augment = adam(model.parameters(), 3e-5), meta_aug.Augmenter(TEXT)
    model.embed(texts[:1]).sum().backward()
    optimiser.step()  # so that Adam's state is there, as in any later episode
    augment(texts[:165], "strong")  # and WordNet is loaded

    def episode(new: list[str]) -> None:
        augment.step += 1
        adapted, _ = meta_aug.learn_from(model, meta_aug.Episode(new, None, list(range(8)), 0), augment, TEXT)
        meta_aug.outer_step(model, adapted, optimiser, augment, TEXT)

    return model, episode


def text_episode(args: argparse.Namespace, compute: Compute) -> None:
    texts = text_mix(args, 150)
    model, episode = full_memory(args.encoder, texts, compute)
    memory, batches = dict(model.memory), iter([texts[165:245], texts[245:325], texts[325:405]])
    fast = seconds(lambda: episode(next(batches)), compute, 3)
    model.memory = memory
    optimiser, new = torch.optim.Adam(model.parameters(), 3e-5), meta_aug.Episode(texts[165:245], None, [], 0)
    augment = meta_aug.Augmenter(TEXT)
    plain = seconds(lambda: plain_texts.literal_episode(model, optimiser, new, augment, 1e-3, 5), compute)
    compare(f"Meta-Aug episode, {args.encoder.rpartition('/')[2]}", plain, fast)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder, Run(Path(folder), {}, compute) as run:
        plain = seconds(lambda: model.head(plain_texts.embed(model, texts)).argmax(dim=1).tolist(), compute)
        tests, classify = {"mix": [(text, 0) for text in texts]}, meta_aug.classifier(model, TEXT)
        fast = seconds(lambda: meta_aug.evaluate(classify, tests, run, "test"), compute)
    compare(f"Evaluation of {len(texts)} texts", plain, fast)


def bert_base(args: argparse.Namespace, folder: Path) -> str:
    """BERT-base, or with --random-bert its shape with random weights and a vocabulary of whole words."""
    if not args.random_bert:
        return meta_aug.BERT
    import transformers

    counts = Counter(re.findall(r"\w+|[^\w\s]", " ".join(text_mix(args, 2000)).lower()))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(word for word, _ in counts.most_common(30_000))]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(folder)
    transformers.BertModel(transformers.BertConfig()).save_pretrained(folder)
    return str(folder)


def bert_episode(name: str, texts: list[str], device: str | None, precision: str) -> tuple[float, int | None]:
    compute = choose_compute(device, precision)
    _, episode = full_memory(name, texts, compute)
    return seconds(lambda: episode(texts[165:]), compute), peak_megabytes(compute.device)


def bert(args: argparse.Namespace, compute: Compute) -> None:
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        call = bert_base(args, Path(folder)), text_mix(args, 49), args.device, args.precision
        took, peak = fresh.submit(bert_episode, *call).result()
    print(f"Meta-Aug episode, BERT-base: {took:.1f} s; peak memory {peak} MB")


def full_runs(args: argparse.Namespace, compute: Compute) -> None:
    if compute.device.type != "cuda":
        print("Full runs: left out, because they take hours without a GPU")
        return
    shared = speed_commands.shared_flags(args, compute)
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            "fusion_tasks.py": "--dataset omniglot",
            "meml.py": "--dataset omniglot --memlx",
            "meta_aug.py": f"--order 1 --labels 5 --encoder {bert_base(args, Path(folder, 'bert'))}",
        }
        for script, words in commands.items():
            took, _ = speed_commands.measure(ROOT / script, *words.split(), *shared, "--out", Path(folder, script))
            print(f"python {script} {words}: {took / 60:.1f} min")


PARTS = {
    "steps": steps,
    "meta-test": meta_test,
    "command": speed_commands.headline,
    "episode": text_episode,
    "bert": bert,
    "predict": speed_commands.predict,
    "large-data": speed_commands.large_data,
    "mnist": speed_commands.mnist,
    "full-runs": full_runs,
}


def main(argv: list[str]) -> None:
    parser = flags.Parser("speed", __doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--encoder", default=meta_aug.SMALL_ENCODER, help="for the part named episode")
    parser.add_argument("--random-bert", action="store_true", help="for a machine that cannot download BERT-base")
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
