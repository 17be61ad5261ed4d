"""What the papers compare their methods with, and the controls that need no training.

Each uses the data, flags and scoring of the method that it is compared with, and shows only what
differs. Add --help after a name for its flags (for frozen on images, after --dataset).

    python baselines.py oml  --dataset omniglot [--oracle]    # Javed and White 2019
    python baselines.py anml --dataset omniglot [--oracle]    # Beaulieu et al. 2020
    python baselines.py frozen --dataset omniglot --features pixels|untrained|embedding

    python baselines.py pscl   --order 1 --labels 5 [--equal-steps]    # the labelled texts alone
    python baselines.py ss-mtl --order 1 --labels 5                    # all tasks at once
    python baselines.py fscl   --order 1                               # every text labelled
    python baselines.py frozen --order 1 --labels 5                    # the nearest labelled mean
"""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

import common
import fusion_tasks
import harness
import meml
import meta_aug
from common import Splits, Stream, TextTask
from fusion_tasks import Task
from harness import Encoder, Record, Run, TextSettings, UserError, flag, run_command
from meta_aug import Episode

# OML: MEML without the meta-example. The head takes a step on each support image in turn.


def oml_loss(model: meml.Model, task: Task, inner_lr: float) -> Tensor:
    support, query = meml.task_features(model, task)
    label = task.support_labels[:1]
    weights: meml.Weights = dict(model.head.named_parameters())
    for example in support.split(1):
        weights = meml.inner_step(model.head, weights, example, label, inner_lr)
    return F.cross_entropy(functional_call(model.head, weights, query), task.query_labels)


OML = meml.Method(build_model=partial(meml.build_model, attention=False), task_loss=oml_loss)

# ANML: OML's inner steps train a whole predictor, whose features a second network gates.
# Deviation: this is ANML's own network, where the paper's appendix I gives all methods MEML's.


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
    assert isinstance(model.features, GatedFeatures)  # for the type checker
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
    def presets(given: meml.Settings) -> dict[str, Any]:
        harness.refuse(given, ["memlx"], f"on {name}")
        changes = meml.presets(replace(given, method=name))  # --load checks the run's method
        changes["method"] = name
        if name == "anml":
            harness.refuse(given, ["last_relu"], "on anml, whose features always have one")
            if not changes["grey"]:
                raise UserError(f"{given.dataset}: ANML takes 28x28 grey images. Add --grey")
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
        model = OML.build_model(settings, classes=1)  # the meta-test replaces the last layer
    else:
        size = harness.embed(features, data.train.pixels[:1], run.device).shape[1]
        model = meml.Model(features, meml.initialise(meml.build_head(size, classes=1)))
    run.accelerate(model)
    episodes = harness.Episodes(model.features, data, settings, run)
    scores = meml.meta_test(model.head, episodes, run)
    return harness.finish_image_run(run, scores)


def frozen_images(argv: list[str]) -> Record:
    def presets(given: FrozenSettings) -> dict[str, Any]:
        unused = ["memlx", "oracle", "steps", "inner_lr", "outer_lr", "schedule"]
        unused += ["load", "clusters"]
        if given.features != "untrained":
            unused += ["filters", "last_relu"]
        if given.features != "embedding":
            unused += ["embedding", "embedding_steps", "embedding_seed"]
        harness.refuse(given, unused, f"on frozen with --features {given.features}")
        return meml.presets(given)

    settings = harness.read_flags(FrozenSettings, argv, __doc__, presets)
    data = fusion_tasks.load_data(settings)
    return harness.run_on_images(settings, data, __file__, partial(test_frozen, settings, data))


# PSCL, SS-MTL and FSCL: Meta-Aug's model and loops, on other episodes


@dataclass(frozen=True)
class PsclSettings(meta_aug.Settings):
    """PSCL."""

    method: str = "pscl"
    equal_steps: bool = flag(False, "repeat a task's labelled texts for as many steps as Meta-Aug")


def pscl(argv: list[str]) -> Record:
    """The labelled texts alone. Without --equal-steps the paper's take five outer steps."""
    settings = harness.read_flags(PsclSettings, argv, __doc__, harness.meta_aug_presets)
    harness.refuse(settings, ["no_prototype_labels"], "on pscl, which makes no pseudo-label")
    harness.refuse_without(settings, ["true-labels"], "on pscl, which makes no pseudo-label")
    stream = meta_aug.load_stream(settings)
    episodes: list[Episode] = []
    for number, task in enumerate(stream.tasks):
        every = meta_aug.episodes_of(task, number)
        labelled = [episode for episode in every if episode.labels]
        if not labelled:
            raise UserError(f"{task.name} has no label, so PSCL has nothing to learn from it")
        steps = len(every) if settings.equal_steps else len(labelled)
        episodes += itertools.islice(itertools.cycle(labelled), steps)
    return meta_aug.meta_learn(settings, stream, episodes, __file__)


def ss_mtl(argv: list[str]) -> Record:
    """All tasks as one: first their labelled episodes, then their unlabelled ones, shuffled."""
    settings = harness.read_flags(meta_aug.Settings, argv, __doc__, harness.meta_aug_presets)
    settings = replace(settings, method="ss-mtl")
    stream = meta_aug.load_stream(settings)
    # Deviation: episodes are shuffled, not texts, so that each keeps its own task's classes.
    episodes = [episode._replace(task=0) for episode in meta_aug.all_episodes(stream)]
    random.Random(settings.seed).shuffle(episodes)
    episodes.sort(key=lambda episode: episode.labels is None)  # labelled first, still shuffled
    # With one task and several test sets, all of them are scored once, at the end.
    as_one_task = replace(stream, tasks=[TextTask("all tasks", [], [])])
    return meta_aug.meta_learn(settings, as_one_task, episodes, __file__)


def fscl(argv: list[str]) -> Record:
    """Every text keeps its label."""
    settings = harness.read_flags(meta_aug.Settings, argv, __doc__, harness.meta_aug_presets)
    harness.refuse(settings, ["labels", "no_prototype_labels"], "on fscl, which labels every text")
    harness.refuse_without(settings, ["true-labels"], "on fscl, which labels every text")
    if settings.tasks:
        raise UserError("fscl needs every text's label. For fully labelled files, use pscl")
    settings = replace(settings, method="fscl", labels=None)
    stream = meta_aug.load_stream(settings)
    return meta_aug.meta_learn(settings, stream, meta_aug.all_episodes(stream), __file__)


# The control for texts: no training, and the mean of each class's labelled texts


def test_frozen_texts(settings: TextSettings, stream: Stream, encoder: Encoder, run: Run) -> Record:
    cache = None if settings.tasks else settings.cache_dir  # a user's texts are never stored
    encode = harness.remembering(encoder, cache)  # the encoder, which reads each text only once
    labelled: common.Examples = []

    def classify(texts: Sequence[str]) -> Tensor:
        examples = encode([text for text, _ in labelled])
        labels = torch.tensor([label for _, label in labelled])
        return common.nearest_mean(examples, labels, encode(texts))

    log = harness.TaskLog(stream.truth)
    for number, task in enumerate(stream.tasks):
        labelled += task.labelled  # `classify` sees these too
        meta_aug.score_task(number, classify, stream, log, run)
    return log.finish(run)


def frozen_texts(argv: list[str]) -> Record:
    settings = harness.read_flags(TextSettings, argv, __doc__, harness.text_presets)
    settings = replace(settings, method="frozen")
    if settings.tasks and not settings.test:
        raise UserError("frozen keeps no model, so with --tasks it needs --test")
    stream = common.load_stream(settings)
    experiment = partial(test_frozen_texts, settings, stream)
    return harness.run_on_texts(settings, stream.about, __file__, experiment, common.forgetting)


def frozen(argv: list[str]) -> Record:
    typed = {word.split("=")[0] for word in argv}
    if "--dataset" in typed:
        return frozen_images(argv)
    text_flags = {"--order", "--labels", "--only", "--tasks", "--docstrings", "--encoder"}
    if typed & {*text_flags, "-h", "--help"}:
        return frozen_texts(argv)
    raise UserError("frozen needs --dataset for images, or --order or --tasks for texts")


def main(argv: list[str]) -> Record:
    commands = {"pscl": pscl, "ss-mtl": ss_mtl, "fscl": fscl, "frozen": frozen}
    name = argv[0] if argv else ""
    if name in ("oml", "anml"):
        return image_baseline(name, argv[1:])
    if name in commands:
        return commands[name](argv[1:])
    if name in ("-h", "--help"):
        print(__doc__)
        return {}
    raise UserError("name a baseline first: oml, anml, pscl, ss-mtl, fscl or frozen (see --help)")


if __name__ == "__main__":
    run_command(main)
