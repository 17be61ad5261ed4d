"""Showing the result of a text run: the table on stdout and the accuracy of every task over time."""

from pathlib import Path
from typing import Any

from harness import plots, published

NAMES = {"meta-aug": "Meta-Aug", "pscl": "PSCL", "ss-mtl": "SS-MTL", "fscl": "FSCL"}


def ablations(config: dict[str, Any]) -> list[str]:
    """The flags that make this run something else than the method that it is named after."""
    switches = ("literal", "equal_steps", "no_augmentation", "no_prototype_labels", "augment")
    words = [f"--{key.replace('_', '-')}" for key in switches if config.get(key)]
    words += [f"--without {name}" for name in config.get("without", [])]
    strength = "none" if config.get("no_augmentation") else "strong"
    for key, usual in {"meta_augmentation": strength, "memory": 5, "inner_lr": 1e-3, "outer_lr": 3e-5}.items():
        words += [f"--{key.replace('_', '-')} {config[key]}"] if config.get(key, usual) != usual else []
    return words


def caption(result: dict[str, Any]) -> str:
    """The method, with the budget and the data that its figures stand on."""
    config, data = result["config"], result["data"]
    method = NAMES.get(config["method"], config["method"])
    method = " ".join([method, *ablations(config)])
    texts = f"{sum(data['labelled']):,} labelled"
    if config["method"] not in ("frozen", "pscl", "fscl"):
        read = sum(min(count, config.get("unlabelled", count)) for count in data["unlabelled"])
        texts += f" and {read:,} unlabelled"
    text = f"{method}, {config['encoder']}, {config['max_tokens']} tokens; {texts} texts of {data['copy']}"
    text += "; no synonyms" * config.get("no_synonyms", False)
    return text + (f"; {sum(data['test']):,} {config['split']} texts" if data["test"] else "; not tested")


def table(result: dict[str, Any]) -> str:
    config, lines = result["config"], [caption(result)]
    if result["metrics"]:
        rows = [*result["history"][-1]["accuracy"].items(), ("accuracy", result["metrics"]["accuracy"])]
        paper = published.META_AUG.get(config["method"] + f"-labels{config['labels']}" * bool(config["labels"]))
        if paper and config["order"] and config["split"] == "test" and ablations(config) in ([], ["--literal"]):
            rows.append(("paper (BERT-base, full size)", paper[config["order"] - 1]))
        width = max(len(name) for name, _ in rows)
        lines += [f"{name:<{width}} {value:5.1f}" for name, value in rows]
    return "\n".join(lines)


def draw(result: dict[str, Any], folder: Path) -> None:
    history = {number: entry["accuracy"] for number, entry in enumerate(result["history"], 1)}
    plots.task_curves(folder / "accuracy.png", caption(result), history)
