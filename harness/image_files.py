"""The one reader of image files: whatever cameras, scanners and editors save becomes 8-bit RGB."""

import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from harness.messages import UserError, first_line, progress

MAX_PIXELS = 250_000_000  # the largest phone cameras have 200 million
SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= {".pbm", ".pgm", ".pnm", ".ppm"}
SUFFIXES |= {".heic", ".heif"}  # Pillow cannot read these, but they are photos: refuse them, never skip them


def is_hidden(name: str) -> bool:
    """Whether a file or folder is the operating system's own (`.DS_Store`, `._photo.jpg`, thumbnails)."""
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
    if not (first := next(paths := walk_images(folder), None)):
        raise UserError(f"{folder} holds no images")
    return itertools.chain([first], paths)


def list_images(folder: Path) -> list[Path]:
    return list(stream_images(folder))


def open_image(file: Path | IO[bytes], size: int) -> Image.Image:
    """Read an image as a viewer shows it. A large JPEG is decoded only finely enough for `size` pixels a side."""
    name = file if isinstance(file, Path) else file.name
    Image.MAX_IMAGE_PIXELS = None  # our own limit, below, takes its place
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file) as stored:  # they are about odd metadata
            if stored.width * stored.height > MAX_PIXELS:
                raise UserError(f"{name} is {stored.width} x {stored.height}, past the limit of {MAX_PIXELS:,} pixels")
            stored.draft(None, (2 * size, 2 * size))
            ImageOps.exif_transpose(stored, in_place=True)  # which also decodes it
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UserError(f"{name} cannot be read as an image: {first_line(error)}") from error
    image: Image.Image = stored
    if image.mode[0] in "IF":  # 16 bits or floats, which `convert` would clip to white or round to black
        values = np.asarray(image)
        white = 65535 if image.mode[0] == "I" else max(1, values.max())
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def to_pixels(image: Image.Image, channels: int, size: int) -> Tensor:
    """The whole image, resized to a square: (channels, size, size) bytes."""
    image = image.convert("L" if channels == 1 else "RGB").resize((size, size), Image.Resampling.LANCZOS)
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def read_images(files: Sequence[Path | IO[bytes]], channels: int, size: int) -> Tensor:
    """(N, channels, size, size) bytes."""
    pixels = torch.empty(len(files), channels, size, size, dtype=torch.uint8)
    for row, file in enumerate(progress(files, desc="reading images", delay=2, leave=False)):
        pixels[row] = to_pixels(open_image(file, size), channels, size)
    return pixels
