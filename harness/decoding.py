"""The datasets' files as pixels. Decoding takes longer than start-up, so it is cached."""

import ast
import gzip
import io
import pickle
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from PIL.Image import Resampling, Transform
from torch import Tensor
lazy import matplotlib

from harness import image_files
from harness.files import cached, digest
from harness.fingerprint import parse
from harness.image_files import SUFFIXES, is_hidden, list_images, open_image, to_pixels
from harness.messages import UserError, first_line, progress

Shape = tuple[int, int]  # channels, side
Pictures = Iterator[tuple[Image.Image, str]]  # each with its folder: "train/cat", "cat" or "."
Decoded = tuple[Tensor, list[str]]  # (N, channels, side, side) bytes, and each image's folder

MAX_IMAGES = 1_000_000
CIFAR_FS = {  # the held-out classes of Bertinetto et al. 2019
    "val": "beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree "
    "motorcycle otter sea shark television tractor",
    "test": "baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose "
    "snail sweet_pepper table telephone wardrobe whale woman worm",
}
GLYPHS = (  # Latin, Greek, Cyrillic, Armenian, Georgian and signs, without look-alikes
    "ABCDEFGHJKLMNPQRSTUVWXYZabdefghikmnqrty2345678?&@#%$ΓΔΘΛΞΠΣΦΨΩαβγδεζθλμξπσφψωБДЖИЛЦЧШЪЫЭЮЯЂЉЋ"
    "ԱԲԳԴԵԸԹԺԻԽԾԿՀՁՃՄՆՇՉՊՋՎՐՔՖაბგდევზთკლმნჟრტუფქღყშჩცწჭხჯჰÆØÞßðħŁŒ§¶£¥€¢±÷"
)


def decode(name: str, files: list[Path], pictures: Pictures, shape: Shape, cache: Path) -> Decoded:
    """Go through `pictures`, unless the same files have been decoded by the same code before."""

    def gather() -> Decoded:
        pixels = bytearray()  # grows in place, so the images are never held twice
        folders = []
        for image, folder in pictures:
            pixels += to_pixels(image, *shape).numpy().tobytes()
            folders.append(folder)
        if not folders:
            raise UserError(f"{files[0]} holds no images: delete it to download it again")
        return torch.frombuffer(pixels, dtype=torch.uint8).view(-1, *shape, shape[1]), folders

    stamps = [(str(f.absolute()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    code = [ast.unparse(parse(Path(file))) for file in (__file__, image_files.__file__)]
    return cached(cache / f"images-{digest(name, stamps, shape, code)}.pt", gather)


def read_folder(folder: Path, shape: Shape, cache: Path) -> Decoded:
    files = list_images(folder)
    if len(files) > MAX_IMAGES:
        raise UserError(f"{folder} holds {len(files):,} images, past the limit of {MAX_IMAGES:,}")

    def pictures() -> Pictures:
        for file in progress(files, desc="reading images", delay=2, leave=False):
            yield open_image(file, shape[1]), file.parent.relative_to(folder).as_posix()

    return decode(str(folder.absolute()), files, pictures(), shape, cache)


def read_originals(dataset: str, paths: list[Path], shape: Shape, cache: Path) -> Decoded:
    """A dataset from the files that its publisher gives out."""
    readers = {"omniglot": omniglot, "mini_imagenet": mini_imagenet, "cub": cub}
    read = (readers | {"cifar10": cifar, "cifar100": cifar})[dataset]

    def pictures() -> Pictures:
        for path in paths:
            with naming_damage(path):
                yield from progress(read(path), desc=f"reading {path.name}", delay=2, leave=False)

    return decode(dataset, paths, pictures(), shape, cache)


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    archives = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError)
    try:
        yield
    except (*archives, pickle.UnpicklingError, LookupError, ValueError, TypeError) as error:
        advice = "delete it to download it again"
        raise UserError(f"{path} cannot be read ({first_line(error)}): {advice}") from error


class ArraysOnly(pickle.Unpickler):
    """A pickle could run code. This builds plain containers and arrays, and nothing else."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # CIFAR was written by Python 2

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0),
            "numpy.ndarray": None,  # only an argument of _reconstruct
            "numpy.dtype": lambda kind, *_: np.dtype(kind, copy=True),
            "_codecs.encode": str.encode,  # protocol 2 stores bytes as text
        }
        wanted = f"{module}.{name}".replace("._core.", ".core.")  # renamed by NumPy 2
        if wanted not in allowed:
            raise pickle.UnpicklingError(f"it asks for {wanted}, and only arrays are read")
        return allowed[wanted]


def members(path: Path) -> Iterator[tuple[PurePosixPath, io.BytesIO]]:
    """The files of a tar archive, in its own order."""
    with tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name)
            file = archive.extractfile(member)
            if file and not is_hidden(name.name):
                content = io.BytesIO(file.read())  # Pillow cannot read a member directly
                content.name = f"{name} in {path}"
                yield name, content


def omniglot(path: Path) -> Pictures:
    with zipfile.ZipFile(path) as archive:
        for name in sorted(map(PurePosixPath, archive.namelist())):
            if name.suffix == ".png" and not any(map(is_hidden, name.parts)):
                yield open_image(archive.open(str(name)), 105), str(name.parent)


def mini_imagenet(path: Path) -> Pictures:
    with path.open("rb") as file:
        content = ArraysOnly(file).load()
    part = path.stem.rpartition("-")[2]
    for name, rows in sorted(content["class_dict"].items()):
        for row in rows:
            yield Image.fromarray(content["image_data"][row]), f"{part}/{name}"


def cifar(path: Path) -> Pictures:
    """CIFAR-10 keeps its own test images. CIFAR-100 is divided by class."""
    pickles = ((name, file) for name, file in members(path) if name.suffix in ("", ".meta"))
    batches = {name.name: ArraysOnly(file).load() for name, file in pickles}
    meta = batches.pop("meta", None) or batches.pop("batches.meta")
    key = "fine_label" if "fine_label_names" in meta else "label"
    held_out = {name: part for part, names in CIFAR_FS.items() for name in names.split()}
    for batch_name, batch in sorted(batches.items()):
        images = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        for image, label in zip(images, batch[f"{key}s"], strict=True):
            name = meta[f"{key}_names"][label]
            part = "test" if batch_name == "test_batch" else held_out.get(name, "train")
            yield Image.fromarray(image), f"{part}/{name}"


def cub(path: Path) -> Pictures:
    """Classes are dealt out by their number, 100 / 50 / 50, as in Chen et al. 2019."""
    for name, file in members(path):
        if "images" in name.parts and name.suffix.lower() in SUFFIXES:
            species = name.parent.name  # "001.Black_footed_Albatross"
            part = ("test", "train", "val", "train")[int(species[:3]) % 4]
            yield open_image(file, 84), f"{part}/{species}"


def read_mnist(paths: list[Path]) -> Decoded:
    """From the idx files of the training images and labels, then the test images and labels."""
    arrays = []
    for path in paths:
        with naming_damage(path):
            content = gzip.decompress(path.read_bytes())
            shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
            values = np.frombuffer(content, np.uint8, offset=4 + shape.nbytes)
            arrays.append(values.reshape(shape.tolist()))
    folders = [f"train/{label}" for label in arrays[1]] + [f"test/{label}" for label in arrays[3]]
    return torch.from_numpy(np.concatenate(arrays[::2]))[:, None], folders


def glyphs(per_class: int = 20, side: int = 64) -> Pictures:
    """A built-in stand-in for Omniglot: matplotlib's own fonts, shifted and warped."""
    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    fonts = [ImageFont.truetype(folder / f"DejaVu{name}.ttf", 40) for name in ("Sans", "Serif")]
    rng = np.random.default_rng(0)
    corners = np.array([(0, 0), (0, side), (side, side), (side, 0)])
    for label, character in enumerate(GLYPHS):
        for _ in range(per_class):
            font = fonts[rng.integers(len(fonts))]
            left, top, right, bottom = font.getbbox(character)
            centred = ((side - left - right) / 2, (side - top - bottom) / 2)
            image = Image.new("L", (side, side))
            ImageDraw.Draw(image).text(centred, character, 255, font)
            quad = (corners + rng.uniform(-3, 3, 2) + rng.uniform(-5, 5, (4, 2))).flatten().tolist()
            warped = image.transform(image.size, Transform.QUAD, quad, Resampling.BILINEAR)
            yield warped, f"{label:03}"
