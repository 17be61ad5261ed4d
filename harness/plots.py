"""The pictures that a run saves. matplotlib is imported only when one is drawn."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
lazy import matplotlib
lazy from matplotlib.figure import Figure

from harness.files import atomic


@contextmanager
def picture(path: Path, title: str, size: tuple[float, float] = (6.4, 4.2)) -> Iterator[Any]:
    """Axes to draw on, saved to `path` at the end. Text is drawn as typed, dollar signs too."""
    with matplotlib.rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        figure = Figure(figsize=size, layout="constrained")
        axes = figure.subplots()
        axes.set_title(title, fontsize=10, wrap=True)
        yield axes
        with (
            atomic(path) as file,
            warnings.catch_warnings(action="ignore"),
        ):  # of letters that the font lacks
            figure.savefig(file, format="png", dpi=120)


def accuracy_curves(
    path: Path, title: str, x_label: str, curves: Mapping[str, Mapping[Any, Sequence[Any]]]
) -> None:
    """`curves[name][x]` is an accuracy and its interval, or None. The paper's are dashed."""
    with picture(path, title) as axes:
        for name, points in curves.items():
            mean, spread = np.array(list(points.values()), dtype=float).T
            (line,) = axes.plot(
                list(points), mean, "x--" if name.startswith("paper") else "o-", label=name
            )
            axes.fill_between(
                list(points), mean - spread, mean + spread, color=line.get_color(), alpha=0.2, lw=0
            )
        axes.set(xlabel=x_label, ylabel="accuracy (%)", ylim=(0, 100))
        axes.set_xticks(sorted({x for points in curves.values() for x in points}))
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8)


def scatter(
    path: Path, title: str, x_label: str, points: Mapping[str, tuple[float, float]]
) -> None:
    """A named point for each method."""
    with picture(path, title) as axes:
        for name, point in points.items():
            axes.plot(*point, "o")
            axes.annotate(name, point, xytext=(5, 3), textcoords="offset points", fontsize=8)
        axes.set(xlabel=x_label, ylabel="accuracy (%)")
        axes.margins(0.12)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)


def task_curves(path: Path, title: str, history: Mapping[int, Mapping[str, float]]) -> None:
    """Every task's accuracy over time. `history[n]` has them after n tasks were learnt."""
    curves: dict[str, dict[int, tuple[float, None]]] = {}
    for learnt, accuracies in history.items():
        for task, accuracy in accuracies.items():
            curves.setdefault(task, {})[learnt] = accuracy, None
    if curves:
        accuracy_curves(path, title, "tasks learnt", curves)


def cluster_sheet(
    path: Path, title: str, rows: Sequence[Tensor], weights: Sequence[Tensor] | None = None
) -> None:
    """A row of images (K, C, H, W) for each cluster. A darker frame is a larger weight."""
    side = rows[0].shape[-1]
    columns = max(map(len, rows))
    edge = side // 7
    cell = side + 2 * edge + 2
    sheet = np.ones((len(rows) * cell, columns * cell, 3))
    for i, row in enumerate(rows):
        for j, image in enumerate(row.cpu()):
            tile = sheet[i * cell + 1 : (i + 1) * cell - 1, j * cell + 1 : (j + 1) * cell - 1]
            if weights is not None:
                tile[:] = matplotlib.colormaps["Oranges"](
                    float(weights[i][j] / weights[i].max()) * 0.95
                )[:3]
            tile[edge:-edge, edge:-edge] = image.permute(1, 2, 0).numpy() / 255
    with picture(path, title, (max(6, 0.45 * columns), 0.45 * len(rows) + 0.6)) as axes:
        axes.imshow(sheet, interpolation="nearest")
        axes.set_axis_off()
