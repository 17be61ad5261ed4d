"""Which inputs are most worth a label."""

import warnings

import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from torch import Tensor

from beyond.classifier import places_in_class


def choose(
    vectors: Tensor, confidences: Tensor, known: Tensor, count: int
) -> list[tuple[int, str]]:
    """Up to `count` rows of `vectors` (N, D), each with its reason.

    `confidences` (N, K) are the model's, and `known` (L, D) its labelled vectors. K may be 0.
    """
    centre = vectors.mean(dim=0)
    points = F.normalize(vectors - centre)
    kmeans = KMeans(min(count + confidences.shape[1], len(points)), n_init=3, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # that equal points leave a group empty
        groups = torch.from_numpy(kmeans.fit_predict(points.numpy())).long()
    centres = F.normalize(torch.from_numpy(kmeans.cluster_centers_))
    first, second = F.pad(confidences, (0, 2)).topk(2).values.T

    # A class explains a group if the model is sure of its members, or if a label lies among them.
    labelled_groups = (F.normalize(known - centre) @ centres.T).argmax(dim=1)
    chosen = {}
    for group in groups.bincount().argsort(descending=True, stable=True):
        members = torch.where(groups == group)[0]
        if group not in labelled_groups and first[members].mean() < 0.5:
            typical = members[(points[members] @ centres[group]).argmax()]
            chosen[int(typical)] = f"typical of {len(members):,}"

    by_doubt = (first - second).argsort(stable=True)
    # The most doubtful of each group come first, so that they are not all alike.
    turns = places_in_class(groups[by_doubt]) + 100 * (first[by_doubt] > 0.8)
    for row in by_doubt[turns.argsort(stable=True)].tolist():
        chosen.setdefault(row, "doubtful")
    return list(chosen.items())[:count]
