"""Our recipe for Meta-Aug's problem, on its data and with its scoring. It takes no gradient step and stores no text.

    python -m beyond.texts --order 1 --labels 5

The encoder is frozen. Within each task, the labels are spread to the unlabelled texts (classifier.py). All the texts
then join a linear discriminant: a mean for each task and class, and one covariance that all of them share.
"""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import meta_aug
from beyond import classifier
from beyond.features import DEFAULTS, prefix_of
from common import Stream
from support import flags
from support.encoder import Encoder, remembering
from support.messages import UserError, run_command
from support.runs import Run

CHUNK = 256  # texts between checkpoints


def beliefs(features: Tensor, labels: Tensor) -> Tensor:
    """The share of each text that goes to each of a task's classes (N, K). The first texts have the `labels` 0..K-1."""
    unlabelled, classes = len(features) - len(labels), int(labels.max()) + 1
    start = classifier.empty(features.shape[1], texts=True)
    model, _ = classifier.learn(start, features, F.pad(labels, (0, unlabelled), value=-1), classes, hold_out=False)
    matrix = classifier.whitening(model)
    guesses = (classifier.SPREADING * classifier.cosines(model, matrix, features[len(labels) :] @ matrix)).softmax(
        dim=1
    )
    return torch.cat([F.one_hot(labels, classes).double(), guesses])


def add_task(state: dict[str, Tensor], features: Tensor, shares: Tensor, classes: Tensor) -> None:
    """Yelp and Amazon share their classes, but not their means: a restaurant's review is not a book's."""
    sums = shares.T @ features
    means = sums / shares.sum(dim=0)[:, None]
    state["scatter"] = state.get("scatter", 0) + features.T @ features - sums.T @ means  # about the means
    state["count"] = state.get("count", 0) + torch.tensor(len(features))
    state["means"] = torch.cat([state.get("means", means[:0]), means])
    state["classes"] = torch.cat([state.get("classes", classes[:0]), classes])


def discriminant(state: dict[str, Tensor], shrinkage: float) -> Callable[[Tensor], Tensor]:
    """Features (N, D) to the probability of each class, if every mean has the same Gaussian around it."""
    covariance, means = state["scatter"] / state["count"], state["means"]
    sphere = (covariance.diagonal().mean() + 1e-9) * torch.eye(len(covariance), dtype=covariance.dtype)
    weights = torch.linalg.solve(covariance.lerp(sphere, shrinkage), means.T)
    biases = -(means * weights.T).sum(dim=1) / 2
    return lambda features: (features @ weights + biases).softmax(dim=1) @ F.one_hot(state["classes"]).double()


@torch.no_grad()
def learn(args: Namespace, encoder: Encoder, stream: Stream, run: Run) -> tuple[list[dict[str, Any]], object]:
    def encode(texts: Any) -> Tensor:
        return F.normalize(encoder([prefix_of(args.encoder) + text for text in texts]).cpu().double())

    def classify(texts: Any) -> Tensor:
        return probabilities(encode_test(texts))

    state: dict[str, Tensor] = {}
    history, encode_test = [], remembering(encode)
    for number, task in enumerate(stream.tasks):
        if not task.labelled:
            raise UserError(f"{task.name} has no label. For such files, use 'python -m beyond learn'")
        texts, parts = [text for text, _ in task.labelled] + task.unlabelled, list[Tensor]()
        for chunk in run.steps(f"encode {number + 1}", -(-len(texts) // CHUNK), parts=parts):
            parts.append(encode(texts[chunk * CHUNK : (chunk + 1) * CHUNK]))
        classes, labels = torch.tensor([label for _, label in task.labelled]).unique(return_inverse=True)
        shares = beliefs(features := torch.cat(parts), labels)
        add_task(state, features, shares, classes)
        probabilities = discriminant(state, args.shrinkage)
        right = meta_aug.against_truth(task.unlabelled, classes[shares[len(labels) :].argmax(dim=1)], stream)
        history.append(meta_aug.test_after(number, classify, stream, run, {"pseudo-labels": right}))
    return history, state | {"names": stream.classes}


def main(argv: list[str]) -> dict[str, Any]:
    parser = flags.Parser("beyond-texts", __doc__)
    parser.add_argument("--shrinkage", type=flags.share, default=0.1, help="of the covariance; 1 is the nearest mean")
    meta_aug.add_data_flags(parser, encoder=f"default: {DEFAULTS['texts']}, with 128 tokens")
    args = parser.read(argv)
    args.method = "beyond.texts"
    if not args.shrinkage:
        raise UserError("--shrinkage must be above 0: the covariance of few texts has no inverse")
    if not args.quick:
        flags.fill(args, encoder=DEFAULTS["texts"], max_tokens=128)
    return meta_aug.experiment(args, __file__, partial(learn, args))


if __name__ == "__main__":
    run_command(main)
