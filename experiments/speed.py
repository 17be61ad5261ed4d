"""The benchmark: the scripts' own code, plain and with the harness's speed-ups.

    bash run_all.sh speed                       # everything
    bash run_all.sh speed steps meta-test       # some parts

    steps       a MEML, a MEMLX and an OML step
    meta-test   50 episodes at every N
    command     start-up time and memory of the headline command
    episode     a Meta-Aug episode with the memory full, and evaluation
    bert        that episode's time and memory with BERT-base
    predict     `beyond predict` on 1, 10,000 and 100,000 inputs, beside a bare script
    large-data  the memory of a run on 60,000 generated images, as many as Mini-ImageNet has
    mnist       whole commands of ER, DER++ and MEML on Sequential MNIST
    full-runs   both papers' headline commands, whole (only on CUDA)

Plain means fp32, PyTorch's own layers and Adam, no CUDA graphs, and texts in batches of 16 as
they come. On a CPU every time is CPU time on one thread, and on CUDA it is wall time.
"""

import re
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode
lazy from transformers import BertConfig, BertModel, BertTokenizer

import baselines
import harness
import meml
import meta_aug
from experiments import speed_commands
from experiments.speed_commands import clock
from fusion_tasks import Tasks
from harness import Run, UserError, flag, published, text_sets
from harness.device import Compute, choose_compute, describe, peak_megabytes
from harness.encoder import Encoder, quietly
from harness.settings import build_parser


@dataclass(frozen=True)
class Settings(harness.RunSettings):
    """The benchmark"""

    encoder: str = flag(text_sets.SMALL_ENCODER, "for the part named episode")
    random_bert: bool = flag(False, "for a machine that cannot download BERT-base")


class TimedRun(Run):
    """Times each step of a script's loop, and shows no progress."""

    def __init__(self, compute: Compute) -> None:
        super().__init__(compute)
        self.times: list[float] = []

    def resumable(self, phase: str, total: int, /, **state: Any) -> Iterator[int]:
        for step in range(total):
            start = clock(self.device)
            yield step
            self.times.append(clock(self.device) - start)


class PlainRun(TimedRun):
    def accelerate(self, model: Any, heavy: Any = ()) -> Any:
        return model.to(self.device)


class PlainEncoder(Encoder):
    def pieces(self, texts: Sequence[str]) -> Iterator[tuple[np.ndarray, list[list[int]]]]:
        for start in range(0, len(texts), 16):
            batch = [self.prefix + text for text in texts[start : start + 16]]
            tokens = self.tokenizer(batch, truncation=True, max_length=self.max_tokens)
            yield start + np.arange(len(batch)), tokens["input_ids"]


@contextmanager
def plain_run(device: torch.device) -> Iterator[TimedRun]:
    """While this lasts, the scripts get none of the harness's speed-ups."""
    with patch.multiple(
        harness,
        adam=torch.optim.Adam,
        graphed=lambda step: step,
        Encoder=PlainEncoder,
        Prefetched=lambda augment, *_: augment,
    ):
        yield PlainRun(Compute(device, bf16=False))


def compare(what: str, seconds_of: Callable[[TimedRun], float], compute: Compute) -> None:
    with plain_run(compute.device) as run:
        plain = seconds_of(run)
    fast = seconds_of(TimedRun(compute))
    unit, scale = ("ms", 1000) if plain < 5 else ("s ", 1)
    times = f"plain {plain * scale:8.1f} {unit}  ours {fast * scale:7.1f} {unit}"
    print(f"{what:<58} {times} {plain / fast:5.1f}x")


def median_seconds(work: Callable[[], object], compute: Compute, repeats: int = 3) -> float:
    run = TimedRun(compute)
    for _ in run.resumable("work", repeats):
        work()
    return statistics.median(run.times)


# Images, of Omniglot's shapes. Random pixels and weights take as long as real ones.


def random_images(classes: int, device: torch.device) -> torch.Tensor:
    return torch.randint(64, (classes * 20, 1, 28, 28), dtype=torch.uint8, device=device)


def step_seconds(method: meml.Method, settings: meml.Settings, run: TimedRun) -> float:
    members = np.split(np.arange(1100 * 20), 1100)
    tasks = Tasks(random_images(1100, run.device), members, sizes=np.full(1100, 20))
    model = run.accelerate(method.build_model(settings, 1100))
    meml.meta_train(model, tasks, settings, run, method.task_loss)
    return statistics.median(run.times)  # which leaves out the slow first steps


def steps(settings: Settings, compute: Compute) -> None:
    methods = {"MEML": meml.Method(), "MEMLX": meml.Method(), "OML": baselines.OML}
    for name, method in methods.items():
        training = meml.Settings(grey=True, steps=15, memlx=name == "MEMLX")
        what = f"{name} step, 13 support and 17 query images"
        compare(what, partial(step_seconds, method, training), compute)
    if compute.device.type == "cpu":
        with FlopCounterMode(display=False) as counter:
            step_seconds(meml.Method(), meml.Settings(grey=True, steps=1), TimedRun(compute))
        work = counter.get_total_flops() / 1e9
        matrix = torch.randn(1024, 1024, dtype=torch.bfloat16 if compute.bf16 else torch.float32)
        rate = 2 * 1024**3 / 1e9 / median_seconds(lambda: matrix @ matrix, compute, 9)
        best = f"{work / rate * 1000:.0f} ms at a large product's {rate:.0f} GFLOP/s"
        print(f"The MEML step is {work:.1f} GFLOP: {best}")


def meta_test_seconds(run: TimedRun, classes: int = 20) -> float:
    """At its worst, with another learning rate for each N. Choosing them is not included."""
    model = run.accelerate(meml.build_model(meml.Settings(grey=True), 1100))
    embed = partial(harness.embed, model.features, random_images(classes, run.device))
    support, query = embed().view(classes, 20, -1).split([15, 5], dim=1)
    episode = harness.Episode(support, query, outputs=423, seed=[0])
    finetune = partial(meml.finetune, model.head, episode, 1e-4)
    embedding_a_class = median_seconds(embed, run.compute) / classes
    learning_a_class = median_seconds(finetune, run.compute) / classes
    return 423 * embedding_a_class + 50 * sum(published.WAYS["omniglot"]) * learning_a_class


def meta_test(settings: Settings, compute: Compute) -> None:
    compare("Meta-test, 50 episodes at every N (scaled from a sample)", meta_test_seconds, compute)


# Texts


def text_mix(settings: Settings, each: int) -> list[str]:
    """As many texts from each of the five datasets, in turn."""
    folders = (settings.data_dir, settings.cache_dir)
    samples = [text_sets.sample(name, "train", each, *folders)[0] for name in text_sets.DATASETS]
    return [text for rows in zip(*samples, strict=True) for text, _ in rows]


def text_model(encoder: str, run: Run) -> meta_aug.Model:
    torch.manual_seed(0)
    return meta_aug.Model(harness.Encoder(encoder, 200, run.compute), 33).to(run.device)


def episode_seconds(encoder: str, texts: list[str], run: TimedRun) -> float:
    """The first 165 texts are labelled and fill the memory. The episodes after them are timed."""
    labels = [row % 33 for row in range(165)]
    episodes = [meta_aug.Episode(texts[:165], labels, list(range(33)), task=0)]
    for start in range(165, len(texts), meta_aug.EPISODE_SIZE):
        unlabelled = texts[start : start + meta_aug.EPISODE_SIZE]
        episodes.append(meta_aug.Episode(unlabelled, None, list(range(8)), task=0))
    meta_aug.train(text_model(encoder, run), episodes, meta_aug.Settings(), run)
    return statistics.median(run.times[1:])


def evaluation_seconds(encoder: str, texts: list[str], run: TimedRun) -> float:
    model = text_model(encoder, run)
    with torch.no_grad():
        classify = torch.nn.Sequential(model.encoder, model.projection, model.head)
        if isinstance(run, PlainRun):  # `evaluate` would sort the texts by length
            return median_seconds(lambda: classify(texts).argmax(dim=1), run.compute, 1)
        meta_aug.evaluate(classify, {"mix": [(text, 0) for text in texts]}, run)
    return sum(run.times)


def text_episode(settings: Settings, compute: Compute) -> None:
    texts = text_mix(settings, 150)
    what = f"Meta-Aug episode, {Path(settings.encoder).name}"
    compare(what, partial(episode_seconds, settings.encoder, texts[: 165 + 2 * 80]), compute)
    what = f"Evaluation of {len(texts)} texts"
    compare(what, partial(evaluation_seconds, settings.encoder, texts), compute)


@contextmanager
def bert_base(settings: Settings) -> Iterator[str]:
    """Its name, or for --random-bert a folder: its shape, with a vocabulary of whole words."""
    if not settings.random_bert:
        yield text_sets.BERT
        return
    counts = Counter(re.findall(r"\w+|[^\w\s]", " ".join(text_mix(settings, 2000)).lower()))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict(counts.most_common(30_000))]
    with tempfile.TemporaryDirectory() as folder:
        with quietly():
            BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(folder)
            BertModel(BertConfig()).save_pretrained(folder)
        yield folder


def bert_episode(encoder: str, settings: Settings) -> str:
    compute = one_worker(settings)
    seconds = episode_seconds(encoder, text_mix(settings, 49), TimedRun(compute))
    return f"{seconds:.1f} s; peak memory {peak_megabytes(compute.device)} MB"


def bert(settings: Settings, compute: Compute) -> None:
    with bert_base(settings) as encoder, ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        result = fresh.submit(bert_episode, encoder, settings).result()
    print(f"Meta-Aug episode, BERT-base: {result}")


def full_runs(settings: Settings, compute: Compute) -> None:
    if compute.device.type != "cuda":
        print("Full runs: left out, because they take hours without a GPU")
        return
    with bert_base(settings) as encoder:
        for words in (
            ["fusion_tasks", "--dataset", "omniglot"],
            ["meml", "--dataset", "omniglot", "--memlx"],
            ["meta_aug", "--order", "1", "--labels", "5", "--encoder", encoder],
        ):
            seconds, _ = speed_commands.measure_run(words, settings, compute)
            print(f"python -m {' '.join(words)}: {seconds / 60:.1f} min")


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


def one_worker(settings: Settings) -> Compute:
    """The GPU, or one thread of the CPU."""
    compute = choose_compute(settings.device, settings.precision)
    if compute.device.type == "cpu":
        torch.set_num_threads(1)
    return compute


def main(argv: list[str]) -> None:
    parser = build_parser(Settings, __doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART", help="see above")
    typed = vars(parser.parse_args(argv))
    parts = typed.pop("parts")
    settings = Settings(typed=frozenset(typed), **typed)
    harness.refuse(settings, ["out", "seed", "accept_new_code"], "on the benchmark")
    if "episode" not in parts:
        harness.refuse(settings, ["encoder"], "without the part named episode")
    if not {"bert", "full-runs"} & set(parts):
        harness.refuse(settings, ["random_bert"], "without the part named bert or full-runs")
    for name in parts:
        if name not in PARTS:
            raise UserError(f"the benchmark has no part named {name} (see --help)")
    compute = one_worker(settings)
    print(", ".join(f"{key} {value}" for key, value in describe(compute).items()))
    for name in parts:
        PARTS[name](settings, compute)
        sys.stdout.flush()


if __name__ == "__main__":
    harness.run_command(main)
