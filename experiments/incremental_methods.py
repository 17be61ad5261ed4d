"""The methods of the FUSION paper's Table 4, as in the benchmark of Buzzega et al. 2020.

Each takes the learner and the rows of one batch, makes one update, and returns its loss. A function
whose name ends in `_after` is called with all of a task's rows when that task ends.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
lazy from scipy.optimize import nnls

import meml
from common import augmented_sets, groups
from experiments.learner import CLASSES, PER_TASK, Learner
from harness import embed, to_device
from harness.speedups import in_fp32


def sgd(learner: Learner, rows: np.ndarray) -> Tensor:
    """The lower bound. Given all the classes as one task, it is `joint`, the upper bound."""
    loss = learner.loss(rows)
    learner.step(learner.gradient(loss))
    return loss


# Rehearsal


def er(learner: Learner, rows: np.ndarray) -> Tensor:
    """Experience replay (Rolnick et al. 2019)."""
    loss = sgd(learner, np.concatenate([rows, learner.replay()]))
    learner.buffer.offer(rows, learner.rng)
    return loss


def meml_update(learner: Learner, rows: np.ndarray) -> Tensor:
    """MEML and MEMLX (section 5.2), whose mathematics is `meml.rehearsal_loss`."""
    by_class = [rows[members] for members in groups(learner.labels[rows])]
    sizes = [len(members) for members in by_class]
    images, labels = learner.batch(*by_class, learner.replay())
    if learner.settings.method == "memlx":  # Eq. 8-9, for the new examples and then the replayed
        learner.model.eval()
        for part in (slice(len(rows)), slice(len(rows), None)):
            if len(images[part]):
                candidates = augmented_sets(images[part], learner.rng)
                images[part] = meml.hardest(learner.model, candidates, labels[part])
        learner.model.train()
    loss = meml.rehearsal_loss(learner.model, images, labels, sizes, learner.settings.inner_lr)
    learner.step(learner.gradient(loss))
    learner.buffer.offer(rows, learner.rng)
    return loss


def derpp(learner: Learner, rows: np.ndarray) -> Tensor:
    """DER++ (Buzzega et al. 2020): replay labels, and the logits that examples had when stored."""
    settings = learner.settings
    slots = learner.buffer.sample_slots(settings.replay, learner.rng)
    replay = learner.replay()
    images, labels = learner.batch(rows, learner.buffer.rows[slots], replay)
    new, distilled, replayed = learner.model(images).split([len(rows), len(slots), len(replay)])
    if "logits" not in learner.kept:
        learner.kept["logits"] = new.new_zeros(learner.buffer.size, CLASSES)
    stored = learner.kept["logits"]
    loss = F.cross_entropy(new, labels[: len(rows)])
    if len(replay):
        logit_loss = F.mse_loss(distilled, stored[to_device(slots, learner.device)])
        label_loss = F.cross_entropy(replayed, labels[-len(replay) :])
        loss = loss + settings.alpha * logit_loss + settings.beta * label_loss
    learner.step(learner.gradient(loss))
    for slot, place in learner.buffer.offer(rows, learner.rng).items():
        stored[slot] = new[place].detach()
    return loss


def mer(learner: Learner, rows: np.ndarray) -> Tensor:
    """MER (Riemer et al. 2019): Reptile within and across batches. Table 13's settings give ER."""
    start = learner.weights.clone()
    for _ in range(learner.settings.batches):
        before = learner.weights.clone()
        loss = sgd(learner, np.concatenate([rows, learner.replay()]))
        learner.weights.lerp_(before, 1 - learner.settings.beta)
    learner.weights.lerp_(start, 1 - learner.settings.gamma)
    learner.buffer.offer(rows, learner.rng)
    return loss


def gem(learner: Learner, rows: np.ndarray) -> Tensor:
    """GEM (Lopez-Paz and Ranzato 2017): take no step that raises a past task's loss."""
    stored = learner.buffer.rows
    by_task = groups(learner.labels[stored] // PER_TASK)
    past = [learner.gradient(learner.loss(stored[slots])) for slots in by_task]
    loss = learner.loss(rows)
    gradient = learner.gradient(loss)
    if past:
        gradient = project(gradient, torch.stack(past), learner.settings.gamma)
    learner.step(gradient)
    return loss


def project(gradient: Tensor, past: Tensor, margin: float) -> Tensor:
    """The nearest gradient for which `past @ result >= 0`. Solved in the dual, as GEM does."""
    agreement = (past @ gradient).double().cpu().numpy()  # (past tasks,)
    if (agreement >= 0).all():
        return gradient
    # Minimise v @ gram @ v / 2 + agreement @ v over v >= margin. With v = margin + extra and
    # gram = root @ root.T, that is non-negative least squares.
    gram = (past @ past.T).double().cpu().numpy() + 1e-3 * np.eye(len(past))
    root = np.linalg.cholesky(gram)
    extra, _ = nnls(root.T, -np.linalg.solve(root, agreement + gram.sum(axis=1) * margin))
    return gradient + torch.from_numpy(extra + margin).to(past) @ past


def gem_after(learner: Learner, rows: np.ndarray) -> None:
    learner.buffer.keep_latest(learner.rng.permutation(rows), learner.task)


def hal(learner: Learner, rows: np.ndarray) -> Tensor:
    """HAL (Chaudhry et al. 2020): replay, and keep a step from moving the answers at anchors."""
    settings = learner.settings
    kept = learner.kept
    images, labels = learner.batch(rows, learner.replay())
    features = learner.model.features(images)
    loss = F.cross_entropy(learner.model.head(features), labels)
    if "anchors" in kept:
        weights = torch.nn.utils.parameters_to_vector(learner.parameters)
        stepped = weights - settings.lr * learner.gradient(loss, create_graph=True)
        before = learner.logits_at(weights, kept["anchors"])
        after = learner.logits_at(stepped, kept["anchors"])
        loss = loss + settings.alpha * F.mse_loss(before, after)
    learner.step(learner.gradient(loss))
    mean = features[: len(rows)].detach().mean(dim=0)
    kept["mean"] = settings.beta * kept.get("mean", 0) + (1 - settings.beta) * mean
    learner.buffer.keep_latest(rows, learner.task)
    return loss


def hal_after(learner: Learner, rows: np.ndarray) -> None:
    """An anchor a class: the input near the task's features that replay would forget most."""
    settings = learner.settings
    stepped = learner.weights - settings.lr * learner.gradient(learner.loss(learner.replay()))
    mean = learner.kept.pop("mean")
    labels = to_device(np.unique(learner.labels[rows]), learner.device)
    noise = learner.rng.random((len(labels), *learner.pixels.shape[1:]), np.float32)
    anchors = to_device(noise, learner.device).requires_grad_()
    learner.model.eval()
    for _ in range(100):
        features = learner.model.features(anchors)
        before = F.cross_entropy(learner.model.head(features), labels, reduction="sum")
        after = F.cross_entropy(learner.logits_at(stepped, anchors), labels, reduction="sum")
        loss = before - after + settings.gamma * (features - mean).square().sum()
        anchors.data -= settings.lr * torch.autograd.grad(loss, anchors)[0]
    earlier = learner.kept.get("anchors", anchors[:0])
    learner.kept["anchors"] = torch.cat([earlier, anchors]).detach()


def icarl(learner: Learner, rows: np.ndarray) -> Tensor:
    """iCaRL (Rebuffi et al. 2017): the old classes' targets are the old network's answers."""
    images, labels = learner.batch(rows)  # exemplars are among them
    old = PER_TASK * learner.task
    seen = old + PER_TASK
    targets = F.one_hot(labels, CLASSES).float()
    if old:
        targets[:, :old] = learner.logits_at(learner.kept["weights"], images)[:, :old].sigmoid()
    loss = F.binary_cross_entropy_with_logits(learner.model(images)[:, :seen], targets[:, :seen])
    learner.step(learner.gradient(loss) + 2 * learner.settings.weight_decay * learner.weights)
    return loss


def icarl_after(learner: Learner, rows: np.ndarray) -> None:
    """Share the buffer among the classes so far, and keep the mean of each class's exemplars."""

    def features(rows: np.ndarray) -> Tensor:
        pixels = learner.pixels[to_device(rows, learner.device)]
        return F.normalize(embed(learner.model.features, pixels))

    stored = learner.buffer.rows
    share = learner.buffer.size // (PER_TASK * (learner.task + 1))
    exemplars = [stored[slots[:share]] for slots in groups(learner.labels[stored])]
    for members in groups(learner.labels[rows]):
        chosen = herd(features(rows[members]), share)
        exemplars.append(rows[members[chosen]])
    learner.buffer.rows = np.concatenate(exemplars)
    means = torch.stack([features(members).mean(dim=0) for members in exemplars])
    learner.kept["means"] = F.normalize(means)
    keep_weights(learner, rows)


def herd(features: Tensor, count: int) -> list[int]:
    """Choose rows one at a time, so that their mean stays nearest to the mean of all."""
    chosen: list[int] = []
    mean = features.mean(dim=0)
    total = torch.zeros_like(mean)
    for number in range(1, min(count, len(features)) + 1):
        ideal = number * mean - total
        distances = torch.cdist(ideal[None], features)[0]
        distances[chosen] = torch.inf
        chosen.append(int(distances.argmin()))
        total += features[chosen[-1]]
    return chosen


# Regularisation


def keep_weights(learner: Learner, rows: np.ndarray) -> None:
    learner.kept["weights"] = learner.weights.clone()


def lwf(learner: Learner, rows: np.ndarray) -> Tensor:
    """LwF (Li and Hoiem 2018): on new images, keep the old network's answers among old classes."""
    temperature = 2
    images, labels = learner.batch(rows)
    logits = learner.model(images)
    old = PER_TASK * learner.task
    loss = F.cross_entropy(logits[:, : old + PER_TASK], labels)
    if old:
        old_logits = learner.logits_at(learner.kept["weights"], images)
        targets = (old_logits[:, :old] / temperature).softmax(dim=1)
        distillation = F.cross_entropy(logits[:, :old] / temperature, targets)
        loss = loss + learner.settings.alpha * distillation
    learner.step(learner.gradient(loss) + learner.settings.weight_decay * learner.weights)
    return loss


def penalty_gradient(learner: Learner) -> Tensor | float:
    """The gradient of EWC's and SI's `alpha * sum(importance * (weights - old weights) ** 2)`."""
    if learner.task == 0:
        return 0.0
    moved = learner.weights - learner.kept["weights"]
    return 2 * learner.settings.alpha * learner.kept["importance"] * moved


def ewc(learner: Learner, rows: np.ndarray) -> Tensor:
    """Online EWC (Kirkpatrick et al. 2017; Schwarz et al. 2018)."""
    loss = learner.loss(rows)
    learner.step(learner.gradient(loss) + penalty_gradient(learner))
    return loss


def ewc_after(learner: Learner, rows: np.ndarray) -> None:
    earlier = learner.settings.gamma * learner.kept.get("importance", 0)
    learner.kept["importance"] = earlier + fisher(learner, rows)
    keep_weights(learner, rows)


def fisher(learner: Learner, rows: np.ndarray) -> Tensor:
    """The diagonal of the empirical Fisher information: an example's mean squared gradient."""

    def loss(weights: Tensor, image: Tensor, label: Tensor) -> Tensor:
        return F.cross_entropy(learner.logits_at(weights, image[None]), label[None])

    gradients = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))  # one an example
    total = torch.zeros_like(learner.weights)
    with in_fp32(learner.model):  # vmap cannot take a batch norm in bf16
        for part in np.array_split(rows, math.ceil(len(rows) / 32)):
            total += gradients(learner.weights, *learner.batch(part)).square().sum(dim=0)
    return total / len(rows)


def si(learner: Learner, rows: np.ndarray) -> Tensor:
    """SI (Zenke et al. 2017): a weight's importance is its share in the fall of the loss."""
    if "weights" not in learner.kept:
        keep_weights(learner, rows)
    loss = learner.loss(rows)
    gradient = learner.gradient(loss)
    total = (gradient + penalty_gradient(learner)).clamp(-1, 1)
    learner.step(total)
    learner.kept["path"] = learner.kept.get("path", 0) + learner.settings.lr * gradient * total
    return loss


def si_after(learner: Learner, rows: np.ndarray) -> None:
    moved = learner.weights - learner.kept["weights"]
    importance = learner.kept.pop("path") / (moved.square() + learner.settings.xi)
    learner.kept["importance"] = learner.kept.get("importance", 0) + importance
    keep_weights(learner, rows)
