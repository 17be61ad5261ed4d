"""What the papers compare their methods with, and the controls that need no training.

Each uses the data, network, flags and scoring of the method that it is compared with, and shows only what differs.

    python baselines.py oml  --dataset omniglot [--oracle]      # an inner step for each image (Javed and White 2019)
    python baselines.py anml --dataset omniglot [--oracle]      # with gated features (Beaulieu et al. 2020)
    python baselines.py frozen --dataset omniglot --features pixels|untrained|embedding

    python baselines.py pscl   --order 1 --labels 5 [--equal-steps]    # the labelled texts alone
    python baselines.py ss-mtl --order 1 --labels 5                    # all tasks at once
    python baselines.py fscl   --order 1                               # every text labelled
    python baselines.py frozen --order 1 --labels 5                    # the nearest mean of the labelled texts

Add --help after a baseline's name for its flags (for frozen on images: frozen --dataset omniglot --help).
"""

import itertools
import random
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

import fusion_tasks
import meml
import meta_aug
from common import GREY_SETS, Stream, TextTask
from fusion_tasks import Task
from meta_aug import Episode
from harness import flags, image_results
from harness.device import Layers, choose_compute
from harness.encoder import Encoder, remembering
from harness.messages import UserError, run_command
from harness.runs import Run, open_run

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
        return meml.experiment(args, meml.Method(__file__, build_oml, oml_loss))
    if not (args.load or args.grey or args.dataset in GREY_SETS):
        raise UserError(f"{args.dataset}: ANML's network takes 28x28 grey images. Add --grey")
    flags.fill(args, outer_lr=1e-3)  # Deviation: ANML's own rate, even with --quick. Section 5.1 has 1e-4
    return meml.experiment(args, meml.Method(__file__, build_anml, anml_loss))


# The control for images: MEML's meta-test, on features that no meta-training has touched


def frozen_images(argv: list[str]) -> dict[str, Any]:
    parser = flags.Parser("frozen", __doc__)
    parser.add_argument("--features", choices=["pixels", "untrained", "embedding"], default="untrained")
    meml.add_flags(parser)
    args = parser.read(argv)
    args.method = "frozen"
    flags.refuse(args, [*meml.TRAINING_FLAGS, "load", "clusters"], "on frozen, which trains nothing")
    unused = {
        "pixels": [*fusion_tasks.CLUSTER_FLAGS, "filters"],
        "untrained": fusion_tasks.CLUSTER_FLAGS,
        "embedding": ["filters"],
    }
    flags.refuse(args, unused[args.features], f"with --features {args.features}")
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


# PSCL, SS-MTL and FSCL: Meta-Aug's model and loops, on other episodes


def pscl_episodes(stream: Stream, *, equal_steps: bool) -> list[Episode]:
    """The labelled texts alone. In the paper that is five optimiser steps in all, which is no control for hundreds.

    With `equal_steps`, a task's labelled episodes repeat until it has taken as many steps as Meta-Aug takes on it.
    """
    episodes: list[Episode] = []
    for number, task in enumerate(stream.tasks):
        full = meta_aug.episodes_of(task, number)
        labelled = [episode for episode in full if episode.labels]
        if not labelled:
            raise UserError(f"{task.name} has no label, so PSCL has nothing to learn from it")
        episodes += itertools.islice(itertools.cycle(labelled), len(full if equal_steps else labelled))
    return episodes


def ss_mtl_episodes(stream: Stream, seed: int) -> list[Episode]:
    """Every task's labelled episodes, and then all the unlabelled ones, shuffled. `stream` becomes a single task."""
    # Deviation: episodes are shuffled, not texts. Each is then labelled among its own task's classes, as in Meta-Aug.
    episodes = [episode._replace(task=0) for episode in meta_aug.all_episodes(stream)]
    random.Random(seed).shuffle(episodes)
    stream.tasks = [TextTask("all tasks", [], [])]
    return sorted(episodes, key=lambda episode: not episode.labels)


def text_baseline(name: str, argv: list[str]) -> dict[str, Any]:
    parser = flags.Parser(name, __doc__)
    if name == "pscl":
        parser.add_argument("--equal-steps", action="store_true", help="take as many optimiser steps as Meta-Aug")
    meta_aug.add_data_flags(parser)
    meta_aug.add_training_flags(parser)
    args = parser.read(argv)
    args.method = name
    if name == "ss-mtl":
        return meta_aug.meta_learn(args, __file__, partial(ss_mtl_episodes, seed=args.seed))
    flags.refuse(args, ["no_prototype_labels"], f"on {name}, which makes no pseudo-label")
    if name == "pscl":
        return meta_aug.meta_learn(args, __file__, partial(pscl_episodes, equal_steps=args.equal_steps))
    flags.refuse(args, ["labels"], "on fscl, where every text is labelled")
    if args.tasks:
        raise UserError("fscl needs every text's label. For fully labelled files, use pscl")
    return meta_aug.meta_learn(args, __file__, meta_aug.all_episodes)


# The control for texts: no training, and the mean of each class's labelled texts


@torch.no_grad()
def nearest_mean(args: Namespace, encoder: Encoder, stream: Stream, run: Run) -> tuple[list[dict[str, Any]], None]:
    sums = torch.zeros(len(stream.classes), encoder.size)
    encode = remembering(encoder, None if args.tasks else args.cache_dir)  # a user's texts are never left in the cache

    def classify(texts: Sequence[str]) -> Tensor:
        # Nearest by cosine. By distance, a class with more labels has a shorter mean, and draws the others' texts.
        scores = encode(texts) @ F.normalize(sums).T
        return scores.masked_fill(~sums.any(dim=1), -torch.inf)

    history = []
    for number, task in enumerate(stream.tasks):
        labels = torch.tensor([label for _, label in task.labelled], dtype=torch.long)
        sums.index_add_(0, labels, encode([text for text, _ in task.labelled]))
        history.append(meta_aug.test_after(number, classify, stream, run, {}))
    return history, None


def frozen_texts(argv: list[str]) -> dict[str, Any]:
    parser = flags.Parser("frozen", __doc__)
    meta_aug.add_data_flags(parser)
    args = parser.read(argv)
    args.method = "frozen"
    if args.tasks and not args.test:
        raise UserError("frozen keeps no model, so with --tasks it needs --test")
    return meta_aug.experiment(args, __file__, partial(nearest_mean, args))


def main(argv: list[str]) -> dict[str, Any]:
    name, rest = (argv or [""])[0], argv[1:]
    if name in ("oml", "anml"):
        return image_baseline(name, rest)
    if name in ("pscl", "ss-mtl", "fscl"):
        return text_baseline(name, rest)
    if name == "frozen":
        typed = {word.split("=")[0] for word in rest}
        if "--dataset" in typed:
            return frozen_images(rest)
        if typed & {"--order", "--labels", "--only", "--tasks", "--docstrings", "--encoder", "-h", "--help"}:
            return frozen_texts(rest)
        raise UserError("frozen needs --dataset for images, or --order or --tasks for texts")
    if name in ("-h", "--help"):
        print(__doc__)
        return {}
    raise UserError("name a baseline first: oml, anml, pscl, ss-mtl, fscl or frozen (see --help)")


if __name__ == "__main__":
    run_command(main)
