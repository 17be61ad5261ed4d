"""Our recipe for Meta-Aug's problem, on its data and with its scoring.

    python -m beyond.texts --order 1 --labels 5

It takes no gradient step and keeps no text. Within each task, the labels are spread to the
unlabelled texts. All the texts then join a linear discriminant: a mean for each task and class, and
one covariance that all of them share. Like the benchmark, it expects a task's classes to be equally
common. For files in which they are not, there is `python -m beyond learn`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import common
import harness
import meta_aug
from beyond.features import DEFAULTS
from common import Examples, Stream, TextTask
from harness import Encoder, Record, Run, UserError, flag
from harness.files import digest

INGREDIENTS = ("balance", "main-directions", "earlier-tasks", "task-means", "covariance")

# These were chosen on training rows, and never on the test sets.
DIRECTIONS = 96  # of the space in which a task's labels spread
DAMPING = 1.5  # of that space's whitening
THINNING = 1.2  # of the directions in which the means differ least
ROUNDS = 8  # of spreading
SHARPNESS = 40  # the factor from a product to a logit
UNLABELLED_WORTH = 100  # all of a class's unlabelled texts count as this many labels
EARLIER_WORTH = 10  # and its mean in an earlier task as this many
SHRINKAGE = 0.3  # of the covariance, towards a sphere

CHUNK = 256  # texts between checkpoints
State = dict[str, Tensor]  # all that is kept of the tasks so far: see `add_task`


@dataclass(frozen=True)
class Settings(harness.TextSettings):
    """The recipe"""

    method: str = "beyond.texts"
    encoder: str = flag(DEFAULTS["texts"], "a Hugging Face name or a folder")
    max_tokens: int = flag(128, "read of each text", least=4)
    unlabelled: int = flag(3000, "the most to read of a task", least=0)
    without: tuple[str, ...] = flag((), "leave out these ingredients", choices=INGREDIENTS)
    augment: bool = flag(False, "add a copy of each labelled text, strongly augmented")


def main_directions(means: Tensor) -> Tensor:
    """Shrink the directions in which centred means (K, D) differ least: those are mostly noise.

    Topics differ in many directions alike, and hardly change. Star ratings end up close to a line.
    """
    left, sizes, right = torch.linalg.svd(means, full_matrices=False)
    relative = sizes / sizes[0].clamp(min=1e-12)
    return (left * sizes * relative**THINNING) @ right


def spread(features: Tensor, labels: Tensor, earlier: Tensor, without: Sequence[str]) -> Tensor:
    """The share of each text that goes to each of a task's classes (N, K).

    The first texts have the `labels`, 0 to K - 1. `earlier` (K, D) is where each class lay within
    an earlier task, and 0 for a new class.
    """
    known = F.one_hot(labels).double()
    if len(features) == len(labels):
        return known
    centred = features - features.mean(dim=0)
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))  # smallest first
    whitened = axes / (variances + DAMPING * variances.mean() + 1e-12).sqrt()
    guesses = known[:0]  # (unlabelled, K). The first round has none
    # A few labels are most reliable along the largest directions, so that round is not whitened.
    for basis in [axes, *[whitened] * ROUNDS]:
        space = basis[:, -DIRECTIONS:]
        projected = centred @ space
        points = F.normalize(projected)
        earlier_points = earlier @ space / (projected.norm(dim=1).mean() + 1e-12)

        weights = torch.cat([known, UNLABELLED_WORTH * guesses / (guesses.sum(dim=0) + 1e-9)])
        sums = weights.T @ points[: len(weights)] + EARLIER_WORTH * earlier_points
        totals = weights.sum(dim=0) + EARLIER_WORTH * earlier.any(dim=1)
        means = sums / totals[:, None]
        means = means - means.mean(dim=0)
        if "main-directions" not in without:
            means = main_directions(means)

        scores = SHARPNESS * points[len(labels) :] @ means.T / (means.norm(dim=1).mean() + 1e-12)
        log_shares = scores.log_softmax(dim=1)
        if "balance" not in without:
            log_shares = common.sinkhorn(log_shares, 15)
        guesses = log_shares.exp()
    return torch.cat([known, guesses])


def earlier_means(state: State, classes: Tensor, size: int) -> Tensor:
    """Each class's mean (K, D) less its task's, over the earlier tasks that had it."""
    if not state:
        return torch.zeros(len(classes), size, dtype=torch.float64)
    same_class = (classes[:, None] == state["classes"]).double()
    return F.normalize(same_class, p=1) @ state["offsets"]


def add_task(state: State, features: Tensor, shares: Tensor, classes: Tensor) -> None:
    """Yelp and Amazon share classes, but not means: a restaurant's review is not a book's."""
    sums = shares.T @ features
    means = sums / shares.sum(dim=0)[:, None]
    scatter = features.T @ features - sums.T @ means  # about the means
    state["scatter"] = state.get("scatter", 0) + scatter
    state["count"] = state.get("count", 0) + torch.tensor(len(features))
    new_rows = {"means": means, "offsets": means - features.mean(dim=0), "classes": classes}
    for name, rows in new_rows.items():
        state[name] = torch.cat([state[name], rows]) if name in state else rows


def discriminant(
    state: State, shrinkage: float, *, task_means: bool = True
) -> Callable[[Tensor], Tensor]:
    """Features (N, D) to each class's probability, with the same Gaussian around every mean."""
    means = state["means"]
    members = F.one_hot(state["classes"]).double()  # (means, classes)
    if not task_means:
        means = F.normalize(members @ members.T, p=1) @ means
    covariance = state["scatter"] / state["count"]
    sphere = (covariance.diagonal().mean() + 1e-9) * torch.eye(len(covariance)).double()
    weights = torch.linalg.solve(covariance.lerp(sphere, shrinkage), means.T)
    biases = -(means * weights.T).sum(dim=1) / 2
    return lambda features: (features @ weights + biases).softmax(dim=1) @ members


def texts_to_read(task: TextTask, settings: Settings) -> tuple[Examples, list[str]]:
    """The labelled texts, and a sample of the rest that hardly depends on which have labels."""
    if not task.labelled:
        raise UserError(f"{task.name} has no label. For such files, use 'python -m beyond learn'")
    labelled = list(task.labelled)
    if settings.augment:
        for text, label in task.labelled:
            augmented = common.augment_text(text, ("synonym", "swap", "delete"), settings.seed)
            labelled.append((augmented, label))
    return labelled, sorted(task.unlabelled, key=digest)[: settings.unlabelled]


def experiment(settings: Settings, stream: Stream, encoder: Encoder, run: Run) -> Record:
    cache = None if settings.tasks else settings.cache_dir  # a user's texts are never stored
    vectors = harness.remembering(encoder, cache)
    shrinkage = 1 if "covariance" in settings.without else SHRINKAGE

    def encode(texts: Sequence[str]) -> Tensor:
        return F.normalize(vectors(texts).double())

    def classify(texts: Sequence[str]) -> Tensor:
        return probabilities(encode(texts))

    state: State = {}
    log = harness.TaskLog(stream.truth)
    for number, task in enumerate(stream.tasks):
        labelled, unlabelled = texts_to_read(task, settings)
        texts = [text for text, _ in labelled] + unlabelled
        parts: list[Tensor] = []
        chunks = math.ceil(len(texts) / CHUNK)
        for chunk in run.resumable(f"encode {number + 1}", chunks, parts=parts):
            parts.append(encode(texts[chunk * CHUNK : (chunk + 1) * CHUNK]))
        features = torch.cat(parts)
        classes, labels = torch.tensor([label for _, label in labelled]).unique(return_inverse=True)

        earlier_tasks = {} if "earlier-tasks" in settings.without else state
        earlier = earlier_means(earlier_tasks, classes, encoder.size)
        shares = spread(features, labels, earlier, settings.without)
        add_task(state, features, shares, classes)
        task_means = "task-means" not in settings.without
        probabilities = discriminant(state, shrinkage, task_means=task_means)

        log.note_pseudo_labels(unlabelled, classes[shares[len(labels) :].argmax(dim=1)])
        meta_aug.score_task(number, classify, stream, log, run)
    return log.finish(run, state | {"names": stream.classes})


def main(argv: list[str]) -> Record:
    settings = harness.read_flags(Settings, argv, __doc__, harness.text_presets)
    if settings.augment:
        harness.require_wordnet()
    stream = common.load_stream(settings)
    learn = partial(experiment, settings, stream)
    return harness.run_on_texts(settings, stream.about, __file__, learn, common.forgetting)


if __name__ == "__main__":
    harness.run_command(main)
