"""Our recipe for FUSION's problem, on its data and with its scoring: no labels, no pretraining.

    python -m beyond.images --dataset omniglot [--quick]
    python -m beyond.images --dataset my_scans/ --grey    # then: beyond learn few/ --encoder RUN

It is the contrastive embedding of fusion_tasks.py, used as the features themselves, with no
meta-training and a head of one layer.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.random import Generator, default_rng
from torch import Tensor, nn

import common
import fusion_tasks
import harness
import meml
from common import Splits
from fusion_tasks import Views
from harness import Record, Run, UserError, flag

Ingredient = Literal["turns", "warps", "ward", "short-features"]


@dataclass(frozen=True)
class Settings(meml.MetaTestSettings):
    """The recipe. Its defaults were chosen on the validation classes."""

    method: str = "beyond.images"
    rounds: int = flag(5, "of clustering, after the contrastive one; 0 for colour", least=0)
    epochs: int = flag(4, "in each round; 24 for colour")
    train_size: int | None = flag(None, "train on only this many images", least=8)
    without: tuple[Ingredient, ...] = flag((), "leave these ingredients out")
    meta_example: bool = flag(False, "then learn MEML's attention, and pool prototypes with it")


QUICK = {"rounds": 1, "epochs": 2, "test_draws": 5}
# Clusters of photos are too impure to learn from, so the contrastive round gets all the steps.
COLOUR = {"rounds": 0, "epochs": 24}
QUICK_COLOUR = QUICK | {"rounds": 0, "epochs": 4}


def build_model(settings: Settings, classes: int) -> meml.Model:
    turns = 8 if settings.grey and "turns" not in settings.without else 1
    # Short features keep the softmax of `finetune` from saturating, so that every image teaches.
    length = 16 if "short-features" in settings.without else 2
    views = Views(1 if settings.grey else 3, turns, length)
    model = meml.Model(views, nn.Sequential(nn.Linear(128 * turns, classes)))
    if settings.meta_example:
        model.attention = nn.Sequential(nn.Linear(128 * turns, 128), nn.Tanh(), nn.Linear(128, 1))
    return model


def memlx_augmentation(images: Tensor, rng: Generator, gentle: bool) -> Tensor:
    """In place of the warps. MEMLX's flips are left out, since they would undo the turns."""
    return common.crop_and_rotate(common.jitter(images, rng), rng)


def kmeans(features: Tensor, count: int, seed: int) -> Tensor:
    """In place of Ward's method."""
    return fusion_tasks.kmeans(fusion_tasks.main_directions(features), count, seed)


def train_attention(
    model: meml.Model, features: Tensor, clusters: Tensor, seed: int, run: Run
) -> None:
    """MEML's own meta-training of the attention and the head, on the finished features."""
    members = common.groups(clusters.numpy())
    sizes = fusion_tasks.task_sizes(np.array([len(rows) for rows in members]), whole=True)
    tasks = fusion_tasks.Tasks(255 * features, members, sizes)  # it divides by 255, as for pixels
    settings = meml.Settings(steps=3 * len(members), inner_lr=1.0, outer_lr=1e-3, seed=seed)
    meml.meta_train(meml.Model(nn.Identity(), model.head, model.attention), tasks, settings, run)


@torch.no_grad()
def prototype(model: meml.Model, episode: harness.Episode) -> float:
    """`meml.prototype`, with each class pooled by the attention if there is one."""
    pooled = meml.meta_example(episode.support, model.attention)
    return meml.prototype(episode._replace(support=pooled))


def few_shot(model: meml.Model, episodes: harness.Episodes) -> dict[str, list[float]]:
    """The usual scores of unsupervised meta-learning: 20-way, on 40 tasks for each episode."""
    if not episodes.count or len(episodes.pool.members) < 20 or episodes.pool.size < 20:
        return {}
    pool = episodes.pool._replace(seed=[episodes.settings.seed, 3])
    scores: dict[int, list[float]] = {1: [], 5: []}
    for number in range(40 * episodes.count):
        task = pool.sample(number, 20)
        for shots, accuracies in scores.items():
            accuracies.append(prototype(model, task._replace(support=task.support[:, :shots])))
    return {
        f"{shots}-shot@20": np.reshape(accuracies, (-1, 40)).mean(axis=1).tolist()
        for shots, accuracies in scores.items()
    }


def experiment(settings: Settings, data: Splits, run: Run) -> Record:
    pixels = data.train.pixels
    if settings.train_size:
        shuffled = default_rng(settings.seed).permutation(len(pixels)).tolist()
        pixels = pixels[shuffled[: settings.train_size]]
    pixels = pixels.to(run.device)
    count = fusion_tasks.cluster_count(settings, len(pixels))
    cluster = kmeans if "ward" in settings.without else fusion_tasks.ward
    warp = memlx_augmentation if "warps" in settings.without else common.warp
    round_steps = math.ceil(settings.epochs * len(pixels) / 256)
    steps = round_steps * (1 + settings.rounds)

    torch.manual_seed(settings.seed)
    model = run.accelerate(build_model(settings, count))
    assert isinstance(model.features, Views)
    fusion_tasks.train_contrastive(
        model.features, pixels, steps, settings.seed, run, round_steps, count, cluster, warp
    )
    if settings.meta_example:
        features = harness.embed(model.features, pixels)
        train_attention(
            model, features, cluster(features, count, settings.seed), settings.seed, run
        )

    episodes = harness.Episodes(model.features, data, settings, run)
    scores = meml.meta_test(model.head, episodes, run) | few_shot(model, episodes)
    if settings.meta_example:
        for ways in episodes.ways:
            same = (episodes.sample(number, ways) for number in range(episodes.count))
            scores[f"prototype@{ways}"] = [prototype(model, episode) for episode in same]
    return harness.finish_image_run(run, scores, model)


def presets(given: Settings) -> dict[str, Any]:
    unused = ["load", "embedding", "embedding_steps", "embedding_seed"]
    harness.refuse(given, unused, "on the recipe, which trains its own network")
    grey = fusion_tasks.presets(given)["grey"]
    changes: dict[str, Any] = QUICK if given.quick else {}
    if not grey:
        changes = QUICK_COLOUR if given.quick else COLOUR
    rounds = given.rounds if "rounds" in given.typed else changes.get("rounds", given.rounds)
    if rounds == 0 and not given.meta_example:
        unused = ["clusters", "without"] if "ward" in given.without else ["clusters"]
        harness.refuse(given, unused, "with --rounds 0, the default for colour images")
    if not grey and "turns" in given.without:
        harness.refuse(given, ["without"], "on the turns of colour images, which have none")
    return changes | {"grey": grey}


def main(argv: list[str]) -> Record:
    settings = harness.read_flags(Settings, argv, __doc__, presets)
    data = fusion_tasks.load_data(settings)
    images = len(data.train.pixels)
    if settings.train_size and settings.train_size > images:
        raise UserError(f"--train-size is more than the {images:,} images of {settings.dataset}")
    return harness.run_on_images(settings, data, __file__, partial(experiment, settings, data))


if __name__ == "__main__":
    harness.run_command(main)
