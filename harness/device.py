"""Where and how the arithmetic runs: the device, the precision, and CUDA graphs."""

import os
import platform
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from harness.messages import UserError, first_line

AnyModule = TypeVar("AnyModule", bound=nn.Module)


class Layers(nn.Sequential):
    """Heavy layers, which `Compute.place` may set to run in bf16. Their weights and their output stay in fp32."""

    bf16 = False

    def forward(self, x: Tensor) -> Tensor:
        if not self.bf16:
            return super().forward(x)
        with Compute(x.device, True).autocast():
            return super().forward(x).float()


@dataclass(frozen=True)
class Compute:
    device: torch.device
    bf16: bool

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False)

    def place(self, model: AnyModule) -> AnyModule:
        """Move a model to the device, and give its heavy layers the precision."""
        for module in model.modules():
            if isinstance(module, Layers):
                module.bf16 = self.bf16
        return model.to(self.device)


@contextmanager
def in_fp32(model: nn.Module) -> Iterator[None]:
    lowered = [module for module in model.modules() if isinstance(module, Layers) and module.bf16]
    for module in lowered:
        module.bf16 = False
    yield
    for module in lowered:
        module.bf16 = True


def usable_cores() -> int:
    """On a cluster, those that this job was given."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def native_bf16(device: torch.device) -> bool:
    """Whether the processor has bf16 instructions. Without them PyTorch emulates it, about 18 times slower."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def choose_compute(name: str | None, precision: str) -> Compute:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name.split(":")[0] not in ("cpu", "cuda"):
        raise UserError(f"--device {name}: choose cpu, cuda or cuda:N")
    try:
        device = torch.empty(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"--device {name} is not available: {first_line(error)}") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # so that fp32 means fp32
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and batches of texts all differ
        warnings.filterwarnings("ignore", ".*capturable=True")  # `adam` also takes steps outside of a graph
    torch.set_flush_denormal(True)  # Adam's moments decay into denormals, which some processors are very slow at
    return Compute(device, native_bf16(device) if precision == "auto" else precision == "bf16")


def send(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy a small array, such as a batch's indices, to the device without waiting for it."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def adam(parameters: Iterable[Tensor], lr: float | Tensor) -> torch.optim.Adam:
    """Adam in one kernel, and fit to be part of a CUDA graph."""
    parameters = list(parameters)
    return torch.optim.Adam(parameters, lr, fused=True, capturable=parameters[0].is_cuda)


def graphed(step: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    """On CUDA, replay `step(*tensors)` as one graph for each shape of its inputs. On a CPU, return it as it is.

    `step` must not read a tensor's values on the host, draw random numbers, or keep anything between calls but
    weights and optimiser state: the graphs share their working memory. A new shape first runs normally, which lets
    the optimiser and the libraries allocate; the second time it is recorded. Every call takes exactly one step.
    """
    if device.type != "cuda":
        return step
    stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    seen: set[tuple[torch.Size, ...]] = set()
    graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def replay(*inputs: Tensor) -> Tensor:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in seen:
            seen.add(shapes)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                output = step(*inputs)
            torch.cuda.synchronize()
            return output
        if shapes not in graphs:
            graph, slots = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
            with torch.cuda.graph(graph, pool=pool, stream=stream):
                graphs[shapes] = graph, slots, step(*slots)
        graph, slots, output = graphs[shapes]
        for slot, tensor in zip(slots, inputs, strict=True):
            slot.copy_(tensor)
        graph.replay()
        return output.clone()

    return replay


def describe(compute: Compute) -> dict[str, Any]:
    """The machine and libraries that a result came from."""
    processor = platform.processor() or platform.machine()
    if compute.device.type == "cuda":
        processor = torch.cuda.get_device_name(compute.device)
    elif sys.platform == "linux":
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next((line.split(": ")[-1] for line in lines if line.startswith("model name")), processor)
    return {
        "device": compute.device.type,
        "processor": processor,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "precision": "bf16" if compute.bf16 else "fp32",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }


def peak_megabytes(device: torch.device) -> int | None:
    """The most memory that this process has held: the GPU's on CUDA, else its resident size. None on Windows."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) >> 20
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
