"""The methods of the FUSION paper's Table 4, as in the benchmark that it follows (Buzzega et al. 2020).

Each takes the learner and the rows of one batch, makes one update, and returns its loss. A function whose name ends in
`_after` is called with all of a task's rows when that task ends.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

import meml
from common import augmented_sets, groups
from experiments.learner import CLASSES, TASKS, Learner
from fusion_tasks import embed
from harness.device import in_fp32, send

PER_TASK = CLASSES // TASKS


def sgd(s: Learner, rows: ndarray) -> Tensor:
    """The lower bound. Given all the classes as one task, it is `joint`, the upper bound."""
    return s.descend(s.loss(rows))


# Rehearsal


def er(s: Learner, rows: ndarray) -> Tensor:
    """Experience replay (Rolnick et al. 2019)."""
    loss = s.descend(s.loss(rows, s.replay()))
    s.buffer.offer(rows, s.rng)
    return loss


def meml_update(s: Learner, rows: ndarray, *, augment: bool = False) -> Tensor:
    """MEML (section 5.2), whose mathematics is `meml.rehearsal_loss`. With `augment`, MEMLX."""
    by_class = [rows[members] for members in groups(s.labels[rows])]
    images, labels = s.batch(*by_class, s.replay())
    if augment:  # Eq. 8-9, for the new examples and for the replayed ones
        parts = [(images[part], labels[part]) for part in (slice(len(rows)), slice(len(rows), None))]
        s.model.eval()
        images = torch.cat([meml.hardest(s.model, augmented_sets(x, s.rng), y) for x, y in parts if len(x)])
        s.model.train()
    loss = s.descend(meml.rehearsal_loss(s.model, images, labels, list(map(len, by_class)), s.args.inner_lr))
    s.buffer.offer(rows, s.rng)
    return loss


def derpp(s: Learner, rows: ndarray) -> Tensor:
    """DER++ (Buzzega et al. 2020): replay labels, and also the logits that each example had when it was stored."""
    slots, replay = s.buffer.slots(s.args.replay, s.rng), s.replay()
    images, labels = s.batch(rows, s.buffer.rows[slots], replay)
    new, dark, replayed = s.model(images).split([len(rows), len(slots), len(replay)])
    stored = s.kept.setdefault("logits", new.new_zeros(s.buffer.size, CLASSES))
    loss = F.cross_entropy(new, labels[: len(rows)])
    if len(slots):
        loss = loss + s.args.alpha * F.mse_loss(dark, stored[send(slots, stored.device)])
        loss = loss + s.args.beta * F.cross_entropy(replayed, labels[-len(replay) :])
    s.descend(loss)
    for slot, place in s.buffer.offer(rows, s.rng).items():
        stored[slot] = new[place].detach()
    return loss


def mer(s: Learner, rows: ndarray) -> Tensor:
    """MER (Riemer et al. 2019): Reptile within and across replay batches. At Table 13's settings it equals ER."""
    start = s.weights.clone()
    for _ in range(s.args.batches):
        before = s.weights.clone()
        loss = s.descend(s.loss(rows, s.replay()))
        s.weights.lerp_(before, 1 - s.args.beta)
    s.weights.lerp_(start, 1 - s.args.gamma)
    s.buffer.offer(rows, s.rng)
    return loss


def project(gradient: Tensor, past: Tensor, margin: float) -> Tensor:
    """The nearest gradient that raises no past task's loss: `past @ result >= 0`. Solved in the dual, as GEM does."""
    from scipy.optimize import nnls

    agreement = (past @ gradient).double().cpu().numpy()
    if (agreement >= 0).all():
        return gradient
    # Minimise v @ gram @ v / 2 + agreement @ v over v >= margin. With v = margin + extra and gram = root @ root.T,
    # that is non-negative least squares.
    gram = (past @ past.T).double().cpu().numpy() + 1e-3 * np.eye(len(past))
    root = np.linalg.cholesky(gram)
    extra, _ = nnls(root.T, -np.linalg.solve(root, agreement + gram.sum(axis=1) * margin))
    return gradient + torch.from_numpy(extra + margin).to(past) @ past


def gem(s: Learner, rows: ndarray) -> Tensor:
    """GEM (Lopez-Paz and Ranzato 2017)."""
    tasks = groups(s.labels[s.buffer.rows] // PER_TASK)
    past = [s.gradient(s.loss(s.buffer.rows[slots])) for slots in tasks]
    gradient = s.gradient(loss := s.loss(rows))
    s.step(project(gradient, torch.stack(past), s.args.gamma) if past else gradient)
    return loss


def gem_after(s: Learner, rows: ndarray) -> None:
    s.buffer.keep_latest(s.rng.permutation(rows), s.task)


def hal(s: Learner, rows: ndarray) -> Tensor:
    """HAL (Chaudhry et al. 2020): replay, with a penalty on how far a step would move the answers at some anchors."""
    images, labels = s.batch(rows, s.replay())
    features = s.model.features(images)
    loss = F.cross_entropy(s.model.head(features), labels)
    if "anchors" in s.kept:
        now, anchors = torch.nn.utils.parameters_to_vector(s.parameters), s.kept["anchors"]
        after_a_step = now - s.args.lr * s.gradient(loss, differentiable=True)
        loss = loss + s.args.alpha * F.mse_loss(s.at(now, anchors), s.at(after_a_step, anchors))
    s.descend(loss)
    mean = features[: len(rows)].detach().mean(dim=0)
    s.kept["mean"] = s.args.beta * s.kept.get("mean", 0) + (1 - s.args.beta) * mean
    s.buffer.keep_latest(rows, s.task)
    return loss


def hal_after(s: Learner, rows: ndarray) -> None:
    """An anchor for each class: the input that a step of replay would forget most, near the task's features."""
    later = s.weights - s.args.lr * s.gradient(s.loss(s.replay()))
    labels, mean = send(np.unique(s.labels[rows]), later.device), s.kept.pop("mean")
    anchors = send(s.rng.random((len(labels), *s.pixels.shape[1:]), np.float32), later.device).requires_grad_()
    s.model.eval()
    for _ in range(100):
        features = s.model.features(anchors)
        loss_now = F.cross_entropy(s.model.head(features), labels, reduction="sum")
        loss_later = F.cross_entropy(s.at(later, anchors), labels, reduction="sum")
        loss = loss_now - loss_later + s.args.gamma * (features - mean).square().sum()
        anchors.data -= s.args.lr * torch.autograd.grad(loss, anchors)[0]
    s.kept["anchors"] = torch.cat([s.kept.get("anchors", anchors[:0]), anchors]).detach()


def icarl(s: Learner, rows: ndarray) -> Tensor:
    """iCaRL (Rebuffi et al. 2017): old classes' targets are the old network's answers. `rows` include exemplars."""
    images, labels = s.batch(rows)
    old, seen = PER_TASK * s.task, PER_TASK * (s.task + 1)
    targets = F.one_hot(labels, CLASSES).float()
    if old:
        targets[:, :old] = s.at(s.kept["weights"], images)[:, :old].sigmoid()
    loss = F.binary_cross_entropy_with_logits(s.model(images)[:, :seen], targets[:, :seen])
    s.step(s.gradient(loss) + 2 * s.args.weight_decay * s.weights)
    return loss


def herd(features: Tensor, count: int) -> list[int]:
    """Choose rows one at a time, so that the mean of those chosen stays nearest to the mean of all."""
    chosen: list[int] = []
    mean, total = features.mean(dim=0), torch.zeros_like(features[0])
    for number in range(1, min(count, len(features)) + 1):
        distances = torch.cdist((number * mean - total)[None], features)[0]
        distances[chosen] = torch.inf
        chosen.append(int(distances.argmin()))
        total += features[chosen[-1]]
    return chosen


def icarl_after(s: Learner, rows: ndarray) -> None:
    """Share the buffer among the classes so far. The classifier is the nearest mean of a class's exemplars."""

    def features(rows: ndarray) -> Tensor:
        return F.normalize(embed(s.model.features, s.pixels[send(rows, s.pixels.device)]))

    share = s.buffer.size // (PER_TASK * (s.task + 1))
    exemplars = [s.buffer.rows[slots[:share]] for slots in groups(s.labels[s.buffer.rows])]
    exemplars += [rows[members][herd(features(rows[members]), share)] for members in groups(s.labels[rows])]
    s.buffer.rows = np.concatenate(exemplars)
    s.kept["means"] = F.normalize(torch.stack([features(members).mean(dim=0) for members in exemplars]))
    keep_weights(s, rows)


# Regularisation


def keep_weights(s: Learner, rows: ndarray) -> None:
    s.kept["weights"] = s.weights.clone()


def lwf(s: Learner, rows: ndarray) -> Tensor:
    """LwF (Li and Hoiem 2018): on new images, keep the old network's softened answers among the old classes."""
    images, labels = s.batch(rows)
    logits, old = s.model(images), PER_TASK * s.task
    loss = F.cross_entropy(logits[:, : old + PER_TASK], labels)
    if old:
        answers = (s.at(s.kept["weights"], images)[:, :old] / 2).softmax(dim=1)  # at temperature 2
        loss = loss + s.args.alpha * F.cross_entropy(logits[:, :old] / 2, answers)
    s.step(s.gradient(loss) + s.args.weight_decay * s.weights)
    return loss


def pull_back(s: Learner) -> Tensor | float:
    """The gradient of `alpha * sum(importance * (weights - old weights) ** 2)`."""
    return 2 * s.args.alpha * s.kept["importance"] * (s.weights - s.kept["weights"]) if s.task else 0.0


def ewc(s: Learner, rows: ndarray) -> Tensor:
    """Online EWC (Kirkpatrick et al. 2017; Schwarz et al. 2018)."""
    s.step(s.gradient(loss := s.loss(rows)) + pull_back(s))
    return loss


def fisher(s: Learner, rows: ndarray) -> Tensor:
    """The diagonal of the empirical Fisher information: the mean of each example's squared gradient."""

    def loss(weights: Tensor, image: Tensor, label: Tensor) -> Tensor:
        return F.cross_entropy(s.at(weights, image[None]), label[None])

    each, total = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0)), torch.zeros_like(s.weights)
    with in_fp32(s.model):  # vmap cannot take a batch norm in bf16
        for part in np.array_split(rows, -(-len(rows) // 32)):
            total += each(s.weights, *s.batch(part)).square().sum(dim=0)
    return total / len(rows)


def ewc_after(s: Learner, rows: ndarray) -> None:
    s.kept["importance"] = s.args.gamma * s.kept.get("importance", 0) + fisher(s, rows)
    keep_weights(s, rows)


def si(s: Learner, rows: ndarray) -> Tensor:
    """SI (Zenke et al. 2017): a weight's importance is how much of the loss's fall it made along its path."""
    if "weights" not in s.kept:
        keep_weights(s, rows)
    gradient = s.gradient(loss := s.loss(rows))
    s.step(total := (gradient + pull_back(s)).clamp(-1, 1))
    s.kept["path"] = s.kept.get("path", 0) + s.args.lr * gradient * total
    return loss


def si_after(s: Learner, rows: ndarray) -> None:
    travelled = (s.weights - s.kept["weights"]).square()
    s.kept["importance"] = s.kept.get("importance", 0) + s.kept.pop("path") / (travelled + s.args.xi)
    keep_weights(s, rows)
