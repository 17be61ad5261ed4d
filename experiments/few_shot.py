"""N-way K-shot learning on Omniglot, which is not continual (FUSION's Tables 5 and 9).

    python -m experiments.few_shot maml                           # Table 9: also anil, meml, memlx
    python -m experiments.few_shot cactus-unbalanced --shots 5    # Table 5: also cactus-balanced

All train 20-way and are tested 5- and 20-way, with 1 and 5 shots. As in MAML, batch normalisation
always uses the batch's own statistics, so a query image's answer depends on the rest of the query.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator, default_rng
from torch import Tensor, nn
from torch.func import functional_call

import fusion_tasks
import harness
import meml
from common import Images, Splits, accuracy, augmented_sets
from fusion_tasks import Task, batch_of
from harness import Record, Run, flag, published
from harness.image_runs import interval
from harness.settings import folder_name

METHODS = ("maml", "anil", "meml", "memlx", "cactus-balanced", "cactus-unbalanced")
QUERIES = 5  # images a class
TEST_SHOTS = (1, 5)

Classifier = Callable[[Tensor], Tensor]  # images or features to logits


@dataclass(frozen=True)
class Settings(fusion_tasks.TaskSettings):
    """Meta-training and meta-test. The sizes are those of CACTUs (Hsu et al. 2019)."""

    method: str = flag("", "cactus is MAML on clusters", choices=METHODS, positional=True)
    ways: int = flag(20, "classes in a training task", least=2)
    shots: int = flag(5, "support images a class in training; the paper also has 15")
    steps: int = flag(30_000, "outer steps; 0 is the untrained control", least=0)
    tasks: int = flag(8, "an outer step")
    inner_steps: int = flag(5, "in training and at test")
    # Deviation: both rates were chosen on the validation classes, for runs shorter than CACTUs's.
    inner_lr: float = flag(0.5, "of SGD; CACTUs has 0.05")
    outer_lr: float = flag(5e-3, "of Adam; CACTUs has 0.001")
    filters: int = flag(32, "of each block")
    test_tasks: int = flag(1000, "of each kind")
    split: Literal["test", "validation"] = flag("test", "validation, while you choose settings")


QUICK = {"steps": 500, "tasks": 1, "test_tasks": 200}


def build_model(settings: Settings) -> meml.Model:
    """Four blocks of convolution, pooling, batch norm and ReLU: (1, 28, 28) to `filters`."""
    size = settings.filters
    layers: list[nn.Module] = []
    for inputs in (1, size, size, size):
        conv = nn.Conv2d(inputs, size, 3, padding=1, bias=False)
        norm = nn.BatchNorm2d(size, track_running_stats=False)
        layers += [conv, nn.MaxPool2d(2), norm, nn.ReLU()]
    # Deviation: no last ReLU. It gives the features a large common mean, and inner steps overshoot.
    features = nn.Sequential(*layers[:-1], nn.Flatten())
    model = meml.Model(features, nn.Sequential(nn.Linear(size, settings.ways)))
    for parameter in model.head.parameters():
        nn.init.zeros_(parameter)  # every task deals out its labels anew, so none is favoured
    if settings.method in ("meml", "memlx"):
        model.attention = nn.Sequential(nn.Linear(size, size), nn.Tanh(), nn.Linear(size, 1))
    return model


def with_ways(model: meml.Model, ways: int) -> meml.Model:
    """A copy of the model, whose head has only its first `ways` outputs."""
    model = copy.deepcopy(model)
    for parameter in model.head.parameters():
        parameter.data = parameter.data[:ways]
    return model


def adapt(module: nn.Module, x: Tensor, y: Tensor, lr: float, steps: int) -> Classifier:
    """`module` after some SGD steps on (x, y)."""
    weights: meml.Weights = dict(module.named_parameters())
    for _ in range(steps):
        weights = meml.inner_step(module, weights, x, y, lr)
    return partial(functional_call, module, weights)


def learn_support(model: meml.Model, task: Task, settings: Settings) -> Classifier:
    """The classifier that has learnt the support. MAML adapts everything, and ANIL the head."""
    ways = len(model.head[0].get_parameter("bias"))
    # Deviation: the loss is a mean, so with fewer ways a lower rate keeps each class's step.
    lr = settings.inner_lr * ways / settings.ways
    labels = task.support_labels
    if settings.method not in ("anil", "meml", "memlx"):
        return adapt(model, task.support, labels, lr, settings.inner_steps)
    features = model.features(task.support)
    if model.attention is not None:
        # Deviation: MEML takes as many steps as ANIL, on a meta-example for each class.
        by_class = features.unflatten(0, (ways, -1))  # (ways, shots, D)
        features = meml.meta_example(by_class, model.attention)[:, 0]
        labels = torch.arange(ways, device=labels.device)
    head = adapt(model.head, features, labels, lr, settings.inner_steps)
    return lambda images: head(model.features(images))


class Episodes:
    """Draws N-way K-shot tasks from some classes or clusters.

    If `balanced`, as in CACTUs, small clusters are dropped. The paper does not say how it makes
    unbalanced tasks: here every cluster of two images stays, with shots in proportion to its size.
    """

    def __init__(self, images: Images, ways: int, shots: int, *, balanced: bool = True) -> None:
        least = shots + QUERIES if balanced else 2
        self.pixels = images.pixels
        self.ways = ways
        self.members = [rows for rows in images.classes() if len(rows) >= least]
        if len(self.members) < ways:
            few = f"only {len(self.members)} classes have enough images"
            raise harness.UserError(f"{few} for {ways}-way {shots}-shot tasks")
        sizes = np.array([len(rows) for rows in self.members])
        self.shots = np.full(len(sizes), shots)  # of each class
        if not balanced:
            self.shots = np.round(shots * sizes / sizes.mean()).clip(1, sizes - 1).astype(int)

    def sample(self, rng: Generator) -> Task:
        support = []
        query = []
        for chosen in rng.choice(len(self.members), self.ways, replace=False):
            rows = rng.permutation(self.members[chosen])
            support.append(rows[: self.shots[chosen]])
            query.append(rows[self.shots[chosen] :][:QUERIES])
        return Task(*self.labelled(support), *self.labelled(query))

    def labelled(self, classes: list[np.ndarray]) -> tuple[Tensor, Tensor]:
        """The images of each class's rows, labelled by the class's place in the list."""
        images = batch_of(self.pixels, np.concatenate(classes))
        labels = np.repeat(np.arange(self.ways), [len(rows) for rows in classes])
        return images, harness.to_device(labels, images.device)


def hardest_augmentation(model: meml.Model, task: Task, settings: Settings, rng: Generator) -> Task:
    """Eq. 8-9, judged once the plain support is learnt: until then the labels mean nothing."""
    classify = learn_support(model, task, settings)
    support = meml.hardest(classify, augmented_sets(task.support, rng), task.support_labels)
    query = meml.hardest(classify, augmented_sets(task.query, rng), task.query_labels)
    return task._replace(support=support, query=query)


def meta_train(model: meml.Model, episodes: Episodes, settings: Settings, run: Run) -> None:
    optimiser = harness.adam(model.train().parameters(), settings.outer_lr)

    def plain_step(*tensors: Tensor) -> Tensor:
        """Takes four tensors for each task, and returns the mean of the tasks' query losses."""
        optimiser.zero_grad()
        total = tensors[0].new_zeros(())
        for start in range(0, len(tensors), 4):
            task = Task(*tensors[start : start + 4])
            logits = learn_support(model, task, settings)(task.query)
            loss = F.cross_entropy(logits, task.query_labels) / settings.tasks
            loss.backward()
            total += loss.detach()
        optimiser.step()
        return total

    shapes_repeat = settings.method != "cactus-unbalanced"
    outer_step = harness.graphed(plain_step) if shapes_repeat else plain_step  # a GPU's speed-up
    for step in run.resumable("meta-train", settings.steps, model=model, optimiser=optimiser):
        rng = default_rng([settings.seed, step])
        tensors: list[Tensor] = []
        for _ in range(settings.tasks):
            task = episodes.sample(rng)
            if settings.method == "memlx":
                task = hardest_augmentation(model, task, settings, rng)
            tensors += task
        # Deviation: the rate falls to 0 over the second half, which lets a short run settle.
        harness.anneal(optimiser, settings.outer_lr, step / settings.steps)
        run.log(outer_step(*tensors))


def meta_test(
    model: meml.Model, images: Images, settings: Settings, run: Run
) -> dict[str, list[float]]:
    """The accuracy on each test task. The tasks depend on the seed, and never on the method."""
    images = Images(images.pixels.to(run.device), images.labels)
    models = {
        ways: with_ways(model, ways).eval() for ways in (min(5, settings.ways), settings.ways)
    }
    kinds = {kind: Episodes(images, *kind) for kind in product(models, TEST_SHOTS)}
    scores: dict[str, list[float]] = {}
    for number in run.resumable("meta-test", settings.test_tasks, scores=scores):
        for (ways, shots), episodes in kinds.items():
            task = episodes.sample(default_rng([settings.seed, number, ways, shots]))
            logits = learn_support(models[ways], task, settings)(task.query)
            score = accuracy(logits, task.query_labels)
            scores.setdefault(f"{ways}-way {shots}-shot", []).append(score)
    return scores


def experiment(settings: Settings, data: Splits, run: Run) -> Record:
    labels = data.train.labels
    if settings.method.startswith("cactus"):
        labels = fusion_tasks.find_clusters(data.train, settings, run)
    train = Images(data.train.pixels.to(run.device), labels)
    balanced = settings.method != "cactus-unbalanced"
    episodes = Episodes(train, settings.ways, settings.shots, balanced=balanced)
    torch.manual_seed(settings.seed)
    model = run.accelerate(build_model(settings))
    meta_train(model, episodes, settings, run)
    scores = meta_test(model, getattr(data, settings.split), settings, run)
    metrics = {name: round(float(np.mean(values)), 2) for name, values in scores.items()}
    intervals = {name: interval(values) for name, values in scores.items()}
    return run.finish(metrics, {"model": model.state_dict()}, intervals=intervals)


def presets(typed: Settings) -> dict[str, Any]:
    cactus = typed.method.startswith("cactus")
    values = fusion_tasks.presets(replace(typed, grey=True), clustered=cactus)
    if cactus and typed.dataset == "omniglot":
        values["clusters"] = 500
    if typed.quick:
        values |= QUICK
    return values | {"out": Path("runs", f"few-shot-{folder_name(typed)}")}


def print_result(result: Record, settings: Settings) -> None:
    budget = f"{settings.steps:,} steps of {settings.tasks} tasks on {result['data']['copy']}"
    print(f"{settings.method}, {budget}; {settings.test_tasks} {settings.split} tasks")
    paper = published.FEW_SHOT.get((settings.method, settings.shots))
    comparable = (settings.dataset, settings.ways, settings.split) == ("omniglot", 20, "test")
    for column, (name, mean) in enumerate(result["metrics"].items()):
        line = f"{name:<14} {mean:5.1f}"
        if result["intervals"][name] is not None:
            line += f" +-{result['intervals'][name]:.1f}"
        if paper and comparable:
            line += f"   paper {paper[column]:.2f}"
        print(line)


def main(argv: list[str]) -> Record:
    settings = harness.read_flags(Settings, argv, __doc__, presets)
    data = fusion_tasks.load_data(settings)
    # Too few classes to test on are an error now, and not after the training.
    Episodes(getattr(data, settings.split), settings.ways, max(TEST_SHOTS))
    result = harness.run_once(settings, data.about, __file__, partial(experiment, settings, data))
    print_result(result, settings)
    return result


if __name__ == "__main__":
    harness.run_command(main)
