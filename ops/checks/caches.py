"""What reading and writing a KV cache have in common: its checks and its FP8 scales."""

import torch
from torch import Tensor

from .. import backends
from .limits import check_dim
from .tensors import FP8, check_last_axis, check_positive, check_tensor

Scale = Tensor | float | None


def split_scale(scale: Scale) -> tuple[float | None, Tensor | None]:
    """An op's schema has no union, so a scale travels as a float and a tensor, of which one at most is given."""
    return (None, scale) if isinstance(scale, Tensor) else (scale, None)


def check_caches(k_cache: Tensor, v_cache: Tensor, name: str, rows: Tensor) -> None:
    """`rows` is the [tokens, heads, dim] tensor that they must suit."""
    check_dim(name, rows.shape[2])
    check_tensor("k_cache", k_cache, ["pages", "page_size", "kv_heads", rows.shape[2]], [rows.dtype, FP8], rows.device)
    check_tensor("v_cache", v_cache, k_cache.shape, [k_cache.dtype], rows.device)
    check_last_axis("k_cache", k_cache)
    check_last_axis("v_cache", v_cache)
    if k_cache.dtype == FP8 and not backends.has_fp8(rows.device):
        capability = backends.capability(rows.device)
        raise ValueError(f"k_cache is FP8, which needs a GPU of sm_89 or later; {rows.device} is sm_{capability}")


def check_scale(name: str, value: float | None, heads: Tensor | None, cache: Tensor) -> None:
    if (value is not None or heads is not None) and cache.dtype != FP8:
        raise ValueError(f"{name} is for a {FP8} cache, and this one is {cache.dtype}")
    check_positive(name, value)
    if heads is not None:
        check_tensor(name, heads, [cache.shape[2]] if heads.ndim else [], [torch.float32], cache.device)


def check_scale_values(name: str, heads: Tensor | None) -> None:
    """For a tensor on the host."""
    for value in [] if heads is None else heads.flatten().tolist():
        check_positive(name, value)


def scale_per_head(value: float | None, heads: Tensor | None, cache: Tensor) -> Tensor:
    """float32 [kv_heads]."""
    scale = torch.tensor(value or 1.0, dtype=torch.float32, device=cache.device) if heads is None else heads
    return scale.expand(cache.shape[2])
