"""Did a change help? Compare finished runs seed by seed, as the page of claims does.

    python -m experiments.compare runs/mine-* --against runs/plain-* --control runs/untrained-*

Runs with one seed share their data, their tasks and their test draws, so the differences are paired. A verdict needs
three seeds, and both sides must beat the untrained control: between runs that learnt nothing, any difference is noise.
"""

from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from common import interval
from harness import flags
from harness.messages import UserError, run_command, say
from harness.runs import differences, read_result

BySeed = dict[int, float]
SEEDS = 3
# What two runs must share for their scores to be about the same test
SAME_TEST = ("dataset", "split", "test_draws", "test_tasks", "test_size", "order", "labels", "only")


class Difference(NamedTuple):
    seeds: int
    mean: float
    interval: float  # half of the 95% interval over seeds

    def __str__(self) -> str:
        spread = f" ±{self.interval:.1f}" if self.seeds > 1 else ""
        return f"{self.mean:+.1f}{spread} ({self.seeds})" if self.seeds else "-"


def paired(first: BySeed, second: BySeed) -> Difference:
    gaps = [first[seed] - second[seed] for seed in first if seed in second]
    return Difference(len(gaps), mean(gaps or [0]), interval(gaps) or 0)


def verdict(first: BySeed, second: BySeed, controls: list[BySeed], words: tuple[str, str]) -> str:
    """Each side has its control, or none has. `words` are for a first side that is better, and for a worse one."""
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
    return words[gap.mean < 0] if abs(gap.mean) > gap.interval else "no clear difference"


def by_seed(folders: list[Path]) -> dict[int, dict[str, Any]]:
    """The results of one method's runs."""
    records: dict[int, dict[str, Any]] = {}
    for folder in (path for path in folders if path.suffix != ".log"):  # run_all.sh keeps logs beside the folders
        record = read_result(folder)
        seed, other = record["config"].get("seed"), next(iter(records.values()), record)
        if seed in records:
            raise UserError(f"{folder} has seed {seed}, and so has another run on its side")
        changes = differences(other["config"] | {"seed": seed, "load": 0}, record["config"] | {"load": 0})
        if changes := changes + differences(other.get("code", {}), record.get("code", {})):
            raise UserError(f"{folder} differs from {folders[0]} in more than its seed: in {changes[0]}")
        records[seed] = record
    return records


def check_pairs(ours: dict[int, dict[str, Any]], others: dict[int, dict[str, Any]], folder: Path) -> None:
    for seed in ours.keys() & others.keys():
        first, second = ({key: r["config"].get(key) for key in SAME_TEST} for r in (ours[seed], others[seed]))
        first["data"], second["data"] = (r["data"].get("digest") for r in (ours[seed], others[seed]))
        if changes := differences(first, second):
            raise UserError(f"{folder} has another {changes[0].replace('_', '-')} than the runs it is compared with")


def main(argv: list[str]) -> None:
    parser = flags.BriefParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="of the changed method, one for each seed")
    parser.add_argument("--against", type=Path, nargs="+", required=True, metavar="RUN", help="of the other method")
    parser.add_argument("--control", type=Path, nargs="+", default=[], metavar="RUN", help="of the untrained control")
    args = parser.parse_args(argv)
    ours, theirs, control = sides = [by_seed(folders) for folders in (args.runs, args.against, args.control)]
    if not (seeds := sorted(ours.keys() & theirs.keys())):
        raise UserError(f"{args.runs[0]} and {args.against[0]} are on sides that have no seed in common")
    check_pairs(ours, theirs, args.against[0])
    if control:
        check_pairs(ours, control, args.control[0])
    first, second = ours[seeds[0]], theirs[seeds[0]]
    changes = differences(first["config"], second["config"]) + differences(first["code"], second["code"])
    say(f"Seeds {', '.join(map(str, seeds))}. The two sides differ in: {', '.join(changes) or 'nothing'}")
    print(f"{'':<16}{'these':>7}{'against':>9}  {'difference':<16}")
    for metric in (name for name in first["metrics"] if name in second["metrics"]):
        a, b, c = ({s: r["metrics"][metric] for s, r in side.items() if metric in r["metrics"]} for side in sides)
        means = [mean(side[seed] for seed in seeds) for side in (a, b)]
        outcome = verdict(a, b, [c, c], ("better", "worse"))
        print(f"{metric:<16}{means[0]:7.1f}{means[1]:9.1f}  {paired(a, b)!s:<16}{outcome}")


if __name__ == "__main__":
    run_command(main)
