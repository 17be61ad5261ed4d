"""SeLa's embedding (Asano et al. 2020; FUSION's appendix E): DeepCluster with equal clusters.

Only the embedding is trained on equal clusters. The tasks come from k-means, as usual.

python -m experiments.sela --dataset mini_imagenet              # the clusters alone
python -m experiments.ablations sela --dataset mini_imagenet    # MEML on them; also sela-oml
"""

from dataclasses import replace
from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor

import fusion_tasks
import harness
from common import sinkhorn
from fusion_tasks import DeepCluster, TaskSettings, train_deepcluster
from harness import Record, Run


@torch.no_grad()
def self_label(model: DeepCluster, pixels: Tensor, rng: Generator) -> Tensor:
    """Eq. 10: of the labellings that split the images evenly, the nearest to the network's own."""
    answers = model.top(harness.embed(model, pixels).relu()).log_softmax(dim=1)
    return sinkhorn(25 * answers, 100).argmax(dim=1).cpu()  # 25 is SeLa's lambda


def train_sela(model: DeepCluster, pixels: Tensor, steps: int, seed: int, run: Run) -> None:
    train_deepcluster(model, pixels, steps, seed, run, self_label)


def build_sela(settings: TaskSettings, pixels: Tensor) -> harness.Embedding:
    deepcluster = fusion_tasks.build_embedding(replace(settings, embedding="deepcluster"), pixels)
    return deepcluster._replace(train=train_sela)


def presets(given: TaskSettings) -> dict[str, Any]:
    """It trains for as long as DeepCluster does."""
    harness.refuse(given, ["embedding"], "with sela")
    as_deepcluster = replace(given, embedding="deepcluster", typed=given.typed | {"embedding"})
    return fusion_tasks.presets(as_deepcluster) | {"embedding": "sela"}


def main(argv: list[str]) -> Record:
    settings = harness.read_flags(TaskSettings, argv, __doc__, presets)
    return fusion_tasks.show_clusters(replace(settings, method="sela"), __file__, build_sela)


if __name__ == "__main__":
    harness.run_command(main)
