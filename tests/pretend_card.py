"""A CUDA card for machines that have none. The CPU does the arithmetic, under a card's rules.

A tensor is on the card if its storage is marked. Such a tensor says that its device is cuda:0, and
may not meet one from the host. While a graph is recorded, no value may pass to or from the host.

torch's own `FakeTensorMode` cannot do this job: without a card it has no backward pass, which
every inner step takes, and it has no values to cluster or to choose by.
"""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import common
from harness.device import Compute

CARD = torch.device("cuda:0")
HOST = torch.device("cpu")
ANSWERS = {"device": CARD, "is_cuda": True, "is_cpu": False}
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
MARKED = {}  # by address. They are kept alive, so that no other storage gets that address
NOT_IN_A_GRAPH = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
}


class CardError(Exception):
    """What a card would refuse. It is no `RuntimeError`, so that the harness does not catch it."""


def storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):  # inside vmap
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def on_card(tensor):
    return storage(tensor)._cdata in MARKED


def tensors_in(values):
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in tensors_in(value)]
    return []


def mark(result):
    for tensor in tensors_in(result):
        MARKED[storage(tensor)._cdata] = storage(tensor)
    return result


class Recording(TorchDispatchMode):
    """Sees each kernel of a graph, also those of its backward pass."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        refused = NOT_IN_A_GRAPH.intersection(func.tags)
        if func is torch.ops.aten.index.Tensor:  # only a mask makes its shape depend on values
            refused = any(index.dtype == torch.bool for index in tensors_in(args[1]))
        if refused:
            raise CardError(f"{func} in a graph")
        return func(*args, **(kwargs or {}))


class PretendCard(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.recording = False
        self.graphs = 0  # recorded so far

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.__name__
        if name == "__get__" and func.__self__.__name__ in ANSWERS and on_card(args[0]):
            return ANSWERS[func.__self__.__name__]
        if name == "_parse_to" and any(map(on_card, tensors_in(args))):  # `module.to(tensor)`
            return CARD, *func(*args, **kwargs)[1:]
        if name == "pin_memory":
            return args[0]
        if name in ("to", "cpu"):
            return self.move(*args, **kwargs) if name == "to" else self.move(args[0], HOST)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda":
            if name in ("tensor", "as_tensor"):
                self.cross(name)
            return mark(func(*args, **kwargs | {"device": HOST}))
        inputs = tensors_in([*args, *kwargs.values()])
        if not any(map(on_card, inputs)):
            return func(*args, **kwargs)
        self.check(name, args, inputs)
        result = func(*args, **kwargs)
        return result if name == "copy_" or kwargs.get("device") else mark(result)

    def move(self, tensor, *args, copy=False, **kwargs):
        """`Tensor.to`."""
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            to_card = on_card(args[0])
        else:
            to_card = device.type == "cuda" if device else on_card(tensor)
        crosses = to_card != on_card(tensor)
        if crosses:
            self.cross("a copy")
        layout = layout or torch.preserve_format
        moved = tensor.to(dtype or tensor.dtype, copy=copy or crosses, memory_format=layout)
        return mark(moved) if to_card else moved

    def check(self, name, args, inputs):
        """Of a call that has a tensor on the card."""
        if name in ("numpy", "__array__"):
            raise CardError("NumPy cannot read the card")
        if name == "tolist":
            self.cross(name)
        from_host = [tensor for tensor in inputs if not on_card(tensor) and tensor.ndim]
        if not from_host:
            return
        self.cross(name)
        is_indexing = name in ("__getitem__", "__setitem__")
        if is_indexing and on_card(args[0]) and all(map(on_card, tensors_in(args[2:]))):
            return  # only the index is the host's
        if name == "__setitem__" and isinstance(args[1], int | slice):
            return  # a plain copy
        if name not in MAY_MIX:
            raise CardError(f"{name} mixes the card and the host")

    def cross(self, name):
        if self.recording:
            raise CardError(f"{name} between the card and the host in a graph")

    @contextmanager
    def record(self, graph, **options):
        """`torch.cuda.graph`. Here the step does its work as it is recorded, and none in replay."""
        self.recording = True
        try:
            with Recording():
                yield
        finally:
            self.recording = False
        self.graphs += 1


def install(monkeypatch):
    """Replace what the harness calls in `torch.cuda`, and return the mode to enter."""
    card = PretendCard()
    MARKED.clear()
    common.pixel_centres.cache_clear()  # it may hold tensors of an earlier card
    for name in ("Stream", "CUDAGraph", "current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, Mock)
    replacements = {
        "graph": card.record,
        "stream": nullcontext,
        "synchronize": lambda: None,
        "set_device": lambda device: None,
        "get_device_name": lambda device: "a pretend card",
        "is_bf16_supported": lambda including_emulation: False,
        "max_memory_allocated": lambda device: 0,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)

    autocast = Compute.autocast
    monkeypatch.setattr(Compute, "autocast", lambda self: autocast(Compute(HOST, self.bf16)))

    group = torch.optim.Optimizer._group_tensors_by_device_and_dtype  # in C++, which sees the CPU

    def group_by_pretended_device(lists, with_indices=False):
        groups = group(lists, with_indices)
        return {(lists[0][0].device, dtype): found for (_, dtype), found in groups.items()}

    monkeypatch.setattr(
        torch.optim.Optimizer,
        "_group_tensors_by_device_and_dtype",
        staticmethod(group_by_pretended_device),
    )
    return card
