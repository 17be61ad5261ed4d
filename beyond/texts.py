"""Our recipe for Meta-Aug's problem, on its data and with its scoring. It takes no gradient step and keeps no text.

    python -m beyond.texts --order 1 --labels 5

The encoder is frozen. Within each task, the labels are spread to the unlabelled texts. All the texts then join a
linear discriminant: a mean for each task and class, and one covariance that all of them share. Like the benchmark, it
expects a task's classes to be equally common. For files in which they are not, there is `python -m beyond learn`.
"""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import meta_aug
from beyond.features import DEFAULTS
from common import Stream, TextTask, augment_text, sinkhorn
from harness import flags
from harness.encoder import Encoder, remembering
from harness.files import digest
from harness.messages import UserError, run_command
from harness.runs import Run
from harness.wordnet import require_wordnet

INGREDIENTS = ("balance", "main-directions", "earlier-tasks", "task-means", "covariance")
# The settings were chosen on training rows, and never on the test sets.
DAMPING, THINNING, SHRINKAGE = 1.5, 1.2, 0.3  # of the whitening; of the small directions; of the covariance
DIRECTIONS, ROUNDS, SHARPNESS = 96, 8, 40  # of a task's space; of spreading; the factor from a product to a logit
UNLABELLED_WORTH, EARLIER_WORTH = 100, 10  # in labels: a class's unlabelled texts, and its mean in an earlier task
CHUNK = 256  # texts between checkpoints

State = dict[str, Tensor]


def main_directions(means: Tensor) -> Tensor:
    """Shrink the directions in which centred means (K, D) differ least: those are mostly noise.

    Topics differ in many directions alike, and are hardly changed. Star ratings end up close to a line.
    """
    left, sizes, right = torch.linalg.svd(means, full_matrices=False)
    return (left * sizes * (sizes / sizes[0].clamp(min=1e-12)) ** THINNING) @ right


def spread(features: Tensor, labels: Tensor, earlier: Tensor, without: list[str]) -> Tensor:
    """The share of each text that goes to each of a task's classes (N, K). The first texts have the `labels` 0..K-1.

    `earlier` (K, D) is where each class lay within an earlier task, and 0 for a new class.
    """
    known, centred = F.one_hot(labels).double(), features - features.mean(dim=0)
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
    whitened = axes / (variances + DAMPING * variances.mean() + 1e-12).sqrt()  # partly: only the largest are damped
    shares = known
    for number in range(1 + ROUNDS if len(features) > len(labels) else 0):
        # A few labels are most reliable along the largest directions, so the first round is not whitened.
        space = (whitened if number else axes)[:, -DIRECTIONS:]
        points, length = F.normalize(centred @ space), (centred @ space).norm(dim=1).mean() + 1e-12
        guesses = shares[len(labels) :]
        weights = torch.cat([known, UNLABELLED_WORTH * guesses / (guesses.sum(dim=0) + 1e-9)])
        sums = weights.T @ points[: len(weights)] + EARLIER_WORTH * earlier @ space / length
        means = sums / (weights.sum(dim=0) + EARLIER_WORTH * earlier.any(dim=1))[:, None]
        means = means - means.mean(dim=0)
        means = means if "main-directions" in without else main_directions(means)
        scores = SHARPNESS * points[len(labels) :] @ means.T / (means.norm(dim=1).mean() + 1e-12)
        balanced = sinkhorn(scores.log_softmax(dim=1), 0 if "balance" in without else 15)  # each class an equal share
        shares = torch.cat([known, balanced.exp()])
    return shares


def earlier_means(state: State, classes: Tensor, size: int) -> Tensor:
    """Each class's mean (K, D) less its task's, over the earlier tasks that had it."""
    if not state:
        return torch.zeros(len(classes), size, dtype=torch.float64)
    return F.normalize((classes[:, None] == state["classes"]).double(), p=1) @ state["offsets"]


def add_task(state: State, features: Tensor, shares: Tensor, classes: Tensor) -> None:
    """Yelp and Amazon share their classes, but not their means: a restaurant's review is not a book's."""
    sums = shares.T @ features
    means = sums / shares.sum(dim=0)[:, None]
    state["scatter"] = state.get("scatter", 0) + features.T @ features - sums.T @ means  # about the means
    state["count"] = state.get("count", 0) + torch.tensor(len(features))
    for key, rows in {"means": means, "offsets": means - features.mean(dim=0), "classes": classes}.items():
        state[key] = torch.cat([state.get(key, rows[:0]), rows])


def discriminant(state: State, shrinkage: float, *, task_means: bool = True) -> Callable[[Tensor], Tensor]:
    """Features (N, D) to the probability of each class, if every mean has the same Gaussian around it."""
    covariance, means, members = state["scatter"] / state["count"], state["means"], F.one_hot(state["classes"]).double()
    if not task_means:
        means = F.normalize(members @ members.T, p=1) @ means
    sphere = (covariance.diagonal().mean() + 1e-9) * torch.eye(len(covariance), dtype=covariance.dtype)
    weights = torch.linalg.solve(covariance.lerp(sphere, shrinkage), means.T)
    biases = -(means * weights.T).sum(dim=1) / 2
    return lambda features: (features @ weights + biases).softmax(dim=1) @ members


def texts_to_read(task: TextTask, args: Namespace) -> tuple[list[tuple[str, int]], list[str]]:
    """The labelled texts, and a sample of the unlabelled ones that hardly depends on which texts have labels."""
    labelled = list(task.labelled)
    if args.augment:
        labelled += [(augment_text(text, ("synonym", "swap", "delete"), args.seed), k) for text, k in task.labelled]
    return labelled, sorted(task.unlabelled, key=digest)[: args.unlabelled]


@torch.no_grad()
def learn(args: Namespace, encoder: Encoder, stream: Stream, run: Run) -> tuple[list[dict[str, Any]], object]:
    def encode(texts: Any) -> Tensor:
        return F.normalize(vectors(texts).double())

    def classify(texts: Any) -> Tensor:
        return probabilities(encode(texts))

    state: State = {}
    history, vectors = [], remembering(encoder, None if args.tasks else args.cache_dir)
    for number, task in enumerate(stream.tasks):
        if not task.labelled:
            raise UserError(f"{task.name} has no label. For such files, use 'python -m beyond learn'")
        labelled, unlabelled = texts_to_read(task, args)
        texts, parts = [text for text, _ in labelled] + unlabelled, list[Tensor]()
        for chunk in run.steps(f"encode {number + 1}", -(-len(texts) // CHUNK), parts=parts):
            parts.append(encode(texts[chunk * CHUNK : (chunk + 1) * CHUNK]))
        classes, labels = torch.tensor([label for _, label in labelled]).unique(return_inverse=True)
        earlier = earlier_means({} if "earlier-tasks" in args.without else state, classes, encoder.size)
        shares = spread(features := torch.cat(parts), labels, earlier, args.without)
        add_task(state, features, shares, classes)
        shrinkage = 1 if "covariance" in args.without else SHRINKAGE
        probabilities = discriminant(state, shrinkage, task_means="task-means" not in args.without)
        right = meta_aug.against_truth(unlabelled, classes[shares[len(labels) :].argmax(dim=1)], stream)
        history.append(meta_aug.test_after(number, classify, stream, run, {"pseudo-labels": right}))
    return history, state | {"names": stream.classes}


def main(argv: list[str]) -> dict[str, Any]:
    parser = flags.Parser("beyond-texts", __doc__)
    add = parser.add_argument
    add("--unlabelled", type=flags.at_least(0), default=3000, help="the most to read of a task (default: 3000)")
    add("--without", choices=INGREDIENTS, nargs="+", default=[], metavar="NAME", help=", ".join(INGREDIENTS))
    add("--augment", action="store_true", help="add a copy of each labelled text, with Meta-Aug's strong augmentation")
    meta_aug.add_data_flags(parser, encoder=f"default: {DEFAULTS['texts']}, with 128 tokens")
    args = parser.read(argv)
    args.method = "beyond.texts"
    if args.augment:
        require_wordnet()
    if not args.quick:
        flags.fill(args, encoder=DEFAULTS["texts"], max_tokens=128)
    return meta_aug.experiment(args, __file__, partial(learn, args))


if __name__ == "__main__":
    run_command(main)
