"""What a model keeps of its examples: a digest, a label and a vector each, and never the input."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from beyond.classifier import places_in_class
from beyond.features import Photo

MAX_LABELLED = 100_000
MAX_UNLABELLED = 5_000


class Examples(NamedTuple):
    """Sorted by key. That is a random order, and the same however the examples arrived."""

    keys: Tensor  # (N,) digests of the inputs
    labels: Tensor  # (N,) numbers of classes, or -1 for none
    vectors: Tensor  # (N, D) of length 1, in half precision
    typical: Tensor  # (N,) False for those that would mislead an estimate of accuracy

    def take(self, rows: Tensor) -> Examples:
        return Examples(*(column[rows] for column in self))


NO_ROWS = torch.zeros(0, dtype=torch.long)
NO_EXAMPLES = Examples(NO_ROWS, NO_ROWS, NO_ROWS.half(), NO_ROWS.bool())


def key_of(item: str | Photo) -> int:
    """63 bits that depend on the content alone, so a photo that was renamed is the same photo."""
    if isinstance(item, str):
        content = " ".join(item.split()).encode(errors="replace")
    elif isinstance(item, Path):
        content = item.read_bytes()
    else:
        content = item.convert("RGBA").tobytes()
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1


def rows_to_keep(labels: Tensor) -> Tensor:
    """Past the limits, the first rows stay, and the largest classes are the ones that are cut."""
    labelled = torch.where(labels >= 0)[0]
    by_place = places_in_class(labels[labelled]).argsort(stable=True)
    unlabelled = torch.where(labels < 0)[0]
    return torch.cat([labelled[by_place[:MAX_LABELLED]], unlabelled[:MAX_UNLABELLED]]).sort().values


def add_examples(
    old: Examples, inputs: Sequence[Any], labels: Sequence[int], encode: Callable[[list], Tensor]
) -> Examples:
    """An input that comes again counts once. Its last label wins, and a blank changes nothing."""
    label_of = dict(zip(old.keys.tolist(), old.labels.tolist(), strict=True))
    input_of = {}
    for item, label in zip(inputs, labels, strict=True):
        key = key_of(item)
        input_of[key] = item
        if label >= 0 or key not in label_of:
            label_of[key] = label
    all_keys, all_labels = torch.tensor(sorted(label_of.items())).view(-1, 2).long().T
    kept = rows_to_keep(all_labels)
    keys = all_keys[kept]

    old = old.take(torch.isin(old.keys, keys))
    new_keys = keys[~torch.isin(keys, old.keys)]
    vectors = old.vectors
    if len(new_keys):
        vectors = torch.cat([vectors, encode([input_of[key] for key in new_keys.tolist()]).half()])
    typical = torch.cat([old.typical, torch.ones(len(new_keys), dtype=torch.bool)])
    order = torch.cat([old.keys, new_keys]).argsort()
    return Examples(keys, all_labels[kept], vectors[order], typical[order])


def renumber(examples: Examples, numbers: Sequence[int | None]) -> Examples:
    """Class k becomes `numbers[k]`. Where that is None, its examples go."""
    table = torch.tensor([-2 if number is None else number for number in [*numbers, -1]])
    labels = table[examples.labels]
    return examples._replace(labels=labels).take(labels != -2)
