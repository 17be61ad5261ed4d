"""The ablations of the FUSION paper (section 5.3 and appendices E and G). Each takes meml.py's flags.

    python -m experiments.ablations NAME --dataset omniglot

    oml-single        Fig. 4    OML with one inner step, on one image of the support
    mean              Fig. 4    the mean in place of attention
    threshold         Fig. 5    drop the clusters under 20 images, and take 20 of each of the others
    augment           Fig. 5    take 20 images of every cluster, filling the small ones with augmented copies
    loss-weight       Fig. 5    weight each task's loss by its cluster's size (Eq. 11-13)
    balanced-data     Fig. 6    cluster three quarters of each class's images
    unbalanced-data   Fig. 6    cluster as many images, drawn from all the classes at once
    sela, sela-oml    Table 11  SeLa's embedding, for MEML and for OML

Fig. 7, the number of clusters, is `python meml.py --dataset mini_imagenet --clusters K`.
"""

from argparse import Namespace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator, default_rng
from torch import Tensor

import baselines
import fusion_tasks
import meml
from common import Images, crop_and_turn, flip, jitter
from experiments.sela import choose_sela, learn_sela
from fusion_tasks import Task, Tasks
from harness import flags
from harness.device import Compute, send
from harness.messages import UserError, run_command

Made = tuple[Tasks, dict[str, Any]]

BALANCED = 20  # images a task (appendix G.1)


def single_update_loss(model: meml.Model, task: Task, inner_lr: float) -> Tensor:
    """The support is in a random order, so its first image is a random one."""
    return baselines.oml_loss(model, task._replace(support=task.support[:1]), inner_lr)


def threshold_tasks(train: Images, args: Namespace, compute: Compute) -> Made:
    tasks, report = fusion_tasks.make_tasks(train, args, compute)
    large = [rows for rows in tasks.members if len(rows) >= BALANCED]
    if len(large) < 2:
        raise UserError(f"{args.dataset}: fewer than two clusters have {BALANCED} images. Lower --clusters")
    return Tasks(tasks.pixels, large, np.full(len(large), BALANCED)), report


class FilledTasks(Tasks):
    def own_images(self, images: Tensor, rng: Generator) -> Tensor:
        if len(images) == BALANCED:
            return images
        copies = images[send(rng.integers(len(images), size=BALANCED - len(images)), images.device)]
        filled = torch.cat([images, crop_and_turn(jitter(flip(copies, rng), rng), rng)])
        return filled[send(rng.permutation(BALANCED), images.device)]


def filled_tasks(train: Images, args: Namespace, compute: Compute) -> Made:
    tasks, report = fusion_tasks.make_tasks(train, args, compute)
    return FilledTasks(tasks.pixels, tasks.members, np.minimum([len(rows) for rows in tasks.members], BALANCED)), report


def balancing_weights(sizes: np.ndarray) -> np.ndarray:
    """Eq. 11-12, with an epsilon of 1: a tiny one would give every cluster but the smallest a weight of 0."""
    gamma = (sizes.max() - sizes.min()) / (sizes - sizes.min() + 1)
    return (gamma - gamma.min()) / np.ptp(gamma) if np.ptp(gamma) else np.ones(len(sizes))


class WeightedLoss:
    def make_tasks(self, train: Images, args: Namespace, compute: Compute) -> Made:
        tasks, report = fusion_tasks.make_tasks(train, args, compute)
        sizes = np.array([len(rows) for rows in tasks.members])
        self.weights = send(balancing_weights(sizes).astype(np.float32), compute.device)
        return tasks, report

    def loss(self, model: meml.Model, task: Task, inner_lr: float) -> Tensor:
        return self.weights[task.support_labels[:1]][0] * meml.meml_loss(model, task, inner_lr)  # Eq. 13


def three_quarters(train: Images, rng: Generator, *, balanced: bool) -> Images:
    """15 of each Omniglot class's 20 images, or as many in all. The labels choose the data, and go no further."""
    kept = [rng.permutation(rows)[: max(1, 3 * len(rows) // 4)] for rows in train.classes()]
    if not kept:
        raise UserError("balanced-data and unbalanced-data need a folder for each class")
    rows = np.concatenate(kept)
    rows = np.sort(rows if balanced else rng.choice(len(train.labels), len(rows), replace=False))
    return Images(train.pixels[rows], train.labels[rows])


def reduced_tasks(train: Images, args: Namespace, compute: Compute, *, balanced: bool) -> Made:
    reduced = three_quarters(train, default_rng(args.seed), balanced=balanced)
    fusion_tasks.fill_cluster_flags(args, reduced)
    return fusion_tasks.make_tasks(reduced, args, compute)


def methods() -> dict[str, meml.Method]:
    weighted, method = WeightedLoss(), partial(meml.Method, __file__)
    sela_tasks = partial(fusion_tasks.make_tasks, learn=learn_sela)
    return {
        "oml-single": method(baselines.build_oml, single_update_loss),
        "mean": method(partial(meml.build_model, attention=False)),
        "threshold": method(make_tasks=threshold_tasks),
        "augment": method(make_tasks=filled_tasks),
        "loss-weight": method(loss=weighted.loss, make_tasks=weighted.make_tasks),
        "balanced-data": method(make_tasks=partial(reduced_tasks, balanced=True)),
        "unbalanced-data": method(make_tasks=partial(reduced_tasks, balanced=False)),
        "sela": method(make_tasks=sela_tasks),
        "sela-oml": method(baselines.build_oml, baselines.oml_loss, sela_tasks),
    }


def main(argv: list[str]) -> dict[str, Any]:
    parser, variants = flags.Parser("ablation", __doc__), methods()
    parser.add_argument("ablation", choices=variants, metavar="NAME", help="one of those above")
    meml.add_flags(parser)
    args = parser.read(argv)
    args.method, args.memlx = "oml" if "oml" in args.ablation else "meml", False
    if args.ablation.startswith("sela"):
        if args.oracle:
            raise UserError("--oracle uses no embedding, so sela would have no effect")
        choose_sela(args)
    return meml.experiment(args, variants[args.ablation])


if __name__ == "__main__":
    run_command(main)
