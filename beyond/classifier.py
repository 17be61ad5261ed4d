"""A classifier that learns in instalments and keeps no example: a mean for each class, and for texts one covariance.

It answers the class whose mean is nearest by cosine. Photos stay in the encoder's own space, so no class is touched by
another's examples. Texts are centred and partly whitened first, and the unlabelled ones help to place the means.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

SHARPNESS = torch.logspace(0, 2.5, 51, dtype=torch.float64)  # the factors from a cosine to a logit that are tried
SPREADING = 30  # that factor while labels are spread to unlabelled texts
FOLDS = 10
NOISE = 1  # how far a class's examples scatter, against how far classes lie apart: a ratio of variances


class Classifier(NamedTuple):
    sums: Tensor  # (K, D) of each class's unit-length features
    counts: Tensor  # (K,), in which an unlabelled text counts for less than a labelled one
    moments: Tensor | None  # texts only: the sum of x x^T over every text, where x is the features and then a 1
    losses: Tensor  # the log loss of every example that has been held out so far, at each SHARPNESS


def empty(size: int, *, texts: bool) -> Classifier:
    nothing = torch.zeros(0, size, dtype=torch.float64)
    prior = 2 * (SHARPNESS / 20).log().square()  # until there are held-out examples, the sharpness is 20
    return Classifier(nothing, nothing[:, 0], nothing.new_zeros(size + 1, size + 1) if texts else None, prior)


def whitening(model: Classifier) -> Tensor:
    """(D, D). It damps only the directions in which texts vary most, and less so while there are few texts."""
    size = model.sums.shape[1]
    if model.moments is None:
        return torch.eye(size, dtype=torch.float64)
    count = model.moments[-1, -1]
    mean = model.moments[-1, :-1] / count
    variances, axes = torch.linalg.eigh(model.moments[:-1, :-1] / count - mean.outer(mean))
    return axes / (variances + variances.mean() * (5 + size / count) + 1e-9).sqrt()


def cosines(model: Classifier, matrix: Tensor, whitened: Tensor) -> Tensor:
    """(N, K), between whitened features and the classes' means."""
    means = model.sums / model.counts[:, None] @ matrix
    # Texts are centred among the classes. The mean of all texts would lie on top of a class that has most of them.
    centre = 0 if model.moments is None else means.mean(dim=0)
    # The noise in a mean of few examples lowers every cosine to it, and a rare class would never win. Make up for it.
    return F.normalize(whitened - centre) @ F.normalize(means - centre).T * (1 + NOISE / model.counts).sqrt()


def add(model: Classifier, features: Tensor, labels: Tensor, matrix: Tensor) -> Classifier:
    """Add the labelled rows to their classes' means, and then share out the rows whose label is -1.

    Those may belong to any class, old or new, in any proportions: the proportions are estimated along with the means.
    """
    known = labels >= 0
    sums = model.sums.index_add(0, labels[known], features[known])
    counts = model.counts + labels[known].bincount(minlength=len(sums))
    unlabelled, result = features[~known], model._replace(sums=sums, counts=counts)
    whitened, log_shares = unlabelled @ matrix, torch.zeros_like(counts)
    for _ in range(5 if len(unlabelled) else 0):
        beliefs = (SPREADING * cosines(result, matrix, whitened) + log_shares).softmax(dim=1)
        sizes = beliefs.sum(dim=0)
        log_shares = (sizes + 1).log()
        weights = beliefs * (30 / sizes).clamp(max=0.3)  # a text is worth 0.3 of a label, and all of a class's 30
        result = model._replace(sums=sums + weights.T @ unlabelled, counts=counts + weights.sum(dim=0))
    return result


def learn(
    model: Classifier, features: Tensor, labels: Tensor, classes: int, *, hold_out: bool = True
) -> tuple[Classifier, Tensor]:
    """One instalment, after which there are `classes` classes. Also returns which held-out examples were right.

    The k-th labelled example of every class is held out together, and past ten of them every tenth. A new class's only
    example is never held out. The held-out answers give the estimate of accuracy, and calibrate the confidence.
    """
    features, new = F.normalize(features.double()), classes - len(model.counts)
    model = model._replace(sums=F.pad(model.sums, (0, 0, 0, new)), counts=F.pad(model.counts, (0, new)))
    if model.moments is not None:
        extended = F.pad(features, (0, 1), value=1)
        model = model._replace(moments=model.moments + extended.T @ extended)
    matrix, folds = whitening(model), torch.full_like(labels, -1)
    for label in labels[labels >= 0].unique().tolist():
        rows = (labels == label).nonzero()[:, 0]
        if len(rows) > 1 or model.counts[label] > 0:
            folds[rows] = torch.arange(len(rows)) % FOLDS

    losses, right = model.losses, [torch.zeros(0, dtype=torch.bool)]
    for fold in range(int(folds.max()) + 1 if hold_out and classes > 1 else 0):
        out = folds == fold
        without = add(model, features[~out], labels[~out], matrix)
        scores = cosines(without, matrix, features[out] @ matrix)
        right.append(scores.argmax(dim=1) == labels[out])
        doubt = 0.2 / (2 + int((folds >= 0).sum()))  # after Platt scaling: a few right answers don't prove certainty
        each = [F.cross_entropy(s * scores, labels[out], reduction="sum", label_smoothing=doubt) for s in SHARPNESS]
        losses = losses + torch.stack(each)
    return add(model, features, labels, matrix)._replace(losses=losses), torch.cat(right)


def forget(model: Classifier, label: int) -> Classifier:
    kept = torch.arange(len(model.counts)) != label
    return model._replace(sums=model.sums[kept], counts=model.counts[kept])


def probabilities(model: Classifier) -> Callable[[Tensor], Tensor]:
    """A function from features (N, D) to the probability of each class (N, K)."""
    matrix, sharpness = whitening(model), SHARPNESS[model.losses.argmin()]
    return lambda features: (sharpness * cosines(model, matrix, F.normalize(features.double()) @ matrix)).softmax(dim=1)


def calibration_error(confidence: ArrayLike, right: ArrayLike) -> float:
    """The mean gap between confidence and accuracy, over ten bins of confidence."""
    gaps, _ = np.histogram(confidence, 10, (0, 1), weights=np.subtract(confidence, right))
    return float(np.abs(gaps).sum() / np.size(right))
