"""Which device the user named, or is using without having said so."""

import sys

import torch

from loaderdiag.device.cuda import Gpu, gpu_at

DeviceLike = str | int | torch.device


def resolve(device: DeviceLike) -> tuple[torch.device, Gpu | None]:
    """Check that `device` exists, and fix its index for good."""
    if isinstance(device, bool) or not isinstance(device, DeviceLike):
        raise TypeError(f"device must be a name such as 'cuda' or a torch.device, not {device!r}")
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        raise ValueError(
            f"device={device!r} is not a device that torch knows. Use 'cpu', 'cuda' or 'cuda:1'."
        ) from None
    if parsed.type == "cuda":
        gpu = gpu_at(_cuda_index(parsed))
        return gpu.device, gpu
    try:
        return torch.empty(0, device=parsed).device, None
    except Exception as error:  # each absent back end has its own exception
        raise ValueError(
            f"device={device!r} is not available on this machine. Use device='cpu'."
        ) from error


def _cuda_index(device: torch.device) -> int:
    if not torch.cuda.is_available():
        raise ValueError(
            f"device='{device}' was asked for, but torch finds no CUDA device. "
            "Use device='cpu', or leave it out."
        )
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= (count := torch.cuda.device_count()):
        raise ValueError(f"device='{device}' does not exist: the last GPU is 'cuda:{count - 1}'.")
    return index


def gpu_in_use() -> Gpu | None:
    """The GPU on which this process holds memory. Never initialises CUDA or opens a context."""
    if not torch.cuda.is_initialized():
        return None
    current = torch.cuda.current_device()
    if torch.cuda.memory_reserved(current):
        return gpu_at(current)
    fullest = max(range(torch.cuda.device_count()), key=torch.cuda.memory_reserved)
    return gpu_at(fullest) if torch.cuda.memory_reserved(fullest) else None


def other_accelerator_in_use() -> str | None:
    """The kind of accelerator in use, if it is one that we cannot time."""
    if torch.xpu.is_initialized():
        return "xpu"
    if torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        return "mps"
    return "xla" if "torch_xla" in sys.modules else None
