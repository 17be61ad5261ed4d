"""Look for better settings for a rehearsal method on Sequential MNIST's validation split.

    python -m experiments.search meml                # also memlx, er and derpp
    python -m experiments.search er --batch 8        # start from other settings

At each buffer, every setting is halved and doubled in turn, so the search has no edge. The best of
these trials was partly lucky, and so must beat the present settings again on fresh seeds.
"""

import io
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from statistics import mean

from experiments import class_incremental
from experiments.class_incremental import BUFFERS, TUNED
from harness import UserError, read_flags, run_command
from harness.settings import BriefParser, dashed

SEARCHED = ("batch", "replay", "lr", "inner_lr", "alpha", "beta")
TRIAL_SEED = 100  # the tables' seeds are 0 to 4
FRESH_SEEDS = (101, 102, 103)


def accuracy(argv: list[str]) -> float:
    """One run's validation accuracy, or 0 if it diverges."""
    muted = io.StringIO()
    with tempfile.TemporaryDirectory() as out, redirect_stdout(muted), redirect_stderr(muted):
        try:
            result = class_incremental.main([*argv, "--split", "validation", "--out", out])
        except UserError as error:
            if "diverged" not in str(error):
                raise
            return 0.0
    return result["metrics"]["accuracy"]


def neighbours(argv: list[str]) -> list[str]:
    """A flag that halves, and one that doubles, each setting of the run that `argv` describes."""
    settings = read_flags(class_incremental.Settings, argv, None, class_incremental.presets)
    flags = []
    for name in SEARCHED:
        value = getattr(settings, name)
        if value:
            half = max(1, value // 2) if name in ("batch", "replay") else value / 2
            flags += [f"{dashed(name)}={half}", f"{dashed(name)}={2 * value}"]
    return flags


def improve(argv: list[str]) -> list[str]:
    """`argv`, with one more flag if that is better."""

    def score(words: list[str], *seeds: int) -> float:
        scores = [accuracy([*words, f"--seed={seed}"]) for seed in seeds]
        print(*words, scores, flush=True)
        return mean(scores)

    candidates = [argv] + [[*argv, flag] for flag in neighbours(argv)]
    best = max(candidates, key=lambda words: score(words, TRIAL_SEED))
    if best != argv and score(best, *FRESH_SEEDS) > score(argv, *FRESH_SEEDS):
        return best
    return argv


def main(argv: list[str]) -> None:
    parser = BriefParser(description=__doc__, epilog="Any other flag is passed on to each run.")
    parser.add_argument("method", choices=["meml", "memlx", *TUNED])
    parser.add_argument("--buffer", nargs="+", default=BUFFERS, help="(default: 200 500 5120)")
    known, passed_on = parser.parse_known_args(argv)
    if known.method in TUNED:
        passed_on.append("--tuned")
    for buffer in known.buffer:
        print("chosen:", *improve([known.method, f"--buffer={buffer}", *passed_on]))


if __name__ == "__main__":
    run_command(main)
