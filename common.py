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

import harness
from harness import UserError, say, text_sets, to_device
from harness.files import digest
from harness.text_files import add_classes, describe_labels, read_texts
from harness.wordnet import require_wordnet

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
    return np.split(order, starts)[1:]


def load_images(dataset: str, *, grey: bool, data_dir: Path, cache_dir: Path) -> Splits:
    """A named dataset or a folder, as 28x28 grey or 84x84 colour, with its classes in three."""
    found = harness.read_image_set(dataset, grey, data_dir, cache_dir)
    train, validation, test = (
        Images(found.pixels[rows], found.labels[rows]) for rows in found.splits
    )
    return Splits(train, validation, test, found.about)


# Images: augmentation. Each takes a batch (N, C, H, W) in 0..1, and treats every image differently.


def augmented_sets(images: Tensor, rng: Generator) -> Tensor:
    """Eq. 8 of the FUSION paper, with the three candidates of its appendix H: (3, N, C, H, W)."""
    return torch.stack([flip(images, rng), jitter(images, rng), crop_and_turn(images, rng)])


def flip(images: Tensor, rng: Generator) -> Tensor:
    """Upside down half of the time, and mirrored half of the time."""
    vertical, horizontal = to_device(rng.random((2, len(images), 1, 1, 1)) < 0.5, images.device)
    images = torch.where(vertical, images.flip(2), images)
    return torch.where(horizontal, images.flip(3), images)


def jitter(images: Tensor, rng: Generator) -> Tensor:
    """Brightness, contrast and saturation by 0.8 to 1.2, and hue by up to 0.02 of a turn."""

    def half_of_the_time(low: float, high: float, otherwise: float) -> Tensor:
        chosen = rng.random(len(images)) < 0.5
        values = np.where(chosen, rng.uniform(low, high, len(images)), otherwise)
        return to_device(values.astype(np.float32), images.device).view(-1, 1, 1, 1)

    brightness = half_of_the_time(0.8, 1.2, otherwise=1)
    contrast = half_of_the_time(0.8, 1.2, otherwise=1)
    saturation = half_of_the_time(0.8, 1.2, otherwise=1)
    hue = half_of_the_time(-0.02, 0.02, otherwise=0) * (2 * math.pi)

    images = (images * brightness).clamp(0, 1)
    mean = luminance(images).mean((1, 2, 3), keepdim=True)
    images = torch.lerp(mean, images, contrast).clamp(0, 1)  # mean + contrast * (images - mean)
    if images.shape[1] == 1:
        return images
    images = torch.lerp(luminance(images), images, saturation).clamp(0, 1)
    # A change of hue is a rotation of each colour about the grey axis.
    along = torch.lerp(images.mean(1, keepdim=True), images, hue.cos())
    across = (images.roll(1, dims=1) - images.roll(-1, dims=1)) / math.sqrt(3)
    return (along + hue.sin() * across).clamp(0, 1)


def luminance(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def crop_and_turn(images: Tensor, rng: Generator) -> Tensor:
    """A crop to 75-90% of each side, and a rotation of up to 5 degrees with a shift of up to 5%."""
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


def warp(images: Tensor, rng: Generator, *, gentle: bool) -> Tensor:
    """Characters as another hand would write them: tilted, stretched, shifted and bent.

    Photos are cropped and jittered instead. `gentle` gives each image a random part of its warp.
    """
    count, channels, side, _ = images.shape
    if channels == 3:
        return jitter(random_crop(images, rng), rng)
    angle = rng.uniform(-0.3, 0.3, count)
    tilt = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    stretch = np.eye(2) + rng.uniform(-0.25, 0.25, (count, 2, 2))
    shift = rng.uniform(-0.2, 0.2, (count, 2, 1))
    affine = np.concatenate([tilt.transpose(2, 0, 1) @ stretch, shift], axis=2)  # (N, 2, 3)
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

ORDERS = {  # Table 1 of the Meta-Aug paper
    1: ("yelp", "agnews", "dbpedia", "amazon", "yahoo"),
    2: ("dbpedia", "yahoo", "agnews", "amazon", "yelp"),
    3: ("yelp", "yahoo", "amazon", "dbpedia", "agnews"),
    4: ("agnews", "yelp", "amazon", "yahoo", "dbpedia"),
}
TRAIN_ROWS, VALIDATION_ROWS, TEST_ROWS = 11_500, 1_500, 7_600

Examples = list[tuple[str, int]]  # texts, each with its class


@dataclass
class TextTask:
    """All that a learner may see of one task."""

    name: str
    labelled: Examples
    unlabelled: list[str]


@dataclass
class Stream:
    tasks: list[TextTask]
    tests: dict[str, Examples]
    classes: list[str]
    truth: dict[str, int]  # the hidden labels, for the log alone
    about: dict[str, Any]  # for the run's record: which copy of the data, and how much of it


def make_stream(
    tasks: list[TextTask],
    tests: dict[str, Examples],
    classes: list[str],
    truth: dict[str, int],
    copy: str,
) -> Stream:
    about = {
        "copy": copy,
        "labelled": [len(task.labelled) for task in tasks],
        "unlabelled": [len(task.unlabelled) for task in tasks],
        "test": [len(rows) for rows in tests.values()],
        "digest": digest(tasks, tests, classes),
    }
    return Stream(tasks, tests, classes, truth, about)


def hide_labels(name: str, rows: Examples, labels: int | None, size: int, seed: int) -> TextTask:
    """A task of `size` random rows, of which `labels` a class keep their label (None: all of them)."""
    rows = random.Random(f"{seed} {name}").sample(rows, len(rows))
    if labels is None:
        return TextTask(name, rows[:size], [])
    kept = {
        row
        for members in groups(np.array([label for _, label in rows]))
        for row in members[:labels]
    }
    if len(kept) > size:
        raise UserError(f"{name}: its {len(kept)} labelled texts do not fit in --train-size {size}")
    unlabelled = [text for row, (text, _) in enumerate(rows) if row not in kept]
    return TextTask(name, [rows[row] for row in sorted(kept)], unlabelled[: size - len(kept)])


def load_benchmark(names: Sequence[str], args: Any) -> Stream:
    """The paper's datasets, or the built-in ones. `args` has the flags of meta_aug.py that describe the data."""
    builtin = names[0] in text_sets.DOCSTRINGS
    stems = {
        name: "stars" if name in ("yelp", "amazon") else name for name in names
    }  # those two share their classes
    counts = {
        stems[name]: len(text_sets.DOCSTRINGS[name]) if builtin else text_sets.DATASETS[name][2]
        for name in names
    }
    classes = [f"{stem} {number + 1}" for stem in sorted(counts) for number in range(counts[stem])]
    tasks, tests, reduced = [], {}, False
    truth: dict[str, int] = {}
    for name in names:
        if builtin:
            rows = text_sets.docstrings(name, 400)
            train, test = rows[: -len(rows) // 4], rows[-len(rows) // 4 :]
        elif args.split == "validation":
            rows, total = text_sets.sample(name, "train", TRAIN_ROWS, args.data_dir, args.cache_dir)
            train, test = rows[:-VALIDATION_ROWS], rows[-VALIDATION_ROWS:]
        else:
            train, total = text_sets.sample(
                name, "train", max(TRAIN_ROWS, args.train_size), args.data_dir, args.cache_dir
            )
            test, _ = text_sets.sample(
                name, "test", max(TEST_ROWS, args.test_size), args.data_dir, args.cache_dir
            )
        reduced = reduced or (not builtin and total < 120_000)  # the smallest of the originals
        if not train:
            raise UserError(
                f"{name} has too few training rows to hold {VALIDATION_ROWS} out for validation"
            )
        first = classes.index(f"{stems[name]} 1")
        train, test = ([(text, first + label) for text, label in part] for part in (train, test))
        tasks.append(hide_labels(name, train, args.labels, args.train_size, args.seed))
        tests[name] = test[: args.test_size]
        truth.update(train)
        for flag, rows in (("train_size", train), ("test_size", test)):
            if flag in getattr(args, "given", ()) and getattr(args, flag) > len(rows):
                raise UserError(
                    f"--{flag.replace('_', '-')} is more than the {len(rows):,} texts that {name} has for it"
                )
    copy = (
        "built-in docstrings"
        if builtin
        else "Zhang et al.'s datasets" + (" (a stand-in copy)" if reduced else "")
    )
    return make_stream(tasks, tests, classes, truth, copy)


def load_files(
    task_files: Sequence[Path],
    test_files: Sequence[Path],
    columns: list[str],
    label: str,
    seed: int,
) -> Stream:
    """A user's CSV files, one a task. A blank label marks an unlabelled text."""
    classes: list[str] = []
    tasks, tests = [], {}
    for path in task_files:
        texts, labels = read_texts(path, columns, label)
        add_classes(classes, labels, path)
        if not classes:
            raise UserError(
                f"{path} has no label, and the first task needs at least one for each of its classes"
            )
        numbers = {name: number for number, name in enumerate(classes)}
        rows = random.Random(seed).sample(
            list(zip(texts, labels, strict=True)), len(texts)
        )  # files are often sorted
        labelled = [(text, numbers[name]) for text, name in rows if name]
        tasks.append(TextTask(path.name, labelled, [text for text, name in rows if not name]))
        say(f"{path}: {describe_labels(labels)}")
    for path in test_files:
        texts, labels = read_texts(path, columns, label)
        if unknown := sorted(set(labels) - {"", *classes}):
            raise UserError(f"{path} has the label '{unknown[0]}', which no task has")
        if not any(labels):
            raise UserError(f"{path} has no label to test on")
        key = path.name if path.name not in tests else str(path)
        tests[key] = [
            (text, numbers[name]) for text, name in zip(texts, labels, strict=True) if name
        ]
    return make_stream(
        tasks, tests, classes, {}, "files " + ", ".join(path.name for path in task_files)
    )


# Texts: augmentation (section 4.3 of the Meta-Aug paper), with nlpaug's defaults: 30% of the words, and 10 at most


@functools.cache
def text_editor(action: str) -> Callable[[str], list[str]]:
    from nlpaug.augmenter import word

    # nlpaug's own tokeniser would turn "don't" into "don ' t", and cut many scripts' words at their vowel signs.
    options = {
        "tokenizer": re.compile(r"\S*[^\s.,;:!?]|[.,;:!?]+").findall,
        "reverse_tokenizer": lambda words: re.sub(r" (?=[.,;:!?]+( |$))", "", " ".join(words)),
    }
    if action != "synonym":
        return word.RandomWordAug(action=action, **options).augment
    require_wordnet()
    editor = word.SynonymAug(aug_src="wordnet", **options)
    tag = functools.lru_cache(1024)(
        editor.model.pos_tag
    )  # the memory's texts come again at every step
    editor.model.pos_tag = lambda words: tag(tuple(words))
    editor.model.predict = functools.lru_cache(100_000)(editor.model.predict)
    return editor.augment


def augment_text(text: str, actions: tuple[str, ...], seed: object) -> str:
    """Apply nlpaug's "synonym", "swap" or "delete" in turn. The result depends on the arguments alone."""
    if len(text.split()) < 2:
        return text
    editors, state = [text_editor(action) for action in actions], random.getstate()
    random.seed(f"{seed} {text}")  # nlpaug draws from the global generator
    for editor in editors:
        text = "".join(editor(text)) or text
    random.setstate(state)
    return text


# Equal shares, for the pseudo-labels of SeLa and of our recipe for texts


def sinkhorn(scores: Tensor, iterations: int) -> Tensor:
    """Rescale `exp(scores)` (N, K) until each row sums to 1 and each column to N / K. Returns its logarithm."""
    for _ in range(iterations):
        scores = scores.log_softmax(dim=0).log_softmax(dim=1)
    return scores


# Metrics


def macro_accuracy(predicted: Sequence[int], labels: Sequence[int]) -> float:
    """A task's accuracy in percent, each of its classes counting equally."""
    right = np.array(predicted) == np.array(labels)
    return 100 * float(np.mean([right[rows].mean() for rows in groups(np.array(labels))]))


def average_accuracy(accuracies: dict[str, float]) -> float:
    """ACC, Eq. 12 of the Meta-Aug paper."""
    return sum(accuracies.values()) / len(accuracies)


def forgetting(single: dict[str, float], continual: dict[str, float]) -> float:
    """F, Eq. 13: the sum over tasks of what each loses by not being learnt alone. Table 3 prints the mean."""
    return sum(single[task] - accuracy for task, accuracy in continual.items())


def accuracy(scores: Tensor, labels: Tensor) -> float:
    """The percentage of rows of `scores` (N, classes) whose highest entry is at their label."""
    right = scores.argmax(dim=1) == labels
    return 100 * right.double().mean().item()


def cluster_quality(clusters: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Purity and normalised mutual information, in percent, over the images that have a label."""
    from sklearn.metrics import normalized_mutual_info_score
    from sklearn.metrics.cluster import contingency_matrix

    labelled = labels >= 0
    if len(np.unique(labels[labelled])) < 2:
        return {}
    counts = contingency_matrix(labels[labelled], clusters[labelled], sparse=True)
    purity = counts.max(axis=0).sum() / labelled.sum()  # the share in its cluster's commonest class
    nmi = normalized_mutual_info_score(labels[labelled], clusters[labelled])
    return {"purity": round(100 * float(purity), 2), "nmi": round(100 * float(nmi), 2)}
