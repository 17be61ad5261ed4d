"""The colour datasets, from the files that their publishers give out or from folders of classes."""

import io
import pickle
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
import torch
from PIL import Image

from harness.download import download
from harness.image_files import SUFFIXES, is_hidden, open_image, to_pixels
from harness.image_sets import Decoded, decode_once, read_folder
from harness.messages import UserError, first_line, progress

ZENODO = "https://zenodo.org/record/7978538/files"
SOURCES = {  # each file's address and MD5
    "mini_imagenet": {
        f"{ZENODO}/mini-imagenet-cache-train.pkl": "ee4e80dc7b716f3ceec891d199b5277a",
        f"{ZENODO}/mini-imagenet-cache-validation.pkl": "c1145a80890b88d54a67d6e0022d53a5",
        f"{ZENODO}/mini-imagenet-cache-test.pkl": "389b6c59d348b2e1ae9610f00a5e6724",
    },
    "cifar10": {"https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
    "cifar100": {"https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
    "cub": {"https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz": "97eceeb196236b17998738112f37df78"},
}
# The title, the original's number of images, and the names of class folders that serve: its own, then a stand-in's
COPIES = {
    "mini_imagenet": ("Mini-ImageNet", 60_000, "mini_imagenet", None),
    "cifar10": ("CIFAR-10", 60_000, "cifar10", None),
    "cifar100": ("CIFAR-100", 60_000, "cifar100", None),
    "cub": ("CUB-200-2011", 11_788, "cub", "cub2010"),
    "slimagenet64": ("SlimageNet64", 200_000, "SlimageNet64", "tiny_imagenet"),
}
CIFAR_FS = {  # the held-out classes of Bertinetto et al. 2019
    "val": "beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle otter sea shark "
    "television tractor",
    "test": "baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail sweet_pepper table "
    "telephone wardrobe whale woman worm",
}

Pictures = Iterator[tuple[Image.Image, str]]  # each with the folder that it would have: "train/cat"


class ArraysOnly(pickle.Unpickler):
    """These datasets come as pickles, which could run code. This builds plain containers and arrays, nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module in ("numpy", "numpy.core.multiarray", "numpy._core.multiarray"):
            allowed = {"ndarray": np.ndarray, "dtype": np.dtype, "_reconstruct": np.empty(0).__reduce__()[0]}
            if name in allowed:
                return allowed[name]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are read")


def unpickle(file: IO[bytes]) -> dict[str, Any]:
    return dict(ArraysOnly(file, encoding="latin1").load())


def members(path: Path) -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
    with tarfile.open(path) as tar:
        for member in tar:
            if not is_hidden((name := PurePosixPath(member.name)).name) and (file := tar.extractfile(member)):
                yield name, file


def mini_imagenet(path: Path) -> Pictures:
    with path.open("rb") as file:
        content = unpickle(file)
    for name, rows in sorted(content["class_dict"].items()):
        for row in rows:
            yield Image.fromarray(content["image_data"][row]), f"{path.stem.split('-')[-1]}/{name}"


def cifar(path: Path) -> Pictures:
    files = {name.name: unpickle(file) for name, file in members(path) if name.suffix in ("", ".meta")}
    about = files.pop("meta", None) or files.pop("batches.meta")
    fine = "fine_" * ("fine_label_names" in about)
    held_out = {name: part for part, names in CIFAR_FS.items() for name in names.split()}
    for file_name, batch in sorted(files.items()):
        for row, label in zip(batch["data"], batch[f"{fine}labels"], strict=True):
            name = about[f"{fine}label_names"][label]
            part = held_out.get(name, "train") if fine else "test" if file_name == "test_batch" else "train"
            yield Image.fromarray(row.reshape(3, 32, 32).transpose(1, 2, 0)), f"{part}/{name}"


def cub(path: Path) -> Pictures:
    """Classes are dealt out by their number, 100 / 50 / 50, as in Chen et al. 2019."""
    for name, file in members(path):
        if "images" in name.parts and name.suffix.lower() in SUFFIXES:
            part = ("test", "train", "val", "train")[int(name.parent.name[:3]) % 4]
            photo = io.BytesIO(file.read())  # Pillow asks a file for its descriptor, which a tar's member fails at
            photo.name = f"{name} in {path}"
            yield open_image(photo, 84), f"{part}/{name.parent.name}"


READERS: dict[str, Callable[[Path], Pictures]] = {
    "mini_imagenet": mini_imagenet,
    "cifar10": cifar,
    "cifar100": cifar,
    "cub": cub,
}


def read_originals(name: str, paths: list[Path], channels: int, size: int) -> Decoded:
    pixels, folders = bytearray(), []  # grows in place, so the images are never held twice
    for path in paths:
        try:
            for image, folder in progress(READERS[name](path), desc=f"reading {path.name}", delay=2, leave=False):
                pixels += to_pixels(image, channels, size).numpy().tobytes()
                folders.append(folder)
        except (tarfile.TarError, pickle.UnpicklingError, EOFError, KeyError, ValueError) as error:
            raise UserError(f"{path} cannot be read ({first_line(error)}): delete it to download it again") from error
    if not folders:
        raise UserError(f"{paths[0]} holds no images: delete it to download it again")
    return torch.frombuffer(pixels, dtype=torch.uint8).view(-1, channels, size, size), folders


def read_colour_set(name: str, data_dir: Path, channels: int, size: int, cache: Path) -> tuple[Decoded, str]:
    """The images, and which copy they are. The original files come first, then class folders, then a download."""
    title, count, own, stand_in = COPIES[name]
    sources = {url: (md5, url.rpartition("/")[2]) for url, md5 in SOURCES.get(name, {}).items()}
    homes = [
        home for home in (data_dir / name, data_dir) if any((home / file).exists() for _, file in sources.values())
    ]
    for folder in [] if homes else filter(None, (own, name, stand_in)):
        if (data_dir / folder / "train").is_dir():
            decoded = read_folder(data_dir / folder, channels, size, cache)
            if folder == stand_in:
                return decoded, f"{folder} (a stand-in for {title})"
            return decoded, f"{title} ({'a reduced copy' if len(decoded[1]) < count else 'as image files'})"
    if not sources:
        raise UserError(f"{data_dir / own} is missing: unpack the archive from https://zenodo.org/record/3672132 there")
    home = homes[0] if homes else data_dir / name
    paths = [download(url, home / file, md5) for url, (md5, file) in sources.items()]
    return decode_once(paths, (channels, size), cache, lambda: read_originals(name, paths, channels, size)), title
