"""What the papers compare their methods with, and the controls that need no training.

Each uses the data, network, flags and scoring of the method that it is compared with, and shows only what differs.

    python baselines.py oml  --dataset omniglot [--oracle]      # an inner step for each image (Javed and White 2019)
    python baselines.py anml --dataset omniglot [--oracle]      # with gated features (Beaulieu et al. 2020)
    python baselines.py frozen --dataset omniglot --features pixels|untrained|embedding

Add --help after a baseline's name for its flags.
"""

from argparse import Namespace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

import fusion_tasks
import meml
from fusion_tasks import Task
from support import flags, image_results
from support.device import Layers, choose_compute
from support.messages import UserError, run_command
from support.runs import open_run

# OML: MEML without the meta-example


def oml_loss(model: meml.Model, task: Task, inner_lr: float) -> Tensor:
    support, query = meml.task_features(model, task)
    head: list[meml.Layer] = list(model.head)
    for example in support.split(1):
        head = meml.inner_step(head, example, task.support_labels[:1], inner_lr)
    return meml.query_loss(head, query, task.query_labels)


build_oml = partial(meml.build_model, attention=False)

# ANML: the inner loop trains a whole predictor, whose features a second network gates


def tower(channels: int) -> list[nn.Module]:
    """(N, 1, 28, 28) -> (N, 9 * channels)."""
    layers: list[nn.Module] = []
    for i, inputs in enumerate((1, channels, channels)):
        # A group for each channel is instance normalisation.
        layers += [nn.Conv2d(inputs, channels, 3), nn.GroupNorm(channels, channels), nn.ReLU()]
        layers.append(nn.MaxPool2d(2) if i < 2 else nn.Flatten())
    return layers


class GatedFeatures(nn.Module):
    def __init__(self, filters: int) -> None:
        super().__init__()
        gating = max(1, filters * 112 // 256)
        self.modulator = Layers(*tower(gating), nn.Linear(9 * gating, 9 * filters), nn.Sigmoid())
        self.predictor = Layers(*tower(filters))

    def forward(self, images: Tensor) -> Tensor:
        return self.predictor(images) * self.modulator(images)


def build_anml(config: Namespace, classes: int) -> meml.Model:
    """The head is one layer, so that layer alone learns at meta-test."""
    head = nn.Sequential(nn.Linear(9 * config.filters, classes))
    return meml.initialise(meml.Model(GatedFeatures(config.filters), head))


def anml_loss(model: meml.Model, task: Task, inner_lr: float) -> Tensor:
    assert isinstance(model.features, GatedFeatures)
    parts = model.features.predictor, model.head
    gates = model.features.modulator(torch.cat([task.support, task.query]))  # the inner loop leaves these alone
    weights: list[dict[str, Tensor]] = [dict(part.named_parameters()) for part in parts]

    def loss(images: Tensor, gates: Tensor, labels: Tensor) -> Tensor:
        features = functional_call(parts[0], weights[0], images) * gates
        return F.cross_entropy(functional_call(parts[1], weights[1], features), labels)

    for i, image in enumerate(task.support.split(1)):
        inner_loss = loss(image, gates[i], task.support_labels[:1])
        grads = iter(torch.autograd.grad(inner_loss, [w for part in weights for w in part.values()], create_graph=True))
        weights = [{name: w.add(next(grads), alpha=-inner_lr) for name, w in part.items()} for part in weights]
    return loss(task.query, gates[len(task.support) :], task.query_labels)


def image_baseline(name: str, argv: list[str]) -> dict[str, Any]:
    parser = flags.Parser(name, __doc__)
    meml.add_flags(parser)
    args = parser.read(argv)
    args.method, args.memlx = name, False
    if name == "oml":
        return meml.experiment(args, __file__, build_oml, oml_loss)
    if not (args.load or args.grey or args.dataset in fusion_tasks.GREY_SETS):
        raise UserError(f"{args.dataset}: ANML's network takes 28x28 grey images. Add --grey")
    flags.fill(args, outer_lr=1e-3)
    return meml.experiment(args, __file__, build_anml, anml_loss)


# The control for images: MEML's meta-test, on features that no meta-training has touched


def frozen_images(argv: list[str]) -> dict[str, Any]:
    parser = flags.Parser("frozen", __doc__)
    parser.add_argument("--features", choices=["pixels", "untrained", "embedding"], default="untrained")
    meml.add_flags(parser)
    args = parser.read(argv)
    args.method = "frozen"
    flags.refuse(args, [*meml.TRAINING_FLAGS, "load", "clusters"], "on frozen, which trains nothing")
    unused = [*fusion_tasks.CLUSTER_FLAGS] * (args.features != "embedding") + ["filters"] * (
        args.features != "untrained"
    )
    flags.refuse(args, unused, f"with --features {args.features}")
    compute, data = choose_compute(args.device, args.precision), fusion_tasks.load_data(args)
    meml.fill_test_flags(args, data, optional=False)
    if args.features == "untrained":
        meml.fill_filters(args)
    elif args.features == "embedding":
        fusion_tasks.fill_embedding_flags(args)
    with open_run(args, __file__, data.about, compute) as run:
        if not run.result:
            features: nn.Module = nn.Flatten()
            if args.features == "embedding":
                features, _ = fusion_tasks.learn_embedding(data.train.pixels, args, compute)
            torch.manual_seed(args.seed)
            if args.features == "untrained":
                model = build_oml(args, 1)
            else:
                size = fusion_tasks.embed(features, data.train.pixels[:1], compute.device).shape[1]
                model = meml.Model(features, meml.build_head(size, 1))
            meml.finish(compute.place(model), data, args, run, None)
    assert run.result
    print(image_results.table(run.result))
    return run.result


def main(argv: list[str]) -> dict[str, Any]:
    name, rest = (argv or [""])[0], argv[1:]
    if name in ("oml", "anml"):
        return image_baseline(name, rest)
    if name == "frozen":
        return frozen_images(rest)
    if name in ("-h", "--help"):
        print(__doc__)
        return {}
    raise UserError("name a baseline first: oml, anml or frozen (see --help)")


if __name__ == "__main__":
    run_command(main)
