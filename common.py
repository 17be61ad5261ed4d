"""What both papers' scripts share: data loading, augmentation and metrics."""

import functools
import math
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor
lazy from nlpaug.augmenter import word
lazy from sklearn.metrics import normalized_mutual_info_score
lazy from sklearn.metrics.cluster import contingency_matrix

import harness
from harness import UserError, to_device
from harness.files import digest

# Images: loading


@dataclass
class Images:
    pixels: Tensor  # (N, C, H, W) bytes
    labels: np.ndarray  # (N,) classes counted from 0, or -1 for an image that has none

    def classes(self) -> list[np.ndarray]:
        """The rows of each class."""
        return groups(self.labels)


@dataclass
class Splits:
    """Meta-training, meta-validation and meta-test images. No class is in two of them."""

    train: Images
    validation: Images
    test: Images
    about: dict[str, Any]  # for the run's record: which copy of the data, and how much of it


def groups(labels: np.ndarray) -> list[np.ndarray]:
    """The rows that have each label, in the labels' order. Rows labelled -1 are left out."""
    order = np.argsort(labels, kind="stable")
    order = order[labels[order] >= 0]
    _, starts = np.unique(labels[order], return_index=True)
    return np.split(order, starts)[1:]  # the piece before the first start is empty


def load_images(dataset: str, *, grey: bool, data_dir: Path, cache_dir: Path) -> Splits:
    """A named dataset or a folder, as 28x28 grey or 84x84 colour, split by class into three."""
    found = harness.read_image_set(dataset, grey, data_dir, cache_dir)
    train, validation, test = (
        Images(found.pixels[rows], found.labels[rows]) for rows in found.splits
    )
    return Splits(train, validation, test, found.about)


# Images: augmentation. Each takes a batch (N, C, H, W) in 0..1, and treats every image differently.


def augmented_sets(images: Tensor, rng: Generator) -> Tensor:
    """Eq. 8 of the FUSION paper, with the three candidates of its appendix H: (3, N, C, H, W)."""
    return torch.stack([flip(images, rng), jitter(images, rng), crop_and_rotate(images, rng)])


def flip(images: Tensor, rng: Generator) -> Tensor:
    """Upside down half of the time, and mirrored half of the time."""
    vertical, horizontal = to_device(rng.random((2, len(images), 1, 1, 1)) < 0.5, images.device)
    images = torch.where(vertical, images.flip(2), images)
    return torch.where(horizontal, images.flip(3), images)


def jitter(images: Tensor, rng: Generator, most: float = 0.2) -> Tensor:
    """Each half of the time: brightness, contrast and saturation by 20% at `most`, hue by 2%."""

    def half_of_the_time(low: float, high: float, otherwise: float) -> Tensor:
        chosen = rng.random(len(images)) < 0.5
        values = np.where(chosen, rng.uniform(low, high, len(images)), otherwise)
        return to_device(values.astype(np.float32), images.device).view(-1, 1, 1, 1)

    brightness = half_of_the_time(1 - most, 1 + most, otherwise=1)
    contrast = half_of_the_time(1 - most, 1 + most, otherwise=1)
    saturation = half_of_the_time(1 - most, 1 + most, otherwise=1)
    hue = half_of_the_time(-most / 10, most / 10, otherwise=0) * (2 * math.pi)

    images = (images * brightness).clamp(0, 1)
    mean = luminance(images).mean((1, 2, 3), keepdim=True)
    images = torch.lerp(mean, images, contrast).clamp(0, 1)  # mean + contrast * (images - mean)
    if images.shape[1] == 1:
        return images
    images = torch.lerp(luminance(images), images, saturation).clamp(0, 1)
    # A change of hue is a rotation of each colour about the grey axis (Rodrigues' formula).
    along = torch.lerp(images.mean(1, keepdim=True), images, hue.cos())
    across = (images.roll(1, dims=1) - images.roll(-1, dims=1)) / math.sqrt(3)
    return (along + hue.sin() * across).clamp(0, 1)


def luminance(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def crop_and_rotate(images: Tensor, rng: Generator) -> Tensor:
    """Each half of the time: a crop to 75-90%; a rotation by 5 degrees and a 5% shift at most."""
    count = len(images)
    cropped = rng.random(count) < 0.5
    side = np.where(cropped, rng.choice([0.75, 0.8, 0.85, 0.9], count), 1)
    turned = rng.random(count) < 0.5
    angle = turned * np.radians(rng.uniform(-5, 5, count))
    centre = (1 - side) * rng.uniform(-1, 1, (2, count))
    x, y = centre + turned * rng.uniform(-0.1, 0.1, (2, count))  # an image is 2 wide
    cos = side * np.cos(angle)
    sin = side * np.sin(angle)
    return resample(images, np.array([[cos, -sin, x], [sin, cos, y]]))


def random_crop(images: Tensor, rng: Generator) -> Tensor:
    """DeepCluster's augmentation: a crop to 40-100% of each side, mirrored half of the time."""
    side = rng.uniform(0.4, 1, len(images))
    x, y = (1 - side) * rng.uniform(-1, 1, (2, len(images)))
    mirror = rng.choice([-1, 1], len(images))
    zero = np.zeros(len(images))
    return resample(images, np.array([[mirror * side, zero, x], [zero, side, y]]))


def recolour(images: Tensor, rng: Generator) -> Tensor:
    """A strong jitter, and a fifth turn grey, or two crops of a photo would match by colour."""
    images = jitter(images, rng, most=0.6)
    grey = to_device(rng.random((len(images), 1, 1, 1)) < 0.2, images.device)
    return torch.where(grey, luminance(images), images)


def warp(images: Tensor, rng: Generator, *, gentle: bool) -> Tensor:
    """Characters as another hand would write them: tilted, stretched, shifted and bent.

    `gentle` gives each a random part of its warp. Photos are cropped and recoloured instead.
    """
    count, channels, side, _ = images.shape
    if channels == 3:
        return recolour(random_crop(images, rng), rng)
    angle = rng.uniform(-0.3, 0.3, count)
    tilt = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    stretch = np.eye(2) + rng.uniform(-0.25, 0.25, (count, 2, 2))
    shift = rng.uniform(-0.2, 0.2, (count, 2, 1))
    affine = np.concatenate([tilt.transpose(2, 0, 1) @ stretch, shift], axis=2)  # (N, 2, 3)
    # A smooth displacement, interpolated from a random 4x4 grid
    bends = to_device(0.08 * rng.standard_normal((count, 2, 4, 4), np.float32), images.device)
    bends = F.interpolate(bends, side, mode="bilinear", align_corners=True).flatten(2)
    centres = pixel_centres(side, side, images.device)
    positions = to_device(affine.astype(np.float32), images.device) @ centres + bends
    if gentle:
        strength = to_device(rng.random((count, 1, 1), np.float32), images.device)
        positions = torch.lerp(centres[:2], positions, strength)
    return read_at(images, positions, "border")


def resample(images: Tensor, affine: np.ndarray, outside: str = "border") -> Tensor:
    """Read each image through its own map (2, 3, N) from output positions to input positions."""
    maps = to_device(affine.astype(np.float32).transpose(2, 0, 1), images.device)
    return read_at(images, maps @ pixel_centres(*images.shape[2:], images.device), outside)


def read_at(images: Tensor, positions: Tensor, outside: str) -> Tensor:
    """New images, whose pixels are read at `positions` (N, 2, H * W). Those run from -1 to 1."""
    grid = positions.mT.unflatten(1, images.shape[2:])
    return F.grid_sample(images, grid, padding_mode=outside, align_corners=False)


@functools.cache
def pixel_centres(height: int, width: int, device: torch.device) -> Tensor:
    """A column (x, y, 1) for each pixel."""
    identity = torch.eye(2, 3, device=device)[None]
    grid = F.affine_grid(identity, [1, 1, height, width], align_corners=False)
    return F.pad(grid.view(-1, 2), (0, 1), value=1).T.contiguous()


# Texts: loading

Examples = list[tuple[str, int]]  # texts, each with its class
Classify = Callable[[Sequence[str]], Tensor]  # from texts alone to a score for each class


@dataclass
class TextTask:
    """All that a learner may see of one task."""

    name: str
    labelled: Examples
    unlabelled: list[str]


@dataclass
class Stream:
    """Tasks in the order in which they are learnt. A class has one number in all of them."""

    tasks: list[TextTask]
    tests: dict[str, Examples]
    classes: list[str]
    truth: dict[str, int]  # the hidden labels, for the log alone
    about: dict[str, Any]  # for the run's record: which copy of the data, and how much of it

    def tests_after(self, task: int) -> dict[str, Examples]:
        """If each task has a test set, those of the tasks so far. Otherwise all of them."""
        if len(self.tests) != len(self.tasks):
            return self.tests
        return dict(list(self.tests.items())[: task + 1])


def load_stream(settings: harness.TextSettings) -> Stream:
    """The paper's datasets or the built-in ones with most labels hidden, or a user's files."""
    found = harness.read_text_sets(settings)
    tasks = []
    truth: dict[str, int] = {}
    for name, rows in found.train:
        if settings.tasks:  # a user's file, in which a blank label is read as -1
            labelled = [(text, label) for text, label in rows if label >= 0]
            tasks.append(TextTask(name, labelled, [text for text, label in rows if label < 0]))
        else:
            task = hide_labels(name, rows, settings.labels, settings.train_size, settings.seed)
            tasks.append(task)
            truth.update(rows)
    about = {
        "copy": found.copy,
        "labelled": [len(task.labelled) for task in tasks],
        "unlabelled": [len(task.unlabelled) for task in tasks],
        "test": [len(rows) for rows in found.tests.values()],
        "digest": digest(tasks, found.tests, found.classes),
    }
    return Stream(tasks, found.tests, found.classes, truth, about)


def hide_labels(name: str, rows: Examples, labels: int | None, size: int, seed: int) -> TextTask:
    """A task of `size` random rows, of which `labels` a class keep their label (None: all do)."""
    rows = random.Random(f"{seed} {name}").sample(rows, len(rows))
    if labels is None:
        return TextTask(name, rows[:size], [])
    classes = groups(np.array([label for _, label in rows]))
    kept = {row for members in classes for row in members[:labels]}
    if len(kept) > size:
        raise UserError(f"{name}: its {len(kept)} labelled texts do not fit in --train-size {size}")
    labelled = [rows[row] for row in sorted(kept)]
    unlabelled = [text for row, (text, _) in enumerate(rows) if row not in kept]
    return TextTask(name, labelled, unlabelled[: size - len(labelled)])


def split_shared_classes(stream: Stream) -> Stream:
    """A class that an earlier task had gets a new number in each later one, under the same name.

    The tests keep the first number, to which `merging_classes` brings the answers back.
    """
    classes = list(stream.classes)
    truth = dict(stream.truth)
    tasks = []
    seen: set[int] = set()
    for task in stream.tasks:
        number = {label: label for _, label in task.labelled}
        for label in sorted(seen & number.keys()):
            number[label] = len(classes)
            classes.append(classes[label])
        seen |= number.keys()
        labelled = [(text, number[label]) for text, label in task.labelled]
        tasks.append(TextTask(task.name, labelled, task.unlabelled))
        for text in stream.truth.keys() & {*task.unlabelled, *dict(labelled)}:
            truth[text] = number.get(stream.truth[text], stream.truth[text])
    return Stream(tasks, stream.tests, classes, truth, stream.about)


def merging_classes(classify: Classify, classes: list[str]) -> Classify:
    """`classify` with one score for each name in `classes`: the highest under that name."""
    names = list(dict.fromkeys(classes))

    def merged(texts: Sequence[str]) -> Tensor:
        scores = classify(texts)
        for extra in range(len(names), len(classes)):
            first = names.index(classes[extra])
            scores[:, first] = scores[:, first].maximum(scores[:, extra])
        return scores[:, : len(names)]

    return merged


# Texts: augmentation (section 4.3 of the Meta-Aug paper)


def augment_texts(
    texts: list[str], strength: str, step: int, *, edits: dict[str, Any], words: int, seed: int
) -> list[str]:
    """Each text after the `edits` of this strength, which fall differently at every step.

    A text is first cut to as many `words` as the encoder reads tokens, so that few edits are lost.
    """
    short = [" ".join(text.split(maxsplit=words)[:words]) for text in texts]
    return [augment_text(text, edits[strength], (step, seed, strength)) for text in short]


def augment_text(text: str, edits: tuple[str, ...], seed: object) -> str:
    """Apply "synonym", "swap" or "delete" in turn. The result depends on the arguments alone."""
    if len(text.split()) < 2:
        return text
    editors = [text_editor(edit) for edit in edits]
    state = random.getstate()  # nlpaug draws from the global generator, which we put back
    random.seed(f"{seed} {text}")
    for editor in editors:
        text = "".join(editor(text)) or text  # it returns a list of one text, or of none
    random.setstate(state)
    return text


@functools.cache
def text_editor(edit: str) -> Callable[[str], list[str]]:
    """nlpaug's augmenter at its defaults: it edits 30% of the words, and 10 at most."""
    # nlpaug's tokeniser turns "don't" into "don ' t", and cuts Hindi words at their vowel signs.
    options = {"tokenizer": split_words, "reverse_tokenizer": join_words}
    if edit != "synonym":
        return word.RandomWordAug(action=edit, **options).augment
    harness.require_wordnet()
    editor = word.SynonymAug(aug_src="wordnet", **options)
    # The memory's texts come again at every step, so their tags and synonyms are looked up once.
    tag = functools.lru_cache(1024)(editor.model.pos_tag)
    editor.model.pos_tag = lambda words: tag(tuple(words))  # a list cannot be a cache's key
    editor.model.predict = functools.lru_cache(100_000)(editor.model.predict)
    return editor.augment


def split_words(text: str) -> list[str]:
    """Split at spaces, and before the punctuation that ends a word."""
    return re.findall(r"\S*[^\s.,;:!?]|[.,;:!?]+", text)


def join_words(words: list[str]) -> str:
    """Join with spaces, but put none before punctuation."""
    return re.sub(r" (?=[.,;:!?]+( |$))", "", " ".join(words))


# Labelling without training


def nearest_mean(examples: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """Scores (Q, classes) that are highest for the class whose mean is nearest to each query.

    Nearest is by cosine. By distance, a class with more examples would have a shorter mean, and
    would attract the others' queries.
    """
    members = F.one_hot(labels).to(examples)  # (N, classes)
    directions = F.normalize(members.T @ examples)  # (classes, D)
    return (queries @ directions.T).masked_fill(members.sum(dim=0) == 0, -torch.inf)


def sinkhorn(scores: Tensor, iterations: int) -> Tensor:
    """Give each class an equal share of the examples: log-probabilities (N, K) from scores (N, K).

    Columns and rows of `exp(scores)` are rescaled in turn, so that each row sums to 1 and each
    column nearly to N / K.
    """
    for _ in range(iterations):
        scores = scores.log_softmax(dim=0).log_softmax(dim=1)
    return scores


# Metrics


def macro_accuracy(predicted: Sequence[int], labels: Sequence[int]) -> float:
    """A task's accuracy in percent, each class counting equally. Meta-Aug's Eq. 12 is its mean."""
    right = np.array(predicted) == np.array(labels)
    return 100 * float(np.mean([right[rows].mean() for rows in groups(np.array(labels))]))


def forgetting(single: dict[str, float], continual: dict[str, float]) -> float:
    """F, Eq. 13: what the tasks lose in all by not being learnt alone. Table 3 has the mean."""
    return sum(single[task] - accuracy for task, accuracy in continual.items())


def accuracy(scores: Tensor, labels: Tensor) -> float:
    """The percentage of rows of `scores` (N, classes) whose highest entry is at their label."""
    right = scores.argmax(dim=1) == labels
    return 100 * right.double().mean().item()


def cluster_quality(clusters: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Purity and normalised mutual information, in percent, over the images that have a label."""
    labelled = labels >= 0
    if len(np.unique(labels[labelled])) < 2:
        return {}
    counts = contingency_matrix(labels[labelled], clusters[labelled], sparse=True)
    purity = counts.max(axis=0).sum() / labelled.sum()  # the share in its cluster's commonest class
    nmi = normalized_mutual_info_score(labels[labelled], clusters[labelled])
    return {"purity": round(100 * float(purity), 2), "nmi": round(100 * float(nmi), 2)}
