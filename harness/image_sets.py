"""Where each image dataset's files are, and their pixels. Decoding is cached, because it takes longer than start-up."""

import gzip
import os
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.class_splits import divide, hold_out
from harness.download import download
from harness.files import cached, digest
from harness.fingerprint import fingerprint
from harness.image_files import is_hidden, list_images, read_images
from harness.messages import UserError

Decoded = tuple[Tensor, list[str]]  # (N, channels, size, size) bytes, and the folder of each image

OMNIGLOT_URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
OMNIGLOT_MD5 = {
    "images_background.zip": "68d2efa1b9178cc56df9314c21c6e718",
    "images_evaluation.zip": "6b91aef0f799c5bb55b94e3f2daec811",
}
MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist"
MNIST_MD5 = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}
MAX_IMAGES = 1_000_000


def decode_once(
    files: Sequence[Path], shape: tuple[int, int], cache: Path, decode: Callable[[], Decoded], root: Path | None = None
) -> Decoded:
    """Call `decode`, unless the same files have been read before, from the same `root` and by the same code."""
    stamps = [(os.path.abspath(file), (info := file.stat()).st_size, info.st_mtime_ns) for file in files]
    key = digest(stamps, root and os.path.abspath(root), shape, fingerprint(decode.__code__.co_filename))
    pixels, folders = cached(cache / f"images-{key}.pt", decode)
    return pixels, folders


def read_folder(folder: Path, channels: int, size: int, cache: Path) -> Decoded:
    """Every image under `folder`, with the folder that it is in: "train/cat", "cat", or "." at the top."""
    files = list_images(folder)
    if len(files) > MAX_IMAGES:
        raise UserError(f"{folder} holds {len(files):,} images, past the limit of {MAX_IMAGES:,}")
    folders = [file.parent.relative_to(folder).as_posix() for file in files]
    return decode_once(files, (channels, size), cache, lambda: (read_images(files, channels, size), folders), folder)


def read_omniglot(data_dir: Path, channels: int, size: int, cache: Path) -> Decoded:
    """All 1,623 characters, dark on light, from the two archives or from their unpacked folders."""
    home = data_dir / "omniglot"
    if all((home / name).with_suffix("").is_dir() for name in OMNIGLOT_MD5):
        return read_folder(home, channels, size, cache)
    archives = [download(f"{OMNIGLOT_URL}/{name}", home / name, md5) for name, md5 in OMNIGLOT_MD5.items()]

    def decode() -> Decoded:
        with ExitStack() as stack:
            members = []
            for path in archives:
                try:
                    archive = stack.enter_context(zipfile.ZipFile(path))
                except zipfile.BadZipFile as error:
                    raise UserError(f"{path} is not a whole zip archive: delete it to download it again") from error
                names = sorted(PurePosixPath(name) for name in archive.namelist() if name.endswith(".png"))
                members += [(archive, name) for name in names if not any(map(is_hidden, name.parts))]
            pixels = read_images([archive.open(str(name)) for archive, name in members], channels, size)
        return pixels, [str(name.parent) for _, name in members]

    return decode_once(archives, (channels, size), cache, decode)


def read_mnist(data_dir: Path, cache: Path) -> Decoded:
    """From the four idx files, or from class folders under train and test."""
    home = data_dir / "mnist"
    if (home / "train").is_dir():
        return read_folder(home, 1, 28, cache)
    arrays = []
    for name, md5 in MNIST_MD5.items():
        path = download(f"{MNIST_URL}/{name}", home / name, md5)
        try:
            content = gzip.decompress(path.read_bytes())
            shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
            arrays.append(np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape))
        except (gzip.BadGzipFile, zlib.error, EOFError, ValueError, IndexError) as error:
            raise UserError(f"{path} is not a whole idx file: delete it to download it again") from error
    folders = [
        f"{part}/{label}" for part, labels in (("train", arrays[1]), ("test", arrays[3])) for label in labels.tolist()
    ]
    return torch.from_numpy(np.concatenate(arrays[::2]))[:, None], folders


GREY, COLOUR = (1, 28), (3, 84)  # (channels, side) of the paper's two networks
GREY_SETS = ("omniglot", "glyphs")
COLOUR_SETS = ("mini_imagenet", "slimagenet64", "cifar100", "cub")


class ImageSet(NamedTuple):
    pixels: Tensor  # (N, C, H, W) bytes
    labels: np.ndarray  # (N,), -1 for none
    splits: list[np.ndarray]  # the rows for meta-training, meta-validation and meta-test
    about: dict[str, Any]


def light_on_dark(pixels: Tensor) -> Tensor:
    """Invert grey images (N, 1, H, W) that are dark ink on white paper, so that the ground is 0."""
    return 255 - pixels if pixels[:: len(pixels) // 1000 + 1].median() > 200 else pixels


def read_image_set(dataset: str, grey: bool, data_dir: Path, cache: Path) -> ImageSet:
    from harness.colour_sets import read_colour_set
    from harness.glyphs import read_glyphs

    shape = GREY if grey else COLOUR
    if dataset == "omniglot":
        (pixels, folders), copy = read_omniglot(data_dir, *shape, cache), "Omniglot"
        labels = np.unique(folders, return_inverse=True)[1]
        count = int(labels.max()) + 1
        part = hold_out(labels, 100 * count // 1623, 423 * count // 1623)
        copy += " (a reduced copy)" * (count < 1623)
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
    if grey:
        pixels = light_on_dark(pixels)
    splits = [np.flatnonzero(part == i) for i in range(3)]
    about = {
        "copy": copy,
        "images": [len(rows) for rows in splits],
        "classes": [len(set(labels[rows].tolist()) - {-1}) for rows in splits],
        "digest": digest(pixels, torch.from_numpy(labels), torch.from_numpy(part)),
    }
    return ImageSet(pixels, labels, splits, about)


def read_labelled_set(
    dataset: str, data_dir: Path, cache: Path
) -> tuple[Tensor, np.ndarray, np.ndarray, str]:
    """MNIST or CIFAR-10: pixels, labels, which images are for testing, and which copy this is."""
    from harness.colour_sets import read_colour_set

    if dataset == "mnist":
        (pixels, folders), copy = read_mnist(data_dir, cache), "MNIST"
    else:
        (pixels, folders), copy = read_colour_set(dataset, data_dir, 3, 32, cache)
    classes = [folder.partition("/")[2] for folder in folders]
    labels = np.unique(classes, return_inverse=True)[1]
    return pixels, labels, np.char.startswith(folders, "test"), copy
