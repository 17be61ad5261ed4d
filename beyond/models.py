"""A model's folder. It is written once, whole, and needs nothing outside itself.

model.json      the format, the kind of input, the encoder's name, the classes and the CSV columns
classifier.pt   the tensors of classifier.py
encoder/        a copy of the encoder
"""

import shutil
import uuid
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

import meta_aug
from beyond import classifier
from beyond.features import Features, load_features
from harness.device import Compute
from harness.encoder import Encoder
from harness.files import read_json, read_tensors, write_json, write_tensors
from harness.messages import UserError
from harness.runs import read_result

FORMAT = 1


@dataclass
class About:
    kind: str  # "photos" or "texts"
    encoder: str
    classes: list[str]
    text_columns: list[str]
    label_column: str


def read_model(folder: Path) -> tuple[About, classifier.Classifier]:
    path = folder / "model.json"
    if not path.exists():
        raise UserError(f"{folder} is not a model made by 'beyond learn'")
    record = read_json(path)
    try:
        if (version := record.pop("format")) > FORMAT:
            raise UserError(f"{path} has format {version}, and this version reads up to {FORMAT}: upgrade")
        about, tensors = About(**record), classifier.Classifier(**read_tensors(folder / "classifier.pt"))
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder} is damaged: it lacks a part of the model") from error
    if len(about.classes) != len(tensors.counts):
        raise UserError(
            f"{path} is damaged: it names {len(about.classes)} classes, and there are {len(tensors.counts)}"
        )
    return about, tensors


def write_model(folder: Path, about: About, tensors: classifier.Classifier, features: Features) -> None:
    partial = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        write_json(partial / "model.json", {"format": FORMAT, **vars(about)})
        write_tensors(partial / "classifier.pt", tensors._asdict())
        features.save(partial / "encoder")
        if folder.exists():
            folder.rmdir()  # fails unless it is empty
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@dataclass
class Predictor:
    about: About
    probabilities: Callable[[Sequence[Any]], Tensor]  # of each class, for paths or texts
    batch: int


def load_predictor(folder: Path, compute: Compute) -> Predictor:
    """From a model, or from a finished run of Meta-Aug or of one of its baselines."""
    if (folder / "run.json").exists():
        return meta_aug_predictor(folder, compute)
    about, tensors = read_model(folder)
    features = load_features(about.kind, str(folder / "encoder"), compute)
    probabilities = classifier.probabilities(tensors)
    return Predictor(about, lambda inputs: probabilities(features(inputs).cpu()), features.batch)


def meta_aug_predictor(folder: Path, compute: Compute) -> Predictor:
    config = Namespace(**read_result(folder, ("meta-aug", "pscl", "ss-mtl", "fscl"))["config"])
    if vars(config).get("no_model"):
        raise UserError(f"{folder} was run with --no-model, so it holds no weights to predict with")
    checkpoint = read_tensors(folder / "checkpoint.pt")
    model = meta_aug.Model(Encoder(str(folder / "encoder"), config.max_tokens, compute), len(checkpoint["classes"]))
    model.load_state_dict(checkpoint["model"] | model.encoder.state_dict(prefix="encoder."))
    model.memory = checkpoint["memory"]
    classify = meta_aug.classifier(model.to(compute.device), config)
    about = About("texts", config.encoder, checkpoint["classes"], config.text_columns, config.label_column)
    return Predictor(about, lambda texts: classify(texts).softmax(dim=1), 512)
