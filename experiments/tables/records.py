"""Finished runs, by names such as "cpu/omniglot-meml-0", and the readings that they give.

They come from a folder of BUDGET/NAME-SEED/result.json, or from a JSON Lines file.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import mean
from typing import Any

from experiments.tables import grid
from experiments.tables.layouts import Cell, Reading
from harness import Record, UserError
from harness.files import atomic, digest
from harness.formats import FORMAT, read_record
from harness.settings import dashed

FREE_FLAGS = {"load", "precision", "no_model"}  # they do not make a run another run


def read_records(source: Path) -> dict[str, Record]:
    if source.is_dir():
        paths = sorted(source.glob("*/*-[0-9]*/result.json"))
        return {path.parent.relative_to(source).as_posix(): read_record(path) for path in paths}
    if source.suffix != ".jsonl":
        raise UserError(f"{source} is neither a folder of runs nor a .jsonl file of records")
    records = {}
    for number, line in enumerate(source.read_bytes().splitlines(), 1):
        try:
            record = dict(json.loads(line))
            name = str(record.pop("name"))
            too_new = record["format"] > FORMAT
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{source}, line {number}, is not a record: {error!r}") from error
        if too_new:
            raise UserError(f"{source}, line {number}, has a format above {FORMAT}: upgrade")
        if name in records:
            raise UserError(f"{source}, line {number}, is a second record of {name}")
        records[name] = record
    return records


def write_records(path: Path, records: dict[str, Record]) -> None:
    with atomic(path) as file:
        for name in sorted(records):
            line = json.dumps({"name": name, **records[name]}, separators=(",", ":"))
            file.write(f"{line}\n".encode())


def compact(record: Record) -> Record:
    """A record to publish: one digest for each version of its code, and no path of its machine."""

    def shorten(part: dict[str, Any]) -> dict[str, Any]:
        for key, value in part.items():
            if key in ("code", "earlier_code") and not isinstance(value, str):
                part[key] = digest(value)
            elif isinstance(value, str) and (key == "load" or Path(value).is_absolute()):
                part[key] = Path(value).name
        return part

    return json.loads(json.dumps(record), object_hook=shorten)


def split_name(filed_as: str, budget: str) -> tuple[str, int] | None:
    """The run and the seed, if this is the name of one of the budget's runs."""
    name, _, seed = filed_as.partition("/")[2].rpartition("-")
    if name in grid.RUNS and seed.isdecimal() and filed_as == grid.folder(name, budget, int(seed)):
        return name, int(seed)
    return None


def matches(setting: Any, values: list[str]) -> bool:
    """Whether a value of a run's `config` is what a flag with these values gives."""
    if not values:
        return setting is True
    items = setting if isinstance(setting, list) else [setting]
    if all(isinstance(item, int | float) for item in items):
        return items == [float(value) for value in values]
    return items == values


def mismatch(record: Record, name: str, budget: str, seed: int) -> str | None:
    """Why a record is not of the run that its name stands for."""
    for key in ("config", "data", "environment", "seconds", "metrics"):
        if not isinstance(record.get(key), dict):
            return f"it lacks its {key}"
    config = record["config"]
    typed = record.get("typed", [])
    if "trained" in record:  # it scores a loaded model
        config = record["trained"]["config"] | {key: config[key] for key in [*typed, "seed"]}
    _, method = grid.script_and_method(name)
    if method and method not in (config.get("ablation"), config.get("method")):
        return f"it is not {method}"
    wanted = grid.options(name, budget) | {"seed": [str(seed)]}
    wrong = [key for key, values in wanted.items() if not matches(config.get(key), values)]
    allowed = wanted.keys() | FREE_FLAGS
    if method:  # the word that names it is typed too
        allowed |= {"method", "ablation"}
    wrong += [key for key in typed if key not in allowed]
    if record["format"] == 1 and "draws" in record and config.get("last_relu"):
        return "it is from before signed features"
    return f"see its {dashed(wrong[0])}" if wrong else None


class Shelf:
    """The runs of one budget. One that has other flags than its name stands for is refused."""

    def __init__(self, records: dict[str, Record], budget: str, source: Path) -> None:
        self.budget = budget
        self.source = source
        self.runs: dict[str, dict[int, Record]] = {name: {} for name in grid.RUNS}
        for filed_as, record in records.items():
            found = split_name(filed_as, budget)
            if not found:
                continue
            name, seed = found
            fault = mismatch(record, name, budget, seed)
            if fault:
                problem = f"{filed_as} is not the run that its name stands for ({fault})"
                raise UserError(f"{source}: {problem}: move or delete it")
            self.runs[name][seed] = record

    def of(self, runs: Iterable[str]) -> list[Record]:
        return [record for run in runs for record in self.runs[run].values()]

    def clusters_differ(self, runs: Iterable[str]) -> bool:
        """Whether runs that should share their clusters do not, as if made on two machines."""
        digests = defaultdict(set)
        for run in runs:
            embedding = grid.RUNS[run].needs
            for seed, record in self.runs[run].items():
                clusters = record.get("clusters")
                if embedding and clusters:
                    digests[embedding, clusters["count"], seed].add(clusters.get("digest"))
        return any(len(found) > 1 for found in digests.values())

    def readings(self, cell: Cell | None) -> dict[int, Reading]:
        """For each seed that all of the cell's runs have."""
        if cell is None:
            return {}
        copies = sorted({record["data"]["copy"] for record in self.of(cell.runs)})
        if len(copies) > 1:
            problem = f"has runs of {cell.runs[0]} on other copies of the data"
            raise UserError(f"{self.source} {problem}: {' and '.join(copies)}")
        seeds = sorted(set.intersection(*(set(self.runs[run]) for run in cell.runs)))
        found = {seed: cell.read(*(self.runs[run][seed] for run in cell.runs)) for seed in seeds}
        return {seed: reading for seed, reading in found.items() if reading}

    def means(self, cell: Cell | None) -> list[float]:
        """One for each seed."""
        return [mean(reading) for reading in self.readings(cell).values()]
