"""Showing the result of a meta-test: the table on stdout and the accuracy curve."""

from pathlib import Path
from typing import Any

from harness import plots, published


def name(config: dict[str, Any]) -> str:
    if config["method"] == "frozen":
        return f"frozen {config['features']}"
    if config["method"] == "beyond.images":
        changes = "".join(f", without {name}" for name in config["without"]) + ", meta-example" * config["meta_example"]
        changes += f", on {config['train_size']:,} images" if config.get("train_size") else ""
        return f"beyond.images, 1 + {config['rounds']} rounds of {config['epochs']} epochs{changes}"
    method = ("Oracle " if config["oracle"] else "") + ("MEMLX" if config.get("memlx") else config["method"].upper())
    return f"{method} ({config['ablation']})" if config.get("ablation") else method


def caption(result: dict[str, Any]) -> str:
    """The method, with the budget and the data that its figures stand on."""
    config, data = result["config"], result["data"]
    trained = result.get("trained", result)
    text = name(trained["config"])
    if trained["config"].get("steps"):
        text += f", {trained['config']['steps']:,} steps on {trained['data']['copy']}"
    if filters := trained["config"].get("filters"):
        text += f", {filters} filters"
    if not result["metrics"]:
        return f"{text}; no meta-test"
    return f"{text}; {config['test_draws']} draws from the {config['split']} classes of {data['copy']}"


def curves(result: dict[str, Any]) -> dict[str, dict[int, tuple[float, float | None]]]:
    """Ours, then the paper's where it has the same experiment."""
    rows: dict[str, dict[int, tuple[float, float | None]]] = {}
    for metric, mean in result["metrics"].items():
        kind, ways = metric.split("@")
        rows.setdefault(kind, {})[int(ways)] = mean, result["intervals"][metric]
    config = result.get("trained", result)["config"]
    dataset = result["config"]["dataset"]
    run = f"{config['dataset']}-{name(config).lower().replace(' ', '-')}"
    paper = published.FUSION.get(run if config["dataset"] == dataset else f"{run}-to-{dataset}")
    if paper and "finetune" in rows and result["config"]["split"] == "test":
        rows["paper, finetune"] = {n: (value, None) for n, value in zip(published.WAYS[dataset], paper, strict=True)}
    return rows


def table(result: dict[str, Any]) -> str:
    rows, lines = curves(result), [caption(result)]
    if rows:
        ways = sorted({n for row in rows.values() for n in row})
        lines.append(f"{'classes':<16}" + "".join(f"{n:>6}      " for n in ways))
        for kind, row in rows.items():
            cells = [row.get(n) for n in ways]
            text = [
                f"{cell[0]:6.1f}" + ("" if cell[1] is None else f" +-{cell[1]:.1f}") if cell else "" for cell in cells
            ]
            lines.append(f"{kind:<16}" + "".join(f"{cell:<12}" for cell in text))
    return "\n".join(line.rstrip() for line in lines)


def draw(result: dict[str, Any], folder: Path) -> None:
    if result["metrics"]:
        plots.accuracy_curves(folder / "accuracy.png", caption(result), "classes learnt", curves(result))
