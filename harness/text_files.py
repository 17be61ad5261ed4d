"""The one reader of users' CSV files. It streams, finds the header and the separator, and guesses nothing else."""

import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.messages import UserError

MAX_CELL = 1_000_000  # characters; a spreadsheet's cell holds 32,767
MAX_ROWS = 5_000_000  # of a file that is learnt from, which is held in memory
HEADER_LINES = 50  # the header is looked for this far down, below any title


@dataclass
class Row:
    header: list[str]
    cells: list[str]  # as typed, one for each column of the header
    text: str
    label: str  # "" if there is none


def plain(name: str) -> str:
    """A name without the differences that nobody can see: outer and no-break spaces, and an accent's encoding."""
    return unicodedata.normalize("NFC", name).replace("\xa0", " ").strip()


def read_rows(path: Path, text_columns: Sequence[str], label_column: str | None) -> Iterator[Row]:
    """The rows that are not empty. A row's text is its text columns, joined."""
    lines = read_lines(path)
    top = list(itertools.islice(lines, HEADER_LINES))
    start, separator, header, columns = find_header(path, top, [*text_columns, *filter(None, [label_column])])
    csv.field_size_limit(MAX_CELL)
    rest = itertools.chain(top[start + 1 :], lines)
    reader, line = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True), start + 2
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and cells != header:  # files that were joined repeat their header
                if len(cells) > len(header):  # going on would turn a piece of the text into its label
                    raise UserError(f"{path}, line {line}: more cells than the header has. Put the text in quotes")
                cells += [""] * (len(header) - len(cells))
                values = [plain(cells[column]) for column in columns]
                yield Row(
                    header,
                    cells,
                    " ".join(filter(None, values[: len(text_columns)])),
                    values[-1] if label_column else "",
                )
            line = start + 2 + reader.line_num
    except csv.Error as error:
        cause = "a quote is not closed, or is not doubled inside its cell"
        if "field limit" in str(error):
            cause = f"a quote is not closed, or a cell is past the limit of {MAX_CELL:,} characters"
        raise UserError(f"{path}, line {line}: {cause}") from error


def read_lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from file
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'") from error


def find_header(path: Path, top: list[str], wanted: list[str]) -> tuple[int, str, list[str], list[int]]:
    """The first line that names every wanted column: its number, its separator, its cells, and those columns."""
    keys, missing = [plain(name).casefold() for name in wanted], wanted
    for (number, line), separator in itertools.product(enumerate(top), ",;\t|"):
        header = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
        names = [plain(cell).casefold() for cell in header]
        absent = [name for name, key in zip(wanted, keys, strict=True) if key not in names]
        missing = min(missing, absent, key=len)
        if absent:
            continue
        if twice := [key for key in keys if names.count(key) > 1]:
            raise UserError(f"{path}, line {number + 1}: two columns are named '{twice[0]}'")
        # With one column, a comma is part of the text.
        return number, separator if len(header) > 1 else "\x1f", header, [names.index(key) for key in keys]
    if not any(map(str.strip, top)):
        raise UserError(f"{path} is empty")
    raise UserError(f"{path} has no column named '{missing[0]}'. --text-columns and --label-column name other headers")


def read_texts(path: Path, text_columns: Sequence[str], label_column: str) -> tuple[list[str], list[str]]:
    """The texts of a file and their labels, "" where there is none. Rows without a text are passed over."""
    texts: list[str] = []
    labels: list[str] = []
    for row in read_rows(path, text_columns, label_column):
        if len(texts) == MAX_ROWS:
            raise UserError(f"{path} is past the limit of {MAX_ROWS:,} rows")
        if row.text:
            texts.append(row.text)
            labels.append(row.label)
    if not texts:
        raise UserError(f"{path} has a header but no texts")
    return texts, labels


def add_classes(known: list[str], labels: Sequence[str], path: Path) -> None:
    """Append the new labels to `known`, sorted. "Sport" and "sport", or "1" and "1.0", may be one class or two."""

    def gist(label: str) -> str:
        return re.sub(r"^(-?\d+)\.0$", r"\1", label.casefold())

    spellings = {gist(name): name for name in known}
    for label in sorted(set(labels) - {"", *known}):
        if (other := spellings.setdefault(gist(label), label)) != label:
            raise UserError(f"{path}: the labels '{label}' and '{other}' may be one class. Spell it one way")
        known.append(label)


def describe_labels(labels: Sequence[str]) -> str:
    """Each label with its count, so that a typo shows."""
    counts = Counter(labels)
    blank = counts.pop("", 0)
    named = ", ".join(f"{label} ({count:,})" for label, count in sorted(counts.items()))
    return f"{blank:,} unlabelled texts, and " + (f"the labels {named}" if named else "no label")
