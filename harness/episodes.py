"""The episodes of a meta-test: their classes and images, and the learning rate for each size."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.random import default_rng
from torch import Tensor, nn

from harness import published
from harness.device import embed, to_device
from harness.messages import UserError, say
from harness.runs import Run
from harness.settings import refuse

if TYPE_CHECKING:
    from common import Images, Splits
    from meml import MetaTestSettings

FIRST_RATES = [1e-2 / 4**step for step in range(7)]  # tried on the smallest episodes
LOWEST_RATE = 1e-7
HIGHEST_RATE = 0.1
VALIDATION_CLASSES = 400  # that a learning rate is tried on: 2 episodes of 200, or 8 of 50


class Episode(NamedTuple):
    support: Tensor  # (N, 15, D)
    query: Tensor  # (N, 5, D)
    outputs: int  # of the new last layer: one for each class that could come
    seed: list[int]  # for that layer's weights


Finetune = Callable[[Episode, float], float]


class Pool(NamedTuple):
    """Classes to make episodes of. Those depend on the seed, and never on the method."""

    features: Tensor
    members: list[np.ndarray]
    size: int  # images a class
    outputs: int
    seed: list[int]

    def sample(self, number: int, ways: int) -> Episode:
        """A smaller episode is the start of the larger one that has its number."""
        rng = default_rng([*self.seed, number])
        classes = rng.permutation(len(self.members))[:ways]
        rows = [rng.choice(self.members[label], self.size, replace=False) for label in classes]
        features = self.features[to_device(np.array(rows), self.features.device)]
        support, query = features.tensor_split([3 * self.size // 4], dim=1)
        return Episode(support, query, self.outputs, [*self.seed, number, 1])


class Episodes:
    """`count` episodes from the classes of `settings.split`. Each image is embedded once."""

    def __init__(
        self, features: nn.Module, data: Splits, settings: MetaTestSettings, run: Run
    ) -> None:
        self.features = features
        self.data = data
        self.settings = settings
        self.run = run
        self.ways = ways_to_test(data, settings)
        self.count = settings.test_draws if self.ways else 0
        if self.ways:
            self.pool = self.make_pool(getattr(data, settings.split), [settings.seed, 1])

    def make_pool(self, images: Images, seed: list[int], turns: int = 1) -> Pool:
        """With several `turns`, each quarter turn of a class counts as one more class."""
        members, size = usable_classes(images)
        outputs = max(len(members), len(usable_classes(self.data.test)[0]), *self.ways)
        turned = (images.pixels.rot90(turn, dims=(2, 3)) for turn in range(turns))
        features = torch.cat([embed(self.features, pixels, self.run.device) for pixels in turned])
        members = [rows + turn * len(images.pixels) for turn in range(turns) for rows in members]
        return Pool(features, members, size, outputs, seed)

    def sample(self, number: int, ways: int) -> Episode:
        return self.pool.sample(number, ways)

    def choose_learning_rates(self, finetune: Finetune) -> dict[int, float]:
        """The best learning rate for each number of classes, found on the validation classes.

        Its peak is sharp, and falls about as the root of that number. Where the validation classes
        are too few, their quarter turns make up the rest.
        """
        if self.settings.no_finetune or not self.ways:
            return {}
        too_few = len(usable_classes(self.data.validation)[0]) < max(self.ways)
        pool = self.make_pool(self.data.validation, [self.settings.seed, 2], 4 if too_few else 1)
        sizes = [min(ways, len(pool.members)) for ways in self.ways]

        def score(lr: float, classes: int, episodes: int) -> float:
            scores = [finetune(pool.sample(number, classes), lr) for number in range(episodes)]
            return float(np.mean(scores))

        rates: list[float] = []
        for place in self.run.resumable("learning rates", len(sizes), rates=rates):
            classes = sizes[place]
            episodes = min(math.ceil(VALIDATION_CLASSES / classes), 30, 4 * self.count)
            if rates:
                start = rates[-1] * math.sqrt(sizes[place - 1] / classes)
            else:
                start = best_of({lr: score(lr, classes, episodes // 8 + 1) for lr in FIRST_RATES})
            rates.append(climb(partial(score, classes=classes, episodes=episodes), start))
        self.run.notes["rates"] = dict(zip(map(str, self.ways), rates, strict=True))
        return dict(zip(self.ways, rates, strict=True))


def best_of[Point: (int, float)](scores: dict[Point, float]) -> Point:
    """The key with the highest score, or the middle one of those that tie."""
    ties = sorted(key for key in scores if scores[key] == max(scores.values()))
    return ties[len(ties) // 2]


def climb(score: Callable[[float], float], start: float) -> float:
    """The learning rate at which `score` peaks. Each step from `start` is a factor of root 2."""
    scores = {0: score(start)}
    best = 0
    while best - 1 not in scores or best + 1 not in scores:
        step = best + 1 if best - 1 in scores else best - 1
        lr = start * 2 ** (step / 2)
        scores[step] = score(lr) if LOWEST_RATE <= lr <= HIGHEST_RATE else -1
        best = best_of(scores)
    # The top of the parabola through the best step and its two neighbours
    fall_below = scores[best] - scores[best - 1]
    fall_above = scores[best] - scores[best + 1]
    shift = (fall_below - fall_above) / (2 * (fall_below + fall_above) + 1e-9)
    return float(f"{start * 2 ** ((best + shift) / 2):.2g}")


def usable_classes(images: Images) -> tuple[list[np.ndarray], int]:
    """The classes that are large enough, and the images that each gives: 20, or the median."""
    members = images.classes()
    sizes = sorted([0, 0, *map(len, members)], reverse=True)
    size = int(np.clip(sizes[max(1, len(members) // 2)], 2, 20))
    return [rows for rows in members if len(rows) >= size], size


def ways_to_test(data: Splits, settings: MetaTestSettings) -> list[int]:
    """The numbers of classes to score at. There are none if the data has too few classes."""
    usable = len(usable_classes(getattr(data, settings.split))[0])
    if min(usable, len(usable_classes(data.validation)[0])) < 2:
        return []
    if max(settings.ways, default=0) > usable:
        have = f"{settings.dataset} has only {usable} {settings.split} classes"
        raise UserError(f"--ways {max(settings.ways)}: {have}")
    ways = settings.ways or published.WAYS.get(settings.dataset, (2, 5, 10, 20, 40))
    return sorted({min(classes, usable) for classes in ways})


def check_test(data: Splits, settings: MetaTestSettings, *, required: bool) -> None:
    """Say before any training what the meta-test will lack, so that no run fails at its end."""
    if not ways_to_test(data, settings):
        reason = f"{settings.dataset} has too few classes to meta-test on"
        reason += " (it takes six folders, of two images or more)"
        if required:
            raise UserError(reason)
        refuse(settings, ["ways", "test_draws", "split", "no_finetune"], f"here: {reason}")
        say(f"{reason}. The model is saved untested.")
        return
    images = getattr(data, settings.split)
    usable, size = usable_classes(images)
    small = len(images.classes()) - len(usable)
    if small:
        say(f"{small} {settings.split} classes have fewer than {size} images, and are left out.")
    if size < 20:
        say(f"The classes are small: each gives {3 * size // 4} of {size} images to learn from.")
