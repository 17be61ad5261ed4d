"""The versions of a run folder, and how an older one is read.

Format 2 has signed features and a learning-rate schedule. In format 1, the network of MEML and its
baselines always ended in a ReLU, its attention did not begin with one, and its rate was constant.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.files import read_json, read_tensors, write_tensors
from harness.messages import UserError

FORMAT = 2


def read_record(path: Path) -> dict[str, Any]:
    """A run.json or a result.json of any format so far, with the settings that it implied."""
    record = read_json(path)
    version = record.get("format")
    config = record.get("config")
    if not isinstance(version, int) or not isinstance(config, dict):
        raise UserError(f"{path} is damaged: it lacks its format or its config")
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, and this code reads up to {FORMAT}: upgrade")
    if version == 1 and "oracle" in config and config["filters"]:  # meml.py or a baseline of it
        config.update(last_relu=config["method"] != "anml", schedule="constant")
    return record


def config_to_match(stored: dict[str, Any], identity: dict[str, Any]) -> dict[str, Any]:
    """The config that a command needs if it is to go on in a stored run's folder.

    Format 1 had other names, left unused settings empty, and filled in what we now leave empty.
    """
    old = stored["config"]
    if stored["format"] > 1:
        return old
    typed = {*stored.get("typed", []), *identity.get("typed", [])}
    config = dict(identity["config"])
    for name in config.keys() & old.keys():
        if name in typed or (old[name] is not None and config[name] not in (None, [])):
            config[name] = old[name]
    return config


def upgraded_weights(weights: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Format 1's attention had its linear layers one place earlier."""
    if "attention.0.weight" not in weights or "attention.0.weight" in model.state_dict():
        return weights
    return {
        name.replace("attention.2", "attention.3").replace("attention.0", "attention.1"): weight
        for name, weight in weights.items()
    }


def upgrade_progress(folder: Path, stored: dict[str, Any]) -> None:
    """Format 1's image recipe had another name for its training, and for the clusters in it."""
    path = folder / "progress" / "train.pt"
    if stored["config"].get("method") == "beyond.images" and path.exists():
        saved = read_tensors(path)
        none_yet = torch.zeros((), dtype=torch.long)
        saved["state"]["clusters"] = saved["state"].pop("state").get("clusters", none_yet)
        saved["seconds"]["contrastive"] = saved["seconds"].pop("train")
        write_tensors(path.with_stem("contrastive"), saved)
        path.unlink()
