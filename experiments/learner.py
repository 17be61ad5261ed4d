"""What the class-incremental methods share: settings, the network, the data and the buffer."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator, default_rng
from torch import Tensor, nn
lazy from torchvision.models import resnet18

import meml
from common import Images, resample
from harness import RunSettings, flag, to_device

TASKS = 5
PER_TASK = 2  # classes
CLASSES = TASKS * PER_TASK


@dataclass(frozen=True)
class LearnerSettings(RunSettings):
    """The method's settings (defaults: PRESETS in class_incremental.py)

    One that a method does not use stays None.
    """

    dataset: Literal["mnist", "cifar10"] = flag("mnist", "what to learn")
    buffer: int = flag(None, "examples stored (default: 200; paper: also 500, 5120)", least=CLASSES)
    epochs: int = flag(None, "a task (paper: 1 on MNIST, 50 on CIFAR-10)")
    batch: int = flag(None, "new examples a step")
    replay: int = flag(None, "examples drawn from the buffer a step")
    lr: float = flag(None, "of SGD; for MEML, Table 13's meta-lr")
    inner_lr: float = flag(None, "MEML's inner learning rate, Table 13's lr")
    alpha: float = flag(None, "of DER++ and LwF; EWC's and HAL's lambda; SI's c", least=0)
    beta: float = flag(None, "of DER++, HAL and MER", least=0)
    gamma: float = flag(None, "of EWC, GEM, HAL and MER", least=0)
    xi: float = flag(None, "SI's damping")
    batches: int = flag(None, "MER's replay batches a step")
    weight_decay: float = flag(None, "of LwF and iCaRL", least=0)


def build_model(dataset: str, *, attention: bool) -> meml.Model:
    """Table 12's 784-100-100-10 for MNIST. For CIFAR-10, ResNet-18 with a 3x3 stem."""
    if dataset == "mnist":
        size = 100
        layers = [nn.Flatten(), nn.Linear(784, size), nn.ReLU(), nn.Linear(size, size), nn.ReLU()]
    else:
        size = 512
        layers = [Standardise(), small_image_resnet()]
    model = meml.Model(nn.Sequential(*layers), nn.Sequential(nn.Linear(size, CLASSES)))
    for layer in model.modules():
        if dataset == "mnist" and isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    if attention:  # drawn last, so that every method starts from the same features and head
        hidden = size // 2
        model.attention = nn.Sequential(nn.Linear(size, hidden), nn.Tanh(), nn.Linear(hidden, 1))
    return model


def small_image_resnet() -> nn.Module:
    resnet = resnet18()
    resnet.conv1 = nn.Conv2d(3, 64, kernel_size=3, padding=1, bias=False)
    resnet.maxpool = resnet.fc = nn.Identity()
    return resnet


class Standardise(nn.Module):
    """CIFAR-10's pixels to about zero mean and unit variance."""

    def forward(self, images: Tensor) -> Tensor:
        return (images - 0.47) / 0.25


def shift_and_mirror(images: Tensor, rng: Generator) -> Tensor:
    """CIFAR-10's usual augmentation: up to 4 pixels' shift over black, and a mirror at random."""
    affine = np.zeros((2, 3, len(images)))
    affine[:, 2] = rng.integers(-4, 5, (2, len(images))) * 2 / images.shape[-1]
    affine[0, 0] = rng.choice([-1, 1], len(images))
    affine[1, 1] = 1
    return resample(images, affine, "zeros")


class Buffer:
    """The examples that a method may see again, as rows of the training set, so never augmented."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.offered = 0
        self.rows = np.empty(0, np.int64)

    def offer(self, rows: np.ndarray, rng: Generator) -> dict[int, int]:
        """Reservoir sampling: every example offered so far is equally likely to be held.

        Returns each slot that was filled, with the place in `rows` of its new example.
        """
        arrivals = self.offered + np.arange(len(rows))
        slots = np.where(arrivals < self.size, arrivals, rng.integers(arrivals + 1))
        filled = {slot: place for place, slot in enumerate(slots.tolist()) if slot < self.size}
        self.offered += len(rows)
        if len(self.rows) < self.size:
            self.rows = np.resize(self.rows, min(self.size, self.offered))
        for slot, place in filled.items():
            self.rows[slot] = rows[place]
        return filled

    def keep_latest(self, rows: np.ndarray, task: int) -> None:
        """A ring for each task, with an equal share of the slots."""
        share = self.size // TASKS
        earlier, own = np.split(self.rows, [task * share])
        own = np.concatenate([own, rows])[-share:]
        self.rows = np.concatenate([earlier, own])

    def sample_slots(self, count: int, rng: Generator) -> np.ndarray:
        return rng.choice(len(self.rows), min(count, len(self.rows)), replace=False)

    def state_dict(self) -> dict[str, Any]:
        return {"offered": self.offered, "rows": torch.from_numpy(self.rows)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.offered = state["offered"]
        self.rows = state["rows"].numpy()


class Learner:
    """The state of a class-incremental run. Weights and gradients are each one long vector."""

    def __init__(self, model: meml.Model, train: Images, settings: LearnerSettings) -> None:
        self.model = model
        self.settings = settings
        self.parameters = list(model.parameters())
        self.weights = torch.cat([parameter.detach().flatten() for parameter in self.parameters])
        nn.utils.vector_to_parameters(self.weights, self.parameters)  # they are now its views
        self.device = self.weights.device
        self.pixels = train.pixels.to(self.device)
        self.labels = train.labels
        self.buffer = Buffer(settings.buffer or 0)
        self.kept: dict[str, Tensor] = {}  # whatever else a method carries from step to step
        self.task = 0
        self.rng = default_rng(settings.seed)

    def state_dict(self) -> dict[str, Tensor]:
        return self.kept

    def load_state_dict(self, kept: dict[str, Tensor]) -> None:
        self.kept = {name: tensor.to(self.device) for name, tensor in kept.items()}

    def batch(self, *rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """The images of these rows, in 0..1, and their labels."""
        joined = np.concatenate(rows)
        images = self.pixels.index_select(0, to_device(joined, self.device)).float().div_(255)
        if self.settings.dataset == "cifar10":
            images = shift_and_mirror(images, self.rng)
        return images, to_device(self.labels[joined], self.device)

    def replay(self) -> np.ndarray:
        """Random rows from the buffer."""
        return self.buffer.rows[self.buffer.sample_slots(self.settings.replay, self.rng)]

    def loss(self, *rows: np.ndarray) -> Tensor:
        images, labels = self.batch(*rows)
        return F.cross_entropy(self.model(images), labels)

    def gradient(self, loss: Tensor, *, create_graph: bool = False) -> Tensor:
        grads = torch.autograd.grad(loss, self.parameters, create_graph=create_graph)
        return torch.cat([grad.flatten() for grad in grads])

    def step(self, gradient: Tensor) -> None:
        """Plain SGD."""
        self.weights.sub_(gradient, alpha=self.settings.lr)

    def logits_at(self, weights: Tensor, images: Tensor) -> Tensor:
        """What the network answers with other weights, in evaluation mode."""
        pieces = weights.split([parameter.numel() for parameter in self.parameters])
        pairs = zip(self.model.named_parameters(), pieces, strict=True)
        named = {name: piece.view_as(parameter) for (name, parameter), piece in pairs}
        was_training = self.model.training
        logits = torch.func.functional_call(self.model.eval(), named, images)
        self.model.train(was_training)
        return logits
