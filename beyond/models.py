"""A model's folder. It is written once, whole, and needs nothing outside itself.

model.json      `About`, and the format
classifier.pt   the fitted `Scorer`, and the `Examples` that it is fitted to
encoder/        the encoder, as hard links to the loaded model's files where the disk allows
"""

import os
import shutil
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor

from beyond.classifier import Scorer
from beyond.examples import Examples
from beyond.features import Features
from harness.encoder import quietly
from harness.files import read_json, read_tensors, write_json, write_tensors
from harness.messages import UserError, first_line

FORMAT = 2


@dataclass
class About:
    kind: str  # "photos" or "texts"
    encoder: str
    classes: list[Any] = field(default_factory=list)  # sorted
    text_columns: list[str] = field(default_factory=lambda: ["text"])
    label_column: str = "label"
    held_out: int = 0  # how many answers the estimate of accuracy rests on
    right: int = 0  # of those
    format_1_vectors: bool = False  # a model that began in format 1 keeps that format's pooling


class MeanScorer(NamedTuple):
    """Format 1's classifier: the cosine to each class's mean, for texts centred and whitened."""

    whitening: Tensor  # (D, D)
    centre: Tensor  # (D,)
    weights: Tensor  # (D, K)

    def confidences(self, vectors: Tensor) -> Tensor:
        points = F.normalize(vectors.double() @ self.whitening - self.centre)
        return (points @ self.weights).softmax(dim=1).float()


def mean_scorer(
    means: Tensor, counts: Tensor, moments: Tensor | None, losses: Tensor
) -> MeanScorer:
    size = means.shape[1]
    whitening = torch.eye(size).double()
    centre = means.new_zeros(size)
    if moments is not None:  # the sum of x x^T over all texts, where x is a vector and then a 1
        total = moments[-1, -1]
        mean = moments[-1, :-1] / total
        variances, axes = torch.linalg.eigh(moments[:-1, :-1] / total - mean.outer(mean))
        whitening = axes / (variances + variances.mean() * (5 + size / total) + 1e-9).sqrt()
        centre = means.mean(dim=0) @ whitening
    sharpness = torch.logspace(0, 2.5, 51)[losses.argmin()]
    directions = F.normalize(means @ whitening - centre)
    return MeanScorer(whitening, centre, sharpness * directions.T * (1 + 1 / counts).sqrt())


def stand_ins(means: Tensor, counts: Tensor) -> Examples:
    """Format 1 kept no example. Up to ten random vectors with a class's mean take their place."""
    generator = torch.Generator().manual_seed(0)
    sizes = counts.round().clamp(1, 10).long()
    vectors = []
    for mean, size in zip(means.float(), sizes.tolist(), strict=True):
        noise = torch.randn(size, len(mean), generator=generator)
        spread = (1 - mean.square().sum()).clamp(min=0).sqrt()  # of unit vectors with this mean
        vectors.append(F.normalize(mean + spread * F.normalize(noise - noise.mean(dim=0))))
    labels = torch.repeat_interleave(sizes)
    keys = torch.arange(-len(labels), 0)  # no input has a key below 0
    return Examples(keys, labels, torch.cat(vectors).half(), keys > 0)


def read_format_1(record: dict[str, Any], tensors: Any) -> tuple[About, Examples, MeanScorer]:
    about = About(**record, format_1_vectors=True)
    order = sorted(range(len(tensors["counts"])), key=record["classes"].__getitem__)
    about.classes = sorted(about.classes)
    counts = tensors["counts"][order]
    means = tensors["sums"][order] / counts[:, None]
    scorer = mean_scorer(means, counts, tensors["moments"], tensors["losses"])
    return about, stand_ins(means, counts), scorer


def read_model(folder: Path) -> tuple[About, Examples, Scorer | MeanScorer]:
    path = folder / "model.json"
    if not path.exists():
        raise UserError(f"{folder} is not a model made by 'beyond learn'")
    record = read_json(path)
    scorer: Scorer | MeanScorer
    try:
        version = record.pop("format")
        if version > FORMAT:
            raise UserError(f"{path} has format {version}, and this code reads {FORMAT}: upgrade")
        tensors = read_tensors(folder / "classifier.pt")
        if version == 1:
            about, examples, scorer = read_format_1(record, tensors)
        else:
            about = About(**record)
            examples = Examples(**tensors["examples"])
            scorer = Scorer(**tensors["scorer"])
    except (KeyError, IndexError, TypeError) as error:
        raise UserError(f"{folder} is damaged: it lacks a part of the model") from error
    if len(about.classes) != examples.labels.max() + 1:
        raise UserError(f"{path} is damaged: its classes are not those of classifier.pt")
    return about, examples, scorer


def require_unused(folder: Path) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists, and is never overwritten: choose another --out")


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another disk, another owner, or a file system without links
        shutil.copyfile(source, target)


def write_model(
    folder: Path, about: About, examples: Examples, scorer: Scorer, encoder: Features | Path
) -> None:
    """`encoder` may be the folder in which an earlier model has it."""
    require_unused(folder)
    home = folder if folder.exists() else folder.parent
    partial = home / f".{uuid.uuid4().hex[:8]}.partial"
    try:
        write_json(partial / "model.json", {"format": FORMAT, **vars(about)})
        tensors = {"examples": examples._asdict(), "scorer": scorer._asdict()}
        write_tensors(partial / "classifier.pt", tensors)
        if isinstance(encoder, Path):
            shutil.copytree(encoder, partial / "encoder", copy_function=link_or_copy)
        else:
            with quietly():
                encoder.save(partial / "encoder")
            for weights in partial.rglob("*.safetensors"):  # written for their owner alone
                shutil.copymode(partial / "model.json", weights)
        if home == folder:  # it may be the working directory, which must not be replaced
            for name in ("encoder", "classifier.pt", "model.json"):
                (partial / name).rename(folder / name)
        else:
            partial.rename(folder)
    except (OSError, SafetensorError) as error:
        raise OSError(f"cannot write the model {folder}: {first_line(error)}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
