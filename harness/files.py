"""Files that are whole or absent, and that never run code when they are read."""

import hashlib
import json
import os
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from filelock import FileLock

from harness.messages import UserError


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the name `path` only once it is complete and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """One line a key: short enough to commit, and easy to compare."""
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
    with atomic(path) as file:
        file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error}") from error


def write_tensors(path: Path, content: object) -> None:
    with atomic(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch's account of a write that failed, as on a full disk
            raise OSError(f"cannot write {path}: {error.__context__ or error}") from error


def read_tensors(path: Path) -> Any:
    """Read tensors and plain containers. `weights_only` refuses any other pickled object."""
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():  # torch does not check its own checksums
                raise zipfile.BadZipFile
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # what torch raises depends on where the damage is
            raise UserError(f"{path} is damaged, or holds more than tensors") from error


def digest(*parts: object) -> str:
    """A short name for the content of tensors and of values with a stable `repr`."""
    sha = hashlib.sha256()
    for part in parts:
        if isinstance(part, torch.Tensor):
            sha.update(repr(tuple(part.shape)).encode())
            sha.update(part.detach().cpu().contiguous().numpy().data)
        else:
            sha.update(repr(part).encode())
    return sha.hexdigest()[:12]


def cached(path: Path, make: Callable[[], Any]) -> Any:
    """Read `path`, or make it. Commands that start together wait for the first one's work."""
    if not path.exists():
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                write_tensors(path, make())
    try:
        return read_tensors(path)
    except UserError as error:
        raise UserError(f"{path} is damaged: delete it, and it will be made again") from error
