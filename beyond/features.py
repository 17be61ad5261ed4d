"""The frozen encoders that turn a user's photos or texts into features. Each can be saved inside a model."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

import meml
from common import COLOUR, GREY, light_on_dark
from harness.device import Compute
from harness.encoder import Encoder, load_pretrained
from harness.files import read_json, read_tensors, write_json, write_tensors
from harness.image_files import open_image, to_pixels
from harness.messages import UserError
from harness.runs import read_result

DEFAULTS = {"photos": "facebook/dinov2-small", "texts": "intfloat/e5-small-v2"}


class TextFeatures:
    batch = 512  # enough for texts of like length to be grouped

    def __init__(self, source: str, compute: Compute) -> None:
        self.encoder = Encoder(source, 128, compute)

    def __call__(self, texts: Sequence[str]) -> Tensor:
        return self.encoder(texts)

    def save(self, folder: Path) -> None:
        self.encoder.save(folder)


class PhotoFeatures:
    """A Hugging Face image model, fed by its own processor: a transformer's class token, or pooled feature maps."""

    batch = 64

    def __init__(self, source: str, compute: Compute) -> None:
        model, self.processor = load_pretrained(source, "pixel_values")
        self.model, self.compute = model.to(compute.device), compute

    def __call__(self, paths: Sequence[Path]) -> Tensor:
        photos = (open_image(path, 256) for path in paths)
        small = [photo.reduce(factor) if (factor := min(photo.size) // 512) > 1 else photo for photo in photos]
        pixels = self.processor(small, return_tensors="pt")["pixel_values"]
        with self.compute.autocast():
            states = self.model(pixel_values=pixels.to(self.compute.device)).last_hidden_state
        return (states[:, 0] if states.ndim == 3 else states.mean(dim=(2, 3))).float()

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.processor.save_pretrained(folder)


class RunFeatures:
    """The features of a finished run of meml.py or beyond.images. In a model: `network.json` and `features.pt`."""

    batch = 64

    def __init__(self, folder: Path, compute: Compute) -> None:
        from beyond import images  # not at the top: `python -m beyond.images` would then load that file twice

        builders: dict[str, Callable] = {"meml": meml.build_model, "beyond.images": images.build_model}
        if (folder / "network.json").exists():
            self.config = read_json(folder / "network.json")
            model = builders[self.config["method"]](Namespace(**self.config), 1)
            model.features.load_state_dict(read_tensors(folder / "features.pt"))
        else:
            config = read_result(folder, tuple(builders))["config"]
            model, _ = meml.load_model(folder, config["method"], builders[config["method"]])
            self.config = {key: config.get(key) for key in ("method", "grey", "filters", "without", "meta_example")}
        self.network, self.device = compute.place(model).features.eval(), compute.device

    def __call__(self, paths: Sequence[Path]) -> Tensor:
        channels, size = GREY if self.config["grey"] else COLOUR
        pixels = [to_pixels(open_image(path, size), channels, size) for path in paths]
        if self.config["grey"]:
            pixels = [light_on_dark(image[None])[0] for image in pixels]
        return self.network(torch.stack(pixels).to(self.device) / 255)

    def save(self, folder: Path) -> None:
        write_json(folder / "network.json", self.config)
        write_tensors(folder / "features.pt", self.network.state_dict())


Features = TextFeatures | PhotoFeatures | RunFeatures


def load_features(kind: str, source: str, compute: Compute) -> Features:
    folder = Path(source)
    if (folder / "run.json").exists() or (folder / "network.json").exists():
        if kind == "texts":
            raise UserError(f"{folder} is a run folder. For a Meta-Aug run's encoder, give {folder / 'encoder'}")
        return RunFeatures(folder, compute)
    return TextFeatures(source, compute) if kind == "texts" else PhotoFeatures(source, compute)
