"""What makes the scripts' plain code fast, from outside. None of it changes more than rounding."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from harness.convolution import FastConv2d
from harness.device import Compute
from harness.messages import first_line, say


class InBf16(nn.Sequential):
    """Layers that compute in bf16. Their weights and their output stay in fp32."""

    def forward(self, x: Tensor) -> Tensor:
        with Compute(x.device, bf16=True).autocast():
            return super().forward(x).float()


def accelerate[M: nn.Module](model: M, compute: Compute, heavy: Iterable[nn.Module] = ()) -> M:
    """Move a model to the device, and give its convolutions their fastest form there.

    With bf16, each `nn.Sequential` that holds a convolution, or is named as `heavy`, uses it.
    """
    model.to(compute.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if compute.bf16:
        for layers in (*convolutional(model), *heavy):
            layers.__class__ = InBf16
    if compute.device.type == "cpu":
        for layer in filter(FastConv2d.suits, model.modules()):
            layer.__class__ = FastConv2d
    return model


def convolutional(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost sequences of layers that hold a convolution."""
    if type(module) not in (nn.Sequential, InBf16):
        for child in module.children():
            yield from convolutional(child)
    elif any(isinstance(layer, nn.Conv2d) for layer in module.modules()):
        yield module


@contextmanager
def in_fp32(model: nn.Module) -> Iterator[None]:
    lowered: list[nn.Module] = [part for part in model.modules() if isinstance(part, InBf16)]
    for layers in lowered:
        layers.__class__ = nn.Sequential
    yield
    for layers in lowered:
        layers.__class__ = InBf16


def adam(parameters: Iterable[Tensor], lr: float) -> torch.optim.Adam:
    """`torch.optim.Adam` in one kernel, and fit to be part of a CUDA graph."""
    parameters = list(parameters)
    if not parameters[0].is_cuda:
        return torch.optim.Adam(parameters, lr, fused=True)
    changeable = torch.tensor(lr, device=parameters[0].device)  # a graph would keep a plain number
    return torch.optim.Adam(parameters, changeable, fused=True, capturable=True)


def anneal(optimiser: torch.optim.Optimizer, lr: float, done: float) -> None:
    """Keep the learning rate at `lr` until the run is half `done`, then lower it evenly to 0."""
    lr *= min(1, 2 * (1 - done))
    for group in optimiser.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(lr)
        else:
            group["lr"] = lr


def graphed(step: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """On CUDA, replay `step` as a graph for each shape. It takes tensors, or one named tuple.

    `step` must not read a tensor's values on the host, draw random numbers, or keep anything
    between calls but weights and optimiser state: the graphs share their working memory.
    """
    graphs: Graphed | None = None

    def call(*inputs: Any) -> Tensor:
        nonlocal graphs
        packed = isinstance(inputs[0], tuple)
        tensors = inputs[0] if packed else inputs
        if not tensors[0].is_cuda:
            return step(*inputs)
        if graphs is None:
            pack = type(inputs[0])
            graphs = Graphed((lambda *slots: step(pack(*slots))) if packed else step)
        return graphs(*tensors)

    return call


class Graphed:
    """A new shape first runs normally, so that the libraries allocate. Then it is recorded."""

    def __init__(self, step: Callable[..., Tensor]) -> None:
        self.step = step
        self.stream = torch.cuda.Stream()
        self.pool = torch.cuda.graph_pool_handle()
        self.seen: set[tuple[torch.Size, ...]] = set()
        self.graphs: dict[tuple, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}
        self.failed = False

    def __call__(self, *inputs: Tensor) -> Tensor:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self.seen:
            self.seen.add(shapes)
            return self.warm_up(inputs)
        if shapes not in self.graphs and not self.failed:
            self.record(shapes, inputs)
        if self.failed:
            return self.step(*inputs)
        graph, slots, output = self.graphs[shapes]
        for slot, tensor in zip(slots, inputs, strict=True):
            slot.copy_(tensor)
        graph.replay()
        return output.clone()

    def warm_up(self, inputs: tuple[Tensor, ...]) -> Tensor:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            output = self.step(*inputs)
        torch.cuda.synchronize()
        return output

    def record(self, shapes: tuple[torch.Size, ...], inputs: tuple[Tensor, ...]) -> None:
        graph = torch.cuda.CUDAGraph()
        slots = [tensor.clone() for tensor in inputs]
        try:
            with torch.cuda.graph(graph, pool=self.pool, stream=self.stream):
                self.graphs[shapes] = graph, slots, self.step(*slots)
        except RuntimeError as error:
            self.failed = True
            say(f"Going on without CUDA graphs, which is slower: {first_line(error)}")
