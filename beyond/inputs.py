"""A user's files as inputs and labels: a table of texts, folders of photos, or a list of photos."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from beyond.models import About
from harness.image_files import SUFFIXES, is_hidden, stream_images, walk_images
from harness.messages import UserError, say
from harness.text_files import MissingColumn, Row, plain, read_rows, read_texts

UNLABELLED = ("unlabelled", "unlabeled")
SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|eval(uation)?|test(ing)?)(set|data)?(?![a-z])"
)


def has_column(path: Path, name: str, encoding: str | None) -> bool:
    try:
        next(read_rows(path, [name], None, encoding), None)
    except MissingColumn:
        return False
    return True


def kind_in(data: Path, encoding: str | None, has_text_columns: bool) -> str:
    """What a path holds. A table with a column `path` and none `text` is a list of photos."""
    if not data.exists():
        raise UserError(f"{data} does not exist")
    if not is_table(data):
        if encoding:
            raise UserError(f"--encoding has no effect on photos such as {data}")
        return "photos"
    if has_text_columns or not data.is_file():  # a pipe can be read only once
        return "texts"
    is_list = has_column(data, "path", encoding) and not has_column(data, "text", encoding)
    return "photos" if is_list else "texts"


def is_table(data: Path) -> bool:
    return not data.is_dir() and data.suffix.lower() not in SUFFIXES


def readable(name: str) -> str:
    """A file's name, with any bytes that are not UTF-8 written out, as in "caf\\xe9"."""
    return os.fsencode(name).decode(errors="backslashreplace")


def photos_in(data: Path, encoding: str | None) -> Iterator[Path]:
    if is_table(data):
        return (Path(row.text) for row in read_rows(data, ["path"], None, encoding) if row.text)
    if not data.is_dir():
        return iter([data])
    photos = stream_images(data)
    for name in sorted(entry.name for entry in os.scandir(data) if entry.is_dir()):
        if not is_hidden(name) and not any(walk_images(data / name)):
            say(f"{data / name} is left out: it holds no image of a kind that can be read")
    return photos


def stream_inputs(data: Path, about: About, encoding: str | None) -> Iterator[Row | Path]:
    if about.kind == "photos":
        return photos_in(data, encoding)
    columns = (about.text_columns, about.label_column)
    if data.is_file():  # read it through, so that a fault at its end comes before the first answer
        sum(1 for _ in read_rows(data, *columns, encoding, needs_labels=False))
    return read_rows(data, *columns, encoding, needs_labels=False)


def read_labelled(
    data: Path, about: About, encoding: str | None, needs_labels: bool = True
) -> tuple[list[Any], list[str]]:
    """The inputs, and their labels: "" where there is none."""
    if about.kind == "texts":
        columns = (about.text_columns, about.label_column)
        return read_texts(data, *columns, encoding, needs_labels=needs_labels)
    if is_table(data):
        paths, labels = read_texts(data, ["path"], "label", encoding, needs_labels=needs_labels)
        return [Path(path) for path in paths], labels
    photos = list(photos_in(data, encoding))
    folders = [photo.relative_to(data).parts[:-1] for photo in photos]
    refuse_splits(data, set(folders) - {()})
    names = [plain(readable(folder[0])) if folder else "" for folder in folders]
    return photos, ["" if name.lower() in UNLABELLED else name for name in names]


def refuse_splits(data: Path, folders: set[tuple[str, ...]]) -> None:
    """`train/cat` beside `test/` is a split. `train/` beside `bus/` is a class."""
    tops = {folder[0] for folder in folders if folder[0].lower() not in UNLABELLED}
    splits = {top for top in tops if SPLIT.search(top.lower())}
    nested = sorted({folder[0] for folder in folders if len(folder) > 1} & splits)
    if nested and (splits == tops or len(splits) > 1):
        example = data / next((top for top in nested if "train" in top.lower()), nested[0])
        raise UserError(f"{data} holds splits, not classes: give one of them, such as {example}")
    if len(tops) > 1 and all(SPLIT.fullmatch(top.lower()) for top in tops):
        raise UserError(f"{data} holds splits, not classes: it needs a folder for each class")
