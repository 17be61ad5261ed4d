"""The frozen encoders that turn photos or texts into vectors. Each can be saved in a model."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
lazy from huggingface_hub import try_to_load_from_cache
lazy from sentence_transformers import SentenceTransformer

from harness.device import Compute
from harness.encoder import Encoder, load_pretrained, quietly
from harness.files import read_json, read_tensors, write_json, write_tensors
from harness.image_files import open_image, to_pixels, to_rgb
from harness.image_sets import COLOUR, GREY, light_on_dark
from harness.messages import UserError, first_line, progress
from harness.runs import read_result
lazy import fusion_tasks
lazy import meml

DEFAULTS = {"photos": "facebook/dinov2-small", "texts": "intfloat/e5-small-v2"}
MAX_TOKENS = 128

Photo = Path | Image.Image


def open_photo(photo: Photo, size: int) -> Image.Image:
    return open_image(photo, size) if isinstance(photo, Path) else to_rgb(photo)


class TextFeatures:
    """Whatever sentence-transformers loads, with the pooling and the prompt of its makers."""

    batch = 512  # enough for texts of like length to be grouped

    def __init__(self, source: str, compute: Compute) -> None:
        # Refuse a model with missing parts, which the library would fill with random weights.
        # This also fetches the weights, or else says why it cannot.
        config = load_pretrained(source, "input_ids")[0].config
        # Without a network, asking the hub about files that are here takes minutes of retries.
        is_here = Path(source).is_dir() or try_to_load_from_cache(source, "modules.json")
        with quietly():
            try:
                self.model: Any = SentenceTransformer(
                    source,
                    device=str(compute.device),
                    local_files_only=bool(is_here),
                    model_kwargs={"dtype": torch.float32},
                )
            except Exception as error:  # the library raises a dozen kinds
                raise UserError(f"cannot load the encoder {source}: {first_line(error)}") from error
        self.model.max_seq_length = min(self.model.max_seq_length or MAX_TOKENS, MAX_TOKENS)
        if config.model_type.startswith("siglip"):  # it reads its vector at the last padding token
            transformer: Any = self.model[0]
            transformer.processing_kwargs = {"text": {"padding": "max_length"}}
        self.prompt = getattr(config, "text_prefix", self.makers_prompt(source))
        self.compute = compute

    def makers_prompt(self, source: str) -> str:
        prompts = {name.lower(): prompt for name, prompt in self.model.prompts.items()}
        usual = self.model.prompts.get(self.model.default_prompt_name or "")
        # E5 asks for its prompt only in its README.
        readme = Path(source, "README.md")
        is_e5 = readme.exists() and b'Use "query: " prefix' in readme.read_bytes()
        if is_e5 or re.search(r"\be5-(small|base|large)", source):
            usual = usual or "query: "
        return prompts.get("classification") or usual or ""

    def __call__(self, texts: Sequence[str]) -> Tensor:
        short = [text[: 40 * MAX_TOKENS] for text in texts]  # so that no whole book is tokenised
        with self.compute.autocast():
            return self.model.encode(
                short, prompt=self.prompt, convert_to_tensor=True, show_progress_bar=False
            )

    def save(self, folder: Path) -> None:
        self.model[0].auto_model.config.text_prefix = self.prompt
        self.model.save(str(folder), create_model_card=False)


class MeanTextFeatures(Encoder):
    """The texts' vectors in a model that began in format 1: always the mean over the tokens."""

    batch = 512


class PhotoFeatures:
    """A Hugging Face image model, fed by its own processor."""

    batch = 64

    def __init__(self, source: str, compute: Compute, format_1: bool = False) -> None:
        model, self.processor = load_pretrained(source, "pixel_values")
        if model.config.model_type == "vit_mae":  # it would hide random patches, as in training
            model.config.mask_ratio = 0.0
        self.model = model.to(compute.device)
        self.compute = compute
        self.format_1 = format_1

    def __call__(self, photos: Sequence[Photo]) -> Tensor:
        images = (open_photo(photo, 256) for photo in photos)
        small = [image.reduce(max(1, min(image.size) // 512)) for image in images]
        inputs = self.processor(small, return_tensors="pt").to(self.compute.device)
        # CLIP and SigLIP also have a tower for texts.
        network = getattr(self.model, "get_image_features", self.model)
        with self.compute.autocast():
            return self.pool(network(**inputs))

    def pool(self, output: Any) -> Tensor:
        """The model's pooled output, or else its class token, or else the mean of its patches."""
        states = output.last_hidden_state  # (N, tokens, D), or (N, D, height, width)
        # ViT's pooler is a dense layer that its classifiers skip, and that is often untrained.
        is_dense = hasattr(getattr(self.model, "pooler", None), "dense")
        if "pooler_output" in output and not is_dense and not self.format_1:
            return output.pooler_output.flatten(1)
        if states.ndim == 4:
            return states.mean(dim=(2, 3))
        if self.format_1 or hasattr(getattr(self.model, "embeddings", None), "cls_token"):
            return states[:, 0]
        return states.mean(dim=1)

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.processor.save_pretrained(folder)


class RunFeatures:
    """The network of a finished run of meml.py or beyond.images, or a model's copy of it."""

    batch = 64
    config: dict[str, Any]

    def __init__(self, folder: Path, compute: Compute) -> None:
        if (folder / "network.json").exists():
            self.config = {"last_relu": True} | read_json(folder / "network.json")  # as in format 1
            weights = read_tensors(folder / "features.pt")
        else:
            config = read_result(folder, ("meml", "beyond.images"))["config"]
            names = ("method", "grey", "filters", "last_relu", "without")
            self.config = {name: config.get(name) for name in names}
            weights = {}
            for name, weight in read_tensors(folder / "checkpoint.pt")["model"].items():
                if name.startswith("features."):
                    weights[name.removeprefix("features.")] = weight
        self.channels, self.size = GREY if self.config["grey"] else COLOUR
        self.network = self.build_network().to(compute.device).eval()
        self.network.load_state_dict(weights)
        self.device = compute.device

    def build_network(self) -> nn.Module:
        config = self.config
        if config["method"] == "meml":
            return meml.build_features(self.channels, config["filters"], config["last_relu"])
        turns = 8 if config["grey"] and "turns" not in config["without"] else 1
        return fusion_tasks.Views(self.channels, turns)

    def __call__(self, photos: Sequence[Photo]) -> Tensor:
        images = (open_photo(photo, self.size) for photo in photos)
        pixels = [to_pixels(image, self.channels, self.size) for image in images]
        if self.config["grey"]:
            pixels = [light_on_dark(image[None])[0] for image in pixels]
        return self.network(torch.stack(pixels).to(self.device) / 255)

    def save(self, folder: Path) -> None:
        write_json(folder / "network.json", self.config)
        write_tensors(folder / "features.pt", self.network.state_dict())


Features = TextFeatures | MeanTextFeatures | PhotoFeatures | RunFeatures


def load_features(kind: str, source: str, compute: Compute, format_1: bool = False) -> Features:
    folder = Path(source)
    if (folder / "run.json").exists() or (folder / "network.json").exists():
        if kind == "texts":
            advice = f"For a Meta-Aug run's encoder, give {folder / 'encoder'}"
            raise UserError(f"{folder} is a run folder. {advice}")
        return RunFeatures(folder, compute)
    if kind == "photos":
        return PhotoFeatures(source, compute, format_1)
    if format_1:
        return MeanTextFeatures(source, MAX_TOKENS, compute)
    return TextFeatures(source, compute)


@torch.no_grad()
def encode(features: Features, inputs: Sequence[Any]) -> Tensor:
    """(N, D) vectors of length 1."""
    starts = range(0, len(inputs), features.batch)
    if len(starts) > 1:
        starts = progress(starts, desc="encoding", unit="batch", delay=2, leave=False)
    parts = [features(inputs[start : start + features.batch]).float().cpu() for start in starts]
    return F.normalize(torch.cat(parts))
