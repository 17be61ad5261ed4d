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
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

import fusion_tasks
import harness
import meml
import meta_aug
from common import Splits, Stream, TextTask
from fusion_tasks import Task
from harness import Record, Run, UserError, flag, run_command

# OML: MEML without the meta-example. The head takes a step on each support image in turn.


def oml_loss(model: meml.Model, task: Task, inner_lr: float) -> Tensor:
    support, query = meml.task_features(model, task)
    label = task.support_labels[:1]
    weights: meml.Weights = dict(model.head.named_parameters())
    for example in support.split(1):
        weights = meml.inner_step(model.head, weights, example, label, inner_lr)
    return F.cross_entropy(functional_call(model.head, weights, query), task.query_labels)


OML = meml.Method(build_model=partial(meml.build_model, attention=False), task_loss=oml_loss)

# ANML: those steps train a whole predictor, whose features a second network, the modulator, gates.


def tower(channels: int) -> list[nn.Module]:
    """(N, 1, 28, 28) to (N, 9 * channels)."""
    layers: list[nn.Module] = []
    for number, inputs in enumerate((1, channels, channels)):
        instance_norm = nn.GroupNorm(channels, channels)
        layers += [nn.Conv2d(inputs, channels, 3), instance_norm, nn.ReLU()]
        layers.append(nn.MaxPool2d(2) if number < 2 else nn.Flatten())
    return layers


class GatedFeatures(nn.Module):
    def __init__(self, filters: int) -> None:
        super().__init__()
        gating = max(1, filters * 112 // 256)  # ANML has 112 channels here to the predictor's 256
        to_gates = [nn.Linear(9 * gating, 9 * filters), nn.Sigmoid()]
        self.modulator = meml.initialise(nn.Sequential(*tower(gating), *to_gates))
        self.predictor = meml.initialise(nn.Sequential(*tower(filters)))

    def forward(self, images: Tensor) -> Tensor:
        return self.predictor(images) * self.modulator(images)


class GatedPredictor(nn.Module):
    """What ANML's inner loop trains. It takes gates that the modulator has already made."""

    def __init__(self, predictor: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.predictor = predictor
        self.head = head

    def forward(self, images: Tensor, gates: Tensor) -> Tensor:
        return self.head(self.predictor(images) * gates)


def build_anml(settings: meml.Settings, classes: int) -> meml.Model:
    """The head is one layer, so that layer alone learns at meta-test."""
    features = GatedFeatures(settings.filters)
    head = nn.Sequential(nn.Linear(9 * settings.filters, classes))
    return meml.Model(features, meml.initialise(head))


def anml_loss(model: meml.Model, task: Task, inner_lr: float) -> Tensor:
    assert isinstance(model.features, GatedFeatures)
    gates = model.features.modulator(torch.cat([task.support, task.query]))
    learner = GatedPredictor(model.features.predictor, model.head)
    label = task.support_labels[:1]
    weights: meml.Weights = dict(learner.named_parameters())
    for number, image in enumerate(task.support.split(1)):
        weights = meml.inner_step(learner, weights, (image, gates[number]), label, inner_lr)
    logits = functional_call(learner, weights, (task.query, gates[len(task.support) :]))
    return F.cross_entropy(logits, task.query_labels)


ANML = meml.Method(build_model=build_anml, task_loss=anml_loss)


def image_baseline(name: str, argv: list[str]) -> Record:
    def presets(typed: meml.Settings) -> dict[str, Any]:
        harness.refuse(typed, ["memlx"], f"on {name}")
        changes = meml.presets(replace(typed, method=name)) | {"method": name}
        if name == "anml":
            harness.refuse(typed, ["last_relu"], "on anml, whose features always have one")
            if not changes["grey"]:
                raise UserError(f"{typed.dataset}: ANML takes 28x28 grey images. Add --grey")
            changes["outer_lr"] = 1e-3  # Deviation: ANML's own. Section 5.1 has 1e-4
        return changes

    settings = harness.read_flags(meml.Settings, argv, __doc__, presets)
    return meml.run_method(settings, OML if name == "oml" else ANML, __file__)


# The control for images: MEML's meta-test, on features that no meta-training has touched


@dataclass(frozen=True)
class FrozenSettings(meml.Settings):
    """The control."""

    method: str = "frozen"
    features: Literal["pixels", "untrained", "embedding"] = flag("untrained", "what is tested")


def test_frozen(settings: FrozenSettings, data: Splits, run: Run) -> Record:
    features: nn.Module = nn.Flatten()  # the pixels
    if settings.features == "embedding":
        embedding = fusion_tasks.build_embedding(settings, data.train.pixels)
        embedding.train_once(data.train.pixels, settings, run)
        features = embedding.network
    torch.manual_seed(settings.seed)
    if settings.features == "untrained":
        model = OML.build_model(settings, 1)
    else:
        size = harness.embed(features, data.train.pixels[:1], run.device).shape[1]
        model = meml.Model(features, meml.initialise(meml.build_head(size, 1)))
    scores = meml.meta_test(run.accelerate(model), data, settings, run)
    return harness.finish_image_run(run, scores)


def frozen_images(argv: list[str]) -> Record:
    def presets(typed: FrozenSettings) -> dict[str, Any]:
        unused = ["memlx", "oracle", "steps", "inner_lr", "outer_lr", "schedule", "load", "clusters"]
        if typed.features != "untrained":
            unused += ["filters", "last_relu"]
        if typed.features != "embedding":
            unused += ["embedding", "embedding_steps", "embedding_seed"]
        harness.refuse(typed, unused, f"on frozen with --features {typed.features}")
        return meml.presets(typed)

    settings = harness.read_flags(FrozenSettings, argv, __doc__, presets)
    data = fusion_tasks.load_data(settings)
    return harness.run_on_images(settings, data, __file__, partial(test_frozen, settings, data))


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
