"""MEML and MEMLX: meta-learn features from unlabelled images, then learn new classes one by one.

Bertugli, Vincenzi, Calderara and Passerini, "Generalising via Meta-Examples for Continual
Learning in the Wild". These are phases 3 and 4 of FUSION; fusion_tasks.py has the first two.
Equation numbers are the paper's, and line numbers are those of its Algorithm 1.

A task is one cluster of images. The head learns it in a single gradient step, from the
attention-weighted mean of its features: the meta-example. The whole network is then trained so
that, after such a step, it knows this cluster and has not forgotten the others.

    python meml.py --dataset omniglot --memlx            # Table 1: hours on a CPU
    python meml.py --dataset omniglot --memlx --quick    # about ten minutes
    python meml.py --dataset omniglot --oracle           # true classes in place of clusters
    python meml.py --load RUN --dataset my_photos/       # the meta-test alone
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator, default_rng
from torch import Tensor, nn
from torch.func import functional_call

import fusion_tasks
import harness
from common import Splits, augmented_sets
from fusion_tasks import Task, Tasks, TaskSettings
from harness import Record, Run, flag

# Settings. `flag(default, help)` also makes a command-line flag; `least` is its lowest value.


@dataclass(frozen=True)
class MetaTestSettings(TaskSettings):
    """Meta-test."""

    load: Path | None = flag(None, "skip training, and test this finished run's model")
    ways: tuple[int, ...] = flag((), "classes in an episode (default: the paper's)", least=2)
    test_draws: int = flag(50, "episodes to average (the paper has 5 on colour images)")
    split: Literal["test", "validation"] = flag("test", "validation, while you choose settings")
    no_finetune: bool = flag(False, "score prototype@N alone, which takes seconds")


@dataclass(frozen=True)
class Settings(MetaTestSettings):
    """Meta-training. The defaults are the paper's for Omniglot, but for `last_relu`."""

    method: str = "meml"  # its name in a run's record
    memlx: bool = flag(False, "train on the hardest of three augmentations (Eq. 8-9)")
    oracle: bool = flag(False, "train on the true classes in place of clusters")
    steps: int = flag(60_000, "tasks to train on")
    filters: int = flag(256, "of each convolution")
    last_relu: bool = flag(False, "end the features with a ReLU, as Table 12 does")
    inner_lr: float = flag(0.1, "alpha of Eq. 6")
    outer_lr: float = flag(1e-4, "beta of Eq. 7")
    schedule: Literal["constant", "anneal"] = flag("constant", "anneal: beta falls to 0")


COLOUR = {"steps": 200_000, "filters": 64, "inner_lr": 0.01}  # the paper's, for Mini-ImageNet
# Our reduced budgets. The glyphs are the demo's small built-in dataset.
QUICK = {"steps": 8000, "filters": 64, "outer_lr": 1e-3, "schedule": "anneal", "test_draws": 5}
QUICK_COLOUR = {"steps": 3000, "filters": 16}  # alpha stays 0.1: at 0.01, short runs learn little
GLYPHS = {"steps": 1500, "filters": 64, "outer_lr": 1e-3, "schedule": "anneal"}


# The model (Table 12)

Weights = dict[str, Tensor]  # a module's parameters, by name
Inputs = Tensor | tuple[Tensor, ...]  # a module's arguments. Only ANML's module takes two


class Model(nn.Module):
    """The feature extractor (the paper's FEN), the head (CLN), and the attention, if it has one."""

    def __init__(
        self, features: nn.Module, head: nn.Sequential, attention: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.features = features
        self.head = head
        self.attention = attention

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


def build_features(channels: int, filters: int, last_relu: bool = False) -> nn.Sequential:
    """Six convolutions: (1, 28, 28) to D = `filters` features, or (3, 84, 84) to 9 x `filters`."""
    kernels = (3, 3, 3, 3, 3, 1 if channels == 1 else 3)
    strides = (2, 1, 2, 1, 2, 2)
    layers: list[nn.Module] = []
    for kernel, stride in zip(kernels, strides, strict=True):
        layers += [nn.Conv2d(channels, filters, kernel, stride), nn.ReLU()]
        channels = filters
    if not last_relu:
        # Deviation: the features are signed, as in the authors' code. After a ReLU they all share
        # one large direction, so that a step towards a new class pulls every old class with it.
        layers.pop()
    return nn.Sequential(*layers, nn.Flatten())


def build_head(size: int, classes: int) -> nn.Sequential:
    """Table 12 has no activation between the two layers."""
    return nn.Sequential(nn.Linear(size, 1024), nn.Linear(1024, classes))


def build_model(settings: Settings, classes: int, *, attention: bool = True) -> Model:
    channels = 1 if settings.grey else 3
    size = settings.filters if settings.grey else 9 * settings.filters  # D
    features = initialise(build_features(channels, settings.filters, settings.last_relu))
    head = initialise(build_head(size, classes))
    if not attention:
        return Model(features, head)
    # Table 12's last ReLU, which the head no longer sees, stays in front of the attention.
    scorer = nn.Sequential(nn.ReLU(), nn.Linear(size, size), nn.Tanh(), nn.Linear(size, 1))
    return Model(features, head, initialise(scorer))


def initialise(layers: nn.Sequential) -> nn.Sequential:
    for layer in layers:
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.get_parameter("bias"))
    return layers


# The equations (section 4)


def meta_example(features: Tensor, attention: nn.Module | None) -> Tensor:
    """Pool a cluster's features (..., K, D) into one example (..., 1, D)."""
    if attention is None:  # the ablation of Figure 4
        return features.mean(dim=-2, keepdim=True)
    coefficients = attention(features).softmax(dim=-2)  # Eq. 4: (..., K, 1), summing to 1
    return coefficients.mT @ features  # Eq. 5


def inner_step(module: nn.Module, weights: Weights, x: Inputs, y: Tensor, lr: float) -> Weights:
    """Eq. 6: new weights for `module`, after one SGD step from `weights` on (x, y)."""
    loss = F.cross_entropy(functional_call(module, weights, x), y)
    # create_graph lets the outer loss differentiate the step. Attention has no other gradient.
    grads = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
    return {name: weights[name] - lr * grad for name, grad in zip(weights, grads, strict=True)}


def task_features(model: Model, task: Task) -> tuple[Tensor, ...]:
    """Eq. 3, for the support (K, D) and the query (Q, D) in one pass."""
    features = model.features(torch.cat([task.support, task.query]))
    return features.split([len(task.support), len(task.query)])


def meml_loss(model: Model, task: Task, inner_lr: float) -> Tensor:
    """Lines 15 to 19, and the loss of Eq. 7: learn the cluster in one step, then sit a test."""
    support, query = task_features(model, task)
    example = meta_example(support, model.attention)  # (1, D)
    label = task.support_labels[:1]  # all of the support has this label
    weights: Weights = dict(model.head.named_parameters())
    # Deviation: Eq. 6 steps the attention too, but nothing would read it after this only step.
    weights = inner_step(model.head, weights, example, label, inner_lr)
    # Deviation: the query alone, as in Eq. 7. The prose above that equation adds the support.
    return F.cross_entropy(functional_call(model.head, weights, query), task.query_labels)


@torch.no_grad()
def hardest(classify: Callable[[Tensor], Tensor], candidates: Tensor, labels: Tensor) -> Tensor:
    """Eq. 9: of M augmented copies (M, N, C, H, W) of some images, that with the highest loss."""
    copies = len(candidates)
    logits = classify(candidates.flatten(0, 1))  # (M * N, classes)
    losses = F.cross_entropy(logits, labels.repeat(copies), reduction="none").view(copies, -1)
    worst = losses.mean(dim=1).argmax()
    return candidates.index_select(0, worst)[0]  # candidates[worst], without waiting for a GPU


@torch.no_grad()
def reset_classes(head: nn.Sequential, classes: Tensor, rng: Generator) -> None:
    """Give these classes new, Kaiming-normal rows in the last layer. Their biases stay."""
    weight = head[-1].get_parameter("weight")  # (classes, inputs)
    inputs = weight.shape[1]
    noise = rng.standard_normal((len(classes), inputs), np.float32)
    rows = harness.to_device(noise * (2 / inputs) ** 0.5, weight.device)
    weight[classes] = rows.to(weight.dtype)


# Phase 3: meta-training (Algorithm 1)


def meta_train(
    model: Model,
    tasks: Tasks,
    settings: Settings,
    run: Run | None = None,
    task_loss: Callable[[Model, Task, float], Tensor] = meml_loss,
    augment: Callable[[Tensor, Generator], Tensor] = augmented_sets,
) -> None:
    run = run or Run()  # a progress bar, and no folder
    optimiser = harness.adam(model.train().parameters(), settings.outer_lr)  # torch's, fused

    @harness.graphed  # only for speed: a GPU records this for each size of task, and replays it
    def outer_step(task: Task) -> Tensor:
        loss = task_loss(model, task, settings.inner_lr)  # lines 15 to 19
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_value_(model.parameters(), 5)  # Deviation: as in the authors' code
        optimiser.step()  # line 20, Eq. 7
        return loss.detach()

    hardest_of = harness.graphed(partial(hardest, model))

    # This is range(steps). It also saves the named objects, and restores them in a resumed run.
    for step in run.resumable("meta-train", settings.steps, model=model, optimiser=optimiser):
        rng = default_rng([settings.seed, step])  # so that a resumed run gets the same tasks
        task = tasks.sample(rng)  # line 5, Eq. 1-2
        reset_classes(model.head, task.support_labels[:1], rng)  # line 6
        if settings.memlx:  # lines 9 to 14, Eq. 8-9
            support = hardest_of(augment(task.support, rng), task.support_labels)
            query = hardest_of(augment(task.query, rng), task.query_labels)
            task = task._replace(support=support, query=query)
        if settings.schedule == "anneal":
            # Deviation: beta falls evenly to 0 over the second half, which lets a short run settle.
            harness.anneal(optimiser, settings.outer_lr, step / settings.steps)
        run.log(outer_step(task))


# Phase 4: meta-test. The features are frozen. An episode is N classes that training never saw,
# with labels 0 to N - 1: a support (N, 15, D) to learn from and a query (N, 5, D) to be tested on.
# The paper leaves the details open. We follow its authors' code, and that follows OML's.


def accuracy(logits: Tensor) -> float:
    """In percent, from the logits (N, 5, outputs) of a query."""
    labels = torch.arange(len(logits), device=logits.device)[:, None]
    right = logits.argmax(dim=-1) == labels
    return 100 * right.double().mean().item()


def with_new_classes(head: nn.Sequential, outputs: int, rng: Generator) -> nn.Sequential:
    """A copy of the head whose last layer is new."""
    head = copy.deepcopy(head)
    old = head[-1].get_parameter("weight")
    head[-1] = nn.Linear(old.shape[1], outputs).to(old)
    nn.init.zeros_(head[-1].get_parameter("bias"))
    reset_classes(head, torch.arange(outputs, device=old.device), rng)
    return head


def finetune(head: nn.Sequential, episode: harness.Episode, lr: float) -> float:
    """The paper's test: a copy of the head sees each image once, alone, one class after another."""
    # It has an output for every test class (423 on Omniglot): it is not told which N will come.
    head = with_new_classes(head, episode.outputs, default_rng(episode.seed))
    optimiser = harness.adam(head.parameters(), lr)

    @harness.graphed
    def learn(example: Tensor, label: Tensor) -> Tensor:
        loss = F.cross_entropy(head(example), label)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.detach()

    labels = torch.arange(len(episode.support), device=episode.support.device)
    for examples, label in zip(episode.support, labels.split(1), strict=True):
        for example in examples.split(1):
            learn(example, label)
    return accuracy(head(episode.query))


def prototype(episode: harness.Episode) -> float:
    """Our second test: answer the class whose mean is nearest by cosine. It cannot forget."""
    prototypes = F.normalize(episode.support.mean(dim=1))  # (N, D)
    return accuracy(episode.query @ prototypes.T)  # a query's own length cannot change its answer


def meta_test(head: nn.Sequential, episodes: harness.Episodes, run: Run) -> dict[str, list[float]]:
    """The `finetune@N` and `prototype@N` of each episode, for each number N of classes."""
    # This tries `finetune` at several rates on validation classes. The authors' code uses the test.
    best_lr = episodes.choose_learning_rates(partial(finetune, head))  # by N; {} if --no-finetune
    scores: dict[str, list[float]] = defaultdict(list)
    for number in run.resumable("test episodes", episodes.count, scores=scores):
        for ways in episodes.ways:
            episode = episodes.sample(number, ways)
            if ways in best_lr:
                scores[f"finetune@{ways}"].append(finetune(head, episode, best_lr[ways]))
            scores[f"prototype@{ways}"].append(prototype(episode))
    return scores


# MEML with labels and a buffer (section 5.2), for experiments/class_incremental.py


def rehearsal_loss(
    model: Model, images: Tensor, labels: Tensor, sizes: list[int], inner_lr: float
) -> Tensor:
    """An inner step on the meta-example of each class in a batch, then the loss on all `images`.

    They are the batch, class after class in groups of `sizes`, and then some from the buffer.
    """
    features = model.features(images)
    weights: Weights = dict(model.head.named_parameters())
    start = 0
    for size in sizes:
        # Deviation: Eq. 6 would pool the later classes with an attention that has been stepped.
        example = meta_example(features[start : start + size], model.attention)
        weights = inner_step(model.head, weights, example, labels[start : start + 1], inner_lr)
        start += size
    return F.cross_entropy(functional_call(model.head, weights, features), labels)


# The experiment


class Method(NamedTuple):
    """MEML's parts. A baseline or an ablation replaces some of them."""

    build_model: Callable[..., Model] = build_model
    make_tasks: Callable[..., Tasks] = fusion_tasks.make_tasks
    task_loss: Callable[[Model, Task, float], Tensor] = meml_loss
    augment: Callable[[Tensor, Generator], Tensor] = augmented_sets


def experiment(settings: Settings, method: Method, data: Splits, run: Run) -> Record:
    """All four phases."""
    tasks = method.make_tasks(data.train, settings, run, oracle=settings.oracle)
    torch.manual_seed(settings.seed)
    model = method.build_model(settings, classes=len(tasks.members))
    run.accelerate(model)  # moves it to the device, and picks faster kernels for its convolutions
    meta_train(model, tasks, settings, run, method.task_loss, method.augment)
    harness.draw_attention(model, tasks, run)  # Figures 9 and 10
    episodes = harness.Episodes(model.features, data, settings, run)  # embeds the unseen images
    scores = meta_test(model.head, episodes, run)
    return harness.finish_image_run(run, scores, model)  # writes the result and the weights


def test_saved_model(settings: Settings, method: Method, data: Splits, run: Run) -> Record:
    """Phase 4 alone, for --load."""
    model = harness.load_model(settings, method.build_model, run)
    run.accelerate(model)
    episodes = harness.Episodes(model.features, data, settings, run)
    return harness.finish_image_run(run, meta_test(model.head, episodes, run))


def presets(given: Settings) -> dict[str, Any]:
    """The defaults that the dataset and --quick change. The user's flags still come last."""
    if given.load:
        return harness.presets_for_loading(given)  # the saved run's dataset and image size
    changes = fusion_tasks.presets(given, clustered=not given.oracle)
    if given.quick:
        changes |= QUICK
    if not changes["grey"]:
        changes |= QUICK_COLOUR if given.quick else COLOUR
    if given.dataset == "glyphs":
        changes |= GLYPHS
    return changes


def run_method(settings: Settings, method: Method, script: str) -> Record:
    """Do the work in a run folder, which records the code of `script`, and print the scores."""
    data = fusion_tasks.load_data(settings)
    work = test_saved_model if settings.load else experiment
    return harness.run_on_images(settings, data, script, partial(work, settings, method, data))


def main(argv: list[str]) -> Record:
    settings = harness.read_flags(Settings, argv, __doc__, presets)
    return run_method(settings, Method(), __file__)


if __name__ == "__main__":
    harness.run_command(main)
