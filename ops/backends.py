"""Which back ends exist here."""

import importlib.util
import os

import torch

BACKENDS = ("hopper", "triton", "torch")
HAS_TRITON = importlib.util.find_spec("triton") is not None


def capability(device: torch.device) -> int:
    """90 for a Hopper GPU, and for the CPU under Triton's interpreter; 0 where no kernel can run."""
    if device.type == "cuda" and torch.version.cuda:
        properties = torch.cuda.get_device_properties(device)
        return 10 * properties.major + properties.minor
    return 90 if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1" else 0


def why_no_kernels(device: torch.device) -> str | None:
    """What keeps Triton kernels from taking tensors on `device`, if anything does."""
    if not HAS_TRITON:
        return "Triton is not installed"
    if capability(device) < 80:
        return f"it needs tensors on an NVIDIA GPU of sm_80 or later, and these are on {device}"
    return None


def uses_kernels(backend: str, device: torch.device) -> bool:
    """For ops with one Triton kernel, which serves "hopper" and "triton" alike."""
    if backend == "auto":
        return device.type == "cuda" and why_no_kernels(device) is None
    if backend not in BACKENDS:
        raise ValueError(f"backend must be 'auto' or one of {BACKENDS}, got {backend!r}")
    if backend != "torch" and (reason := why_no_kernels(device)):
        raise ValueError(f"backend {backend!r} cannot serve this call: {reason}")
    return backend != "torch"
