"""How well `python -m beyond` does with its own encoders and classifier. A JSON line a figure.

    python -m experiments.own_files texts photos months encoders > docs/own-files.jsonl

texts, photos   accuracy beside logistic regression, harm by unlabelled data, confidence, `suggest`
months          six skewed months of DBpedia, beside the same rows in one file
encoders        accuracy and speed of some encoders of texts, always on validation data

CLINC150 and the photos are not downloaded: docs/your-files.md says where they are looked for.
"""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator, default_rng
from sklearn.linear_model import LogisticRegression
from torch import Tensor

import harness
from beyond import classifier
from beyond.api import calibration_error
from beyond.estimator import Classifier, in_words
from beyond.features import DEFAULTS, encode, load_features
from beyond.suggestions import choose
from experiments.months import draw_months
from harness import flag, text_sets
from harness.device import choose_compute, describe
from harness.files import cached, digest
from harness.image_files import list_images
from harness.image_sets import class_folder
from harness.text_files import read_texts

SETS = {"texts": ("clinc150", "dbpedia", "agnews", "yahoo", "yelp"), "photos": ("cub", "cifar100")}
ENCODERS = (
    DEFAULTS["texts"],
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
)
POOL_SIZE = 2500  # the most unlabelled examples in a trial
POOLS = ("same classes", "half unknown", "only unknown", "skewed", "off-topic")

Figures = dict[str, Any]


@dataclass(frozen=True)
class Settings(harness.RunSettings):
    """Measuring"""

    parts: tuple[Literal["texts", "photos", "months", "encoders"], ...] = flag(
        (), "what to measure", positional=True
    )
    split: Literal["test", "validation"] = flag("test", "what is scored")
    draws: int = flag(3, "of the labelled examples")
    rows: int = flag(3000, "to draw from in each of Zhang's sets; half as many are scored")


class Data(NamedTuple):
    train: Tensor  # (N, D)
    labels: Tensor  # (N,)
    test: Tensor  # (T, D)
    truth: Tensor  # (T,)
    names: Tensor | None  # (K, D)
    out_of_scope: Tensor | None = None


def read_set(name: str, settings: Settings) -> tuple[list[tuple[Any, str]], list[tuple[Any, str]]]:
    """The inputs and class names to learn from, and those to score."""
    split = settings.split.replace("validation", "val")
    if name == "clinc150":
        files = [settings.data_dir / name / f"{part}.csv" for part in ("train", split)]
        train, test = (list(zip(*read_texts(f, ["text"], "label"), strict=True)) for f in files)
        return sorted(train, key=digest)[: 5 * settings.rows], test
    if name in SETS["photos"]:
        home = class_folder(name, settings.data_dir) or settings.data_dir / name
        rows = [(path, path.parent.name) for path in list_images(home / split)]
        return rows[::2], rows[1::2]
    folder = text_sets.locate(name, "train", settings.data_dir).parent
    names = (folder / "classes.txt").read_text().splitlines()

    def sample(part: str, size: int) -> list[tuple[Any, str]]:
        rows, _ = text_sets.sample(name, part, size, settings.data_dir, settings.cache_dir)
        return [(text, names[label]) for text, label in rows]

    scored = settings.rows // 2
    rows = sample("train", settings.rows + scored)
    return rows[scored:], sample("test", scored) if split == "test" else rows[:scored]


@cache
def load(name: str, settings: Settings, encoder: str | None = None) -> Data:
    kind = "photos" if name in SETS["photos"] else "texts"
    source = encoder or DEFAULTS[kind]
    compute = choose_compute(settings.device, settings.precision)

    def vectors(inputs: Sequence[Any]) -> Tensor:
        path = settings.cache_dir / f"own-files-{digest(source, compute.bf16, inputs)}.pt"
        return cached(path, lambda: encode(load_features(kind, source, compute), inputs))

    train, test = read_set(name, settings)
    classes = sorted({label for _, label in train})
    tensors = []
    for rows in (train, test):
        tensors.append(vectors([item for item, _ in rows]))
        tensors.append(torch.tensor([classes.index(label) for _, label in rows]))
    names = vectors([in_words(label) for label in classes]) if kind == "texts" else None
    data = Data(tensors[0], tensors[1], tensors[2], tensors[3], names)
    if name == "clinc150":
        path = settings.data_dir / name / f"oos_{settings.split.replace('validation', 'val')}.csv"
        return data._replace(out_of_scope=vectors(read_texts(path, ["text"], "label")[0]))
    return data


def draw(data: Data, shots: int, rng: Generator) -> tuple[Tensor, Tensor]:
    """The rows of `shots` examples of each class, and the other rows."""
    rows = torch.from_numpy(rng.permutation(len(data.labels)))
    is_drawn = classifier.places_in_class(data.labels[rows]) < shots
    return rows[is_drawn], rows[~is_drawn]


def fit(data: Data, rows: Tensor, pool: Tensor | None = None) -> tuple[classifier.Scorer, Tensor]:
    """The classes are those that `rows` have. Without a pool, confidence is not calibrated."""
    classes, labels = data.labels[rows].unique(return_inverse=True)
    names = None if data.names is None else data.names[classes]
    if pool is None:
        return classifier.fit_scorer(data.train[rows], labels, names, None, False), rows[:0]
    pool = pool[:POOL_SIZE]
    vectors = torch.cat([data.train[rows], pool])
    return classifier.fit(vectors, F.pad(labels, (0, len(pool)), value=-1), names)


def right(data: Data, rows: Tensor, pool: Tensor | None = None) -> Tensor:
    """Which of the answers to the test examples are right."""
    scorer, _ = fit(data, rows, pool)
    answers = data.labels[rows].unique()[scorer.scores(data.test).argmax(dim=1)]
    return (answers == data.truth).double()


def accuracy(data: Data, shots: int, rng: Generator) -> Figures:
    rows, others = draw(data, shots, rng)
    regression = LogisticRegression(alpha=0.01, max_iter=1000)  # its default of 1 is far worse
    regression.fit(data.train[rows], data.labels[rows])
    scorer, held_out = fit(data, rows, data.train[others])
    confidences, answers = scorer.confidences(data.test).max(dim=1)
    is_right = (answers == data.truth).double()
    nameless = data._replace(names=None)
    figures = {
        "logistic regression": regression.score(data.test, data.truth),
        "labels alone": right(nameless, rows).mean(),
        "with names": right(data, rows).mean(),
        "with both": is_right.mean(),
        "estimate": held_out.double().mean(),
        "confidence": confidences.mean(),
        "calibration error": calibration_error(confidences.numpy(), is_right.numpy()) / 100,
        "answered at 0.8": (confidences >= 0.8).double().mean(),
        "answered and right at 0.8": (is_right * (confidences >= 0.8)).mean(),
    }
    if shots == 1:
        figures["with unlabelled"] = right(nameless, rows, data.train[others]).mean()
    if data.out_of_scope is not None:
        outside = scorer.confidences(data.out_of_scope).amax(dim=1)
        figures["out of scope blank"] = (outside < confidences.quantile(0.05)).double().mean()
    return figures


def harm(data: Data, shots: int, rng: Generator, pool: str, off_topic: Tensor) -> Figures:
    """The change that unlabelled data makes. Only the known classes are scored."""
    rows, others = draw(data, shots, rng)
    ranks = torch.from_numpy(rng.permutation(int(data.labels.max()) + 1))
    is_known = ranks < (len(ranks) // 2 if "unknown" in pool else len(ranks))
    rows = rows[is_known[data.labels[rows]]]
    if pool == "only unknown":
        others = others[~is_known[data.labels[others]]]
    if pool == "skewed":  # by Zipf's law
        chances = 1 / (1 + ranks[data.labels[others]])
        others = others[torch.from_numpy(rng.random(len(others))) < chances]
    unlabelled = off_topic if pool == "off-topic" else data.train[others]
    changes = right(data, rows, unlabelled) - right(data, rows)
    by_class = classifier.class_means(changes[:, None], data.truth)[is_known]
    return {
        "change": changes[is_known[data.truth]].mean(),
        "worst class": by_class.min(),
        "classes that lose over 5": (by_class < -0.0501).double().mean(),
    }


def suggestions(data: Data, rng: Generator) -> Figures:
    """20 labels for a heap of at most 20 classes, which then serves as the unlabelled data."""
    classes = torch.from_numpy(rng.permutation(int(data.labels.max()) + 1)[:20])
    heap = torch.where(torch.isin(data.labels, classes))[0]
    vectors = data.train[heap]
    chosen = {
        "suggested": [row for row, _ in choose(vectors, vectors[:, :0], vectors[:0], 20)],
        "random": rng.permutation(len(heap))[:20].tolist(),
    }
    figures = {}
    for name, rows in chosen.items():
        unlabelled = vectors[np.setdiff1d(range(len(heap)), rows).tolist()]
        figures[name] = right(data, heap[rows], unlabelled)[torch.isin(data.truth, classes)].mean()
    return figures


def months(data: Data, rng: Generator) -> Figures:
    """A class has labels only in its first month. One with a single label is also rare."""
    classes = [f"class {k:02}" for k in data.labels.unique().tolist()]
    drawn, rare = draw_months(data.labels.numpy(), rng)
    files = [
        [(f"row {row}", classes[data.labels[row]] if shown else "") for row, shown in month]
        for month in drawn
    ]

    def score(files: list[list[tuple[str, str]]]) -> Tensor:
        model = Remembering(data, classes)
        for rows in files:
            model.partial_fit(*zip(*rows, strict=True))
        return (model.scorer_.confidences(data.test).argmax(dim=1) == data.truth).double()

    in_order = score(files)
    is_rare = torch.isin(data.truth, torch.from_numpy(rare))
    return {
        "months": in_order.mean(),
        "months, rare classes": in_order[is_rare].mean(),
        "backwards": score([*files[4::-1], files[5]]).mean(),
        "one file": score([[*rows for rows in files]]).mean(),
        "labels alone": score([[row for rows in files for row in rows if row[1]]]).mean(),
    }


class Remembering(Classifier):
    """The estimator, with vectors looked up: "row 7" stands for the seventh training text."""

    batch = 4096

    def __init__(self, data: Data, classes: list[str]) -> None:
        super().__init__()
        assert data.names is not None
        self.vectors = dict(zip(classes, data.names, strict=True))
        self.vectors |= {f"row {row}": vector for row, vector in enumerate(data.train)}

    def __call__(self, texts: Sequence[str]) -> Tensor:
        return torch.stack([self.vectors[text] for text in texts])

    def load_encoder(self, about: Any) -> Any:
        return self


def speed(encoder: str, settings: Settings) -> Figures:
    """Texts a second of processor time, in fp32 as `predict` has it."""
    features = load_features("texts", encoder, choose_compute(settings.device, "fp32"))
    figures = {}
    for name, count in (("clinc150", 512), ("dbpedia", 128)):
        texts = [text for text, _ in read_set(name, settings)[0][:count]]
        start = time.process_time()
        encode(features, texts)
        figures[f"{name} texts a second"] = round(len(texts) / (time.process_time() - start))
    return figures


def repeat(settings: Settings, trial: Callable[..., Figures], *first: Any, **last: Any) -> Figures:
    """Each figure in percent, in every draw. None where a draw has none."""
    draws = [trial(*first, rng, **last) for rng in default_rng(settings.seed).spawn(settings.draws)]
    values = {name: [100 * float(figures[name]) for figures in draws] for name in draws[0]}
    return {name: [None if np.isnan(x) else round(x, 2) for x in xs] for name, xs in values.items()}


def measure(part: str, settings: Settings) -> Iterator[Figures]:
    for name in SETS.get(part, ()):
        data = load(name, settings)
        about = {"data": name, "train": len(data.train), "scored": len(data.test)}
        for shots in (1, 5, 10) if part == "texts" else (1, 5):
            yield about | {"labels": shots} | repeat(settings, accuracy, data, shots)
        once = replace(settings, draws=1)
        yield about | {"labels": "all"} | repeat(once, accuracy, data, len(data.train))
        other = load(SETS[part][SETS[part].index(name) - 1], settings).train
        for shots in (1, 3, 5):
            for pool in POOLS:
                figures = repeat(settings, harm, data, shots, pool=pool, off_topic=other)
                yield about | {"labels": shots, "unlabelled": pool} | figures
        yield about | repeat(settings, suggestions, data)
    if part == "months":
        yield repeat(settings, months, load("dbpedia", settings))
    for encoder in ENCODERS if part == "encoders" else ():
        small = replace(settings, split="validation", rows=min(settings.rows, 500))
        about = {"encoder": encoder, "split": small.split}
        yield about | speed(encoder, small)
        for name in SETS["texts"]:
            figures = repeat(small, five_labels, load(name, small, encoder))
            yield about | {"data": name, "labels": 5} | figures


def five_labels(data: Data, rng: Generator) -> Figures:
    return {"accuracy": right(data, draw(data, 5, rng)[0]).mean()}


def main(argv: list[str]) -> None:
    settings = harness.read_flags(Settings, argv, __doc__)
    harness.refuse(settings, ["out", "accept_new_code"], "here: no run folder is made")
    machine = describe(choose_compute(settings.device, settings.precision))
    print(json.dumps({"environment": machine, "seed": settings.seed}))
    for part in settings.parts:
        for figures in measure(part, settings):
            print(json.dumps({"part": part, "split": settings.split} | figures), flush=True)


if __name__ == "__main__":
    harness.run_command(main)
