"""Images as people really save them."""

from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from harness import image_files
from harness.image_files import list_images, read_images
from harness.messages import UserError

PICTURE = np.full((40, 60), 255, np.uint8)
PICTURE[:16, :24], PICTURE[24:, 32:] = 0, 128


def save_rotated(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=95)


def save_as_ink(image, path):
    ink = Image.new("RGBA", image.size)
    ink.putalpha(Image.fromarray(255 - PICTURE))
    ink.save(path)


FORMS = {
    "UPPER.JPG": lambda image, path: image.convert("RGB").save(path, quality=95),
    "palette.gif": lambda image, path: image.convert("P").save(path),
    "sixteen.png": lambda _, path: Image.fromarray(PICTURE.astype(np.uint16) * 257).save(path),
    "sixteen.tif": lambda _, path: Image.fromarray(PICTURE.astype(np.uint16) * 257).save(path),
    "float.tif": lambda _, path: Image.fromarray(PICTURE.astype(np.float32) / 255).save(path),
    "cmyk.jpg": lambda image, path: image.convert("CMYK").save(path, quality=95),
    "larger é.webp": lambda image, path: image.resize((600, 400), 0).save(path, lossless=True),
    "phone.HEIC": lambda image, path: pillow_heif.from_pillow(image).save(path, quality=95),
    "renamed.jpg": lambda image, path: pillow_heif.from_pillow(image).save(path, quality=95),
    "int32.tif": lambda _, path: Image.fromarray(PICTURE.astype(np.int32)).save(path),
    "twelve.tif": lambda _, path: Image.fromarray(PICTURE.astype(np.uint16) * 16).save(path),
    "signed.tif": lambda _, path: Image.fromarray(PICTURE.astype(np.int32) * 8 - 1000).save(path),
    "nan.tif": lambda _, path: Image.fromarray(np.where(PICTURE, PICTURE, np.float32("nan"))).save(
        path
    ),
    "rotated.jpg": save_rotated,
    "transparent.png": save_as_ink,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_reads_as_the_clean_one(name):
    image = Image.fromarray(PICTURE)
    image.save("clean.png")
    FORMS[name](image, name)
    first, second = read_images(list_images(Path()), 3, 28).float()
    assert (first - second).abs().mean() < 2


def test_system_files_are_passed_over():
    Path(".thumbnails").mkdir()
    for name in (".DS_Store", "Thumbs.db", "._a.png", "notes.txt", ".thumbnails/a.png", "a.png"):
        Path(name).touch()
    assert list_images(Path()) == [Path("a.png")]


@pytest.mark.parametrize("name", ["cut.png", "cut.jpg", "photo.HEIC"])
def test_an_unreadable_image_is_named(name):
    Image.fromarray(PICTURE).save(name, "jpeg" if "jpg" in name else "png")
    Path(name).write_bytes(Path(name).read_bytes()[: -60 if "cut" in name else 3])
    with pytest.raises(UserError, match=f"{name} cannot be read"):
        read_images(list_images(Path()), 3, 28)


def test_an_image_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(image_files, "MAX_PIXELS", 2000)
    Image.fromarray(PICTURE).save("big.png")
    with pytest.raises(UserError, match=r"big\.png is 60 x 40, past the limit"):
        read_images([Path("big.png")], 3, 28)


def test_reading_changes_nothing_in_pillow():
    FORMS["phone.HEIC"](Image.fromarray(PICTURE), "a.heic")
    before = Image.MAX_IMAGE_PIXELS
    read_images([Path("a.heic")], 3, 28)
    assert before and before == Image.MAX_IMAGE_PIXELS
    assert ".heic" not in Image.registered_extensions()
