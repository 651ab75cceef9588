"""Argument checks that every op shares. They read shapes only, so they trace under `torch.compile`."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FP8 = torch.float8_e4m3fn


def refuse_tangents(**tensors: Tensor | float | None) -> None:
    """torch would drop them in silence, which makes a derivative of 0."""
    if forward_ad._current_level >= 0:  # `unpack_dual` alone would cost a small call too much
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
                raise NotImplementedError(f"{name} has a tangent, and this op has no forward-mode derivative")


def refuse_gradients(**tensors: Tensor | float | None) -> None:
    if forward_ad._current_level >= 0:
        refuse_tangents(**tensors)
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                raise RuntimeError(
                    f"{name} requires a gradient, and this op has no backward pass: use torch.no_grad() or detach it"
                )


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, got {tensor.device}")


def _has_shape(actual: Sequence[int], shape: Sequence[int | str]) -> bool:
    for wanted, size in zip(shape, actual):
        if not isinstance(wanted, str) and wanted != size:
            return False
    return len(actual) == len(shape)


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | str],
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """An axis of `shape` is the size that it must have, or a name for an axis of any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if not _has_shape(tensor.shape, shape):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if device is not None:
        check_device(name, tensor, device)
    if tensor.requires_grad:
        refuse_gradients(**{name: tensor})


def check_last_axis(name: str, tensor: Tensor) -> None:
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1:
        raise ValueError(f"{name} must be contiguous in its last axis, got strides {tensor.stride()}")


def check_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")


def describe(tensor: Tensor | None) -> tuple | None:
    """All that checks and compilations depend on. Ops key their caches on it, so a model's layers check once."""
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16


def memory_span(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0
