"""The frozen encoders that turn a user's photos or texts into features. Each can be saved inside a model."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

import fusion_tasks
import meml
from harness.device import Compute
from harness.encoder import Encoder, load_pretrained
from harness.files import read_json, read_tensors, write_json, write_tensors
from harness.image_files import open_image, to_pixels
from harness.image_sets import COLOUR, GREY, light_on_dark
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
        if (folder / "network.json").exists():
            self.config = {"last_relu": True} | read_json(folder / "network.json")
            weights = read_tensors(folder / "features.pt")
        else:
            config = read_result(folder, ("meml", "beyond.images"))["config"]
            names = ("method", "grey", "filters", "last_relu", "without")
            self.config = {name: config.get(name) for name in names}
            weights = read_tensors(folder / "checkpoint.pt")["model"]
            weights = {k.removeprefix("features."): v for k, v in weights.items() if k.startswith("features.")}
        channels = 1 if self.config["grey"] else 3
        if self.config["method"] == "meml":
            network = meml.build_features(channels, self.config["filters"], self.config["last_relu"])
        else:
            turns = 8 if channels == 1 and "turns" not in self.config["without"] else 1
            network = fusion_tasks.Views(channels, turns, 1)
        network.load_state_dict(weights)
        self.network = network.to(compute.device).eval()
        self.device = compute.device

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
