"""Supervised class-incremental learning (section 5.2 and Table 4 of the FUSION paper): five tasks of two classes.

    python -m experiments.class_incremental meml --dataset mnist --buffer 200
    python -m experiments.class_incremental derpp --dataset cifar10 --buffer 500
    python -m experiments.class_incremental ewc --dataset mnist

The methods are in rivals.py. `sgd` and `joint` are the lower and the upper bound.
"""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import default_rng
from torch import Tensor

from common import Images, load_labelled_images
from experiments import rivals
from experiments.learner import CLASSES, TASKS, Learner, build_model
from fusion_tasks import embed
from harness import flags, plots, published
from harness.device import choose_compute
from harness.messages import run_command
from harness.runs import Run, open_run

METHODS: dict[str, tuple[Callable[[Learner, np.ndarray], Tensor], Callable[[Learner, np.ndarray], None] | None]] = {
    "meml": (rivals.meml_update, None),
    "memlx": (partial(rivals.meml_update, augment=True), None),
    "er": (rivals.er, None),
    "derpp": (rivals.derpp, None),
    "mer": (rivals.mer, None),
    "gem": (rivals.gem, rivals.gem_after),
    "hal": (rivals.hal, rivals.hal_after),
    "icarl": (rivals.icarl, rivals.icarl_after),
    "lwf": (rivals.lwf, rivals.keep_weights),
    "ewc": (rivals.ewc, rivals.ewc_after),
    "si": (rivals.si, rivals.si_after),
    "sgd": (rivals.sgd, None),
    "joint": (rivals.sgd, None),
}
NO_BUFFER = ("lwf", "ewc", "si", "sgd", "joint")
BUFFERS = (200, 500, 5120)

# From Table 13, and from Buzzega et al. 2020 where it is silent. A triple is for the three sizes of buffer.
# Deviation: on MNIST, those of MEML and MEMLX are from search.py, as are the ones in TUNED.
SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    "mnist": {
        "meml": {"inner_lr": 0.001, "lr": (0.03, 0.3, 0.3), "batch": 16, "replay": 128},
        "memlx": {"inner_lr": 0.003, "lr": 0.3, "batch": 16, "replay": 128},
        "er": {"lr": (0.01, 0.1, 0.1), "replay": 10},
        "derpp": {"lr": (0.03, 0.03, 0.1), "alpha": (0.2, 1, 0.2), "beta": (1, 0.5, 0.5), "replay": (128, 10, 64)},
        "mer": {"lr": (0.1, 0.1, 0.03), "beta": 1, "gamma": 1, "batches": 1, "batch": 1, "replay": 128},
        "gem": {"lr": (0.01, 0.03, 0.1), "gamma": (1, 0.5, 1)},
        "hal": {"lr": 0.1, "alpha": 0.1, "beta": (0.7, 0.2, 0.7), "gamma": 0.5, "batch": 128, "replay": 128},
        "icarl": {"lr": 0.1, "weight_decay": 0},
        "lwf": {"lr": 0.03, "alpha": 1, "weight_decay": 5e-4},
        "ewc": {"lr": 0.03, "alpha": 90, "gamma": 1},
        "si": {"lr": 0.1, "alpha": 1, "xi": 0.9},
        "sgd": {"lr": 0.03},
        "joint": {"lr": 0.03},
    },
    "cifar10": {
        "meml": {"inner_lr": 0.01, "lr": 0.03, "replay": 32},
        "memlx": {"inner_lr": 0.01, "lr": 0.1, "replay": 32},
        "er": {"lr": 0.1, "replay": 32},
        "derpp": {"lr": 0.03, "alpha": (0.1, 0.2, 0.1), "beta": (0.5, 0.5, 1), "replay": 32},
        "mer": {"lr": 0.03, "beta": 1, "gamma": 1, "batches": 1, "batch": 1, "replay": 32},
        "gem": {"lr": 0.03, "gamma": 0.5},
        "hal": {"lr": 0.03, "alpha": (0.2, 0.1, 0.1), "beta": (0.5, 0.3, 0.3), "gamma": 0.1, "replay": 32},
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
    "derpp": {"lr": 0.03, "alpha": 1, "beta": 2, "batch": 16, "replay": (128, 128, 64)},
}
METHOD_FLAGS: dict[str, tuple[Callable[[str], float], str]] = {
    "lr": (flags.positive, "of SGD; for MEML, Table 13's meta-lr"),
    "inner_lr": (flags.positive, "MEML's inner rate, Table 13's lr"),
    "batch": (flags.at_least(1), "new examples a step"),
    "epochs": (flags.at_least(1), "a task (paper: 1 on MNIST, 50 on CIFAR-10)"),
    "replay": (flags.at_least(1), "examples drawn from the buffer a step"),
    "alpha": (
        flags.not_negative,
        "the weight of the method's penalty: alpha of DER++ and LwF, EWC's and HAL's lambda, SI's c",
    ),
    "beta": (flags.not_negative, "of DER++, HAL and MER"),
    "gamma": (flags.not_negative, "of EWC, GEM, HAL and MER"),
    "xi": (flags.positive, "SI's damping"),
    "batches": (flags.at_least(1), "MER's replay batches a step"),
    "weight_decay": (flags.not_negative, "of LwF and iCaRL"),
}


def evaluate(s: Learner, test: Images, tasks: int) -> list[float]:
    """The accuracy on each task so far. The answer may be any class: the task is not given."""
    seen = test.labels < tasks * CLASSES // TASKS
    features = embed(s.model.features, test.pixels[torch.from_numpy(seen)], s.weights.device)
    with torch.no_grad():
        scores = F.normalize(features) @ s.kept["means"].T if "means" in s.kept else s.model.head(features)
    right, task_of = scores.argmax(dim=1).cpu().numpy() == test.labels[seen], test.labels[seen] * TASKS // CLASSES
    return [round(100 * float(right[task_of == task].mean()), 2) for task in range(tasks)]


def train(s: Learner, test: Images, run: Run) -> list[list[float]]:
    """Returns the accuracy on each task so far, after each task."""
    args, (update, after) = s.args, METHODS[s.args.method]
    task_of = s.labels * TASKS // CLASSES
    history: list[list[float]] = []
    state = {"model": s.model, "buffer": s.buffer, "kept": s, "history": history}
    for task in [TASKS - 1] if args.method == "joint" else range(TASKS):
        s.task = task
        own = np.flatnonzero(task_of <= s.task if args.method == "joint" else task_of == s.task)
        rows = np.concatenate([own, s.buffer.rows]) if args.method == "icarl" else own
        batches, shuffled = -(-len(rows) // args.batch), {}
        s.model.train()
        for step in run.steps(f"task {s.task + 1}", args.epochs * batches, **state):
            epoch, batch = divmod(step, batches)
            if epoch not in shuffled:  # even batches: a last one of a single image can undo a task
                order = default_rng([args.seed, s.task, epoch, 1]).permutation(rows)
                shuffled = {epoch: np.array_split(order, batches)}
            s.rng = default_rng([args.seed, s.task, step, 2])
            run.log(update(s, shuffled[epoch][batch]))
        for _ in run.steps(f"end of task {s.task + 1}", 1, **state):  # one step, so that a resumed run skips it
            s.rng = default_rng([args.seed, s.task, 0, 3])
            if after and (s.task < TASKS - 1 or args.method == "icarl"):
                after(s, own)
            history.append(evaluate(s, test, s.task + 1))
    return history


def fill_settings(args: Namespace) -> None:
    if args.method in NO_BUFFER:
        flags.refuse(args, ["buffer"], f"on {args.method}, which stores no example")
    else:
        flags.fill(args, buffer=200)
    nearest = int(np.abs(np.log(np.array(BUFFERS) / (args.buffer or 1))).argmin())
    defaults = {"batch": 10, "epochs": 1} if args.dataset == "mnist" else {"batch": 32, "epochs": 50}
    if args.dataset != "mnist" or args.method not in TUNED:
        flags.refuse(args, ["tuned"], f"on {args.method} with {args.dataset}")
    settings = TUNED[args.method] if args.tuned else SETTINGS[args.dataset][args.method]
    defaults |= {key: value[nearest] if isinstance(value, tuple) else value for key, value in settings.items()}
    flags.refuse(args, [key for key in METHOD_FLAGS if key not in defaults], f"on {args.method}")
    flags.fill(args, **defaults)


def caption(result: dict[str, Any]) -> str:
    config, data = result["config"], result["data"]
    buffer = f", buffer {config['buffer']}" if config["buffer"] else ""
    budget = f"{config['epochs']} x {data['images'][0]:,} images of {data['copy']}"
    searched = config["tuned"] or (config["dataset"] == "mnist" and config["method"] in ("meml", "memlx"))
    method = config["method"] + ", tuned" * searched
    return f"{method}{buffer}, {budget}; {data['images'][1]:,} {config['split']} images"


def main(argv: list[str]) -> dict[str, Any]:
    parser = flags.Parser("incremental", __doc__)
    add = parser.add_argument
    add("method", choices=METHODS, metavar="METHOD", help=", ".join(METHODS))
    add("--dataset", choices=SETTINGS, default="mnist")
    add("--buffer", type=flags.at_least(CLASSES), help="examples stored (paper: 200, 500 and 5120; default: 200)")
    add("--split", choices=["test", "validation"], default="test", help="validation: a tenth of the training images")
    add("--train-size", type=flags.at_least(10 * CLASSES), help="use only this many training images")
    add("--test-size", type=flags.at_least(10 * CLASSES), help="score only this many images")
    add = parser.add_argument_group("settings (defaults: SETTINGS in this file)").add_argument
    add("--tuned", action="store_true", help="for ER and DER++ on MNIST: settings from the same search as MEML's")
    for key, (kind, text) in METHOD_FLAGS.items():
        add(f"--{key.replace('_', '-')}", type=kind, help=text)
    args = parser.read(argv)
    fill_settings(args)
    too_small_for_bf16 = args.dataset == "mnist" and args.precision == "auto"
    compute = choose_compute(args.device, "fp32" if too_small_for_bf16 else args.precision)
    sizes = args.train_size, args.test_size
    images, test, about = load_labelled_images(args.dataset, args.split, *sizes, args.data_dir, args.cache_dir)
    with open_run(args, __file__, about, compute) as run:
        if not (result := run.result):
            torch.manual_seed(args.seed)
            model = compute.place(build_model(args.dataset, attention=args.method in ("meml", "memlx")))
            history = train(Learner(model, images, args), test, run)
            named = {len(scores): {f"task {i}": score for i, score in enumerate(scores, 1)} for scores in history}
            plots.task_curves(run.folder / "accuracy.png", caption(run.identity), named)
            metrics = {"accuracy": round(float(np.mean(history[-1])), 2)}
            result = run.finish(metrics, {"model": model.state_dict()}, history=history)
    print(f"{caption(result)}\naccuracy {result['metrics']['accuracy']:.2f}")
    if args.split == "test" and (paper := published.TABLE_4.get((args.dataset, args.method), {}).get(args.buffer)):
        print(f"published {paper:.2f}")
    return result


if __name__ == "__main__":
    run_command(main)
