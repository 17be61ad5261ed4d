"""SeLa embeddings (Asano et al. 2020; appendix E of the FUSION paper): DeepCluster, with clusters of equal size.

Only the embedding is trained on equal clusters. The tasks then come from k-means, as with any other embedding.

python -m experiments.sela --dataset mini_imagenet               # the clusters alone, as fusion_tasks.py shows them
python -m experiments.ablations sela --dataset mini_imagenet     # MEML on them; also sela-oml
"""

from argparse import Namespace
from functools import partial
from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor

import fusion_tasks
from common import sinkhorn
from fusion_tasks import DeepCluster, embed, train_deepcluster
from harness import flags
from harness.messages import run_command
from harness.runs import Run


@torch.no_grad()
def self_label(model: DeepCluster, pixels: Tensor, rng: Generator) -> Tensor:
    """Eq. 10: the labels nearest to the network's own answers that split the images evenly. 25 is SeLa's lambda."""
    answers = model.top(embed(model, pixels).relu()).log_softmax(dim=1)
    return sinkhorn(25 * answers, 100).argmax(dim=1).cpu()


def train_sela(model: DeepCluster, pixels: Tensor, config: Namespace, run: Run) -> None:
    train_deepcluster(model, pixels, config, run, self_label)


learn_sela = partial(fusion_tasks.learn_embedding, train=train_sela)


def choose_sela(args: Namespace) -> None:
    flags.refuse(args, ["embedding"], "with sela")
    args.embedding = "sela"


def main(argv: list[str]) -> dict[str, Any]:
    parser = flags.Parser("sela", __doc__)
    fusion_tasks.add_flags(parser)
    choose_sela(args := parser.read(argv))
    return fusion_tasks.experiment(args, __file__, learn_sela)


if __name__ == "__main__":
    run_command(main)
