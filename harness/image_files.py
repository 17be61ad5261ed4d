"""The one reader of image files: whatever cameras, scanners and editors save becomes 8-bit RGB."""

import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor
lazy import pillow_heif

from harness.messages import UserError, first_line, progress

MAX_PIXELS = 250_000_000  # the largest phone cameras have 200 million
SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".avif", ".heic", ".heif", ".pbm", ".pgm", ".pnm", ".ppm"}


def is_hidden(name: str) -> bool:
    """Whether a file or folder is the system's own: `.DS_Store`, `._photo.jpg`, thumbnails."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def walk_images(folder: Path) -> Iterator[Path]:
    """Every image under `folder`, sorted. Only the names in one folder are held at a time."""
    for name, is_folder in sorted((entry.name, entry.is_dir()) for entry in os.scandir(folder)):
        if is_folder and not is_hidden(name):
            yield from walk_images(folder / name)
        elif os.path.splitext(name)[1].lower() in SUFFIXES and not is_hidden(name):
            yield folder / name


def stream_images(folder: Path) -> Iterator[Path]:
    """`walk_images`, after a check that there is one."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder")
    paths = walk_images(folder)
    first = next(paths, None)
    if first is None:
        raise UserError(f"{folder} holds no images")
    return itertools.chain([first], paths)


def list_images(folder: Path) -> list[Path]:
    return list(stream_images(folder))


def open_image(file: Path | IO[bytes], size: int) -> Image.Image:
    """Read an image as a viewer shows it. A large JPEG is decoded just finely enough."""
    name = file if isinstance(file, Path) else file.name
    pillows_limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = None  # ours takes its place, until this call ends
    try:
        with warnings.catch_warnings(action="ignore"), identify(file) as image:  # of odd metadata
            if image.width * image.height > MAX_PIXELS:
                sides = f"{image.width} x {image.height}"
                raise UserError(f"{name} is {sides}, past the limit of {MAX_PIXELS:,} pixels")
            image.draft(None, (2 * size, 2 * size))
            ImageOps.exif_transpose(image, in_place=True)  # which also decodes it
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise UserError(f"{name} cannot be read as an image: {first_line(error)}") from error
    finally:
        Image.MAX_IMAGE_PIXELS = pillows_limit
    return to_rgb(image)


def identify(file: Path | IO[bytes]) -> Image.Image:
    """`Image.open`, and HEIC too. Registering that plugin would change Pillow for the caller."""
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        if not pillow_heif.is_supported(file):
            raise
        return pillow_heif.HeifImageFile(file)


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # 16 or 32 bits, which `convert` would clip or round to black
        image = Image.fromarray(to_bytes(np.asarray(image, np.float32)))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def to_bytes(values: np.ndarray) -> np.ndarray:
    """White is the top of a usual range if the values fill much of one, and else their largest."""
    finite = np.isfinite(values)
    black = values.min(where=finite, initial=0)
    largest = values.max(where=finite, initial=black)
    white = next((top for top in (1, 255, 65535) if top / 4 < largest <= top), largest)
    shares = (values - black) / (white - black or 1)
    return (255 * np.nan_to_num(shares).clip(0, 1)).round().astype(np.uint8)


def to_pixels(image: Image.Image, channels: int, size: int) -> Tensor:
    """The whole image, resized to a square: (channels, size, size) bytes."""
    image = image.convert("L" if channels == 1 else "RGB")
    image = image.resize((size, size), Image.Resampling.LANCZOS)
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def read_images(files: Sequence[Path | IO[bytes]], channels: int, size: int) -> Tensor:
    """(N, channels, size, size) bytes."""
    pixels = torch.empty(len(files), channels, size, size, dtype=torch.uint8)
    for row, file in enumerate(progress(files, desc="reading images", delay=2, leave=False)):
        pixels[row] = to_pixels(open_image(file, size), channels, size)
    return pixels
