"""The commands as functions of paths. Bad input raises `UserError`, with nothing written."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import binomtest

from beyond.estimator import Classifier, as_input, exact
from beyond.examples import MAX_UNLABELLED, Examples, key_of
from beyond.features import encode
from beyond.inputs import kind_in, read_labelled, readable, stream_inputs
from beyond.models import About, read_model, require_unused
from harness.messages import UserError, progress, say
from harness.text_files import Row, add_classes, plain
lazy from beyond.meta_aug_run import load_meta_aug_run
lazy from beyond.suggestions import choose

MAX_INPUTS = 1_000_000  # of one call of `learn`
THRESHOLDS = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


@dataclass
class Info:
    about: About
    classes: list[str]
    kept: list[int]  # how many examples the model holds of each class
    kept_unlabelled: int
    held_out: int  # how many answers the estimate rests on
    estimate: float | None  # of the whole model's accuracy, in percent
    interval: tuple[float, float] | None  # Wilson's, at 95%


@dataclass
class Learnt(Info):
    new: list[str]  # the classes that this call added
    labelled: dict[str, int]  # how many rows or photos each label had in this call's data
    unlabelled: int


@dataclass
class Prediction:
    input: Any  # a `Row` of a table, a photo's path, or an item of a list
    label: str  # "" for a row without a text, and below `min_confidence`
    confidence: float | None
    runners_up: list[tuple[str, float | None]]  # the other `top_k` - 1 labels and confidences

    def __iter__(self) -> Iterator[Any]:
        return iter((self.input, self.label, self.confidence))


class Coverage(NamedTuple):
    """What a `min_confidence` would do, in percent. None where there is nothing to count."""

    answered: float | None  # of the examples of known classes
    right: float | None  # of all the answers
    unknown_blank: float | None  # of the examples of classes that were never learnt


@dataclass
class Tested:
    accuracy: float  # in percent. A blank is right only for a class that was never learnt
    per_class: dict[str, tuple[float, int]]  # the accuracy and the number of examples
    confusion: Counter[tuple[str, str]]  # how often (true, predicted)
    unknown: list[str]  # labels that the model has never learnt
    calibration_error: float  # the mean gap between confidence and accuracy, in points
    coverage: dict[float, Coverage]


class Predictor(NamedTuple):
    about: About
    confidences: Callable[[list[Any]], np.ndarray]


def as_path(data: Any) -> Path:
    if not isinstance(data, str | Path):
        raise UserError("give the path of a file or folder. For lists, there is beyond.Classifier")
    return Path(data)


def match(
    about: About,
    model: object,
    data: Path,
    encoding: str | None,
    text_columns: Sequence[str] | None,
    label_column: str | None = None,
) -> None:
    """Check that `data` suits the model, and note the columns that it uses."""
    kind = kind_in(data, encoding, about.kind == "texts")
    if kind != about.kind:
        raise UserError(f"{model} is a model of {about.kind}, and {data} holds {kind}")
    if kind == "photos" and (text_columns or label_column):
        flags = "--text-columns and --label-column"
        raise UserError(f"{flags} have no effect on photos such as {data}")
    about.text_columns = list(text_columns or about.text_columns)
    about.label_column = label_column or about.label_column


def describe(about: About, examples: Examples) -> Info:
    unlabelled, *kept = (examples.labels + 1).bincount().tolist()
    estimate = interval = None
    if about.held_out:
        estimate = 100 * about.right / about.held_out
        low, high = binomtest(about.right, about.held_out).proportion_ci(method="wilson")
        interval = (100 * float(low), 100 * float(high))
    classes = [str(name) for name in about.classes]
    return Info(about, classes, kept, unlabelled, about.held_out, estimate, interval)


def info(model: str | Path) -> Info:
    about, examples, _ = read_model(Path(model))
    return describe(about, examples)


def learn(
    data: str | Path | None,
    out: str | Path,
    *,
    load: str | Path | None = None,
    encoder: str | None = None,
    forget: Sequence[str] = (),
    rename: Sequence[Sequence[str]] = (),
    text_columns: Sequence[str] | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    device: str | None = None,
    precision: str = "auto",
) -> Learnt:
    """Write a new model to `out`: the one in `load` if any, and what `data` teaches.

    The classes in `forget` go first. The pairs (old, new) in `rename` also apply to `data`.
    """
    require_unused(Path(out))
    if data is None and not (load and (forget or rename)):
        raise UserError("give photos or a table to learn from, or --load with --forget or --rename")
    if data is None and (text_columns or label_column or encoding):
        raise UserError("the flags for columns and --encoding have no effect without a table")
    if load and encoder:
        raise UserError("--encoder has no effect with --load: a model keeps its first encoder")
    if load and Path(out).resolve().is_relative_to(Path(load).resolve()):
        raise UserError(f"{out} is inside {load}, which is never changed: choose another --out")
    if load:
        model = Classifier.load(load, device=device, precision=precision)
        about = model.about_
    else:
        about = About(kind_in(as_path(data), encoding, bool(text_columns)), "")

    inputs: list[Any] = []
    labels: list[str] = []
    if data is not None:
        match(about, load, as_path(data), encoding, text_columns, label_column)
        needs_labels = not load or bool(label_column)
        inputs, labels = read_labelled(as_path(data), about, encoding, needs_labels)
    if len(inputs) > MAX_INPUTS:
        raise UserError(f"{data} is past the limit of {MAX_INPUTS:,} examples at once")
    old_names, labels = apply_changes(about.classes, labels, forget, rename)
    known = [name for name in old_names.values() if name]
    add_classes([], known, "--rename")
    add_classes(known.copy(), labels, str(data))
    if not known and not any(labels):
        advice = "it needs at least one label, and 'suggest' picks what to label"
        raise UserError(f"{data or load} leaves the model without a class: {advice}")
    if about.kind == "texts" and inputs and not any(labels):
        say(f"{data} has no label under '{about.label_column}'. --label-column names another")

    if not load:
        model = Classifier(encoder, device=device, precision=precision).start(about)
    model.update(inputs, labels, old_names).save(out)
    whole = describe(about, model.examples_)
    for name in sorted({*known, *labels} - {"", *whole.classes}):
        say(f"'{name}' is no class of {out}: all its examples came again with other labels")
    new = sorted(set(whole.classes) - set(known))
    counts = dict(sorted(Counter(filter(None, labels)).items()))
    return Learnt(**vars(whole), new=new, labelled=counts, unlabelled=labels.count(""))


def apply_changes(
    classes: list[Any], labels: list[str], forget: Sequence[str], rename: Sequence[Sequence[str]]
) -> tuple[dict[Any, str | None], list[str]]:
    """What each known class is now called, None if it is forgotten, and the renamed labels."""
    names = {name: readable(str(name)) for name in classes}
    forgotten = {plain(name) for name in forget}
    new_names = {plain(old): plain(new) for old, new in rename}
    for name in sorted(forgotten - {*names.values()}):
        raise UserError(f"--forget {name}: the model has no such class")
    for name in sorted(new_names.keys() - ({*names.values()} - forgotten) - {*labels} - {""}):
        raise UserError(f"--rename {name}: there is no such class")
    if "" in (*new_names, *new_names.values()) or len(new_names) < len(rename):
        raise UserError("--rename takes each old name once, and no blank name")
    changes = {**new_names, **dict.fromkeys(forgotten)}
    renamed = [new_names.get(label, label) for label in labels]
    return {old: changes.get(name, name) for old, name in names.items()}, renamed


def load_predictor(folder: Path, device: str | None, precision: str) -> Predictor:
    """From a model, or from a finished run of Meta-Aug or of one of its baselines."""
    if not (folder / "run.json").exists():
        model = Classifier.load(folder, device=device, precision=precision)
        model.about_.classes = [readable(str(name)) for name in model.about_.classes]
        return Predictor(model.about_, model.confidences)
    run = load_meta_aug_run(folder, exact(device, precision))
    about = About("texts", run.encoder, run.classes, run.text_columns, run.label_column)
    return Predictor(about, lambda texts: run.logits(texts).softmax(dim=1).cpu().numpy())


@torch.no_grad()
def answers(
    predictor: Predictor, inputs: Iterable[Any], min_confidence: float = 0, top_k: int = 1
) -> Iterator[Prediction]:
    kind = predictor.about.kind
    classes = predictor.about.classes
    waiting = iter(progress(inputs, unit="", delay=2, leave=False))
    while batch := list(itertools.islice(waiting, 512 if kind == "texts" else 64)):
        contents = [item.text if isinstance(item, Row) else as_input(item, kind) for item in batch]
        best = torch.from_numpy(predictor.confidences(contents)).topk(top_k)
        rows = zip(batch, contents, best.indices.tolist(), best.values.tolist(), strict=True)
        for item, content, numbers, confidences in rows:
            ranked: list[tuple[str, float | None]] = [
                (classes[number] if confidence >= min_confidence else "", confidence)
                for number, confidence in zip(numbers, confidences, strict=True)
            ]
            if content == "":
                ranked = [("", None)] * top_k
            yield Prediction(item, *ranked[0], ranked[1:])


def require_share(min_confidence: float) -> None:
    if not 0 <= min_confidence <= 1:
        raise UserError(f"--min-confidence must be from 0 to 1, not {min_confidence}")


def predict(
    model: str | Path,
    data: str | Path | Iterable[Any],
    *,
    min_confidence: float = 0,
    top_k: int = 1,
    text_columns: Sequence[str] | None = None,
    encoding: str | None = None,
    device: str | None = None,
    precision: str = "auto",
) -> Iterator[Prediction]:
    """An answer for each photo, row or item of a list, in order and as they are made."""
    require_share(min_confidence)
    predictor = load_predictor(Path(model), device, precision)
    classes = len(predictor.about.classes)
    if not 1 <= top_k <= classes:
        raise UserError(f"--top-k must be from 1 to {classes}, the number of classes in {model}")
    if isinstance(data, str | Path):
        match(predictor.about, model, Path(data), encoding, text_columns)
        data = stream_inputs(Path(data), predictor.about, encoding)
    return answers(predictor, data, min_confidence, top_k)


def percent(flags: np.ndarray) -> float | None:
    return 100 * float(flags.mean()) if len(flags) else None


def calibration_error(confidences: np.ndarray, right: np.ndarray) -> float:
    """The mean gap between confidence and accuracy over ten bins of confidence, in points."""
    gaps, _ = np.histogram(confidences, 10, (0, 1), weights=confidences - right)
    return 100 * float(np.abs(gaps).sum() / len(right))


def test(
    model: str | Path,
    data: str | Path,
    *,
    min_confidence: float = 0,
    text_columns: Sequence[str] | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    device: str | None = None,
    precision: str = "auto",
) -> Tested:
    """Score a model on labelled photos or texts. Those without a label are passed over."""
    require_share(min_confidence)
    predictor = load_predictor(Path(model), device, precision)
    match(predictor.about, model, as_path(data), encoding, text_columns, label_column)
    inputs, labels = read_labelled(Path(data), predictor.about, encoding)
    if not any(labels):
        raise UserError(f"{data} has no label to test on")
    add_classes(list(predictor.about.classes), labels, data)  # refuses another spelling of one
    predictions = list(answers(predictor, itertools.compress(inputs, labels)))
    truth = np.array([label for label in labels if label], dtype=object)
    guesses = np.array([prediction.label for prediction in predictions], dtype=object)
    confidences = np.array([prediction.confidence for prediction in predictions])
    unknown = set(truth) - set(predictor.about.classes)
    known = np.array([label not in unknown for label in truth])

    coverage = {}
    for least in sorted({*THRESHOLDS, min_confidence}):
        answered = confidences >= least
        right = percent((guesses == truth)[answered])
        coverage[least] = Coverage(percent(answered[known]), right, percent(~answered[~known]))
    given = np.where(confidences >= min_confidence, guesses, "")
    hits = Counter(truth[given == np.where(known, truth, "")])
    counts = sorted(Counter(truth).items())
    return Tested(
        accuracy=100 * hits.total() / len(truth),
        per_class={name: (100 * hits[name] / count, count) for name, count in counts},
        confusion=Counter(zip(truth, given, strict=True)),
        unknown=sorted(unknown),
        calibration_error=calibration_error(confidences, guesses == truth),
        coverage=coverage,
    )


test.__test__ = False  # type: ignore[attr-defined]  # or pytest would collect it from users' tests


def suggest(
    model: str | Path | None,
    data: str | Path,
    *,
    count: int = 20,
    encoder: str | None = None,
    text_columns: Sequence[str] | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    device: str | None = None,
    precision: str = "auto",
) -> tuple[About, list[tuple[Any, str]]]:
    """The rows or photos to label next, each with its reason. Labelled rows are left out."""
    path = as_path(data)
    if model and encoder:
        raise UserError("--encoder has no effect with a model, which keeps its first encoder")
    if model:
        learner = Classifier.load(model, device=device, precision=precision)
    else:
        about = About(kind_in(path, encoding, bool(text_columns)), "")
        learner = Classifier(encoder, device=device, precision=precision).start(about)
    match(learner.about_, model, path, encoding, text_columns, label_column)

    labelled = learner.examples_.take(learner.examples_.labels >= 0)
    done = set(labelled.keys.tolist())
    heap = {}
    for item in stream_inputs(path, learner.about_, encoding):
        content = item.text if isinstance(item, Row) else item
        if isinstance(item, Row) and item.label:
            done.add(key_of(content))
        elif content:
            heap[key_of(content)] = (item, content)
    keys = sorted(heap.keys() - done)[:MAX_UNLABELLED]
    if not keys:
        raise UserError(f"{data} holds nothing that still needs a label")
    vectors = encode(learner.features_, [heap[key][1] for key in keys])
    confidences = learner.scorer_.confidences(vectors) if model else vectors[:, :0]
    known = labelled.vectors.float().view(-1, vectors.shape[1])
    chosen = choose(vectors, confidences, known, count)
    return learner.about_, [(heap[keys[row]][0], reason) for row, reason in chosen]
