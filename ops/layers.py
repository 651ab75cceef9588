"""The layers around attention. A row's bits depend on that row alone, never on how many others share the call.

Each op computes in a wider type and rounds once. That is float32 in the CPU's kernels and in the Triton ones, which
serve the "hopper" and "triton" back ends alike, and float64 on the "torch" back end.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import backends
from .backends import resolve
from .checks.tensors import FLOATS, check_last_axis, check_tensor
from .dispatch.library import define_op
from .dispatch.tilings import fewest_rows

# 8 MB of float64 weights at a time, which stay in the last-level cache. Smaller blocks make threads meet too often.
_WIDENED_ELEMENTS = 1 << 20


def matmul(x: Tensor, weight: Tensor, *, residual: Tensor | None = None, backend: str = "auto") -> Tensor:
    """`x @ weight.T + residual`, for x `[rows, in]`, weight `[out, in]` and residual `[rows, out]`."""
    _check_input(x, ["rows", "in"])
    _check_operand("weight", weight, ["out", x.shape[1]], x.dtype, x.device)
    if residual is not None:
        _check_operand("residual", residual, [x.shape[0], weight.shape[0]], x.dtype, x.device)
    out = x.new_empty(x.shape[0], weight.shape[0])
    _matmul(x, weight, residual, out, backend)
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, backend: str = "auto") -> Tensor:
    """`x / sqrt(mean(x²) + eps) * weight`, for x `[rows, width]` and weight `[width]`."""
    _check_input(x, ["rows", "width"])
    _check_operand("weight", weight, [x.shape[1]], x.dtype, x.device)
    if not eps >= 0:
        raise ValueError(f"eps must be at least 0, got {eps}")
    out = x.new_empty(x.shape)
    _rms_norm(x, weight, eps, out, backend)
    return out


def rope(x: Tensor, cos_sin: Tensor, *, backend: str = "auto") -> Tensor:
    """Turn channels i and i + dim / 2 of x `[tokens, heads, dim]` by each token's i-th angle.

    `cos_sin` is float32 `[tokens, dim]`: the cosines of a token's angles, then their sines.
    """
    _check_input(x, ["tokens", "heads", "dim"], halves=True)
    _check_operand("cos_sin", cos_sin, [x.shape[0], x.shape[2]], torch.float32, x.device)
    out = x.new_empty(x.shape)
    _rope(x, cos_sin, out, backend)
    return out


def gated_silu(x: Tensor, *, backend: str = "auto") -> Tensor:
    """`silu(gate) * up`, for x `[rows, 2 * width]` that holds gate and then up."""
    _check_input(x, ["rows", "2 * width"], halves=True)
    out = x.new_empty(x.shape[0], x.shape[1] // 2)
    _gated_silu(x, out, backend)
    return out


def log_softmax(x: Tensor, *, backend: str = "auto") -> Tensor:
    """float32 log-probabilities, for logits x `[rows, width]`."""
    _check_input(x, ["rows", "width"])
    out = x.new_empty(x.shape, dtype=torch.float32)
    _log_softmax(x, out, backend)
    return out


def warm_up_matmul(weight: Tensor, max_rows: int, *, with_residual: bool = False, backend: str = "auto") -> None:
    """Compile every kernel that `matmul` can launch on this weight, for up to `max_rows` contiguous rows."""
    if resolve(backend, weight.device) != "triton":
        return
    (columns, inner), tile_for = weight.shape, _tile_chooser(weight)
    for rows in {tile_for(n): n for n in range(max_rows, 0, -1)}.values():
        residual = weight.new_zeros(rows, columns) if with_residual else None
        matmul(weight.new_zeros(rows, inner), weight, residual=residual, backend=backend)


def _tile_chooser(weight: Tensor) -> Callable[[int], Any]:
    """The matmul's tile, by the number of rows."""
    from prefixattn.kernels.layers.matmul import choose_tile

    gpu = backends.sm_count(weight.device), fewest_rows(backends.capability(weight.device))
    return lambda rows: choose_tile(rows, len(weight), weight.itemsize, *gpu)


def _check_input(x: Tensor, shape: list[str], halves: bool = False) -> None:
    check_tensor("x", x, shape, FLOATS)
    check_last_axis("x", x)
    if x.shape[-1] == 0 or (halves and x.shape[-1] % 2):
        raise ValueError(f"x must have a last axis of {'even, ' if halves else ''}positive size, got {list(x.shape)}")


def _check_operand(name: str, tensor: Tensor, shape: list[int | str], dtype: torch.dtype, device: torch.device) -> None:
    check_tensor(name, tensor, shape, [dtype], device)
    check_last_axis(name, tensor)


@functools.cache
def _cpu_kernels(name: str) -> Any:
    return importlib.import_module(f"prefixattn.kernels.cpu.{name}")


def _launch_rowwise(backend: str, name: str, x: Tensor, *args: object) -> None:
    if backend == "cpu":
        getattr(_cpu_kernels("rowwise"), name)(x, *args)
        return
    from prefixattn.kernels.layers import rowwise

    with torch.cuda.device_of(x):
        getattr(rowwise, name)(x, *args)


@define_op("matmul(Tensor x, Tensor weight, Tensor? residual, Tensor(a!) out, str backend) -> ()")
def _matmul(x: Tensor, weight: Tensor, residual: Tensor | None, out: Tensor, backend: str) -> None:
    backend = resolve(backend, x.device)
    if backend == "cpu":
        _cpu_kernels("matmul").matmul(x, weight, residual, out)
    elif backend == "triton":
        from prefixattn.kernels.layers.matmul import matmul as launch

        with torch.cuda.device_of(x):
            launch(x, weight, residual, out, _tile_chooser(weight)(len(x)))
    else:
        _matmul_in_float64(x, weight, residual, out)


def _matmul_in_float64(x: Tensor, weight: Tensor, residual: Tensor | None, out: Tensor) -> None:
    # With many rows, narrow blocks would cost more in passes over x than they save.
    step = max(_WIDENED_ELEMENTS // x.shape[1], min(len(x), 512), 1)
    wide_x, buffer = x.double(), torch.empty_like(weight[:step], dtype=torch.float64)
    for start in range(0, len(weight), step):
        block = weight[start : start + step]
        product = wide_x @ buffer[: len(block)].copy_(block).T
        if residual is not None:
            product += residual[:, start : start + step]
        out[:, start : start + step] = product


@define_op("rms_norm(Tensor x, Tensor weight, float eps, Tensor(a!) out, str backend) -> ()")
def _rms_norm(x: Tensor, weight: Tensor, eps: float, out: Tensor, backend: str) -> None:
    if (backend := resolve(backend, x.device)) != "torch":
        _launch_rowwise(backend, "rms_norm", x, weight, eps, out)
    else:
        out.copy_(torch.rms_norm(x.double(), weight.shape, weight.double(), eps))


@define_op("rope(Tensor x, Tensor cos_sin, Tensor(a!) out, str backend) -> ()")
def _rope(x: Tensor, cos_sin: Tensor, out: Tensor, backend: str) -> None:
    if (backend := resolve(backend, x.device)) != "torch":
        _launch_rowwise(backend, "rope", x, cos_sin, out)
    else:
        (real, imaginary), (cos, sin) = x.double().chunk(2, -1), cos_sin.double()[:, None].chunk(2, -1)
        out_real, out_imaginary = out.chunk(2, -1)
        out_real.copy_(real * cos - imaginary * sin)
        out_imaginary.copy_(imaginary * cos + real * sin)


@define_op("gated_silu(Tensor x, Tensor(a!) out, str backend) -> ()")
def _gated_silu(x: Tensor, out: Tensor, backend: str) -> None:
    if (backend := resolve(backend, x.device)) != "torch":
        _launch_rowwise(backend, "gated_silu", x, out)
    else:
        gate, up = x.chunk(2, -1)
        out.copy_(torch.nn.functional.silu(gate.double(), inplace=True).mul_(up))


@define_op("log_softmax(Tensor x, Tensor(a!) out, str backend) -> ()")
def _log_softmax(x: Tensor, out: Tensor, backend: str) -> None:
    if (backend := resolve(backend, x.device)) != "torch":
        _launch_rowwise(backend, "log_softmax", x, out)
    else:
        out.copy_(x.log_softmax(-1, dtype=torch.float64))
