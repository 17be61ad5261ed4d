"""The classifier of `beyond learn`: a function from vectors and their labels to confidences.

It is fitted from nothing at each call, so the order in which examples came cannot matter:
1. The vectors are centred among the classes, and scaled to length 1.
2. The examples of a class that has few are moved towards the class's name, and towards the
   unlabelled vectors that its label spreads to. Those never become examples themselves.
3. A class's score is the sum of a kernel ridge regression and a logistic regression.
4. Held-out examples turn scores into confidences, with one more outcome: "none of the classes".

The constants were chosen on validation data of five sets of texts and two of photos.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

LOCALITY = 2.5  # how fast the kernel falls with the cosine
RIDGE = 0.1
NAME_PULL = 1.5  # how far a class's only example moves towards its name; its own length is 1
FEW = 5  # from this many labels on, unlabelled data moves a class only if it is seen to help
NEIGHBOURS = 10
LANDMARKS = 3000  # the most examples that an input is compared with
MAX_LOGITS = 30_000_000  # examples times classes, in the logistic regression
FOLDS = 10
HELD_OUT = 2000  # folds are held out until there are this many answers


class Scorer(NamedTuple):
    centre: Tensor  # (D,)
    radius: float  # the examples' mean distance from the centre
    landmarks: Tensor  # (M, D)
    kernel_weights: Tensor  # (M, K)
    linear_weights: Tensor  # (D, K)
    sharpness: float = 1.0  # the factor from a score to a logit
    threshold: float = 0.0  # the score of "none of the classes"
    ceiling: float = 1.0  # the highest confidence that there is evidence for

    def scores(self, vectors: Tensor) -> Tensor:
        points = F.normalize(vectors - self.centre)
        scores = kernel(points, self.landmarks) @ self.kernel_weights + points @ self.linear_weights
        distances = (vectors - self.centre).norm(dim=1, keepdim=True) + 1e-6
        return scores * (self.radius / distances).clamp(max=1.2)  # far out, no class fits well

    def confidences(self, vectors: Tensor) -> Tensor:
        """(N, K). What a row lacks of 1 is the chance that its input is of no known class."""
        scores = F.pad(self.scores(vectors), (0, 1), value=self.threshold)
        shares = (self.sharpness * scores).softmax(dim=1)[:, :-1]
        return shares * (self.ceiling / shares.amax(dim=1, keepdim=True)).clamp(max=1)


class Graph(NamedTuple):
    """The unlabelled vectors, each linked to its nearest."""

    vectors: Tensor  # (U, D)
    links: Tensor  # (U, U), sparse
    trust: float  # from 0 to 1


def kernel(points: Tensor, landmarks: Tensor) -> Tensor:
    return (LOCALITY * (points @ landmarks.T - 1)).exp()


def class_means(vectors: Tensor, labels: Tensor) -> Tensor:
    counts = labels.bincount()
    sums = vectors.new_zeros(len(counts), vectors.shape[1]).index_add_(0, labels, vectors)
    return sums / counts[:, None]


def places_in_class(labels: Tensor) -> Tensor:
    """0 for the first row of each class, 1 for its second, and so on."""
    in_order, rows = labels.sort(stable=True)
    places = torch.arange(len(labels)) - torch.searchsorted(in_order, in_order)
    return places[rows.argsort()]


# What stands in for more labels


def name_directions(names: Tensor, means: Tensor) -> Tensor:
    """(K, D): where each name points. Names that say nothing of their examples count for 0."""
    directions = F.normalize(names - names.mean(dim=0))
    agreement = F.cosine_similarity(directions, means).mean()
    by_chance = 0.12 / len(names) ** 0.5
    return directions * ((agreement - by_chance) / 0.08).clamp(0, 1)


def resemblance(vectors: Tensor, unlabelled: Tensor) -> float:
    """1 if the labelled vectors could have been drawn from the unlabelled ones, down to 0.

    Unlabelled data that lacks most of the known classes would pull those into what it does hold.
    It gives itself away: the labelled vectors are more isolated in it than its own members are.
    """
    own_cosines, own_nearest = (unlabelled @ unlabelled.T).fill_diagonal_(-1).topk(NEIGHBOURS)
    cosines, nearest = (vectors @ unlabelled.T).topk(NEIGHBOURS)
    radius = 1.0001 - own_cosines.mean(dim=1)  # (U,) how far a member's neighbours are
    usual = radius / radius[own_nearest].mean(dim=1)
    isolation = (1.0001 - cosines.mean(dim=1)) / radius[nearest].mean(dim=1)
    share = (usual > isolation[:, None]).float().mean()  # a half, if they were drawn from it
    return float(((share - 0.25) / 0.15).clamp(0, 1))


def links_to_nearest(cosines: Tensor) -> Tensor:
    largest, nearest = cosines.topk(NEIGHBOURS)
    return torch.zeros_like(cosines).scatter_(1, nearest, largest.clamp(min=0) ** 3)


def build_graph(vectors: Tensor, unlabelled: Tensor) -> Graph | None:
    """None if the unlabelled vectors are too few, or are not to be trusted."""
    if len(unlabelled) <= NEIGHBOURS:
        return None
    trust = resemblance(vectors[:LANDMARKS], unlabelled)
    if trust == 0:
        return None
    nodes = F.normalize(unlabelled - unlabelled.mean(dim=0))
    links = links_to_nearest((nodes @ nodes.T).fill_diagonal_(-1))
    links = links + links.T
    scale = (links.sum(dim=1) + 1e-9).rsqrt()
    return Graph(unlabelled, (scale[:, None] * links * scale).to_sparse(), trust)


def neighbour_directions(graph: Graph, means: Tensor, centre: Tensor) -> Tensor:
    """(K, D): where the unlabelled vectors lie that each class's label spreads to.

    A label fades at each link, so hardly any reaches a group that has no label of its own.
    """
    points = F.normalize(graph.vectors - centre)
    cosines = F.normalize(means) @ points.T  # (K, U)
    sources = F.normalize(links_to_nearest(cosines), p=1).T
    reach = sources
    for _ in range(20):
        reach = sources + 0.95 * (graph.links @ reach)
    reach = reach * F.normalize(reach, p=1)  # a vector that classes contest counts for less
    reach = reach * (20 * cosines.T).softmax(dim=1)  # as does one that lies nearer another class

    # Where most classes have hardly any unlabelled vectors, their neighbours are of other classes.
    median = cosines.argmax(dim=0).bincount(minlength=len(means)).float().quantile(0.5)
    plenty = ((median - 3) / 4).clamp(0, 1)
    return graph.trust * plenty * F.normalize(reach.T @ points)


# Fitting


def regress(points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Kernel ridge regression onto one-hot labels: the landmarks (M, D), and weights (M, K)."""
    if len(points) <= LANDMARKS:
        system = kernel(points, points) + RIDGE * torch.eye(len(points))
        return points, torch.linalg.solve(system, F.one_hot(labels).float())
    # Nystrom's form: every example is fitted, but by the weights of only some.
    landmarks = points[places_in_class(labels).argsort(stable=True)[:LANDMARKS]]
    system = (RIDGE * kernel(landmarks, landmarks) + 1e-3 * torch.eye(LANDMARKS)).double()
    targets = system.new_zeros(int(labels.max()) + 1, LANDMARKS)
    for rows in torch.arange(len(points)).split(2000):
        similarities = kernel(points[rows], landmarks).double()
        system += similarities.T @ similarities
        targets.index_add_(0, labels[rows], similarities)
    return landmarks, torch.linalg.solve(system, targets.T).float()


@torch.enable_grad()
def logistic_directions(points: Tensor, labels: Tensor) -> Tensor:
    """(K, D) the weights of a logistic regression, at a mean length of 1. Classes count alike."""
    weights = 10 * F.normalize(class_means(points, labels))
    if len(weights) == 1:
        return F.normalize(weights)
    rows = places_in_class(labels).argsort(stable=True)[: MAX_LOGITS // len(weights)]
    points = points[rows]
    labels = labels[rows]
    balance = 1 / labels.bincount()
    optimiser = torch.optim.LBFGS(
        [weights.requires_grad_()], max_iter=30, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        penalty = 0.03 * weights.square().sum() / len(labels)
        total = F.cross_entropy(points @ weights.T, labels, balance) + penalty
        total.backward()
        return total

    optimiser.step(loss)
    return (weights / weights.norm(dim=1).mean().clamp(min=1e-6)).detach()


def fit_scorer(
    vectors: Tensor, labels: Tensor, names: Tensor | None, graph: Graph | None, bold: bool
) -> Scorer:
    """Steps 1 to 3. With `bold`, unlabelled vectors also move classes that have many labels."""
    counts = labels.bincount()[:, None]  # (K, 1)
    centre = class_means(vectors, labels).mean(dim=0)
    if len(counts) == 1:  # a lone class would lie on its own centre
        centre = torch.zeros_like(centre)
    points = F.normalize(vectors - centre)
    radius = float((vectors - centre).norm(dim=1).mean())

    if names is not None:
        shifts = name_directions(names, class_means(points, labels)) / counts
        points = F.normalize(points + NAME_PULL * shifts[labels])
    if graph is not None:
        weights = 1 / counts.sqrt() if bold else (counts < FEW) / counts**2
        shifts = neighbour_directions(graph, class_means(points, labels), centre) * weights
        points = F.normalize(points + shifts[labels])

    landmarks, kernel_weights = regress(points, labels)
    linear_weights = logistic_directions(points, labels).T
    boost = (1 + 4 / counts.T).sqrt()  # few examples give low scores, and would never win
    return Scorer(centre, radius, landmarks, kernel_weights * boost, linear_weights * boost)


def hold_out(
    vectors: Tensor,
    labels: Tensor,
    folds: Tensor,
    names: Tensor | None,
    graph: Graph | None,
    bold: bool = False,
) -> tuple[Tensor, Tensor]:
    """The scores (H, K) of examples under scorers that were fitted without them, and the labels."""
    scores = torch.zeros(0, int(labels.max()) + 1)
    truth = labels[:0]
    for fold in folds[folds >= 0].unique():
        if len(truth) < HELD_OUT:
            rest = folds != fold
            held = torch.where(folds == fold)[0][:HELD_OUT]
            scorer = fit_scorer(vectors[rest], labels[rest], names, graph, bold)
            scores = torch.cat([scores, scorer.scores(vectors[held])])
            truth = torch.cat([truth, labels[held]])
    return scores, truth


def clearly_better(new_scores: Tensor, scores: Tensor, truth: Tensor) -> bool:
    """Whether more answers turn right than chance would explain, with no class the worse."""
    gains = (new_scores.argmax(dim=1) == truth).float() - (scores.argmax(dim=1) == truth).float()
    by_chance = 2 * gains.abs().sum().sqrt()
    return bool(gains.sum() > by_chance and truth.bincount(gains).min() >= 0)


def calibrate(scores: Tensor, truth: Tensor) -> tuple[float, float, float]:
    """Step 4: the sharpness, the threshold and the ceiling, from held-out scores."""
    count, classes = scores.shape
    best = scores.amax(dim=1)
    if classes == 1:  # uncentred scores are all high, and only their spread tells
        threshold = float(best.mean() - 3 * best.std(correction=0))
        usual = 6.0
    else:
        threshold = float(best.sum() + 1.3) / (count + 2) / 2  # half of a typical best score
        usual = 1.25 * math.log(classes + 1)  # cautious: it stands alone if nothing is held out
    scores = F.pad(scores, (0, 1), value=threshold)
    doubt = 0.5 / (count + 2)  # after Platt: a few right answers do not prove certainty

    def loss(sharpness: Tensor) -> Tensor:
        prior = (sharpness / usual).log() ** 2
        logits = sharpness * scores
        return prior + F.cross_entropy(logits, truth, reduction="sum", label_smoothing=doubt)

    sharpness = float(min(usual * torch.logspace(-1, 1.5, 51), key=loss))

    # No answer is surer than the surest third of these were right. Two made-up answers start the
    # count; standing out among many classes is some evidence in itself.
    confidences, answers = (sharpness * scores).softmax(dim=1)[:, :-1].max(dim=1)
    surest = (answers == truth)[confidences.topk(count // 3).indices]
    ceiling = (int(surest.sum()) + 2 * max(0.75, 1 - 1.25 / classes)) / (len(surest) + 2)
    return sharpness, threshold, ceiling


def fit(
    vectors: Tensor, labels: Tensor, names: Tensor | None = None, typical: Tensor | None = None
) -> tuple[Scorer, Tensor]:
    """A scorer for unit vectors (N, D), and which of the held-out answers were right.

    `labels` are 0 to K-1, or -1 for none. `names` (K, D) are the vectors of the classes' names.
    Only rows that are `typical` are held out, and never a class's only example.
    """
    known = labels >= 0
    unlabelled = vectors[~known]
    vectors = vectors[known]
    labels = labels[known]
    folds = places_in_class(labels) % FOLDS
    folds[labels.bincount()[labels] == 1] = -1
    if typical is not None:
        folds[~typical[known]] = -1

    graph = build_graph(vectors, unlabelled) if labels.max() > 0 else None
    scores, truth = hold_out(vectors, labels, folds, names, graph)
    bold = False
    if graph is not None and len(truth):
        bold_scores, _ = hold_out(vectors, labels, folds, names, graph, bold=True)
        bold = clearly_better(bold_scores, scores, truth)
        scores = bold_scores if bold else scores
    scorer = fit_scorer(vectors, labels, names, graph, bold)
    right = scores.argmax(dim=1) == truth

    if labels.max() == 0:  # one class cannot be mistaken for another
        right = right[:0]
        if not len(truth):
            scores = scorer.scores(vectors)
            truth = labels
    sharpness, threshold, ceiling = calibrate(scores, truth)
    return scorer._replace(sharpness=sharpness, threshold=threshold, ceiling=ceiling), right
