"""The FUSION paper's ablations (section 5.3, appendices E and G). Each takes meml.py's flags.

    python -m experiments.ablations NAME --dataset omniglot

    oml-single        Fig. 4    OML with one inner step, on one image of the support
    mean              Fig. 4    the mean in place of attention
    no-flips          ours      MEMLX without the flips, which turn one character into another
    threshold         Fig. 5    drop the clusters under 20 images, and take 20 of each other one
    augment           Fig. 5    take 20 of every cluster, padding small ones with augmented copies
    loss-weight       Fig. 5    weight each task's loss by its cluster's size (Eq. 11-13)
    balanced-data     Fig. 6    cluster three quarters of each class's images
    unbalanced-data   Fig. 6    cluster as many images, drawn from all the classes at once
    sela, sela-oml    Table 11  SeLa's embedding, for MEML and for OML

Fig. 7, the number of clusters, is `python meml.py --dataset mini_imagenet --clusters K`.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator, default_rng
from torch import Tensor

import fusion_tasks
import harness
import meml
from baselines import OML, oml_loss
from common import Images, crop_and_rotate, flip, jitter
from experiments import sela
from fusion_tasks import Task, Tasks, batch_of, make_tasks
from harness import Record, Run, UserError, flag, to_device

BALANCED = 20  # images a task (appendix G.1)


@dataclass(frozen=True)
class Settings(meml.Settings):
    """The ablation."""

    ablation: str = flag("", "one of those above", positional=True)


def single_update_loss(model: meml.Model, task: Task, inner_lr: float) -> Tensor:
    """The support is in a random order, so its first image is a random one."""
    return oml_loss(model, task._replace(support=task.support[:1]), inner_lr)


def sets_without_flips(images: Tensor, rng: Generator) -> Tensor:
    return torch.stack([jitter(images, rng), crop_and_rotate(images, rng)])


def threshold_tasks(train: Images, settings: Settings, run: Run, oracle: bool) -> Tasks:
    tasks = make_tasks(train, settings, run, oracle)
    large = [rows for rows in tasks.members if len(rows) >= BALANCED]
    if len(large) < 2:
        message = f"fewer than two clusters have {BALANCED} images. Lower --clusters"
        raise UserError(f"{settings.dataset}: {message}")
    return Tasks(tasks.pixels, large, np.full(len(large), BALANCED))


class PaddedTasks(Tasks):
    def own_images(self, rows: np.ndarray, rng: Generator) -> Tensor:
        images = batch_of(self.pixels, rows)
        if len(rows) == BALANCED:
            return images
        copies = batch_of(self.pixels, rng.choice(rows, BALANCED - len(rows)))
        padded = torch.cat([images, crop_and_rotate(jitter(flip(copies, rng), rng), rng)])
        return padded[to_device(rng.permutation(BALANCED), images.device)]


def padded_tasks(train: Images, settings: Settings, run: Run, oracle: bool) -> Tasks:
    tasks = make_tasks(train, settings, run, oracle)
    sizes = np.minimum([len(rows) for rows in tasks.members], BALANCED)
    return PaddedTasks(tasks.pixels, tasks.members, sizes)


def balancing_weights(sizes: np.ndarray) -> np.ndarray:
    """Eq. 11-12, with an epsilon of 1: a tiny one would zero every cluster but the smallest."""
    if sizes.min() == sizes.max():
        return np.ones(len(sizes))
    gamma = (sizes.max() - sizes.min()) / (sizes - sizes.min() + 1)
    return (gamma - gamma.min()) / (gamma.max() - gamma.min())


class WeightedLoss:
    def make_tasks(self, train: Images, settings: Settings, run: Run, oracle: bool) -> Tasks:
        tasks = make_tasks(train, settings, run, oracle)
        sizes = np.array([len(rows) for rows in tasks.members])
        self.weights = to_device(balancing_weights(sizes).astype(np.float32), run.device)
        return tasks

    def loss(self, model: meml.Model, task: Task, inner_lr: float) -> Tensor:
        weight = self.weights[task.support_labels[:1]].squeeze()
        return weight * meml.meml_loss(model, task, inner_lr)  # Eq. 13


def three_quarters(train: Images, rng: Generator, *, balanced: bool) -> Images:
    """15 of each class's 20 images, or as many in all. The labels choose the data, and no more."""
    kept = [rng.permutation(rows)[: max(1, 3 * len(rows) // 4)] for rows in train.classes()]
    if not kept:
        raise UserError("balanced-data and unbalanced-data need a folder for each class")
    rows = np.concatenate(kept)
    if not balanced:
        rows = rng.choice(len(train.labels), len(rows), replace=False)
    rows.sort()
    return Images(train.pixels[rows], train.labels[rows])


def reduced_tasks(
    train: Images, settings: Settings, run: Run, oracle: bool, *, balanced: bool
) -> Tasks:
    """With as many clusters as all of the images would have."""
    count = fusion_tasks.cluster_count(settings, len(train.pixels))
    reduced = three_quarters(train, default_rng(settings.seed), balanced=balanced)
    return make_tasks(reduced, replace(settings, clusters=count), run, oracle)


def methods() -> dict[str, meml.Method]:
    weighted = WeightedLoss()
    sela_tasks = partial(make_tasks, build=sela.build_sela)
    return {
        "oml-single": OML._replace(task_loss=single_update_loss),
        "mean": meml.Method(build_model=OML.build_model),
        "no-flips": meml.Method(augment=sets_without_flips),
        "threshold": meml.Method(make_tasks=threshold_tasks),
        "augment": meml.Method(make_tasks=padded_tasks),
        "loss-weight": meml.Method(make_tasks=weighted.make_tasks, task_loss=weighted.loss),
        "balanced-data": meml.Method(make_tasks=partial(reduced_tasks, balanced=True)),
        "unbalanced-data": meml.Method(make_tasks=partial(reduced_tasks, balanced=False)),
        "sela": meml.Method(make_tasks=sela_tasks),
        "sela-oml": OML._replace(make_tasks=sela_tasks),
    }


def presets(given: Settings) -> dict[str, Any]:
    if given.ablation not in methods():
        raise UserError(f"{given.ablation} is no ablation. These are: {', '.join(methods())}")
    harness.refuse(given, ["memlx"], "on an ablation")
    method = "oml" if "oml" in given.ablation else "meml"
    changes = meml.presets(replace(given, method=method))
    if given.ablation.startswith("sela") and not given.load:
        if given.oracle:
            raise UserError("--oracle uses no embedding, so sela would have no effect")
        changes |= sela.presets(given)
    return changes | {"method": method, "memlx": given.ablation == "no-flips"}


def main(argv: list[str]) -> Record:
    settings = harness.read_flags(Settings, argv, __doc__, presets)
    return meml.run_method(settings, methods()[settings.ablation], __file__)


if __name__ == "__main__":
    harness.run_command(main)
