"""`--dataset glyphs`: a built-in stand-in for Omniglot, drawn from matplotlib's own fonts and distorted."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from harness.files import cached, digest
from harness.fingerprint import fingerprint
from harness.image_files import to_pixels

# Latin, Greek, Cyrillic, Armenian, Georgian and signs, without letters that look like an earlier one
CHARACTERS = (
    "ABCDEFGHJKLMNPQRSTUVWXYZabdefghikmnqrty2345678?&@#%$"
    "ΓΔΘΛΞΠΣΦΨΩαβγδεζθλμξπσφψω"
    "БДЖИЛЦЧШЪЫЭЮЯЂЉЋ"
    "ԱԲԳԴԵԸԹԺԻԽԾԿՀՁՃՄՆՇՉՊՋՎՐՔՖ"
    "აბგდევზთკლმნჟრტუფქღყშჩცწჭხჯჰ"
    "ÆØÞßðħŁŒ§¶£¥€¢±÷"
)
FONTS = ("DejaVuSans.ttf", "DejaVuSerif.ttf")
CANVAS = 64


def draw_glyphs(channels: int, size: int, per_class: int = 20) -> tuple[Tensor, Tensor]:
    """(N, channels, size, size) bytes, light on dark, and their classes. The same every time."""
    import matplotlib

    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    fonts = [ImageFont.truetype(folder / name, 40) for name in FONTS]
    rng = np.random.default_rng(0)
    corners = np.array([(0, 0), (0, CANVAS), (CANVAS, CANVAS), (CANVAS, 0)])
    images = []
    for character in CHARACTERS:
        for _ in range(per_class):
            font, image = fonts[rng.integers(len(fonts))], Image.new("L", (CANVAS, CANVAS))
            left, top, right, bottom = font.getbbox(character)
            corner = ((CANVAS - left - right) / 2, (CANVAS - top - bottom) / 2)
            ImageDraw.Draw(image).text(corner, character, 255, font)
            quad = (corners + rng.uniform(-3, 3, 2) + rng.uniform(-5, 5, (4, 2))).flatten().tolist()  # shift and warp
            image = image.transform(image.size, Image.Transform.QUAD, quad, Image.Resampling.BILINEAR)
            images.append(to_pixels(image, channels, size))
    return torch.stack(images), torch.arange(len(CHARACTERS)).repeat_interleave(per_class)


def read_glyphs(channels: int, size: int, cache: Path) -> tuple[Tensor, np.ndarray]:
    key = digest(channels, size, fingerprint(__file__))
    pixels, labels = cached(cache / f"glyphs-{key}.pt", lambda: draw_glyphs(channels, size))
    return pixels, labels.numpy()
