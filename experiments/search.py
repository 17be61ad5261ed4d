"""Choose a rehearsal method's settings for Sequential MNIST, on the validation split.

    python -m experiments.search meml        # also memlx, er and derpp

Every method gets the same number of trials. They cover the three buffers, each trial with a seed of
its own. A Gaussian process is fitted to all of them, so that one lucky run does not win. It
proposes the next trial, and in the end the settings for each buffer.
"""

import io
import tempfile
import warnings
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import numpy as np
from numpy.random import default_rng
from scipy.stats import rankdata
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from experiments import class_incremental
from experiments.class_incremental import BUFFERS
from harness.messages import UserError, progress, run_command
from harness.settings import BriefParser, number

SHARED_AXES = {
    "buffer": BUFFERS,
    "batch": (8, 16, 32, 64),
    "replay": (16, 32, 64, 128, 256),
    "lr": (0.01, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5),
}
MEML_AXES = {"inner-lr": (0.0003, 0.001, 0.003, 0.01, 0.03)}
OWN_AXES: dict[str, dict[str, Any]] = {
    "er": {},
    "derpp": {"alpha": (0.03, 0.1, 0.3, 1, 3), "beta": (0.25, 0.5, 1, 2, 4)},
    "meml": MEML_AXES,
    "memlx": MEML_AXES,
}


def accuracy(argv: list[str]) -> float:
    """One trial's validation accuracy, or 0 if it diverges."""
    muted = io.StringIO()
    with tempfile.TemporaryDirectory() as out, redirect_stdout(muted), redirect_stderr(muted):
        try:
            result = class_incremental.main([*argv, "--split", "validation", "--out", out])
        except UserError as error:
            if "diverged" not in str(error):
                raise
            return 0.0
    return result["metrics"]["accuracy"]


def most_promising(
    grid: np.ndarray, tried: list[int], accuracies: list[float], buffer: int, optimism: float
) -> int:
    """The row of `grid` whose predicted rank, plus `optimism` deviations, is best at `buffer`."""
    # A trial counts by its rank at its buffer: how far a diverged run fell says nothing of use.
    ranks = np.zeros(len(tried))
    for size in BUFFERS:
        peers = grid[tried, 0] == size
        ranks[peers] = rankdata(np.array(accuracies)[peers]) / (peers.sum() + 1)
    logs = np.log(grid)
    points = (logs - logs.mean(axis=0)) / logs.std(axis=0)
    smooth = Matern(np.full(points.shape[1], 3.0), length_scale_bounds=(2, 6), nu=2.5)
    noise = WhiteKernel(0.05, noise_level_bounds=(0.01, 1))
    process = GaussianProcessRegressor(ConstantKernel() * smooth + noise, normalize_y=True)
    with warnings.catch_warnings(action="ignore"):  # of scales that reach their bounds
        process.fit(points[tried], ranks)
    rows = np.flatnonzero(grid[:, 0] == buffer)
    rank, deviation = process.predict(points[rows], return_std=True)
    return rows[(rank + optimism * deviation).argmax()]


def search(method: str, trials: int, passed_on: list[str]) -> None:
    axes = SHARED_AXES | OWN_AXES[method]
    grid = np.stack(np.meshgrid(*axes.values()), axis=-1).reshape(-1, len(axes))

    def flags(row: int) -> list[str]:
        return [f"--{name}={value:g}" for name, value in zip(axes, grid[row], strict=True)]

    # The first third are a Latin hypercube: on each axis, the values come up in turn.
    rng = default_rng(0)
    columns = [rng.permutation(np.resize(values, trials // 3)) for values in axes.values()]
    tried = [grid.tolist().index(point) for point in np.transpose(columns).tolist()]
    accuracies: list[float] = []
    for trial in progress(range(trials)):
        if trial == len(tried):
            buffer = BUFFERS[trial % len(BUFFERS)]
            tried.append(most_promising(grid, tried, accuracies, buffer, optimism=1))
        words = flags(tried[trial])
        accuracies.append(accuracy([method, *words, f"--seed={100 + trial}", *passed_on]))
        print(*words, accuracies[-1], flush=True)
    for buffer in BUFFERS:
        print("chosen:", *flags(most_promising(grid, tried, accuracies, buffer, optimism=-1)))


def main(argv: list[str]) -> None:
    parser = BriefParser(description=__doc__, epilog="Any other flag is passed on to each run.")
    parser.add_argument("method", choices=OWN_AXES)
    parser.add_argument("--trials", type=number(int, 3), default=27, help="(default: 27)")
    known, passed_on = parser.parse_known_args(argv)
    search(known.method, known.trials, passed_on)


if __name__ == "__main__":
    run_command(main)
