"""Each kind of encoder gives the vector that its makers intend, also from a model's copy of it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image

from beyond.features import encode, load_features
from harness.device import choose_compute

TOWER = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
VISION = TOWER | {"image_size": 16, "patch_size": 4}
BOTH = {
    "vision_config": VISION,
    "text_config": TOWER
    | {"vocab_size": 60, "eos_token_id": 3, "bos_token_id": 2, "pad_token_id": 0},
}
SWIN = {"image_size": 16, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 2}
RESNET = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}
TEXTS = ["cat dog", "the bread and the soup of old"]


def class_token(model, pixels):
    return model(pixels).last_hidden_state[:, 0]


def patch_mean(model, pixels):
    return model(pixels).last_hidden_state.mean(dim=1)


def image_features(model, pixels):
    return model.get_image_features(pixel_values=pixels).pooler_output


def unmasked(model, pixels):
    model.config.mask_ratio = 0.0
    return class_token(model, pixels)


PHOTO_MODELS = {
    "ViT": (VISION, class_token),
    "Dinov2": (VISION, class_token),
    "ViTMAE": (VISION, unmasked),
    "IJepa": (VISION, patch_mean),
    "Swin": (SWIN, patch_mean),
    "ResNet": (RESNET, lambda model, pixels: model(pixels).last_hidden_state.mean(dim=(2, 3))),
    "SiglipVision": (VISION, lambda model, pixels: model(pixels).pooler_output),
    "CLIP": (BOTH, image_features),
    "Siglip": (BOTH, image_features),
}


def assert_gives(kind, source, inputs, expected):
    for copy in ("first copy", "second copy"):
        features = load_features(kind, str(source), choose_compute("cpu", "fp32"))
        assert torch.allclose(encode(features, inputs), F.normalize(expected), atol=1e-5)
        source = Path(copy)
        features.save(source)


@pytest.mark.parametrize("name", PHOTO_MODELS)
def test_photo_encoders(name):
    options, intended = PHOTO_MODELS[name]
    model = getattr(hf, f"{name}Model")(getattr(hf, f"{name}Config")(**options)).eval()
    processor = hf.ViTImageProcessor(size={"height": 16, "width": 16})
    model.save_pretrained("encoder")
    processor.save_pretrained("encoder")
    images = [Image.fromarray(torch.randint(256, (20, 20, 3)).byte().numpy()) for _ in range(2)]
    processor = hf.AutoImageProcessor.from_pretrained("encoder")
    pixels = processor(images, return_tensors="pt")["pixel_values"]
    assert_gives("photos", "encoder", images, intended(model, pixels))


def states(folder, prompt=""):
    model = hf.AutoModel.from_pretrained(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    return [model(**tokenizer(prompt + text, return_tensors="pt"))[0][0] for text in TEXTS]


def test_a_text_encoder_has_its_own_pooling_and_prompt(tiny_encoder):
    folder = shutil.copytree(tiny_encoder, Path("bge"))
    (folder / "pool").mkdir()
    modules = [("", "Transformer"), ("pool", "Pooling")]
    files = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate(modules)
        ],
        "pool/config.json": {
            "word_embedding_dimension": 32,
            "pooling_mode_cls_token": True,
            "pooling_mode_mean_tokens": False,
        },
        "config_sentence_transformers.json": {"prompts": {"Classification": "good "}},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    expected = torch.stack([tokens[0] for tokens in states(folder, "good ")])
    assert_gives("texts", folder, TEXTS, expected)


@pytest.mark.parametrize(
    ("place", "readme", "prompt"),
    [
        ("plain", "", ""),
        ("models--intfloat--e5-small-v2/snapshots/0a1b", "", "query: "),
        ("renamed", 'Use "query: " prefix for classification', "query: "),
    ],
)
def test_e5_has_its_prefix_in_any_folder(tiny_encoder, place, readme, prompt):
    folder = shutil.copytree(tiny_encoder, Path(place))
    (folder / "README.md").write_text(readme)
    expected = torch.stack([tokens.mean(dim=0) for tokens in states(folder, prompt)])
    assert_gives("texts", folder, TEXTS, expected)


@pytest.mark.parametrize(("name", "padding"), [("CLIP", True), ("Siglip", "max_length")])
def test_the_text_tower_of_a_model_with_two(tiny_encoder, name, padding):
    model = getattr(hf, f"{name}Model")(getattr(hf, f"{name}Config")(**BOTH)).eval()
    length = model.config.text_config.max_position_embeddings
    tokenizer = hf.AutoTokenizer.from_pretrained(
        tiny_encoder, model_max_length=length, model_input_names=["input_ids"]
    )
    model.save_pretrained("encoder")
    images = getattr(hf, f"{name}ImageProcessor")()
    getattr(hf, f"{name}Processor")(images, tokenizer).save_pretrained("encoder")
    tokens = tokenizer(TEXTS, padding=padding, return_tensors="pt")
    assert_gives("texts", "encoder", TEXTS, model.get_text_features(**tokens).pooler_output)
