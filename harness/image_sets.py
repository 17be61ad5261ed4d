"""The image datasets: which copy in the data folder is read, and how its classes are divided."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.decoding import Decoded, Shape, decode, glyphs, read_folder, read_mnist, read_originals
from harness.download import CUB, MINI_IMAGENET, fetch
from harness.files import digest
from harness.messages import UserError

GREY = (1, 28)  # (channels, side) of the paper's two networks
COLOUR = (3, 84)
GREY_SETS = ("omniglot", "glyphs")
COLOUR_SETS = ("mini_imagenet", "slimagenet64", "cifar100", "cub")
PARTS = {"train": 0, "val": 1, "valid": 1, "validation": 1, "test": 2}
ORIGINALS = {  # the title, the number of images, and the publisher's files
    "mini_imagenet": ("Mini-ImageNet", 60_000, list(MINI_IMAGENET)),
    "cifar10": ("CIFAR-10", 60_000, ["cifar-10-python.tar.gz"]),
    "cifar100": ("CIFAR-100", 60_000, ["cifar-100-python.tar.gz"]),
    "cub": ("CUB-200-2011", 11_788, list(CUB)),
    "slimagenet64": ("SlimageNet64", 200_000, []),
}
STAND_INS = {"cub": "cub2010", "slimagenet64": "tiny_imagenet"}


class ImageSet(NamedTuple):
    pixels: Tensor  # (N, C, H, W) bytes
    labels: np.ndarray  # (N,), -1 for none
    splits: list[np.ndarray]  # the rows for meta-training, meta-validation and meta-test
    about: dict[str, Any]


def read_image_set(dataset: str, grey: bool, data_dir: Path, cache: Path) -> ImageSet:
    """A named dataset, or a folder of the user's, with its classes divided for meta-learning."""
    (pixels, folders), copy = read_copy(dataset, GREY if grey else COLOUR, data_dir, cache)
    if dataset in GREY_SETS:
        classes, labels = np.unique(folders, return_inverse=True)
        if dataset == "glyphs":
            part = hold_out(labels, validation=20, test=42)
        else:
            part = hold_out(labels, 100 * len(classes) // 1623, 423 * len(classes) // 1623)
            copy += " (a reduced copy)" if len(classes) < 1623 else ""
    else:
        labels, part = divide(folders)
    if grey:
        pixels = light_on_dark(pixels)
    splits = [np.flatnonzero(part == i) for i in range(3)]
    about = {
        "copy": copy,
        "images": [len(rows) for rows in splits],
        "classes": [count_classes(labels[rows]) for rows in splits],
        "digest": digest(pixels, torch.from_numpy(labels), torch.from_numpy(part)),
    }
    return ImageSet(pixels, labels, splits, about)


def read_labelled_set(
    dataset: str, data_dir: Path, cache: Path
) -> tuple[Tensor, np.ndarray, np.ndarray, str]:
    """MNIST or CIFAR-10: pixels, labels, which images are for testing, and which copy this is."""
    if dataset == "mnist":
        (pixels, folders), copy = find_mnist(data_dir, cache), "MNIST"
    else:
        (pixels, folders), copy = find_colour_set(dataset, (3, 32), data_dir, cache)
    classes = [folder.partition("/")[2] for folder in folders]
    labels = np.unique(classes, return_inverse=True)[1]
    return pixels, labels, np.char.startswith(folders, "test"), copy


def light_on_dark(pixels: Tensor) -> Tensor:
    """Invert grey images (N, 1, H, W) that are dark ink on white paper, so that the ground is 0."""
    sample = pixels[:: len(pixels) // 1000 + 1]
    return 255 - pixels if sample.median() > 200 else pixels


# Which copy is read


def read_copy(dataset: str, shape: Shape, data_dir: Path, cache: Path) -> tuple[Decoded, str]:
    """The images, and the name that a result gives them."""
    if dataset == "glyphs":
        return decode(dataset, [], glyphs(), shape, cache), "built-in glyphs"
    if dataset == "omniglot":
        halves = [data_dir / dataset / f"images_{half}" for half in ("background", "evaluation")]
        if all(half.is_dir() for half in halves):
            return read_folder(data_dir / dataset, shape, cache), "Omniglot"
        archives = fetch(dataset, [half.with_suffix(".zip") for half in halves])
        return read_originals(dataset, archives, shape, cache), "Omniglot"
    if dataset in COLOUR_SETS:
        return find_colour_set(dataset, shape, data_dir, cache)
    if Path(dataset).is_dir():
        return read_folder(Path(dataset), shape, cache), f"folder {Path(dataset).name}"
    names = ", ".join(GREY_SETS + COLOUR_SETS)
    raise UserError(f"--dataset {dataset} is not a folder, nor one of {names}")


def find_mnist(data_dir: Path, cache: Path) -> Decoded:
    if class_folder("mnist", data_dir):
        return read_folder(data_dir / "mnist", GREY, cache)
    kinds = ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1")
    return read_mnist(fetch("mnist", [data_dir / "mnist" / f"{kind}-ubyte.gz" for kind in kinds]))


def find_colour_set(dataset: str, shape: Shape, data_dir: Path, cache: Path) -> tuple[Decoded, str]:
    """The original files come first, then folders of classes, then a download."""
    title, count, files = ORIGINALS[dataset]
    homes = [data_dir / dataset, data_dir]
    homes = [home for home in homes if any((home / file).exists() for file in files)]
    folder = class_folder(dataset, data_dir)
    if folder and not homes:
        pixels, folders = read_folder(folder, shape, cache)
        if folder.name == STAND_INS.get(dataset):
            return (pixels, folders), f"{folder.name} (a stand-in for {title})"
        kind = "a reduced copy" if len(pixels) < count else "as image files"
        return (pixels, folders), f"{title} ({kind})"
    if not files:
        raise UserError(
            f"{data_dir / title} is missing: download {title}.tar.bz2 from "
            f"https://zenodo.org/record/3672132, and unpack it in {data_dir}"
        )
    home = homes[0] if homes else data_dir / dataset
    paths = fetch(dataset, [home / file for file in files])
    return read_originals(dataset, paths, shape, cache), title


def class_folder(dataset: str, data_dir: Path) -> Path | None:
    """The folder that holds a dataset, or else its stand-in, as `train/<class>/<image>`."""
    names = [dataset, STAND_INS.get(dataset, dataset)]
    if dataset == "slimagenet64":  # its archive has a top folder, wherever it is unpacked
        names = ["SlimageNet64", "SlimageNet64/SlimageNet64", f"{dataset}/SlimageNet64", *names]
    return next((data_dir / name for name in names if (data_dir / name / "train").is_dir()), None)


# Dividing the classes among meta-training (part 0), meta-validation (1) and meta-test (2)


def count_classes(labels: np.ndarray) -> int:
    return len(np.unique(labels[labels >= 0]))


def hold_out(labels: np.ndarray, validation: int, test: int) -> np.ndarray:
    """Each image's part. The classes are shuffled with a fixed seed, and the last are held out."""
    classes = np.random.default_rng(0).permutation(np.unique(labels[labels >= 0]))
    _, second, third = np.split(classes, [len(classes) - validation - test, len(classes) - test])
    return np.isin(labels, second) + 2 * np.isin(labels, third)


def read_folder_names(folders: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each image's class (-1 for none), and the part that its folder names."""
    tops = [folder.partition("/")[0].lower() for folder in folders]
    names = list(folders)
    part = np.zeros(len(folders), int)
    nested = any(top in PARTS and "/" in name for top, name in zip(tops, names, strict=True))
    if nested or set(tops) <= {".", *PARTS}:  # otherwise "train" is a class, like "bus"
        for row, top in enumerate(tops):
            if top in PARTS:
                names[row] = names[row].partition("/")[2]
                part[row] = PARTS[top]
    classes = {name: label for label, name in enumerate(sorted(set(names) - {"", "."}))}
    labels = np.array([classes.get(name, -1) for name in names])
    return labels, np.where(labels < 0, 0, part)


def divide(folders: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each image's class and part. Meta-test needs unseen classes, so train, val and test
    folders are respected only if no class is in two of them."""
    labels, part = read_folder_names(folders)
    count = count_classes(labels)
    train, validation, test = (count_classes(labels[part == i]) for i in range(3))
    if train + validation + test == count and min(train, test) >= 2:
        if validation:
            return labels, part
        if train >= 4:
            return labels, part + hold_out(np.where(part == 0, labels, -1), max(2, train // 8), 0)
    if count < 6:
        return labels, np.zeros_like(part)
    return labels, hold_out(labels, validation=max(2, count // 8), test=max(2, count // 4))
