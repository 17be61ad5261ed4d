"""A run on images: opening it, loading its model, and showing its scores."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
lazy from scipy.special import stdtrit

from harness import plots, published
from harness.embeddings import some_clusters
from harness.episodes import check_test
from harness.files import digest, read_tensors
from harness.formats import upgraded_weights
from harness.image_sets import COLOUR_SETS, GREY_SETS
from harness.messages import UserError
from harness.runs import Record, Run, read_result, run_once
from harness.settings import RunSettings, from_config, refuse

if TYPE_CHECKING:
    from common import Splits
    from fusion_tasks import Tasks
    from meml import MetaTestSettings, Model

DATASET_HELP = ", ".join([*GREY_SETS, *COLOUR_SETS, "or a folder"])
TEST_FLAGS = {"dataset", "quick", "load", "ways", "test_draws", "split", "no_finetune"}
Curve = dict[int, tuple[float, float | None]]  # the mean and its interval, by number of classes


def dataset_name(text: str) -> str:
    """A named dataset, or one spelling for each folder: `./cub` is a folder, and `cub` is not."""
    return text if text in (*GREY_SETS, *COLOUR_SETS) else str(Path(text).resolve())


def run_on_images(
    settings: MetaTestSettings, data: Splits, script: str, experiment: Callable[[Run], Record]
) -> Record:
    """`run_once`, with a check that the data can be meta-tested, and the scores on stdout."""
    check_test(data, settings, required=bool(settings.load) or settings.method == "frozen")
    about = data.about
    if settings.load:
        weights = read_tensors(settings.load / "checkpoint.pt")["model"]
        about = about | {"weights": digest(*weights.values())}
    result = run_once(settings, about, script, experiment)
    print(table(result))
    return result


def finish_image_run(
    run: Run, scores: dict[str, list[float]], model: Model | None = None
) -> Record:
    """Write the result, its picture and, if there is a `model`, the checkpoint."""
    draws = {name: np.round(values, 2).tolist() for name, values in scores.items()}
    metrics = {name: round(float(np.mean(values)), 2) for name, values in draws.items()}
    run.notes["intervals"] = {name: interval(values) for name, values in draws.items()}
    if metrics:
        result = run.identity | run.notes | {"metrics": metrics}
        path = run.folder / "accuracy.png"
        plots.accuracy_curves(path, caption(result), "classes learnt", curves(result))
    checkpoint = None
    if model is not None:
        classes = len(model.head[-1].get_parameter("weight"))
        checkpoint = {"classes": classes, "model": model.state_dict()}
    return run.finish(metrics, checkpoint, draws=draws)


@torch.no_grad()
def draw_attention(model: Model, tasks: Tasks, run: Run) -> None:
    if model.attention is not None:
        sheet = some_clusters(tasks.pixels, tasks.members)
        scores = [model.attention(model.features(images / 255)) for images in sheet]
        weights = [row.softmax(dim=0) for row in scores]
        title = "Each row is one task. The darker an image's frame, the more attention it gets"
        plots.cluster_sheet(run.folder / "attention.png", title, sheet, weights)


# Loading


def presets_for_loading(given: MetaTestSettings) -> dict[str, Any]:
    """Images are read as the model was trained on them, and by default from the same dataset."""
    assert given.load
    allowed = TEST_FLAGS | RunSettings.__annotations__.keys() | {"ablation"}
    refuse(given, sorted(given.typed - allowed), "with --load")
    trained = read_result(given.load, (given.method,))
    if "trained" in trained:
        raise UserError(f"{given.load} only tested a model: load {trained['config']['load']}")
    changes = {name: trained["config"][name] for name in ("dataset", "grey")}
    return changes | {"test_draws": 5} if given.quick else changes


def load_model(settings: MetaTestSettings, build: Callable[[Any, int], Model], run: Run) -> Model:
    """The model of the run that --load names. How it was trained goes into this run's result."""
    assert settings.load
    trained = read_result(settings.load)
    checkpoint = read_tensors(settings.load / "checkpoint.pt")
    model = build(from_config(type(settings), trained["config"]), checkpoint["classes"])
    try:
        model.load_state_dict(upgraded_weights(checkpoint["model"], model))
    except RuntimeError as error:
        message = f"{settings.load} holds weights that do not fit the network as it is now built"
        raise UserError(message) from error
    run.notes["trained"] = {"config": trained["config"], "data": trained["data"]}
    return model


# Showing the scores


def interval(values: list[float]) -> float | None:
    """Half the width of the mean's 95% confidence interval (Student's t). None for one value."""
    if len(values) < 2:
        return None
    standard_error = np.std(values, ddof=1) / math.sqrt(len(values))
    return float(stdtrit(len(values) - 1, 0.975) * standard_error)


def method_name(config: dict[str, Any]) -> str:
    if config["method"] == "frozen":
        return f"frozen {config['features']}"
    if config["method"] == "beyond.images":
        parts = ["beyond.images", f"1 + {config['rounds']} rounds of {config['epochs']} epochs"]
        parts += [f"without {name}" for name in config["without"]]
        if config["meta_example"]:
            parts.append("meta-example")
        if config.get("train_size"):
            parts.append(f"on {config['train_size']:,} images")
        return ", ".join(parts)
    name = "MEMLX" if config.get("memlx") else config["method"].upper()
    if config["oracle"]:
        name = f"Oracle {name}"
    return f"{name} ({config['ablation']})" if config.get("ablation") else name


def caption(result: Record) -> str:
    """The method, with the budget and the data that its figures stand on."""
    trained = result.get("trained", result)
    config = trained["config"]
    parts = [method_name(config)]
    if config["method"] in ("meml", "oml", "anml"):
        parts.append(f"{config['steps']:,} steps on {trained['data']['copy']}")
        if config["embedding"] == "contrastive":
            parts.append("contrastive embedding")
    if config["method"] in ("meml", "oml", "anml") or config.get("features") == "untrained":
        parts.append(f"{config['filters']} filters")
    if config.get("last_relu"):
        parts.append("last ReLU")
    if not result["metrics"]:
        return f"{', '.join(parts)}; no meta-test"
    episodes = f"{result['config']['test_draws']} episodes"
    classes = f"the {result['config']['split']} classes of {result['data']['copy']}"
    return f"{', '.join(parts)}; {episodes} from {classes}"


def curves(result: Record) -> dict[str, Curve]:
    """Ours, and then the paper's where it has the same experiment."""
    rows: dict[str, Curve] = {}
    for metric, mean in result["metrics"].items():
        kind, ways = metric.split("@")
        rows.setdefault(kind, {})[int(ways)] = mean, result["intervals"][metric]
    rows = {kind: dict(sorted(curve.items())) for kind, curve in sorted(rows.items())}
    config = result.get("trained", result)["config"]
    dataset = result["config"]["dataset"]
    name = f"{config['dataset']}-{method_name(config).lower().replace(' ', '-')}"
    paper = published.FUSION.get(name if config["dataset"] == dataset else f"{name}-to-{dataset}")
    if paper and "finetune" in rows and result["config"]["split"] == "test":
        points = zip(published.WAYS[dataset], paper, strict=True)
        rows["paper, finetune"] = {ways: (score, None) for ways, score in points}
    return rows


def table(result: Record) -> str:
    rows = curves(result)
    lines = [caption(result)]
    ways = sorted({classes for curve in rows.values() for classes in curve})
    if rows:
        lines.append("classes".ljust(16) + "".join(f"{classes:>6}".ljust(12) for classes in ways))
    for kind, curve in rows.items():
        lines.append(kind.ljust(16) + "".join(cell(curve, classes).ljust(12) for classes in ways))
    return "\n".join(line.rstrip() for line in lines)


def cell(curve: Curve, classes: int) -> str:
    if classes not in curve:
        return ""
    mean, spread = curve[classes]
    return f"{mean:6.1f}" if spread is None else f"{mean:6.1f} +-{spread:.1f}"
