"""N-way K-shot learning on Omniglot, which is not continual (Tables 5 and 9 of the FUSION paper).

    python -m experiments.few_shot maml                              # Table 9: also anil, meml and memlx
    python -m experiments.few_shot cactus-unbalanced --shots 5       # Table 5: also cactus-balanced

All train 20-way and are tested 5- and 20-way, with 1 and 5 shots. As in MAML, batch normalisation always uses the
batch's own statistics, so a query image's answer depends on the rest of the query.
"""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator, default_rng
from torch import Tensor, nn
from torch.func import functional_call

import fusion_tasks
import meml
from common import Images, augmented_sets, groups, interval
from fusion_tasks import Task
from harness import flags, published
from harness.device import Layers, adam, choose_compute, graphed, send
from harness.messages import UserError, run_command
from harness.runs import Run, open_run

METHODS = ("maml", "anil", "meml", "memlx", "cactus-balanced", "cactus-unbalanced")
QUERIES = 5  # images a class


def build_model(args: Namespace) -> meml.Model:
    """Four blocks of convolution, pooling, batch normalisation and ReLU: (1, 28, 28) to `filters` features."""
    layers: list[nn.Module] = []
    for inputs in (1, args.filters, args.filters, args.filters):
        norm = nn.BatchNorm2d(args.filters, track_running_stats=False)
        layers += [nn.Conv2d(inputs, args.filters, 3, padding=1, bias=False), nn.MaxPool2d(2), norm, nn.ReLU()]
    # Deviation: no last ReLU. It would give all features a large common mean, along which the inner steps overshoot.
    model = meml.Model(Layers(*layers[:-1], nn.Flatten()), nn.Sequential(nn.Linear(args.filters, args.ways)))
    for parameter in model.head.parameters():  # every task deals out its labels anew, so no output should be favoured
        nn.init.zeros_(parameter)
    if args.method in ("meml", "memlx"):
        model.attention = nn.Sequential(nn.Linear(args.filters, args.filters), nn.Tanh(), nn.Linear(args.filters, 1))
    return model.to(memory_format=torch.channels_last)


def adapt(module: nn.Module, x: Tensor, y: Tensor, ways: int, args: Namespace) -> Callable[[Tensor], Tensor]:
    """`module` after some SGD steps on (x, y), differentiable in training. Its first `ways` outputs are used."""
    weights: dict[str, Tensor] = dict(module.named_parameters())
    # Deviation: the loss is a mean, so a test with fewer ways lowers the rate, to keep each class's step as it was.
    rate = args.inner_lr * ways / args.ways
    for _ in range(args.inner_steps):
        loss = F.cross_entropy(functional_call(module, weights, x)[:, :ways], y)
        grads = torch.autograd.grad(loss, list(weights.values()), create_graph=module.training)
        weights = {name: w - rate * grad for (name, w), grad in zip(weights.items(), grads, strict=True)}
    return lambda x: functional_call(module, weights, x)[:, :ways]


def learner(model: meml.Model, task: Task, ways: int, args: Namespace) -> Callable[[Tensor], Tensor]:
    """Images to logits, after the support is learnt. MAML adapts everything, and ANIL the head."""
    if args.method not in ("anil", "meml", "memlx"):
        return adapt(model, task.support, task.support_labels, ways, args)
    features, labels = model.features(task.support), task.support_labels
    if model.attention is not None:  # Deviation: MEML takes as many steps as ANIL, on a meta-example for each class
        features = meml.meta_example(features.unflatten(0, (ways, -1)), model.attention)[:, 0]
        labels = labels.view(ways, -1)[:, 0]
    head = adapt(model.head, features, labels, ways, args)
    return lambda images: head(model.features(images))


def query_logits(model: meml.Model, task: Task, ways: int, args: Namespace) -> Tensor:
    return learner(model, task, ways, args)(task.query)


def draw(pixels: Tensor, members: list[np.ndarray], shots: np.ndarray, ways: int, rng: Generator) -> Task:
    """`ways` classes in a random order, with `shots[class]` support images and up to five query images each."""
    chosen = rng.choice(len(members), ways, replace=False)
    parts = [np.split(rng.permutation(members[k])[: shots[k] + QUERIES], [shots[k]]) for k in chosen]
    tensors = []
    for rows in zip(*parts, strict=True):
        labels = np.repeat(np.arange(ways), [len(part) for part in rows])
        tensors += [pixels[send(np.concatenate(rows), pixels.device)] / 255, send(labels, pixels.device)]
    return Task(*tensors)


def usable(members: list[np.ndarray], shots: int, ways: int, *, balanced: bool) -> tuple[list[np.ndarray], np.ndarray]:
    """The classes to draw from, and the shots of each.

    Balanced, as in CACTUs, small clusters are dropped. The paper does not say how its unbalanced tasks are made: here
    every cluster of two images stays, with shots in proportion to its size.
    """
    members = [rows for rows in members if len(rows) >= (shots + QUERIES if balanced else 2)]
    if len(members) < ways:
        raise UserError(f"only {len(members)} classes have enough images for {ways}-way {shots}-shot tasks")
    sizes = np.array([len(rows) for rows in members])
    in_proportion = np.clip(np.round(shots * sizes / sizes.mean()), 1, sizes - 1).astype(int)
    return members, np.full(len(members), shots) if balanced else in_proportion


def meta_train(model: meml.Model, sample: Callable[[Generator], Task], args: Namespace, run: Run) -> None:
    device = run.compute.device
    optimiser = adam(model.parameters(), torch.tensor(args.outer_lr, device=device))  # a tensor, for CUDA graphs

    def update(*tensors: Tensor) -> Tensor:
        optimiser.zero_grad()
        total = tensors[0].new_zeros(())
        for start in range(0, len(tensors), 4):
            task = Task(*tensors[start : start + 4])
            loss = F.cross_entropy(query_logits(model, task, args.ways, args), task.query_labels) / args.tasks
            loss.backward()
            total += loss.detach()
        optimiser.step()
        return total

    outer_step = update if args.method == "cactus-unbalanced" else graphed(update, device)  # its shapes never repeat
    for step in run.steps("meta-train", args.steps, model=model.train(), optimiser=optimiser):
        rng, tensors = default_rng([args.seed, step]), list[Tensor]()
        # Deviation: the rate falls to 0 over the second half, which lets a short run settle.
        optimiser.param_groups[0]["lr"].fill_(args.outer_lr * min(1, 2 * (1 - step / args.steps)))
        for _ in range(args.tasks):
            task = sample(rng)
            if args.method == "memlx":
                judge = learner(model, task, args.ways, args)  # before it adapts, the head knows none of these labels
                support = meml.hardest(judge, augmented_sets(task.support, rng), task.support_labels)
                query = meml.hardest(judge, augmented_sets(task.query, rng), task.query_labels)
                task = task._replace(support=support, query=query)
                del judge  # its autograd nodes are on the default stream, where they would break a CUDA graph's capture
            tensors += task
        run.log(outer_step(*tensors))


def meta_test(model: meml.Model, images: Images, args: Namespace, run: Run) -> dict[str, list[float]]:
    """The accuracy on each test task. The tasks depend on the seed, and never on the method."""
    pixels, scores = images.pixels.to(run.compute.device), dict[str, list[float]]()
    kinds = {
        (ways, shots): usable(images.classes(), shots, ways, balanced=True)
        for ways in {min(5, args.ways), args.ways}
        for shots in (1, 5)
    }
    model.eval()
    for number in run.steps("meta-test", args.test_tasks, scores=scores):
        for (ways, shots), classes in sorted(kinds.items()):
            task = draw(pixels, *classes, ways, default_rng([args.seed, number, ways, shots]))
            right = query_logits(model, task, ways, args).argmax(dim=1) == task.query_labels
            scores.setdefault(f"{ways}-way {shots}-shot", []).append(100 * right.double().mean().item())
    return scores


def main(argv: list[str]) -> dict[str, Any]:
    parser = flags.Parser("few-shot", __doc__)
    add = parser.add_argument
    add("method", choices=METHODS, metavar="METHOD", help=", ".join(METHODS))
    add("--ways", type=flags.at_least(2), default=20, help="classes a training task (paper: 20)")
    add("--shots", type=flags.at_least(1), default=5, help="support images a class in training (paper: 5; and 15)")
    add("--steps", type=flags.at_least(0), help="outer steps (CACTUs: 30000); 0 is the untrained control")
    add("--tasks", type=flags.at_least(1), help="an outer step (CACTUs: 8)")
    add("--inner-steps", type=flags.at_least(1), default=5, help="in training and at test (CACTUs: 5)")
    # Deviation: both rates were chosen on the validation classes, for runs far shorter than CACTUs's.
    add("--inner-lr", type=flags.positive, default=0.5, help="CACTUs: 0.05; default: 0.5")
    add("--outer-lr", type=flags.positive, default=5e-3, help="of Adam (CACTUs: 1e-3; default: 5e-3)")
    add("--filters", type=flags.at_least(1), default=32, help="of each block (CACTUs: 32)")
    add("--test-tasks", type=flags.at_least(1), help="of each kind (CACTUs: 1000)")
    add("--split", choices=["test", "validation"], default="test", help="use validation while you choose settings")
    fusion_tasks.add_flags(parser, quick="500 steps of one task, and 200 test tasks")
    args = parser.read(argv)
    flags.fill(args, **{"steps": 500, "tasks": 1, "test_tasks": 200} if args.quick else {})
    flags.fill(args, steps=30_000, tasks=8, test_tasks=1000)
    args.grey = True
    compute, data = choose_compute(args.device, args.precision), fusion_tasks.load_data(args)
    if cactus := args.method.startswith("cactus"):
        flags.fill(args, clusters=500 if args.dataset == "omniglot" else None)
        fusion_tasks.fill_cluster_flags(args, data.train)
    else:
        flags.refuse(args, fusion_tasks.CLUSTER_FLAGS, f"on {args.method}, which trains on the true classes")
    images = getattr(data, args.split)
    usable(images.classes(), 5, args.ways, balanced=True)  # fail now, not after the training
    with open_run(args, __file__, data.about, compute) as run:
        if not (result := run.result):
            labels = fusion_tasks.find_clusters(data.train, args, compute)[0] if cactus else data.train.labels
            classes = usable(groups(labels), args.shots, args.ways, balanced=args.method != "cactus-unbalanced")
            torch.manual_seed(args.seed)
            model = compute.place(build_model(args))
            meta_train(model, partial(draw, data.train.pixels.to(compute.device), *classes, args.ways), args, run)
            scores = meta_test(model, images, args, run)
            metrics = {name: round(float(np.mean(values)), 2) for name, values in scores.items()}
            intervals = {name: interval(values) for name, values in scores.items()}
            result = run.finish(metrics, {"model": model.state_dict()}, intervals=intervals)
    budget = f"{args.steps:,} steps of {args.tasks} tasks on {data.about['copy']}"
    print(f"{args.method}, {budget}; {args.test_tasks} {args.split} tasks")
    comparable = (args.dataset, args.ways, args.split) == ("omniglot", 20, "test")
    paper = published.FEW_SHOT.get((args.method, args.shots), ()) if comparable else ()
    for i, (name, mean) in enumerate(result["metrics"].items()):
        spread = "" if result["intervals"][name] is None else f" +-{result['intervals'][name]:.1f}"
        print(f"{name:<14} {mean:5.1f}{spread}" + (f"   paper {paper[i]:.2f}" if paper else ""))
    return result


if __name__ == "__main__":
    run_command(main)
