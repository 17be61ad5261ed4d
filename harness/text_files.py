"""The one reader of users' tables: CSV and .xlsx. It streams, and guesses only the header."""

import csv
import io
import itertools
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

lazy import openpyxl

from harness.messages import UserError, first_line

MAX_CELL = 1_000_000  # characters; a spreadsheet's cell holds 32,767
MAX_ROWS = 5_000_000  # of a file that is learnt from, which is held in memory
HEADER_LINES = 50  # the header is looked for this far down, below any title
FORMULA = re.compile(r"\s*(?![+-][\d.,]+([eE][+-]?\d+)?\s*$)[=+@-]")  # a signed number is none

Record = tuple[int, list[str]]  # the line on which a row ends, and its cells


class MissingColumn(UserError):
    pass


@dataclass
class Row:
    header: list[str]
    cells: list[str]  # as typed, one for each column of the header
    text: str
    label: str  # "" if there is none


def plain(name: str) -> str:
    """Without what nobody can see: outer and no-break spaces, and an accent's encoding."""
    return unicodedata.normalize("NFC", name).replace("\xa0", " ").strip()


def guarded(cell: str) -> str:
    """A spreadsheet runs a cell that looks like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if FORMULA.match(cell) else cell


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell, 1) else cell


def column_names(cells: Iterable[str]) -> list[str]:
    return [" ".join(plain(cell).casefold().split()) for cell in cells]


def read_rows(
    path: Path,
    text_columns: Sequence[str],
    label_column: str | None,
    encoding: str | None = None,
    *,
    needs_labels: bool = True,
) -> Iterator[Row]:
    """The rows below the header, down to the last that is not empty. Text columns are joined."""
    optional = [label_column] if label_column else []
    required = [*text_columns, *optional] if needs_labels else [*text_columns]
    if path.suffix.lower() == ".xlsx":
        if encoding:
            raise UserError(f"--encoding has no effect on a workbook such as {path}")
        records = read_sheet(path)
        top = list(itertools.islice(records, HEADER_LINES))
        _, (line, header) = find_header(path, {"": top}, required, optional)
        records = itertools.chain(top[line:], records)
    else:
        lines = read_lines(path, encoding)
        top_lines = list(itertools.islice(lines, HEADER_LINES))
        readings = {mark: list(parse(path, top_lines, mark, strict=False)) for mark in ",;\t|"}
        separator, (line, header) = find_header(path, readings, required, optional)
        if len(header) == 1:  # a comma is then part of the text
            separator = "\x1f"
        records = parse(path, itertools.chain(top_lines[line:], lines), separator, line)

    names = column_names(header)
    text_places = [names.index(name) for name in column_names(text_columns)]
    label_places = [names.index(name) for name in column_names(optional) if name in names]
    for cells in data_cells(path, records, names, line):
        parts = [plain(unguarded(cells[place])) for place in text_places]
        label = plain(unguarded(cells[label_places[0]])) if label_places else ""
        yield Row(header, cells, " ".join(filter(None, parts)), label)


def data_cells(
    path: Path, records: Iterable[Record], names: list[str], line: int
) -> Iterator[list[str]]:
    """Each row's cells, as many as the header has, which ended on `line`."""
    width = len(names)
    empty_rows = 0
    for end, cells in records:
        where = f"{path}, line {line + 1}"
        line = end
        if not any(map(str.strip, cells)):
            if cells or width == 1:  # in a wider table, a line without a separator is no row
                empty_rows += 1
            continue
        if len(cells) > width:  # going on would turn a piece of the text into its label
            raise UserError(f"{where}: more cells than the header has. Put the text in quotes")
        cells += [""] * (width - len(cells))
        if width > 1 and column_names(cells[:1])[0] in names:  # joined files repeat their header
            if column_names(cells) == names:
                continue
            if set(column_names(cells)) == set(names):
                raise UserError(f"{where}: a second header, with its columns in another order")
        for _ in range(empty_rows):
            yield [""] * width
        empty_rows = 0
        yield cells


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    try:
        with path.open(encoding=encoding or "utf-8") as file:
            for line in file:
                yield line.removeprefix("\ufeff")  # joined files have a byte order mark each
    except LookupError as error:
        raise UserError(f"--encoding {encoding}: there is no such text encoding") from error
    except UnicodeError as error:
        advice = "name its encoding, as in --encoding cp1252 (Windows) or --encoding utf-16"
        raise UserError(f"{path} is not {encoding or 'UTF-8'} text: {advice}") from error


def parse(
    path: Path, lines: Iterable[str], separator: str, above: int = 0, *, strict: bool = True
) -> Iterator[Record]:
    """The records in `lines`, which have `above` lines of the file before them."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    while True:
        line = above + reader.line_num + 1
        callers_limit = csv.field_size_limit(MAX_CELL)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if not strict:
                return
            cause = "is not doubled inside its cell"
            if "field limit" in str(error):
                cause = f"a cell is past the limit of {MAX_CELL:,} characters"
            raise UserError(f"{path}, line {line}: a quote is not closed, or {cause}") from error
        finally:
            csv.field_size_limit(callers_limit)
        if cells is None:
            return
        yield above + reader.line_num, cells


def read_sheet(path: Path) -> Iterator[Record]:
    """A workbook's first sheet. A formula gives the value that it last showed."""
    content = io.BytesIO(path.read_bytes())
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles, which do not concern us
            sheet = openpyxl.load_workbook(content, read_only=True, data_only=True).worksheets[0]
        for line, values in enumerate(sheet.values, 1):
            yield line, ["" if value is None else str(value) for value in values]
    except Exception as error:  # the library raises many kinds, depending on where the damage is
        raise UserError(f"{path} cannot be read as a workbook: {first_line(error)}") from error


def find_header(
    path: Path, readings: dict[str, list[Record]], required: list[str], optional: list[str]
) -> tuple[str, Record]:
    """The first record that names the required columns, and the separator that it was read with."""
    wanted = set(column_names([*required, *optional]))
    missing = required
    found = []
    for separator, records in readings.items():
        widest = -1  # of the rows since the last empty one, by their filled cells past the first
        for line, cells in records:
            names = column_names(cells)
            width = sum(map(bool, names[1:]))
            absent = [name for name in required if column_names([name])[0] not in names]
            # Under a row that is as wide, one fitting name is more likely a value than a header.
            if width > widest or len(wanted.intersection(names)) > 1:
                missing = min(missing, absent, key=len)
                if not absent:
                    found.append((line, -len(cells), separator, cells))
            widest = max(widest, width) if any(names) else -1
    if not any(any(cells) for records in readings.values() for _, cells in records):
        raise UserError(f"{path} is empty")
    if not found:
        advice = "--text-columns and --label-column name other headers"
        raise MissingColumn(f"{path} has no column named '{missing[0]}'. {advice}")
    line, _, separator, header = min(found)
    for name in sorted(wanted):
        if column_names(header).count(name) > 1:
            raise UserError(f"{path}, line {line}: two columns are named '{name}'")
    return separator, (line, header)


def read_texts(
    path: Path,
    text_columns: Sequence[str],
    label_column: str,
    encoding: str | None = None,
    *,
    needs_labels: bool = True,
) -> tuple[list[str], list[str]]:
    """A file's texts and their labels, "" where there is none. Rows without a text are left out."""
    texts: list[str] = []
    labels: list[str] = []
    for row in read_rows(path, text_columns, label_column, encoding, needs_labels=needs_labels):
        if len(texts) == MAX_ROWS:
            raise UserError(f"{path} is past the limit of {MAX_ROWS:,} rows")
        if row.text:
            texts.append(row.text)
            labels.append(row.label)
    if not texts:
        raise UserError(f"{path} has a header but no texts")
    return texts, labels


def gist(label: str) -> str:
    """What is left of a label without its case, its spacing, and a number's format."""
    letters = unicodedata.normalize("NFKC", label).casefold()
    visible = "".join(letter for letter in letters if unicodedata.category(letter) != "Cf")
    number = re.fullmatch(r"\+?(-?\d+)(?:[.,](\d*?)0*)?", visible)
    return f"{number[1]}.{number[2] or ''}" if number else " ".join(visible.split())


def add_classes(known: list[str], labels: Iterable[str], path: Path | str) -> None:
    """Append the new labels to `known`, sorted. "Sport" and "sport" may be one class or two."""
    spellings = {gist(name): name for name in known}
    for label in sorted(set(labels) - {"", *known}):
        other = spellings.setdefault(gist(label), label)
        if other != label:
            doubt = f"the labels {label!r} and {other!r} may be one class"
            raise UserError(f"{path}: {doubt}. Spell it one way")
        known.append(label)


def describe_labels(labels: Sequence[str]) -> str:
    """Each label with its count, so that a typo shows."""
    counts = Counter(labels)
    blank = counts.pop("", 0)
    named = ", ".join(f"{label} ({count:,})" for label, count in sorted(counts.items()))
    return f"{blank:,} unlabelled texts, and " + (f"the labels {named}" if named else "no label")
