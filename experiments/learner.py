"""What the class-incremental methods share: the network and its weights as one vector, the data, and the buffer."""

from argparse import Namespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator, default_rng
from torch import Tensor, nn

import meml
from common import Images, shift_and_mirror
from harness.device import Layers, send

TASKS, CLASSES = 5, 10


class Standardise(nn.Module):
    """CIFAR-10's pixels to about zero mean and unit variance."""

    def forward(self, images: Tensor) -> Tensor:
        return (images - 0.47) / 0.25


def build_model(dataset: str, *, attention: bool) -> meml.Model:
    """Table 12's 784-100-100-10 for MNIST. For CIFAR-10, ResNet-18 with a 3x3 stem."""
    if dataset == "mnist":
        features, size = Layers(nn.Flatten(), nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU()), 100
    else:
        from torchvision.models import resnet18

        resnet = resnet18()
        resnet.conv1, resnet.maxpool, resnet.fc = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity(), nn.Identity()
        features, size = Layers(Standardise(), resnet), 512
    model = meml.Model(features, nn.Sequential(nn.Linear(size, CLASSES)))
    if dataset == "mnist":
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)
    if attention:
        model.attention = nn.Sequential(nn.Linear(size, size // 2), nn.Tanh(), nn.Linear(size // 2, 1))
    return model


class Buffer:
    """The examples that a method may see again, held as row numbers of the training set, so never augmented."""

    def __init__(self, size: int) -> None:
        self.size, self.offered = size, 0
        self.rows = np.empty(0, np.int64)

    def offer(self, rows: np.ndarray, rng: Generator) -> dict[int, int]:
        """Reservoir sampling: every example offered so far is equally likely to be held. Returns {slot: place}."""
        arrivals = self.offered + np.arange(len(rows))
        slots = np.where(arrivals < self.size, arrivals, rng.integers(arrivals + 1))
        taken = {slot: place for place, slot in enumerate(slots.tolist()) if slot < self.size}
        self.offered += len(rows)
        if len(self.rows) < self.size:
            self.rows = np.resize(self.rows, min(self.size, self.offered))
        self.rows[list(taken)] = rows[list(taken.values())]
        return taken

    def keep_latest(self, rows: np.ndarray, task: int) -> None:
        """A ring for each task, with an equal share of the slots."""
        share = self.size // TASKS
        earlier, own = np.split(self.rows, [task * share])
        self.rows = np.concatenate([earlier, np.concatenate([own, rows])[-share:]])

    def slots(self, count: int, rng: Generator) -> np.ndarray:
        return rng.choice(len(self.rows), min(count, len(self.rows)), replace=False)

    def sample(self, count: int, rng: Generator) -> np.ndarray:
        return self.rows[self.slots(count, rng)]

    def state_dict(self) -> dict[str, Any]:
        return {"offered": self.offered, "rows": torch.from_numpy(self.rows)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.offered, self.rows = state["offered"], state["rows"].numpy()


class Learner:
    """The state of a class-incremental run. A method is a function of this and of the rows of a batch."""

    def __init__(self, model: meml.Model, train: Images, args: Namespace) -> None:
        self.model, self.args, self.parameters = model, args, list(model.parameters())
        self.weights = nn.utils.parameters_to_vector(self.parameters).detach()
        nn.utils.vector_to_parameters(self.weights, self.parameters)  # from here on the parameters are its views
        self.pixels, self.labels = train.pixels.to(self.weights.device), train.labels
        self.buffer = Buffer(args.buffer or 0)
        self.kept: dict[str, Tensor] = {}  # whatever else a method carries from step to step
        self.task, self.rng = 0, default_rng(args.seed)

    def state_dict(self) -> dict[str, Tensor]:
        return self.kept

    def load_state_dict(self, kept: dict[str, Tensor]) -> None:
        self.kept = {name: tensor.to(self.weights.device) for name, tensor in kept.items()}

    def batch(self, *rows: np.ndarray, augment: bool = True) -> tuple[Tensor, Tensor]:
        """Images in 0..1 and their labels. CIFAR-10 is shifted and mirrored."""
        joined = np.concatenate(rows)
        indices, labels = send(np.stack([joined, self.labels[joined]]), self.weights.device)
        images = self.pixels.index_select(0, indices) / 255
        return shift_and_mirror(images, self.rng) if augment and self.args.dataset == "cifar10" else images, labels

    def replay(self) -> np.ndarray:
        return self.buffer.sample(self.args.replay, self.rng)

    def loss(self, *rows: np.ndarray) -> Tensor:
        images, labels = self.batch(*rows)
        return F.cross_entropy(self.model(images), labels)

    def gradient(self, loss: Tensor, *, differentiable: bool = False) -> Tensor:
        grads = torch.autograd.grad(loss, self.parameters, create_graph=differentiable)
        return torch.cat([grad.reshape(-1) for grad in grads])

    def step(self, gradient: Tensor) -> None:
        """Plain SGD."""
        self.weights.sub_(gradient, alpha=self.args.lr)

    def descend(self, loss: Tensor) -> Tensor:
        self.step(self.gradient(loss))
        return loss

    def at(self, weights: Tensor, images: Tensor) -> Tensor:
        """The logits that the network gives, in evaluation mode, with other weights."""
        pieces = weights.split([parameter.numel() for parameter in self.parameters])
        named = {name: piece.view_as(p) for (name, p), piece in zip(self.model.named_parameters(), pieces, strict=True)}
        training = self.model.training
        logits = torch.func.functional_call(self.model.eval(), named, images)
        self.model.train(training)
        return logits
