"""Where the arithmetic runs: the device, the precision, and the machine that a record names."""

import os
import platform
import shutil
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.messages import UserError, first_line


@dataclass(frozen=True)
class Compute:
    device: torch.device
    bf16: bool

    def autocast(self) -> torch.autocast:
        kind = self.device.type
        return torch.autocast(kind, torch.bfloat16, enabled=self.bf16, cache_enabled=False)


def choose_compute(name: str | None = None, precision: str = "auto") -> Compute:
    name = name or default_device()
    if name.split(":")[0] not in ("cpu", "cuda"):
        raise UserError(f"--device {name}: choose cpu, cuda or cuda:N")
    try:
        # `ones` launches a kernel, and this build may have none for the card.
        device = torch.ones(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"--device {name} is not available: {first_line(error)}") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # so that fp32 means fp32
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every batch of texts
        warnings.filterwarnings("ignore", ".*capturable=True")  # Adam also steps outside graphs
    return Compute(device, native_bf16(device) if precision == "auto" else precision == "bf16")


def default_device() -> str:
    """CUDA if there is a card. One that torch cannot use is an error, not days on the CPU."""
    if torch.cuda.is_available():
        return "cuda"
    if shutil.which("nvidia-smi") and "CUDA_VISIBLE_DEVICES" not in os.environ:
        cards = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, check=False)
        if cards.stdout.startswith(b"GPU "):
            raise UserError(
                f"this machine has a GPU that torch {torch.__version__} cannot use: install the "
                "build for your driver's CUDA version from pytorch.org, or pass --device cpu"
            )
    return "cpu"


def native_bf16(device: torch.device) -> bool:
    """Whether the processor has bf16 instructions. Emulating them is about 18 times slower."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()  # only x86 processors have these keys
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy a small array, such as a batch's indices, to the device without waiting for it."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@torch.no_grad()
def embed(network: nn.Module, pixels: Tensor, device: torch.device | None = None) -> Tensor:
    """A network's output (N, D) for images (N, C, H, W) of bytes, in evaluation mode."""
    device = device or pixels.device
    network.eval()
    batches = pixels.split(1024 if device.type == "cuda" else 64)
    return torch.cat([network(batch.to(device) / 255) for batch in batches])


def usable_cores() -> int:
    """On a cluster, those that this job was given."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def describe(compute: Compute) -> dict[str, Any]:
    """The machine and libraries that a result came from."""
    processor = platform.processor() or platform.machine()
    if compute.device.type == "cuda":
        processor = torch.cuda.get_device_name(compute.device)
    elif sys.platform == "linux":
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        names = (line.split(": ")[-1] for line in lines if line.startswith("model name"))
        processor = next(names, processor)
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
    """The most memory that this process has held: the GPU's on CUDA. None on Windows."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) >> 20
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak >> (20 if sys.platform == "darwin" else 10)
