"""Dividing a dataset's classes among meta-training (0), meta-validation (1) and meta-test (2)."""

from collections.abc import Sequence

import numpy as np

PARTS = {"train": 0, "val": 1, "valid": 1, "validation": 1, "test": 2}


def hold_out(labels: np.ndarray, validation: int, test: int) -> np.ndarray:
    """The part of each image. The sorted classes are shuffled with a fixed seed, and the last are held out."""
    classes = np.random.default_rng(0).permutation(np.unique(labels[labels >= 0]))
    _, second, third = np.split(classes, [len(classes) - validation - test, len(classes) - test])
    return np.isin(labels, second) + 2 * np.isin(labels, third)


def divide(folders: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The class (-1 for none) and the part of each image, from its folder: "train/cat", "cat" or ".".

    Folders named train, val and test are respected if each class is in one of them alone. More often they divide each
    class's images, and meta-test needs unseen classes: then, as without them, a quarter of the classes is held out for
    test and an eighth for validation. With fewer than six classes nothing is held out.
    """
    paths = [folder.partition("/") for folder in folders]
    tops = {top.lower() for top, _, _ in paths}
    nested = any(top.lower() in PARTS and rest for top, _, rest in paths)
    has_parts = nested or tops <= {".", *PARTS}  # otherwise "train" is a class, as in "bus, car, train"
    part = np.array([PARTS.get(top.lower(), 0) if has_parts else 0 for top, _, _ in paths])
    names = [rest if has_parts and top.lower() in PARTS else top + slash + rest for top, slash, rest in paths]
    classes = {name: number for number, name in enumerate(sorted(set(names) - {"", "."}))}
    labels = np.array([classes.get(name, -1) for name in names])

    part[labels < 0] = 0
    train, validation, test = (len(np.unique(labels[(part == i) & (labels >= 0)])) for i in range(3))
    if train + validation + test == len(classes) and min(train, test) >= 2:
        if validation:
            return labels, part
        if train >= 4:
            return labels, part + hold_out(np.where(part == 0, labels, -1), max(2, train // 8), 0)
    count = len(classes)
    return labels, hold_out(labels, *((max(2, count // 8), max(2, count // 4)) if count >= 6 else (0, 0)))
