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

from harness import text_sets
from harness.class_splits import divide, hold_out
from harness.colour_sets import read_colour_set
from harness.device import send
from harness.files import digest
from harness.glyphs import read_glyphs
from harness.image_sets import read_folder, read_mnist, read_omniglot
from harness.messages import UserError, say
from harness.text_files import add_classes, describe_labels, read_texts
from harness.wordnet import require_wordnet

# Images: loading

GREY, COLOUR = (1, 28), (3, 84)  # (channels, side) of the paper's two networks
GREY_SETS, COLOUR_SETS = ("omniglot", "glyphs"), ("mini_imagenet", "slimagenet64", "cifar100", "cub")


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
    """The rows of each label from 0 up that occurs, in the labels' order."""
    order = np.argsort(labels, kind="stable")
    values, starts = np.unique(labels[order], return_index=True)
    return [rows for value, rows in zip(values, np.split(order, starts)[1:], strict=True) if value >= 0]


def light_on_dark(pixels: Tensor) -> Tensor:
    """Invert grey images (N, 1, H, W) if they are dark ink on white paper, so that the empty ground is always 0."""
    return 255 - pixels if pixels[:: len(pixels) // 1000 + 1].median() > 200 else pixels


def load_images(dataset: str, shape: tuple[int, int], data_dir: Path, cache: Path) -> Splits:
    """A named dataset, or a user's folder, at `shape` = (channels, side), with its classes divided in three."""
    if dataset == "omniglot":
        (pixels, folders), copy = read_omniglot(data_dir, *shape, cache), "Omniglot"
        labels = np.unique(folders, return_inverse=True)[1]
        count = int(labels.max()) + 1
        part, copy = (
            hold_out(labels, 100 * count // 1623, 423 * count // 1623),
            copy + " (a reduced copy)" * (count < 1623),
        )
    elif dataset == "glyphs":
        (pixels, labels), copy = read_glyphs(*shape, cache), "built-in glyphs"
        part = hold_out(labels, 20, 42)
    else:
        if dataset in COLOUR_SETS:
            (pixels, folders), copy = read_colour_set(dataset, data_dir, *shape, cache)
        elif Path(dataset).is_dir():
            (pixels, folders), copy = read_folder(Path(dataset), *shape, cache), f"folder {Path(dataset).name}"
        else:
            raise UserError(f"--dataset {dataset} is not a folder, nor one of {', '.join(GREY_SETS + COLOUR_SETS)}")
        labels, part = divide(folders)
    if shape == GREY:
        pixels = light_on_dark(pixels)
    splits = [Images(pixels[part == i], labels[part == i]) for i in range(3)]
    about = {
        "copy": copy,
        "images": [len(split.labels) for split in splits],
        "classes": [len(split.classes()) for split in splits],
        "digest": digest(pixels, torch.from_numpy(labels), torch.from_numpy(part)),
    }
    return Splits(splits[0], splits[1], splits[2], about)


def load_labelled_images(
    dataset: str, split: str, size: int | None, test_size: int | None, data_dir: Path, cache: Path
) -> tuple[Images, Images, dict[str, Any]]:
    """MNIST or CIFAR-10: at most `size` images to train on, `test_size` of `split` to score, and a record of both."""
    if dataset == "mnist":
        (pixels, folders), copy = read_mnist(data_dir, cache), "MNIST"
    else:
        (pixels, folders), copy = read_colour_set(dataset, data_dir, 3, 32, cache)
    names, folder_of = np.unique(folders, return_inverse=True)
    labels = np.unique([name.partition("/")[2] for name in names], return_inverse=True)[1][folder_of]
    in_test = np.char.startswith(names, "test")[folder_of]
    train, scored = np.random.default_rng(0).permutation(np.flatnonzero(~in_test)), np.flatnonzero(in_test)
    if split == "validation":
        scored, train = np.split(train, [len(train) // 10])
    train, scored = train[:size], np.sort(np.random.default_rng(0).permutation(scored)[:test_size])
    if any(len(np.unique(labels[rows])) != 10 for rows in (train, scored)):
        raise UserError(f"{data_dir / dataset} should have ten classes, to train on and to test on")
    about = {"copy": copy, "images": [len(train), len(scored)], "digest": digest(pixels, torch.from_numpy(labels))}
    return Images(pixels[train], labels[train]), Images(pixels[scored], labels[scored]), about


# Images: augmentation. Each function takes a batch (N, C, H, W) in 0..1, and treats every image differently.


def sometimes(rng: Generator, count: int, low: float, high: float, otherwise: float) -> np.ndarray:
    """For each image, a value from `low` to `high` half of the time."""
    return np.where(rng.random(count) < 0.5, rng.uniform(low, high, count), otherwise).astype(np.float32)


def flip(images: Tensor, rng: Generator) -> Tensor:
    vertical, horizontal = send(rng.random((2, len(images), 1, 1, 1)) < 0.5, images.device)
    images = torch.where(vertical, images.flip(2), images)
    return torch.where(horizontal, images.flip(3), images)


def jitter(images: Tensor, rng: Generator) -> Tensor:
    """Brightness, contrast and saturation by 0.8 to 1.2; hue by up to 0.02 of a turn."""
    factors = [sometimes(rng, len(images), 0.8, 1.2, 1) for _ in range(3)]
    factors.append(sometimes(rng, len(images), -0.02, 0.02, 0) * (2 * math.pi))
    brightness, contrast, saturation, hue = send(np.stack(factors), images.device)[..., None, None, None]

    def grey(x: Tensor) -> Tensor:
        return x if x.shape[1] == 1 else 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]

    images = (images * brightness).clamp(0, 1)
    images = torch.lerp(grey(images).mean((1, 2, 3), keepdim=True), images, contrast).clamp(0, 1)
    if images.shape[1] == 1:
        return images
    images = torch.lerp(grey(images), images, saturation).clamp(0, 1)
    across = (images.roll(1, 1) - images.roll(-1, 1)) / math.sqrt(3)  # hue is a rotation about the grey axis
    return (torch.lerp(images.mean(1, keepdim=True), images, hue.cos()) + hue.sin() * across).clamp(0, 1)


def crop_and_turn(images: Tensor, rng: Generator) -> Tensor:
    """A crop to 75-90% of each side; a rotation of up to 5 degrees with a shift of up to 5%."""
    count = len(images)
    side = np.where(rng.random(count) < 0.5, rng.choice([0.75, 0.8, 0.85, 0.9], count), 1)
    turned = rng.random(count) < 0.5
    angle = turned * np.radians(rng.uniform(-5, 5, count))
    x, y = (1 - side) * rng.uniform(-1, 1, (2, count)) + turned * rng.uniform(-0.1, 0.1, (2, count))  # a side is 2
    cos, sin = side * np.cos(angle), side * np.sin(angle)
    return resample(images, np.array([[cos, -sin, x], [sin, cos, y]]))


def random_crop(images: Tensor, rng: Generator) -> Tensor:
    """DeepCluster's augmentation: a crop to 40-100% of each side, mirrored half of the time."""
    side = rng.uniform(0.4, 1, len(images))
    x, y = (1 - side) * rng.uniform(-1, 1, (2, len(images)))
    return resample(images, np.array([[side * rng.choice([-1, 1], len(images)), 0 * side, x], [0 * side, side, y]]))


def shift_and_mirror(images: Tensor, rng: Generator) -> Tensor:
    """CIFAR-10's usual augmentation: a shift of up to 4 pixels over black, mirrored half of the time."""
    x, y = rng.integers(-4, 5, (2, len(images))) * 2 / images.shape[-1]
    return resample(images, np.array([[rng.choice([-1, 1], len(x)), 0 * x, x], [0 * x, 1 + 0 * x, y]]), "zeros")


def resample(images: Tensor, affine: np.ndarray, outside: str = "border") -> Tensor:
    """Read each image through its own map (2, 3, N) from output to input positions, which run from -1 to 1."""
    theta = send(affine.astype(np.float32).transpose(2, 0, 1), images.device)
    height, width = images.shape[2:]
    grid = theta @ pixel_centres(height, width, images.device)  # as `F.affine_grid`, in a fifth of its time
    return F.grid_sample(images, grid.mT.unflatten(1, (height, width)), padding_mode=outside, align_corners=False)


@functools.cache
def pixel_centres(height: int, width: int, device: torch.device) -> Tensor:
    """A column (x, y, 1) for each pixel."""
    grid = F.affine_grid(torch.eye(2, 3, device=device)[None], [1, 1, height, width], align_corners=False)
    return F.pad(grid.view(-1, 2), (0, 1), value=1).T.contiguous()


def augmented_sets(images: Tensor, rng: Generator) -> Tensor:
    """Eq. 8 of the FUSION paper, with the three candidates of its appendix H: (3, N, C, H, W)."""
    return torch.stack([flip(images, rng), jitter(images, rng), crop_and_turn(images, rng)])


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
    tasks: list[TextTask], tests: dict[str, Examples], classes: list[str], truth: dict[str, int], copy: str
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
    kept = {row for members in groups(np.array([label for _, label in rows])) for row in members[:labels]}
    if len(kept) > size:
        raise UserError(f"{name}: its {len(kept)} labelled texts do not fit in --train-size {size}")
    unlabelled = [text for row, (text, _) in enumerate(rows) if row not in kept]
    return TextTask(name, [rows[row] for row in sorted(kept)], unlabelled[: size - len(kept)])


def load_benchmark(names: Sequence[str], args: Any) -> Stream:
    """The paper's datasets, or the built-in ones. `args` has the flags of meta_aug.py that describe the data."""
    builtin = names[0] in text_sets.DOCSTRINGS
    stems = {name: "stars" if name in ("yelp", "amazon") else name for name in names}  # those two share their classes
    counts = {
        stems[name]: len(text_sets.DOCSTRINGS[name]) if builtin else text_sets.DATASETS[name][2] for name in names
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
            test, _ = text_sets.sample(name, "test", max(TEST_ROWS, args.test_size), args.data_dir, args.cache_dir)
        reduced = reduced or (not builtin and total < 120_000)  # the smallest of the originals
        if not train:
            raise UserError(f"{name} has too few training rows to hold {VALIDATION_ROWS} out for validation")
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
    copy = "built-in docstrings" if builtin else "Zhang et al.'s datasets" + (" (a stand-in copy)" if reduced else "")
    return make_stream(tasks, tests, classes, truth, copy)


def load_files(
    task_files: Sequence[Path], test_files: Sequence[Path], columns: list[str], label: str, seed: int
) -> Stream:
    """A user's CSV files, one a task. A blank label marks an unlabelled text."""
    classes: list[str] = []
    tasks, tests = [], {}
    for path in task_files:
        texts, labels = read_texts(path, columns, label)
        add_classes(classes, labels, path)
        if not classes:
            raise UserError(f"{path} has no label, and the first task needs at least one for each of its classes")
        numbers = {name: number for number, name in enumerate(classes)}
        rows = random.Random(seed).sample(list(zip(texts, labels, strict=True)), len(texts))  # files are often sorted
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
        tests[key] = [(text, numbers[name]) for text, name in zip(texts, labels, strict=True) if name]
    return make_stream(tasks, tests, classes, {}, "files " + ", ".join(path.name for path in task_files))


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
    tag = functools.lru_cache(1024)(editor.model.pos_tag)  # the memory's texts come again at every step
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


def interval(values: list[float]) -> float | None:
    """Half the width of the 95% confidence interval of the mean (Student's t). None for a single value."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    return float(stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(len(values)))


def cluster_quality(clusters: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Purity and normalised mutual information, in percent, over the images that have a label."""
    from sklearn.metrics import normalized_mutual_info_score
    from sklearn.metrics.cluster import contingency_matrix

    clusters, labels = clusters[labels >= 0], labels[labels >= 0]
    if len(np.unique(labels)) < 2:
        return {}
    purity = contingency_matrix(labels, clusters, sparse=True).max(axis=0).sum() / len(labels)
    scores = {"purity": purity, "nmi": normalized_mutual_info_score(labels, clusters)}
    return {name: round(100 * float(score), 2) for name, score in scores.items()}
