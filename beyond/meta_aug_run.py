"""A finished run of meta_aug.py, or of a baseline that shares its model, as a predictor."""

from dataclasses import dataclass, replace
from pathlib import Path

import common
import meta_aug
from harness.device import Compute
from harness.encoder import Encoder
from harness.files import read_tensors
from harness.messages import UserError
from harness.runs import read_result
from harness.settings import from_config


@dataclass
class MetaAugRun:
    classes: list[str]
    encoder: str  # the name of the one that training began with
    text_columns: list[str]
    label_column: str
    logits: common.Classify


def load_meta_aug_run(folder: Path, compute: Compute) -> MetaAugRun:
    result = read_result(folder, ("meta-aug", "pscl", "ss-mtl", "fscl"))
    settings = from_config(meta_aug.Settings, result["config"])
    if result["format"] == 1:  # which measured distances to the prototypes as they were
        settings = replace(settings, without=(*settings.without, "equal-lengths"))
    if settings.no_model:
        raise UserError(f"{folder} was run with --no-model, so it holds no weights to predict with")
    checkpoint = read_tensors(folder / "checkpoint.pt")
    classes = checkpoint["classes"]
    encoder = Encoder(str(folder / "encoder"), settings.max_tokens, compute)
    model = meta_aug.Model(encoder, len(classes))
    model.load_state_dict(checkpoint["model"] | encoder.state_dict(prefix="encoder."))
    model.memory = checkpoint["memory"]
    classify = meta_aug.classifier(model.to(compute.device), settings)
    logits = common.merging_classes(classify, classes)
    names = list(dict.fromkeys(classes))  # tasks that share a class each have a row for it
    columns = list(settings.text_columns)
    return MetaAugRun(names, settings.encoder, columns, settings.label_column, logits)
