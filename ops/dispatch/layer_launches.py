"""Finds each back end's code for a layer. That code takes the op's arguments and its output, in that order."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import backends
from . import torch_layers
from .tilings import compile_as, matmul_tiles

Fill = Callable[..., None]


def preparer(name: str) -> Callable[..., Fill]:
    """What `define_pure_op` takes for the layer of that name."""

    def prepare(backend: str, x: Tensor, *others: Any) -> Fill:
        backend = backends.resolve(backend, x.device)
        fill = _on_triton(name, x, *others) if backend == "triton" else on_host(name, backend)
        if name == "log_softmax" and others[0] is not None and (x.is_cpu or backend == "torch"):
            return functools.partial(_with_checked_index, fill)
        return fill

    return prepare


def tile_chooser(weight: Tensor) -> Callable[[int], Any]:
    """The Triton matmul's tile, by the number of rows."""
    from prefixattn.kernels.layers.matmul import choose_tile

    gpu = backends.sm_count(weight.device) or 1, matmul_tiles(backends.capability(weight.device))
    return lambda rows: choose_tile(rows, len(weight), weight.itemsize, *gpu)


def _on_triton(name: str, x: Tensor, *others: Any) -> Fill:
    from prefixattn.kernels.layers import matmul, rowwise

    from .kernel_args import on_device

    if name == "gated_matmul":
        weight, out = others
        fill = _on_triton("matmul", x, weight, None, out)
        return lambda x, weight, out: fill(x, weight, None, out)
    if name == "matmul":
        weight, residual, out = others
        tile, arch = tile_chooser(weight)(len(x)), compile_as(backends.capability(x.device))
        launch = matmul.matmul(x, weight, residual, out, tile, arch)
    else:
        launch = getattr(rowwise, name)(x, *others)
    return on_device(x.device, launch)


def on_host(name: str, backend: str) -> Fill:
    """For "cpu" and "torch", whose code needs no preparing."""
    if name == "gated_matmul":
        return functools.partial(_multiply_then_gate, on_host("matmul", backend), on_host("gated_silu", backend))
    if backend == "torch":
        return getattr(torch_layers, name)
    from prefixattn.kernels.cpu import matmul, rowwise

    return getattr(matmul if name == "matmul" else rowwise, name)


def _multiply_then_gate(multiply: Fill, gate: Fill, x: Tensor, weight: Tensor, out: Tensor) -> None:
    product = x.new_empty(x.shape[0], weight.shape[0])
    multiply(x, weight, None, product)
    gate(product, out)


def _with_checked_index(fill: Fill, x: Tensor, index: Tensor, out: Tensor) -> None:
    for column in index.tolist():
        if not 0 <= column < x.shape[1]:
            raise ValueError(f"index holds {column}, and a row of x has {x.shape[1]} columns")
    fill(x, index, out)
