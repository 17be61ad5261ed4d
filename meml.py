"""MEML and MEMLX: meta-learn features from unlabelled images, then learn new classes one after another.

Bertugli, Vincenzi, Calderara and Passerini, "Generalising via Meta-Examples for Continual Learning in the Wild".
This is phases 3 and 4 of FUSION; fusion_tasks.py has the first two. Equation numbers are the paper's.

    python meml.py --dataset omniglot --memlx            # Table 1: hours on a CPU
    python meml.py --dataset omniglot --memlx --quick    # about ten minutes
    python meml.py --dataset omniglot --oracle           # true classes in place of clusters
    python meml.py --load RUN --dataset my_photos/       # meta-test alone
"""

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator, default_rng
from torch import Tensor, nn

import fusion_tasks
from common import COLOUR, GREY, Images, Splits, augmented_sets, interval, load_images
from fusion_tasks import Task, Tasks, embed
from harness import flags, image_results, plots, published
from harness.convolution import Conv2d
from harness.device import AnyModule, Layers, adam, choose_compute, graphed, send
from harness.files import digest, read_tensors
from harness.messages import UserError, run_command, say
from harness.runs import Run, open_run, read_result

Layer = Callable[[Tensor], Tensor]
Draws = dict[str, list[float]]  # a metric's name, and its score on each draw of test classes

# The model (Table 12)


class Model(nn.Module):
    """Features (the paper's FEN), a head of linear layers (CLN), and the attention that pools features, if any."""

    def __init__(self, features: nn.Module, head: nn.Sequential, attention: nn.Module | None = None) -> None:
        super().__init__()
        self.features, self.head, self.attention = features, head, attention

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def last_weight(self) -> Tensor:
        """The last layer's weight, which has a row for each class."""
        return self.head[-1].get_parameter("weight").detach()


def build_model(config: Namespace, classes: int, *, attention: bool = True) -> Model:
    """Six convolutions, from (1, 28, 28) to (filters, 1, 1) or from (3, 84, 84) to (filters, 3, 3)."""
    channels, layers = 1 if config.grey else 3, list[nn.Module]()
    for kernel, stride in zip((3, 3, 3, 3, 3, 1 if config.grey else 3), (2, 1, 2, 1, 2, 2), strict=True):
        layers += [Conv2d(channels, config.filters, kernel, stride), nn.ReLU(inplace=True)]
        channels = config.filters
    size = config.filters * (1 if config.grey else 9)
    model = Model(initialise(Layers(*layers, nn.Flatten())), build_head(size, classes))
    if attention:  # drawn last, so that every method starts from the same features and head
        model.attention = initialise(nn.Sequential(nn.Linear(size, size), nn.Tanh(), nn.Linear(size, 1)))
    return model


def build_head(size: int, classes: int) -> nn.Sequential:
    """Linear layers alone: `inner_step` and `finetune` rely on that."""
    return initialise(nn.Sequential(nn.Linear(size, 1024), nn.Linear(1024, classes)))


def initialise(network: AnyModule) -> AnyModule:
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.get_parameter("bias"))
    return network


# The equations (section 4)


def meta_example(features: Tensor, attention: nn.Module | None) -> Tensor:
    """Pool one cluster's features (..., K, D) into a single example (..., 1, D). Without attention, their mean."""
    if attention is None:
        return features.mean(dim=-2, keepdim=True)
    weights = attention(features).softmax(dim=-2)  # Eq. 4, (..., K, 1)
    return weights.mT @ features  # Eq. 5


def inner_step(head: Sequence[Layer], example: Tensor, label: Tensor, inner_lr: float) -> list[Layer]:
    """Eq. 6: the head after one SGD step on one example (1, D), as a function that the outer loss can differentiate.

    A linear layer's gradient is `error.T @ seen` for its weights and `error` for its bias, where `seen` is its input
    and `error` the gradient at its output. So the step lowers the layer's answer to any x by
    `inner_lr * (x @ seen.T + 1) @ error`, and the new weights need never be formed.
    """
    signals = [example]
    for layer in head:
        signals.append(layer(signals[-1]))
    # Second order (create_graph): the attention gets its gradient through this step, and in no other way.
    loss = F.cross_entropy(signals[-1], label)
    errors = torch.autograd.grad(loss, signals[1:], create_graph=True)  # at each layer's output, not its weights

    def stepped(layer: Layer, seen: Tensor, error: Tensor) -> Layer:
        return lambda x: layer(x) - inner_lr * (x @ seen.T + 1) @ error

    # Deviation: Eq. 6 steps the attention too. After a single step nothing would read that copy, so none is made.
    return [stepped(*parts) for parts in zip(head, signals[:-1], errors, strict=True)]


def query_loss(head: Sequence[Layer], features: Tensor, labels: Tensor) -> Tensor:
    for layer in head:
        features = layer(features)
    return F.cross_entropy(features, labels)


def task_features(model: Model, task: Task) -> Sequence[Tensor]:
    """Eq. 3 for the support (K, D) and the query (Q, D), in one pass."""
    return model.features(torch.cat([task.support, task.query])).split([len(task.support), len(task.query)])


def meml_loss(model: Model, task: Task, inner_lr: float) -> Tensor:
    """The loss of Eq. 7: how well the query is classified after learning the cluster from its meta-example."""
    support, query = task_features(model, task)
    example = meta_example(support, model.attention)
    head = inner_step(list(model.head), example, task.support_labels[:1], inner_lr)
    # Deviation: the query alone, as in Eq. 7. The paper's prose also includes the support.
    return query_loss(head, query, task.query_labels)


def rehearsal_loss(model: Model, images: Tensor, labels: Tensor, sizes: list[int], inner_lr: float) -> Tensor:
    """Section 5.2: an inner step on the meta-example of each class in a batch, then the loss on batch and buffer.

    `images` are the batch, class after class in groups of `sizes`, and then the examples replayed from the buffer.
    """
    features = model.features(images)
    head: list[Layer] = list(model.head)
    # Deviation: Eq. 6 would pool the later classes with a stepped attention. Here all use the unstepped one.
    for group, label in zip(features[: sum(sizes)].split(sizes), labels[: sum(sizes)].split(sizes), strict=True):
        head = inner_step(head, meta_example(group, model.attention), label[:1], inner_lr)
    return query_loss(head, features, labels)


@torch.no_grad()
def hardest(model: Layer, candidates: Tensor, labels: Tensor) -> Tensor:
    """Eq. 9: of several augmented copies (M, N, C, H, W) of one set of images, the copy with the highest loss."""
    losses = F.cross_entropy(model(candidates.flatten(0, 1)), labels.repeat(len(candidates)), reduction="none")
    return candidates[losses.view(len(candidates), -1).mean(dim=1).argmax(keepdim=True, dim=0)][0]


def redraw(rng: Generator, rows: int, weight: Tensor) -> Tensor:
    """Fresh (Kaiming-normal) rows for the linear layer that has this weight."""
    inputs = weight.shape[1]
    return send(rng.standard_normal((rows, inputs), np.float32), weight.device).to(weight) * (2 / inputs) ** 0.5


# Phase 3: meta-training (Algorithm 1)

Loss = Callable[[Model, Task, float], Tensor]


def training_step(model: Model, optimiser: torch.optim.Optimizer, loss_of: Loss, args: Namespace) -> Callable:
    """A function of a task and a random generator, which does lines 6 to 20 of Algorithm 1 and returns the loss."""
    last = model.last_weight()  # the live weight, not a copy

    def update(*task: Tensor) -> Tensor:
        loss = loss_of(model, Task(*task), args.inner_lr)
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_value_(model.parameters(), 5)  # Deviation: not in the paper, but in its authors' code
        optimiser.step()  # Eq. 7
        return loss.detach()

    # `graphed` makes each a CUDA graph. On a CPU it changes nothing.
    outer_step, choose = graphed(update, last.device), graphed(partial(hardest, model), last.device)

    def step(task: Task, rng: Generator) -> Tensor:
        # Line 6: forget this cluster, so that the inner step has to learn it as it would a new class.
        last.index_copy_(0, task.support_labels[:1], redraw(rng, 1, last))
        if args.memlx:
            support = choose(augmented_sets(task.support, rng), task.support_labels)  # Eq. 8-9
            query = choose(augmented_sets(task.query, rng), task.query_labels)
            task = task._replace(support=support, query=query)
        return outer_step(*task)

    return step


def meta_train(model: Model, tasks: Tasks, loss_of: Loss, args: Namespace, run: Run) -> None:
    assert all(isinstance(layer, nn.Linear) for layer in model.head), "inner_step is right for linear layers alone"
    optimiser = adam(model.parameters(), args.outer_lr)
    step = training_step(model, optimiser, loss_of, args)
    for number in run.steps("meta-train", args.steps, model=model, optimiser=optimiser):
        rng = default_rng([args.seed, number])
        run.log(step(tasks.sample(rng), rng))


# Phase 4: meta-test. The features are frozen. A draw is some unseen classes in a random order, each with 15 images to
# learn from and 5 to be tested on. Its first n classes are a draw too, so one pass gives the score at every n.


def accuracy(scores: Tensor) -> Tensor:
    """Percent right for each draw, from `scores` (draws, classes, images, outputs). Class i's output is i."""
    truth = torch.arange(scores.shape[1], device=scores.device)[:, None]
    return 100 * (scores.argmax(dim=-1) == truth).double().mean(dim=(1, 2))


def finetune(head: nn.Sequential, last: Tensor, learn: Tensor, test: Tensor, rate: float, ways: list[int]) -> Tensor:
    """The paper's test: train a copy of the head on one image at a time, class after class, seeing each once.

    `learn` and `test` are features (draws, classes, images, D), and `last` each draw's new last layer.
    Returns the accuracy (draws, ways) on all the classes so far, after each number of classes in `ways`.
    """
    draws = len(learn)
    hidden = [list(layer.parameters()) for layer in list(head)[:-1]]
    layers: list[tuple[Tensor, Tensor]] = [(w.expand(draws, -1, -1), b.expand(draws, 1, -1)) for w, b in hidden]
    layers.append((last, last.new_zeros(draws, 1, last.shape[1])))
    layers = [(nn.Parameter(weight.detach().clone()), nn.Parameter(bias.detach().clone())) for weight, bias in layers]
    optimiser = adam([tensor for layer in layers for tensor in layer], rate)

    def logits(x: Tensor) -> Tensor:  # (draws, images, D): every draw has a head of its own
        for weight, bias in layers:
            x = torch.bmm(weight, x.mT).mT + bias
        return x

    scores = []
    for label in range(max(ways)):
        for example in learn[:, label].split(1, dim=1):
            optimiser.zero_grad()
            (-logits(example).log_softmax(dim=-1)[:, 0, label].sum()).backward()  # the cross-entropy
            optimiser.step()
        if label + 1 in ways:
            with torch.no_grad():
                scores.append(accuracy(logits(test[:, : label + 1].flatten(1, 2)).unflatten(1, (label + 1, -1))))
    return torch.stack(scores, dim=1)


@torch.no_grad()
def prototype(attention: nn.Module | None, learn: Tensor, test: Tensor, ways: list[int]) -> Tensor:
    """Our addition, on the same draws: keep each class's meta-example and answer the nearest. It cannot forget."""
    prototypes = meta_example(learn, attention)[:, :, 0]
    nearness = -torch.cdist(test.flatten(1, 2), prototypes).unflatten(1, test.shape[1:3])
    return torch.stack([accuracy(nearness[:, :n, :, :n]) for n in ways], dim=1)


class Pool:
    """The features of a split's classes, to draw from. Its draws depend on the seed, and never on the method."""

    def __init__(self, model: Model, images: Images, seed: list[int], device: torch.device) -> None:
        self.members, self.size = usable_classes(images)
        self.features, self.seed = embed(model.features, images.pixels, device), seed

    def draw(self, numbers: range, classes: int) -> tuple[Tensor, Tensor]:
        """Features (draws, classes, images, D): three quarters of each class to learn from, and the rest to test."""
        rows = []
        for number in numbers:
            rng = default_rng([*self.seed, number])
            chosen = rng.permutation(len(self.members))[:classes]
            rows.append([rng.choice(self.members[label], self.size, replace=False) for label in chosen])
        features, cut = self.features[send(np.array(rows), self.features.device)], 3 * self.size // 4
        return features[:, :, :cut], features[:, :, cut:]


def usable_classes(images: Images) -> tuple[list[np.ndarray], int]:
    """The classes that can give a draw its images, and how many that is: 20, or the median class's size if less."""
    members = images.classes()
    sizes = sorted([0, 0, *map(len, members)], reverse=True)
    size = int(np.clip(sizes[max(1, len(members) // 2)], 2, 20))
    return [rows for rows in members if len(rows) >= size], size


def finetune_draws(model: Model, pool: Pool, numbers: range, outputs: int, rate_at: dict[int, float]) -> Tensor:
    """`finetune` (draws, ways) at `rate_at[n]` for n classes. Those n that share a rate share a pass."""
    learn, test = pool.draw(numbers, max(rate_at))
    last = torch.stack([redraw(default_rng([*pool.seed, i, 1]), outputs, model.last_weight()) for i in numbers])
    scores: dict[int, Tensor] = {}
    for rate in set(rate_at.values()):
        ways = sorted(n for n in rate_at if rate_at[n] == rate)
        scores.update(zip(ways, finetune(model.head, last, learn, test, rate, ways).T, strict=True))
    return torch.stack([scores[n] for n in rate_at], dim=1)


def choose_rates(model: Model, pool: Pool, outputs: int, ways: list[int], draws: int, run: Run) -> dict[int, float]:
    """The best rate for each n on the validation classes. An n above their number gets the best for that number."""
    # Deviation: we choose on validation classes. The authors' code chooses on the test images that it reports.
    candidates = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6)
    reach = [min(n, len(pool.members)) for n in ways]
    scores: list[dict[int, float]] = []
    for i in run.steps("choose rates", len(candidates), scores=scores):
        same = dict.fromkeys(reach, candidates[i])
        tried = [finetune_draws(model, pool, part, outputs, same) for part in together(range(draws), model)]
        scores.append(dict(zip(same, torch.cat(tried).mean(dim=0).tolist(), strict=True)))
    best = {m: np.flatnonzero([score[m] == max(s[m] for s in scores) for score in scores]) for m in reach}
    return {n: candidates[best[m][len(best[m]) // 2]] for n, m in zip(ways, reach, strict=True)}  # the middle of ties


def together(draws: range, model: Model) -> list[range]:
    """A GPU takes many draws at once. A CPU is fastest with one, whose head stays in its cache."""
    fitting = 100_000_000 // sum(weight.numel() for weight in model.head.parameters())
    size = max(1, min(50, fitting)) if model.last_weight().is_cuda else 1
    return [draws[start : start + size] for start in range(0, len(draws), size)]


def meta_test(
    model: Model, data: Splits, args: Namespace, run: Run, more: Callable[[Pool], Draws] | None = None
) -> tuple[Draws, dict[int, float]]:
    """Each draw's scores, and the fine-tuning rates. `more` gives further scores on the same features."""
    ways, device = args.ways, run.compute.device
    rates: dict[int, float] = {}
    draws: Draws = {}
    if ways:
        pool = Pool(model, getattr(data, args.split), [args.seed, 1], device)
        outputs = max(len(pool.members), len(usable_classes(data.test)[0]))  # one for each class that could come
        if not args.no_finetune:
            validation = Pool(model, data.validation, [args.seed, 2], device)
            rates = choose_rates(model, validation, outputs, ways, min(5, args.test_draws), run)
        scores: list[list[float]] = []
        for number in run.steps("meta-test", args.test_draws, scores=scores):
            if number == len(scores):  # otherwise a GPU has already scored it, together with an earlier draw
                part = together(range(number, args.test_draws), model)[0]
                columns = [finetune_draws(model, pool, part, outputs, rates)] if rates else []
                columns.append(prototype(model.attention, *pool.draw(part, max(ways)), ways))
                scores += torch.cat(columns, dim=1).tolist()
        names = [f"finetune@{n}" for n in rates] + [f"prototype@{n}" for n in ways]
        draws = dict(zip(names, np.round(scores, 2).T.tolist(), strict=True)) | (more(pool) if more else {})
    return draws, rates


# The experiment, which baselines.py shares


@dataclass
class Method:
    """MEML, unless a baseline or an ablation replaces a part."""

    script: str  # the file whose code a run records
    build: Callable[[Namespace, int], Model] = build_model
    loss: Loss = meml_loss
    make_tasks: Callable[..., tuple[Tasks, dict[str, Any]]] = fusion_tasks.make_tasks


TRAINING_FLAGS = ("oracle", "memlx", "steps", "inner_lr", "outer_lr")


def add_flags(parser: flags.Parser) -> None:
    fusion_tasks.add_flags(parser, quick="fewer steps and draws, 64 filters, an outer rate of 3e-4")
    add = parser.add_argument_group("meta-training").add_argument
    add("--oracle", action="store_true", help="train on the true classes in place of clusters")
    add("--steps", type=flags.at_least(1), help="tasks to train on (paper: 60000 grey, 200000 colour)")
    add("--filters", type=flags.at_least(1), help="of each convolution (paper: 256 grey, 64 colour)")
    add("--inner-lr", type=flags.positive, help="alpha (paper: 0.1 grey, 0.01 colour)")
    add("--outer-lr", type=flags.positive, help="beta (paper: 1e-4)")
    add("--load", type=Path, metavar="RUN", help="skip training, and test this finished run's model")
    add_test_flags(parser)


def add_test_flags(parser: flags.Parser) -> None:
    add = parser.add_argument_group("meta-test").add_argument
    add("--ways", type=flags.at_least(2), nargs="+", metavar="N", help="classes a draw (default: the paper's)")
    add("--test-draws", type=flags.at_least(1), help="draws of classes to average (default: 50; paper: 5 on colour)")
    add("--split", choices=["test", "validation"], default="test", help="use validation while you choose settings")
    add("--no-finetune", action="store_true", help="score prototype@N alone, which takes seconds")


def fill_training_flags(args: Namespace, train: Images) -> None:
    if args.oracle:
        flags.refuse(args, fusion_tasks.CLUSTER_FLAGS, "with --oracle")
    else:
        fusion_tasks.fill_cluster_flags(args, train)
    fill_filters(args)
    if args.quick or args.dataset == "glyphs":
        flags.fill(args, steps=6000 if args.grey and args.dataset != "glyphs" else 1500, outer_lr=3e-4)
    flags.fill(args, steps=60_000 if args.grey else 200_000, inner_lr=0.1 if args.grey else 0.01, outer_lr=1e-4)


def fill_filters(args: Namespace) -> None:
    flags.fill(args, filters=256 if args.grey and not args.quick and args.dataset != "glyphs" else 64)


def fill_test_flags(args: Namespace, data: Splits, *, optional: bool) -> None:
    """Settle the numbers of classes before any training, so that a run never fails at its end."""
    images = getattr(data, args.split)
    usable, size = usable_classes(images)
    if len(usable) < 2 or len(usable_classes(data.validation)[0]) < 2:
        reason = f"{args.dataset} has too few classes to meta-test on (it takes six folders, of two images or more)"
        if not optional:
            raise UserError(reason)
        flags.refuse(args, ["ways", "test_draws", "split", "no_finetune"], f"here: {reason}")
        say(f"{reason}. The model is saved untested.")
        args.ways = []
        return
    if left_out := len(images.classes()) - len(usable):
        say(f"{left_out} {args.split} classes have fewer than {size} images, and are left out of the meta-test.")
    if size < 20:
        say(f"The classes are small, so each gives {3 * size // 4} of {size} images to learn from, not 15 of 20.")
    ways = published.WAYS.get(args.dataset, (2, 5, 10, 20, 40))
    flags.fill(args, ways=[min(n, len(usable)) for n in ways], test_draws=5 if args.quick else 50)
    args.ways = sorted(set(args.ways))
    if max(args.ways) > len(usable):
        raise UserError(f"--ways {max(args.ways)}: {args.dataset} has only {len(usable)} {args.split} classes")


def finish(
    model: Model, data: Splits, args: Namespace, run: Run, saved: object, more: Callable | None = None, **details: Any
) -> None:
    """Meta-test, and write the result. `saved` becomes the checkpoint."""
    draws, rates = meta_test(model, data, args, run, more)
    details["metrics"] = {name: round(float(np.mean(values)), 2) for name, values in draws.items()}
    details |= {"intervals": {name: interval(values) for name, values in draws.items()}, "rates": rates, "draws": draws}
    image_results.draw(run.identity | details, run.folder)
    run.finish(checkpoint=saved, **details)


def train_and_test(args: Namespace, method: Method) -> Run:
    """All four phases."""
    compute, data = choose_compute(args.device, args.precision), fusion_tasks.load_data(args)
    fill_training_flags(args, data.train)
    fill_test_flags(args, data, optional=True)
    with open_run(args, method.script, data.about, compute) as run:
        if not run.result:
            if compute.device.type == "cpu" and args.steps * args.filters >= 10**7:  # the embedding's bar comes first
                say(f"On a CPU, {args.steps:,} steps take hours. {run.patience}")
            tasks, report = method.make_tasks(data.train, args, compute)
            run.pin("clusters", report.get("digest", ""))
            torch.manual_seed(args.seed)
            model = compute.place(method.build(args, len(tasks.members)))
            meta_train(model, tasks, method.loss, args, run)
            if model.attention is not None:
                draw_attention(model, model.attention, tasks, run.folder / "attention.png")
            checkpoint = {"classes": len(tasks.members), "model": model.state_dict()}
            finish(model, data, args, run, checkpoint, clusters=report)
    return run


def load_model(folder: Path, method: str, build: Callable[[Namespace, int], Model]) -> tuple[Model, dict[str, Any]]:
    """A finished run's model, and that run's result."""
    result, checkpoint = read_result(folder, (method,)), read_tensors(folder / "checkpoint.pt")
    model = build(Namespace(**result["config"]), checkpoint["classes"])
    try:
        model.load_state_dict(checkpoint["model"])
    except RuntimeError as error:
        raise UserError(f"{folder} holds weights that do not fit the network as the code now builds it") from error
    return model, result


def load_and_test(args: Namespace, method: Method) -> Run:
    """Phase 4 alone, on any dataset, which is read at the size and in the colours that the model was trained on."""
    flags.refuse(args, [*TRAINING_FLAGS, *fusion_tasks.CLUSTER_FLAGS, "filters", "grey"], "with --load")
    model, result = load_model(args.load, args.method, method.build)
    if "dataset" not in args.given:
        args.dataset = result["config"]["dataset"]
    compute = choose_compute(args.device, args.precision)
    data = load_images(args.dataset, GREY if result["config"]["grey"] else COLOUR, args.data_dir, args.cache_dir)
    fill_test_flags(args, data, optional=False)
    with open_run(args, method.script, data.about | {"weights": digest(*model.state_dict().values())}, compute) as run:
        if not run.result:
            finish(
                compute.place(model), data, args, run, None, trained={key: result[key] for key in ("config", "data")}
            )
    return run


@torch.no_grad()
def draw_attention(model: Model, attention: nn.Module, tasks: Tasks, path: Path) -> None:
    """Figures 9 and 10."""
    sheet = fusion_tasks.sample_clusters(tasks.pixels, tasks.members)
    weights = [attention(model.features(images / 255)).softmax(dim=0) for images in sheet]
    plots.cluster_sheet(path, "A row for each of some tasks. The darker the frame, the more attention", sheet, weights)


def experiment(args: Namespace, method: Method) -> dict[str, Any]:
    run = load_and_test(args, method) if args.load else train_and_test(args, method)
    assert run.result
    print(image_results.table(run.result))
    return run.result


def main(argv: list[str]) -> dict[str, Any]:
    parser = flags.Parser("meml", __doc__)
    parser.add_argument("--memlx", action="store_true", help="train on the hardest of three augmentations (Eq. 8-9)")
    add_flags(parser)
    args = parser.read(argv)
    args.method = "meml"
    return experiment(args, Method(__file__))


if __name__ == "__main__":
    run_command(main)
