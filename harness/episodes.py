"""The episodes of a meta-test: their classes and images, and the learning rate for each size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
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

HIGHEST_LR = 1e-2
HALVINGS = 12  # the lowest learning rate that is tried is 2.4e-6
VALIDATION_CLASSES = 600  # that a learning rate is tried on: 3 episodes of 200, or 12 of 50


class Episode(NamedTuple):
    support: Tensor  # (N, 15, D). Its first n classes are an episode too
    query: Tensor  # (N, 5, D)
    ways: Sequence[int]  # the numbers of classes at which to score it
    outputs: int  # of the new last layer: one for each class that could come
    seed: list[int]  # for that layer's weights


Finetune = Callable[[Episode, float], dict[int, float]]


class Pool(NamedTuple):
    """Classes to make episodes of. Those depend on the seed, and never on the method."""

    features: Tensor
    members: list[np.ndarray]
    size: int  # images a class
    outputs: int
    seed: list[int]

    def sample(self, number: int, ways: Sequence[int]) -> Episode:
        rng = default_rng([*self.seed, number])
        classes = rng.permutation(len(self.members))[: max(ways)]
        rows = [rng.choice(self.members[label], self.size, replace=False) for label in classes]
        features = self.features[to_device(np.array(rows), self.features.device)]
        support, query = features.tensor_split([3 * self.size // 4], dim=1)
        return Episode(support, query, ways, self.outputs, [*self.seed, number, 1])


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

    def sample(self, number: int, ways: Sequence[int] = ()) -> Episode:
        return self.pool.sample(number, ways or self.ways)

    def choose_learning_rates(self, finetune: Finetune) -> dict[float, list[int]]:
        """Each chosen learning rate, with the numbers of classes at which it is best.

        It falls as the classes grow, and its peak is sharp, so it is chosen at each number. Where
        the validation classes are too few for that, their quarter turns make up the rest.
        """
        if self.settings.no_finetune or not self.ways:
            return {}
        too_few = len(usable_classes(self.data.validation)[0]) < max(self.ways)
        pool = self.make_pool(self.data.validation, [self.settings.seed, 2], 4 if too_few else 1)
        chosen: list[float] = []  # as halvings of the highest
        for place in self.run.resumable("learning rates", len(self.ways), chosen=chosen):
            classes = min(self.ways[place], len(pool.members))
            episodes = min(math.ceil(VALIDATION_CLASSES / classes), 30, 2 * self.count)
            score = validation_score(finetune, pool, classes, episodes)
            chosen.append(find_peak(score, chosen[-1] if chosen else None))
        rates = [float(f"{HIGHEST_LR / 2**halvings:.2g}") for halvings in chosen]
        self.run.notes["rates"] = dict(zip(map(str, self.ways), rates, strict=True))
        ways_by_lr: dict[float, list[int]] = {}
        for classes, lr in zip(self.ways, rates, strict=True):
            ways_by_lr.setdefault(lr, []).append(classes)
        return ways_by_lr


def validation_score(
    finetune: Finetune, pool: Pool, classes: int, episodes: int
) -> Callable[[float], float]:
    """The mean accuracy at a learning rate, which is given as halvings of the highest."""

    def score(halvings: float) -> float:
        lr = HIGHEST_LR / 2**halvings
        scores = [finetune(pool.sample(i, [classes]), lr)[classes] for i in range(episodes)]
        return float(np.mean(scores))

    return score


def find_peak(score: Callable[[float], float], earlier: float | None) -> float:
    """Where `score` is highest, to half a halving. `earlier` is the peak for fewer classes."""
    if earlier is None:
        scores = {float(point): score(point) for point in range(0, HALVINGS + 1, 2)}
    else:
        scores = {earlier + 0.5: score(earlier + 0.5)}
    while True:
        highest = max(scores.values())
        ties = sorted(point for point in scores if scores[point] == highest)
        best = ties[len(ties) // 2]
        untried = [point for point in (best + 1, best - 1) if point not in scores]
        if not untried or not 0 < best < HALVINGS:
            break
        scores[untried[0]] = score(untried[0])
    if untried:
        return best
    # The top of the parabola through the best point and its two neighbours
    drop_before = highest - scores[best - 1]
    drop_after = highest - scores[best + 1]
    if drop_before + drop_after == 0:
        return best
    return best + round((drop_before - drop_after) / (drop_before + drop_after)) / 2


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
