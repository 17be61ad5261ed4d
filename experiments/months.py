"""Six skewed months of DBpedia as CSV files, to try `meta_aug.py --tasks` on a user's kind of data.

    python -m experiments.months --out months
    python meta_aug.py --quick --tasks months/month-?.csv --test months/test.csv

A class has labels only in its first month, and comes back without them. Two months have no label.
"""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.random import Generator, default_rng

import harness
from harness import UserError, flag, text_sets

LABELS_BY_MONTH = ((5, 5, 5, 5), (5, 5, 5, 1), (5, 5, 1), (), (5, 3, 1), ())  # of each new class
UNLABELLED = 400  # a month
RARE_WEIGHT = 0.02  # of a class with one label. The others have 1, 1/2, 1/3, ... in a random order

Month = list[tuple[int, bool]]  # rows, and whether each one shows its label


@dataclass(frozen=True)
class Settings(harness.RunSettings):
    """The files"""

    split: Literal["test", "validation"] = flag("test", "what test.csv holds")


def draw_months(labels: np.ndarray, rng: Generator) -> tuple[list[Month], np.ndarray]:
    """The months, from rows of 14 classes. Also the classes that are rare and have one label."""
    order = rng.permutation(labels.max() + 1)
    unused = [rng.permutation(np.flatnonzero(labels == k)).tolist() for k in order]
    counts: list[int] = []
    months = []
    for new in LABELS_BY_MONTH:
        month: Month = []
        for k, count in enumerate(new, len(counts)):
            month += [(unused[k].pop(), True) for _ in range(count)]
        counts += new
        shares = np.where(np.equal(counts, 1), RARE_WEIGHT, 1 / (1 + rng.permutation(len(counts))))
        for k, size in enumerate(rng.multinomial(UNLABELLED, shares / shares.sum())):
            month += [(unused[k].pop(), False) for _ in range(min(size, len(unused[k]) - 5))]
        months.append(month)
    return months, order[np.equal(counts, 1)]


def write_csv(path: Path, rows: list[tuple[str, str]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])


def main(argv: list[str]) -> None:
    settings = harness.read_flags(Settings, argv, __doc__)
    harness.refuse(settings, ["device", "precision", "accept_new_code"], "on writing files")
    folder = settings.out or Path("months")
    if folder.exists():
        raise UserError(f"{folder} exists: name a new folder with --out")
    source = text_sets.TextSettings(
        split=settings.split, data_dir=settings.data_dir, cache_dir=settings.cache_dir
    )
    train, test, _ = text_sets.train_and_test("dbpedia", source)
    texts = [text for text, _ in train]
    labels = np.array([label for _, label in train])
    months, _ = draw_months(labels, default_rng(settings.seed))
    folder.mkdir(parents=True)
    for number, month in enumerate(months, 1):
        rows = [(texts[row], f"class {labels[row] + 1}" if shown else "") for row, shown in month]
        write_csv(folder / f"month-{number}.csv", rows)
    write_csv(folder / "test.csv", [(text, f"class {label + 1}") for text, label in test[:1500]])


if __name__ == "__main__":
    harness.run_command(main)
