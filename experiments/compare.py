"""Did a change help? Compare finished runs seed by seed, as the page of claims does.

    python -m experiments.compare runs/mine-* --against runs/plain-* --control runs/untrained-*

Runs with one seed share their data, their tasks and their test episodes, so the differences are
paired. A verdict needs three seeds, and both sides must beat the untrained control: between runs
that learnt nothing, any difference is noise.
"""

from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from harness import Record, UserError, run_command, say
from harness.image_runs import interval
from harness.runs import differences, read_result
from harness.settings import BriefParser

Scores = dict[int, float]  # by seed
Side = dict[int, Record]  # one method's runs, by seed
SEEDS = 3
# What two runs must share for their scores to be about the same test
SAME_TEST = ("dataset", "split", "test_tasks", "test_size", "order", "labels", "only")


class Difference(NamedTuple):
    seeds: int
    mean: float
    interval: float  # half of the 95% interval over seeds

    def __str__(self) -> str:
        spread = f" ±{self.interval:.1f}" if self.seeds > 1 else ""
        return f"{self.mean:+.1f}{spread} ({self.seeds})"


def episode_scores(record: Record, metric: str) -> list[float]:
    """A score for each episode, or the only one, or none if the run lacks the metric."""
    if metric in record.get("draws", {}):
        return record["draws"][metric]
    return [record["metrics"][metric]] if metric in record["metrics"] else []


def on_shared_episodes(sides: list[dict[int, list[float]]]) -> list[Scores]:
    """Each side's means over the first episodes, as many as every run has."""
    shared = min((len(scores) for side in sides for scores in side.values()), default=0)
    return [{seed: mean(scores[:shared]) for seed, scores in side.items()} for side in sides]


def paired(first: Scores, second: Scores) -> Difference:
    gaps = [first[seed] - second[seed] for seed in first if seed in second]
    return Difference(len(gaps), mean(gaps or [0]), interval(gaps) or 0)


def verdict(first: Scores, second: Scores, controls: list[Scores], better: str, worse: str) -> str:
    """`controls` are those of the two sides, in their order, as far as they have any."""
    seeds = first.keys() & second.keys()
    if len(seeds) < SEEDS:
        return f"untested: fewer than {SEEDS} seeds"
    for side, control in zip((first, second), controls, strict=False):
        gain = paired({seed: side[seed] for seed in seeds}, control)
        if gain.seeds < SEEDS:
            return f"untested: the control has fewer than {SEEDS} of these seeds"
        if gain.mean <= gain.interval:
            return "untested: not both beat the control"
    gap = paired(first, second)
    if abs(gap.mean) <= gap.interval:
        return "no clear difference"
    return better if gap.mean > 0 else worse


def changes(first: Record, second: Record) -> list[str]:
    """The settings and the files of code in which two runs differ."""
    settings = differences(first["config"], second["config"])
    if first["format"] != second["format"]:  # format 1 left unused settings empty
        configs = (first["config"], second["config"])
        settings = [key for key in settings if None not in [one.get(key) for one in configs]]
    return settings + differences(first.get("code", {}), second.get("code", {}))


def read_side(folders: list[Path]) -> Side:
    side: Side = {}
    for folder in folders:
        if folder.suffix == ".log":  # run_all.sh keeps the logs beside the folders
            continue
        record = read_result(folder)
        seed = record["config"].get("seed")
        if seed in side:
            raise UserError(f"{folder} has seed {seed}, and so has another run on its side")
        side[seed] = record
        for name in changes(next(iter(side.values())), record):
            if name not in ("seed", "load"):
                problem = f"differs from {folders[0]} in more than its seed"
                raise UserError(f"{folder} {problem}: in {name}")
    return side


def refuse_other_test(ours: Side, others: Side, folder: Path) -> None:
    for seed in ours.keys() & others.keys():
        names = [name for name in changes(ours[seed], others[seed]) if name in SAME_TEST]
        if ours[seed]["data"].get("digest") != others[seed]["data"].get("digest"):
            names.append("data")
        if names:
            name = names[0].replace("_", "-")
            raise UserError(f"{folder} has another {name} than the runs it is compared with")


def side_scores(side: Side, metric: str) -> dict[int, list[float]]:
    having = [seed for seed in side if metric in side[seed]["metrics"]]
    return {seed: episode_scores(side[seed], metric) for seed in having}


def main(argv: list[str]) -> None:
    parser = BriefParser(description=__doc__)
    add = partial(parser.add_argument, type=Path, nargs="+", metavar="RUN")
    add("runs", help="of the changed method, one for each seed")
    add("--against", required=True, help="of the other method")
    add("--control", default=[], help="of the untrained control")
    args = parser.parse_args(argv)
    ours = read_side(args.runs)
    theirs = read_side(args.against)
    control = read_side(args.control)
    seeds = sorted(ours.keys() & theirs.keys())
    if not seeds:
        names = f"{args.runs[0]} and {args.against[0]}"
        raise UserError(f"{names} are on sides that have no seed in common")
    refuse_other_test(ours, theirs, args.against[0])
    if control:
        refuse_other_test(ours, control, args.control[0])

    changed = ", ".join(changes(ours[seeds[0]], theirs[seeds[0]])) or "nothing"
    say(f"Seeds {', '.join(map(str, seeds))}. The two sides differ in: {changed}")
    print(f"{'':<16}{'these':>7}{'against':>9}  {'difference':<16}")
    for metric in ours[seeds[0]]["metrics"]:
        sides = [side_scores(side, metric) for side in (ours, theirs, control)]
        first, second, untrained = on_shared_episodes(sides)
        if second:
            these = mean(first[seed] for seed in seeds)
            against = mean(second[seed] for seed in seeds)
            outcome = verdict(first, second, [untrained, untrained], "better", "worse")
            print(f"{metric:<16}{these:7.1f}{against:9.1f}  {paired(first, second)!s:<16}{outcome}")


if __name__ == "__main__":
    run_command(main)
