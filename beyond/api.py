"""`learn`, `predict` and `test`, as plain functions. Bad input raises `UserError`, with nothing written."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from beyond import classifier
from beyond.features import DEFAULTS, load_features
from beyond.models import About, Predictor, load_predictor, read_model, write_model
from harness.class_splits import PARTS
from harness.device import Compute, choose_compute
from harness.image_files import SUFFIXES, list_images, stream_images
from harness.messages import UserError, progress
from harness.text_files import Row, add_classes, plain, read_rows, read_texts

MAX_CLASSES, MAX_EXAMPLES = 5_000, 1_000_000  # the examples of one call of `learn`


@dataclass
class Learnt:
    classes: list[str]
    new: list[str]  # the classes that this call added
    labelled: dict[str, int]  # how many examples each label had in this call's data
    unlabelled: int
    held_out: int  # how many examples the estimate rests on
    estimate: float | None  # leave-one-out accuracy in percent


class Prediction(NamedTuple):
    input: Row | Path
    label: str  # "" for a row without a text, and below `min_confidence`
    confidence: float | None


@dataclass
class Tested:
    accuracy: float  # in percent, over all the examples
    per_class: dict[str, tuple[float, int]]  # the accuracy and the number of examples
    confusion: Counter[tuple[str, str]]  # how often (true, predicted)
    unknown: list[str]  # labels that the model has never learnt, which count as wrong
    calibration_error: float  # the mean gap between confidence and accuracy, in ten bins, in points


def kind_of(data: Path) -> str:
    if not data.exists():
        raise UserError(f"{data} does not exist")
    return "photos" if data.is_dir() or data.suffix.lower() in SUFFIXES else "texts"


def match(about: About, model: Path, data: Path, text_columns: Sequence[str] | None, label_column: str | None) -> None:
    """Check that `data` suits the model, and note the columns that it uses."""
    if kind_of(data) != about.kind:
        raise UserError(f"{model} is a model of {about.kind}, and {data} holds {kind_of(data)}")
    if about.kind == "photos" and (text_columns or label_column):
        raise UserError(f"--text-columns and --label-column have no effect on photos such as {data}")
    about.text_columns, about.label_column = (
        list(text_columns or about.text_columns),
        label_column or about.label_column,
    )


def read_labelled(data: Path, about: About) -> tuple[Sequence[Any], list[str]]:
    """The texts of a CSV file, or the photos of a folder, with their labels."""
    if about.kind == "texts":
        return read_texts(data, about.text_columns, about.label_column)
    paths = list_images(data)
    if loose := [path for path in paths if path.parent == data]:
        raise UserError(f"{loose[0]} is in no class's folder. {data} should hold a folder for each class")
    labels = [plain(path.relative_to(data).parts[0]) for path in paths]
    if {label.lower() for label in labels} <= set(PARTS) and paths[0].parent.parent != data:
        raise UserError(f"{data} holds splits, not classes: give one of them, such as {data / labels[0]}")
    return paths, labels


def batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(progress(items, unit="", delay=2, leave=False))
    while batch := list(itertools.islice(iterator, size)):
        yield batch


def exact(device: str | None, precision: str) -> Compute:
    """fp32 unless bf16 is asked for, whose rounding would make an answer depend on the rest of its batch."""
    return choose_compute(device, "fp32" if precision == "auto" else precision)


@torch.no_grad()
def learn(
    data: str | Path | None,
    out: str | Path,
    *,
    load: str | Path | None = None,
    encoder: str | None = None,
    forget: Sequence[str] = (),
    text_columns: Sequence[str] | None = None,
    label_column: str | None = None,
    device: str | None = None,
    precision: str = "auto",
) -> Learnt:
    """Write a new model to `out`: the one in `load` if any, less the classes in `forget`, plus what `data` teaches."""
    out, path, tensors = Path(out), Path(data or ""), None
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} already exists, and is never overwritten: choose another --out")
    if load:
        if encoder:
            raise UserError("--encoder has no effect with --load: a model keeps the encoder that it began with")
        if out.resolve().is_relative_to(Path(load).resolve()):
            raise UserError(f"{out} is inside {load}, which is never changed: choose another --out")
        about, tensors = read_model(Path(load))
    elif data:
        about = About(kind_of(path), encoder or DEFAULTS[kind_of(path)], [], ["text"], "label")
    if not data and not (load and forget):
        raise UserError("give a folder of photos or a CSV file to learn from, or --load with --forget")
    for name in dict.fromkeys(map(plain, forget)):
        if tensors is None or name not in about.classes:
            raise UserError(f"--forget {name}: {load or 'a new model'} has no such class")
        tensors = classifier.forget(tensors, about.classes.index(name))
        about.classes.remove(name)

    old, inputs, labels = len(about.classes), list[Any](), list[str]()
    if data:
        match(about, Path(load or out), path, text_columns, label_column)
        inputs, labels = map(list, read_labelled(path, about))
        add_classes(about.classes, labels, path)
    if not about.classes:
        raise UserError(f"{data or load} leaves the model without a class: the first file needs at least one label")
    if len(about.classes) > MAX_CLASSES or len(inputs) > MAX_EXAMPLES:
        raise UserError(f"{data} is past the limit of {MAX_CLASSES:,} classes, or of {MAX_EXAMPLES:,} examples at once")

    source = str(Path(load, "encoder")) if load else about.encoder
    features, right = load_features(about.kind, source, exact(device, precision)), torch.zeros(0)
    if inputs:
        vectors = torch.cat([features(batch).cpu() for batch in batches(inputs, features.batch)])
        numbers = {name: number for number, name in enumerate(about.classes)}
        start = tensors or classifier.empty(vectors.shape[1], texts=about.kind == "texts")
        known = torch.tensor([numbers.get(label, -1) for label in labels])
        tensors, right = classifier.learn(start, vectors, known, len(numbers))
    assert tensors
    write_model(out, about, tensors, features)
    estimate = 100 * right.double().mean().item() if len(right) else None
    counts = dict(sorted(Counter(filter(None, labels)).items()))
    return Learnt(about.classes, about.classes[old:], counts, labels.count(""), len(right), estimate)


@torch.no_grad()
def answers(
    predictor: Predictor, inputs: Iterable[Row | Path | str], min_confidence: float = 0
) -> Iterator[Prediction]:
    for batch in batches(inputs, predictor.batch):
        contents = [item.text if isinstance(item, Row) else item for item in batch]
        confidences, numbers = predictor.probabilities(contents).max(dim=1)
        for item, content, confidence, number in zip(
            batch, contents, confidences.tolist(), numbers.tolist(), strict=True
        ):
            label = predictor.about.classes[number] if confidence >= min_confidence else ""
            yield Prediction(item, label, confidence) if content else Prediction(item, "", None)


def predict(
    model: str | Path,
    data: str | Path,
    *,
    min_confidence: float = 0,
    text_columns: Sequence[str] | None = None,
    device: str | None = None,
    precision: str = "auto",
) -> Iterator[Prediction]:
    """An answer for each photo of a folder, or for each row of a CSV file, in order and as they are made."""
    data, predictor = Path(data), load_predictor(Path(model), exact(device, precision))
    match(predictor.about, Path(model), data, text_columns, None)
    if predictor.about.kind == "photos":
        return answers(predictor, stream_images(data) if data.is_dir() else [data], min_confidence)
    if data.is_file():  # read it through once, so that a fault near its end is found before the first answer
        sum(1 for _ in read_rows(data, predictor.about.text_columns, None))
    return answers(predictor, read_rows(data, predictor.about.text_columns, None), min_confidence)


def test(
    model: str | Path,
    data: str | Path,
    *,
    text_columns: Sequence[str] | None = None,
    label_column: str | None = None,
    device: str | None = None,
    precision: str = "auto",
) -> Tested:
    """Score a model on labelled photos or texts. Rows without a label are passed over."""
    data, predictor = Path(data), load_predictor(Path(model), exact(device, precision))
    match(predictor.about, Path(model), data, text_columns, label_column)
    examples = [(item, label) for item, label in zip(*read_labelled(data, predictor.about), strict=True) if label]
    if not examples:
        raise UserError(f"{data} has no label to test on")
    inputs, labels = zip(*examples, strict=True)
    add_classes(list(predictor.about.classes), labels, data)  # refuses another spelling of a known class
    _, given, confidences = zip(*answers(predictor, inputs), strict=True)
    pairs = list(zip(labels, given, strict=True))
    confusion = Counter(pairs)
    counts: dict[str, int] = dict(sorted(Counter(labels).items()))
    return Tested(
        accuracy=100 * sum(confusion[label, label] for label in counts) / len(labels),
        per_class={label: (100 * confusion[label, label] / count, count) for label, count in counts.items()},
        confusion=confusion,
        unknown=sorted(set(counts) - set(predictor.about.classes)),
        calibration_error=100 * classifier.calibration_error(confidences, [true == answer for true, answer in pairs]),
    )


test.__test__ = False  # type: ignore[attr-defined]  # so that pytest does not collect it from a user's tests
