"""The layers around attention. A row's bits depend on that row alone, never on how many others share the call.

Each op computes in a wider type and rounds once. That is float32 in the CPU's kernels and in the Triton ones, which
serve the "hopper" and "triton" back ends alike, and float64 on the "torch" back end.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from prefixattn.kernels.attention.records import NARROW_ROWS

from .backends import resolve
from .checks.tensors import FLOATS, check_last_axis, check_tensor, refuse_tangents
from .dispatch import layer_gradients, layer_launches
from .dispatch.library import define_gradient, define_pure_op


def matmul(x: Tensor, weight: Tensor, *, residual: Tensor | None = None, backend: str = "auto") -> Tensor:
    """`x @ weight.T + residual`, for x `[rows, in]`, weight `[out, in]` and residual `[rows, out]`."""
    refuse_tangents(x=x, weight=weight, residual=residual)
    return _matmul(x, weight, residual, backend)


def gated_matmul(x: Tensor, weight: Tensor, *, backend: str = "auto") -> Tensor:
    """`gated_silu(matmul(x, weight))`, byte for byte. On a GPU it is one kernel."""
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):  # the backward pass needs the product
        return gated_silu(matmul(x, weight, backend=backend), backend=backend)
    refuse_tangents(x=x, weight=weight)
    return _gated_matmul(x, weight, backend)


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, backend: str = "auto") -> Tensor:
    """`x / sqrt(mean(x²) + eps) * weight`, for x `[rows, width]` or `[tokens, heads, width]`, and weight `[width]`."""
    refuse_tangents(x=x, weight=weight)
    return _rms_norm(x, weight, eps, backend)


def rope(x: Tensor, cos_sin: Tensor, *, backend: str = "auto") -> Tensor:
    """Turn channels i and i + dim / 2 of x `[tokens, heads, dim]` by each token's i-th angle.

    `cos_sin` is float32 `[tokens, dim]`: the cosines of a token's angles, then their sines.
    """
    refuse_tangents(x=x, cos_sin=cos_sin)
    return _rope(x, cos_sin, backend)


def gated_silu(x: Tensor, *, backend: str = "auto") -> Tensor:
    """`silu(gate) * up`, for x `[rows, 2 * width]` that holds gate and then up."""
    refuse_tangents(x=x)
    return _gated_silu(x, backend)


def log_softmax(x: Tensor, *, index: Tensor | None = None, backend: str = "auto") -> Tensor:
    """float32 log-probabilities, for logits x `[rows, width]`. With `index`, int64 `[rows]`, one from each row."""
    refuse_tangents(x=x)
    return _log_softmax(x, index, backend)


def warm_up_matmul(
    weight: Tensor, max_rows: int, *, with_residual: bool = False, gated: bool = False, backend: str = "auto"
) -> None:
    """Compile each kernel that `matmul`, or `gated_matmul`, can launch on this weight for up to `max_rows` rows."""
    if resolve(backend, weight.device) != "triton":
        return
    (columns, inner), tile_for = weight.shape, layer_launches.tile_chooser(weight)
    heights = reversed(range(1, max_rows + 1, NARROW_ROWS))  # every tile's height is a multiple of that
    for rows in {tile_for(n): n for n in heights}.values():
        x = weight.new_zeros(rows, inner)
        if gated:
            gated_matmul(x, weight, backend=backend)
        else:
            matmul(x, weight, residual=weight.new_zeros(rows, columns) if with_residual else None, backend=backend)


def _check_input(x: Tensor, shape: list[str], halves: bool = False) -> None:
    check_tensor("x", x, shape, FLOATS)
    check_last_axis("x", x)
    if x.shape[-1] == 0 or (halves and x.shape[-1] % 2):
        raise ValueError(f"x must have a last axis of {'even, ' if halves else ''}positive size, got {list(x.shape)}")


def _check_operand(name: str, tensor: Tensor, shape: list[int | str], dtype: torch.dtype, device: torch.device) -> None:
    check_tensor(name, tensor, shape, [dtype], device)
    check_last_axis(name, tensor)


def _layer(schema: str) -> Any:
    """Makes an op of a function that checks the arguments and allocates the output."""
    name = schema.partition("(")[0]

    def define(allocate: Callable[..., Tensor]) -> Any:
        op = define_pure_op(schema, allocate, layer_launches.preparer(name))
        if formula := getattr(layer_gradients, name, None):
            define_gradient(op, lambda inputs, _, grad: formula(*inputs[:-1], grad))
        return op

    return define


@_layer("matmul(Tensor x, Tensor weight, Tensor? residual, str backend) -> Tensor")
def _matmul(x: Tensor, weight: Tensor, residual: Tensor | None) -> Tensor:
    _check_input(x, ["rows", "in"])
    _check_operand("weight", weight, ["out", x.shape[1]], x.dtype, x.device)
    if residual is not None:
        _check_operand("residual", residual, [x.shape[0], weight.shape[0]], x.dtype, x.device)
    return x.new_empty(x.shape[0], weight.shape[0])


@_layer("gated_matmul(Tensor x, Tensor weight, str backend) -> Tensor")
def _gated_matmul(x: Tensor, weight: Tensor) -> Tensor:
    _check_input(x, ["rows", "in"])
    _check_operand("weight", weight, ["2 * out", x.shape[1]], x.dtype, x.device)
    if weight.shape[0] == 0 or weight.shape[0] % 2:
        raise ValueError(f"weight must have an even, positive number of rows, got {weight.shape[0]}")
    return x.new_empty(x.shape[0], weight.shape[0] // 2)


@_layer("rms_norm(Tensor x, Tensor weight, float eps, str backend) -> Tensor")
def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    _check_input(x, ["tokens", "heads", "width"] if x.ndim == 3 else ["rows", "width"])
    _check_operand("weight", weight, [x.shape[-1]], x.dtype, x.device)
    if not eps >= 0:
        raise ValueError(f"eps must be at least 0, got {eps}")
    return x.new_empty(x.shape)


@_layer("rope(Tensor x, Tensor cos_sin, str backend) -> Tensor")
def _rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    _check_input(x, ["tokens", "heads", "dim"], halves=True)
    _check_operand("cos_sin", cos_sin, [x.shape[0], x.shape[2]], torch.float32, x.device)
    return x.new_empty(x.shape)


@_layer("gated_silu(Tensor x, str backend) -> Tensor")
def _gated_silu(x: Tensor) -> Tensor:
    _check_input(x, ["rows", "2 * width"], halves=True)
    return x.new_empty(x.shape[0], x.shape[1] // 2)


@_layer("log_softmax(Tensor x, Tensor? index, str backend) -> Tensor")
def _log_softmax(x: Tensor, index: Tensor | None) -> Tensor:
    _check_input(x, ["rows", "width"])
    if index is not None:
        _check_operand("index", index, [x.shape[0]], torch.int64, x.device)
    return x.new_empty(x.shape if index is None else index.shape, dtype=torch.float32)
