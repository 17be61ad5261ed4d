"""Choose a rehearsal method's settings for Sequential MNIST on the validation split, with the same effort for each.

    python -m experiments.search meml        # also memlx, er and derpp

Trials cover the three buffers, each with a seed of its own. A Gaussian process is fitted to all of them, so that one
lucky run does not win. It proposes the next trial, and in the end the settings for each buffer.
"""

import contextlib
import io
import tempfile
import warnings
from typing import Any

import numpy as np
from numpy.random import default_rng
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from experiments import class_incremental
from experiments.class_incremental import BUFFERS
from harness import flags
from harness.messages import UserError, progress, run_command

SHARED = {"batch": (16, 32, 64), "replay": (16, 32, 64, 128), "lr": (0.03, 0.05, 0.1, 0.2, 0.3)}
INNER = {"inner-lr": (0.001, 0.003, 0.01, 0.03)}
OWN: dict[str, dict[str, Any]] = {
    "er": {},
    "derpp": {"alpha": (0.03, 0.1, 0.3, 1), "beta": (0.25, 0.5, 1, 2)},
    "meml": INNER,
    "memlx": INNER,
}
WORST = 75.0  # accuracy. How much worse a bad or diverged run is says nothing about the good ones


def accuracy(argv: list[str]) -> float:
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                return class_incremental.main([*argv, "--split", "validation", "--out", out])["metrics"]["accuracy"]
        except UserError as error:
            if "diverged" not in str(error):
                raise
            return 0.0


def fit(points: np.ndarray, accuracies: list[float]) -> GaussianProcessRegressor:
    """A model of the logarithm of the error."""
    kernel = ConstantKernel() * Matern(np.full(points.shape[1], 3.0), (2, 6), nu=2.5) + WhiteKernel(0.05, (0.01, 1))
    with warnings.catch_warnings(action="ignore"):  # of scales that reach their bounds
        return GaussianProcessRegressor(kernel, normalize_y=True).fit(points, np.log(100 - np.fmax(accuracies, WORST)))


def main(argv: list[str]) -> None:
    parser = flags.BriefParser(description=__doc__, epilog="Any other flag is passed on to each run.")
    parser.add_argument("method", choices=OWN)
    parser.add_argument("--trials", type=flags.at_least(3), default=27, help="the first third are random (27)")
    args, passed_on = parser.parse_known_args(argv)
    axes = {"buffer": BUFFERS} | SHARED | OWN[args.method]
    grid = np.stack(np.meshgrid(*axes.values()), axis=-1).reshape(-1, len(axes))
    points = (np.log(grid) - np.log(grid).mean(axis=0)) / np.log(grid).std(axis=0)

    def words(row: int) -> list[str]:
        return [f"--{name}={value:g}" for name, value in zip(axes, grid[row], strict=True)]

    def best(buffer: int, optimism: float) -> int:
        rows = np.flatnonzero(grid[:, 0] == buffer)
        error, doubt = fit(points[tried], accuracies).predict(points[rows], return_std=True)
        return rows[(error - optimism * doubt).argmin()]

    tried, accuracies, rng = list[int](), list[float](), default_rng(0)
    evenly = [rng.permutation(np.resize(values, args.trials // 3)) for values in axes.values()]  # a Latin hypercube
    opening = [int((grid == row).all(axis=1).argmax()) for row in np.transpose(evenly)]
    for trial in progress(range(args.trials)):
        tried.append(opening[trial] if trial < len(opening) else best(BUFFERS[trial % len(BUFFERS)], 1))
        accuracies.append(accuracy([args.method, *words(tried[-1]), f"--seed={100 + trial}", *passed_on]))
        print(*words(tried[-1]), accuracies[-1], flush=True)
    for buffer in BUFFERS:
        print("chosen:", *words(best(buffer, -1)))


if __name__ == "__main__":
    run_command(main)
