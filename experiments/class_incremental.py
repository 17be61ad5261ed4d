"""Supervised class-incremental learning: five tasks of two classes (FUSION's 5.2 and Table 4).

    python -m experiments.class_incremental meml --dataset mnist --buffer 200
    python -m experiments.class_incremental derpp --dataset cifar10 --buffer 500
    python -m experiments.class_incremental ewc --dataset mnist

The methods are in incremental_methods.py. `sgd` and `joint` are the lower and the upper bound.
"""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import default_rng

import harness
from common import Images, groups
from experiments import incremental_methods as methods
from experiments.learner import CLASSES, PER_TASK, TASKS, Learner, LearnerSettings, build_model
from harness import Record, Run, flag, plots, published
from harness.files import digest
from harness.image_sets import read_labelled_set
from harness.settings import folder_name

METHODS = {  # what each does with a batch, and when a task ends
    "meml": (methods.meml_update, None),
    "memlx": (methods.meml_update, None),
    "er": (methods.er, None),
    "derpp": (methods.derpp, None),
    "mer": (methods.mer, None),
    "gem": (methods.gem, methods.gem_after),
    "hal": (methods.hal, methods.hal_after),
    "icarl": (methods.icarl, methods.icarl_after),
    "lwf": (methods.lwf, methods.keep_weights),
    "ewc": (methods.ewc, methods.ewc_after),
    "si": (methods.si, methods.si_after),
    "sgd": (methods.sgd, None),
    "joint": (methods.sgd, None),
}
NO_BUFFER = ("lwf", "ewc", "si", "sgd", "joint")
BUFFERS = (200, 500, 5120)


@dataclass(frozen=True)
class Settings(LearnerSettings):
    """The experiment"""

    method: str = flag("", "how to learn a batch", choices=METHODS, positional=True)
    tuned: bool = flag(False, "for ER and DER++ on MNIST: settings that were tuned as MEML's were")
    split: Literal["test", "validation"] = flag("test", "validation is a tenth of the training set")
    train_size: int | None = flag(None, "use only this many training images", least=10 * CLASSES)
    test_size: int | None = flag(None, "score only this many images", least=10 * CLASSES)


# From Table 13, and from Buzzega et al. 2020 where it is silent. A triple is for the three BUFFERS.
# Deviation: on MNIST, those of MEML and MEMLX, like TUNED, were chosen on the validation split.
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "mnist": {
        "all": {"batch": 10, "epochs": 1, "precision": "fp32"},  # the network is too small for bf16
        "meml": {"inner_lr": 0.001, "lr": (0.03, 0.3, 0.3), "batch": 16, "replay": 128},
        "memlx": {"inner_lr": 0.003, "lr": 0.3, "batch": 16, "replay": 128},
        "er": {"lr": (0.01, 0.1, 0.1), "replay": 10},
        "derpp": {
            "lr": (0.03, 0.03, 0.1),
            "alpha": (0.2, 1, 0.2),
            "beta": (1, 0.5, 0.5),
            "replay": (128, 10, 64),
        },
        "mer": {
            "lr": (0.1, 0.1, 0.03),
            "beta": 1,
            "gamma": 1,
            "batches": 1,
            "batch": 1,
            "replay": 128,
        },
        "gem": {"lr": (0.01, 0.03, 0.1), "gamma": (1, 0.5, 1)},
        "hal": {
            "lr": 0.1,
            "alpha": 0.1,
            "beta": (0.7, 0.2, 0.7),
            "gamma": 0.5,
            "batch": 128,
            "replay": 128,
        },
        "icarl": {"lr": 0.1, "weight_decay": 0},
        "lwf": {"lr": 0.03, "alpha": 1, "weight_decay": 5e-4},
        "ewc": {"lr": 0.03, "alpha": 90, "gamma": 1},
        "si": {"lr": 0.1, "alpha": 1, "xi": 0.9},
        "sgd": {"lr": 0.03},
        "joint": {"lr": 0.03},
    },
    "cifar10": {
        "all": {"batch": 32, "epochs": 50},
        "meml": {"inner_lr": 0.01, "lr": 0.03, "replay": 32},
        "memlx": {"inner_lr": 0.01, "lr": 0.1, "replay": 32},
        "er": {"lr": 0.1, "replay": 32},
        "derpp": {"lr": 0.03, "alpha": (0.1, 0.2, 0.1), "beta": (0.5, 0.5, 1), "replay": 32},
        "mer": {"lr": 0.03, "beta": 1, "gamma": 1, "batches": 1, "batch": 1, "replay": 32},
        "gem": {"lr": 0.03, "gamma": 0.5},
        "hal": {
            "lr": 0.03,
            "alpha": (0.2, 0.1, 0.1),
            "beta": (0.5, 0.3, 0.3),
            "gamma": 0.1,
            "replay": 32,
        },
        "icarl": {"lr": (0.1, 0.1, 0.03), "weight_decay": 1e-5},
        "lwf": {"lr": 0.03, "alpha": 0.5, "weight_decay": 0},
        "ewc": {"lr": 0.03, "alpha": 10, "gamma": 1},
        "si": {"lr": 0.03, "alpha": 0.5, "xi": 1},
        "sgd": {"lr": 0.1},
        "joint": {"lr": 0.1},
    },
}
TUNED: dict[str, dict[str, Any]] = {
    "er": {"lr": (0.03, 0.3, 0.3), "batch": 16, "replay": (128, 128, 32)},
    "derpp": {
        "lr": (0.015, 0.03, 0.03),
        "alpha": 1,
        "beta": (2, 4, 4),
        "batch": 16,
        "replay": (128, 128, 64),
    },
}


def presets(settings: Settings) -> dict[str, Any]:
    """The method's settings at the nearest of the paper's buffers. It takes no other flags."""
    if settings.dataset != "mnist" or settings.method not in TUNED:
        harness.refuse(settings, ["tuned"], f"on {settings.method} with {settings.dataset}")
    table = TUNED if settings.tuned else PRESETS[settings.dataset]
    values = PRESETS[settings.dataset]["all"] | table[settings.method]
    if settings.method not in NO_BUFFER:
        values["buffer"] = settings.buffer or BUFFERS[0]
        nearest = np.abs(np.log(BUFFERS) - np.log(values["buffer"])).argmin()
        values |= {name: row[nearest] for name, row in values.items() if isinstance(row, tuple)}
    unused = LearnerSettings.__annotations__.keys() - {"dataset", *values}
    harness.refuse(settings, sorted(unused), f"on {settings.method}")
    return values | {"out": Path("runs", f"incremental-{folder_name(settings)}")}


def load_data(settings: Settings) -> tuple[Images, Images, dict[str, Any]]:
    """The images to train on, those to score, and a description of both for the record."""
    dataset = settings.dataset
    pixels, labels, is_test, copy = read_labelled_set(
        dataset, settings.data_dir, settings.cache_dir
    )
    train = default_rng(0).permutation(np.flatnonzero(~is_test))
    test = np.flatnonzero(is_test)
    if settings.split == "validation":
        test, train = np.split(train, [len(train) // 10])
    train = train[: settings.train_size]
    test = np.sort(default_rng(0).permutation(test)[: settings.test_size])
    if any(len(np.unique(labels[rows])) != CLASSES for rows in (train, test)):
        folder = settings.data_dir / dataset
        raise harness.UserError(f"{folder} should have ten classes, to train on and to test on")
    checksum = digest(pixels, torch.from_numpy(labels))
    about = {"copy": copy, "images": [len(train), len(test)], "digest": checksum}
    learnt, tested = (Images(pixels[rows.tolist()], labels[rows]) for rows in (train, test))
    return learnt, tested, about


def learn_tasks(learner: Learner, test: Images, run: Run) -> list[list[float]]:
    """Learn one task after another. Returns, for each, the accuracies on the tasks so far."""
    settings = learner.settings
    update, after = METHODS[settings.method]
    tasks = dict(enumerate(groups(learner.labels // PER_TASK)))
    if settings.method == "joint":
        tasks = {TASKS - 1: np.arange(len(learner.labels))}
    history: list[list[float]] = []
    state = {"model": learner.model, "buffer": learner.buffer, "kept": learner, "history": history}
    for task, own in tasks.items():
        learner.task = task
        learner.model.train()
        rows = np.concatenate([own, learner.buffer.rows]) if settings.method == "icarl" else own
        batches = shuffled_batches(rows, task, settings)
        for step in run.resumable(f"task {task + 1}", len(batches), **state):
            learner.rng = default_rng([settings.seed, task, step, 2])
            run.log(update(learner, batches[step]))
        for _ in run.resumable(f"end of task {task + 1}", 1, **state):  # a resumed run skips it
            learner.rng = default_rng([settings.seed, task, 0, 3])
            if after and (task < TASKS - 1 or settings.method == "icarl"):  # it classifies by means
                after(learner, own)
            history.append(evaluate(learner, test))
    return history


def shuffled_batches(rows: np.ndarray, task: int, settings: LearnerSettings) -> list[np.ndarray]:
    """Every epoch's batches. Their sizes are even: a last batch of one image can undo a task."""
    batches = []
    for epoch in range(settings.epochs):
        order = default_rng([settings.seed, task, epoch, 1]).permutation(rows)
        batches += np.array_split(order, math.ceil(len(rows) / settings.batch))
    return batches


@torch.no_grad()
def evaluate(learner: Learner, test: Images) -> list[float]:
    """The accuracy on each task so far. The answer may be any class: the task is not given."""
    accuracies = []
    for rows in groups(test.labels // PER_TASK)[: learner.task + 1]:
        features = harness.embed(learner.model.features, test.pixels[rows], learner.device)
        if "means" in learner.kept:  # iCaRL answers with the nearest class mean
            scores = F.normalize(features) @ learner.kept["means"].T
        else:
            scores = learner.model.head(features)
        right = scores.argmax(dim=1).cpu().numpy() == test.labels[rows]
        accuracies.append(round(100 * float(right.mean()), 2))
    return accuracies


def caption(settings: Settings, about: dict[str, Any]) -> str:
    words = [settings.method]
    if settings.tuned or (settings.dataset == "mnist" and "meml" in settings.method):
        words.append("tuned")
    if settings.buffer:
        words.append(f"buffer {settings.buffer}")
    trained, scored = about["images"]
    words.append(f"{settings.epochs} x {trained:,} images of {about['copy']}")
    return f"{', '.join(words)}; {scored:,} {settings.split} images"


def experiment(settings: Settings, train: Images, test: Images, title: str, run: Run) -> Record:
    torch.manual_seed(settings.seed)
    model = build_model(settings.dataset, attention="meml" in settings.method)
    run.accelerate(model, heavy=[model.features])
    history = learn_tasks(Learner(model, train, settings), test, run)
    names = [f"task {task + 1}" for task in range(TASKS)]
    curves = {len(scores): dict(zip(names, scores, strict=False)) for scores in history}
    plots.task_curves(run.folder / "accuracy.png", title, curves)
    metrics = {"accuracy": round(float(np.mean(history[-1])), 2)}
    return run.finish(metrics, {"model": model.state_dict()}, history=history)


def main(argv: list[str]) -> Record:
    settings = harness.read_flags(Settings, argv, __doc__, presets)
    train, test, about = load_data(settings)
    title = caption(settings, about)
    work = partial(experiment, settings, train, test, title)
    result = harness.run_once(settings, about, __file__, work)
    print(f"{title}\naccuracy {result['metrics']['accuracy']:.2f}")
    paper = published.TABLE_4.get((settings.dataset, settings.method), {})
    if settings.split == "test" and settings.buffer in paper:
        print(f"published {paper[settings.buffer]:.2f}")
    return result


if __name__ == "__main__":
    harness.run_command(main)
