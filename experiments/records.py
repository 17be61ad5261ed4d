"""A folder of finished runs, filed as BUDGET/NAME-SEED/result.json, and the figures that they give."""

import re
from pathlib import Path
from statistics import mean
from typing import Any

from experiments import grid
from experiments.tables import Cell, Record
from harness.messages import UserError
from harness.runs import read_record


def matches(setting: Any, values: list[str]) -> bool:
    """Whether a value of a run's `config` is what a flag with these values gives."""
    if not values:
        return setting is True
    items = setting if isinstance(setting, list) else [setting]
    return len(items) == len(values) and all(
        item == (value if isinstance(item, str | None) else float(value))
        for item, value in zip(items, values, strict=True)
    )


def mismatch(record: Record, name: str, budget: str, seed: str) -> str | None:
    config, wanted = record["config"], grid.options(name, budget) | {"seed": [seed]}
    _, method, *_ = grid.RUNS[name].command.removeprefix("-m ").split()
    if not method.startswith("--") and method != config.get("ablation", config.get("method")):
        return f"it is not {method}"
    wrong = [key for key, values in wanted.items() if not matches(config.get(key), values)]
    wrong += [key for key in record.get("typed", []) if key not in {*wanted, "load", "precision", "no_model"}]
    return f"see its --{wrong[0].replace('_', '-')}" if wrong else None


class Records:
    """The runs of one budget. A record that was made with other flags than its name stands for is refused."""

    def __init__(self, folder: Path, budget: str) -> None:
        self.folder, self.budget = folder, budget
        self.runs: dict[str, dict[int, Record]] = {name: {} for name in grid.RUNS}
        for path in sorted(folder.glob("*/*/result.json")):
            found = re.fullmatch(r"(.+)-(\d+)", path.parent.name)
            if found and found[1] in grid.RUNS and path.parts[-3] == grid.home(found[1], budget):
                record = self.runs[found[1]][int(found[2])] = read_record(path)
                if fault := mismatch(record, found[1], budget, found[2]):
                    raise UserError(f"{path} is not the run that its folder names ({fault}): move or delete it")

    def of(self, runs: list[str] | tuple[str, ...]) -> list[Record]:
        return [record for run in runs for record in self.runs[run].values()]

    def readings(self, cell: Cell) -> dict[int, float | list[float]]:
        """For each seed that all of the cell's runs have."""
        seeds = sorted(set.intersection(*(set(self.runs[run]) for run in cell.runs)))
        if len(copies := {record["data"]["copy"] for record in self.of(cell.runs)}) > 1:
            raise UserError(
                f"{self.folder} has runs of {cell.runs[0]} on other copies of the data: {' and '.join(sorted(copies))}"
            )
        values = {seed: cell.read(*(self.runs[run][seed] for run in cell.runs)) for seed in seeds}
        return {seed: value for seed, value in values.items() if value is not None}

    def by_seed(self, cell: Cell) -> dict[int, float]:
        return {seed: mean(value) if isinstance(value, list) else value for seed, value in self.readings(cell).items()}
