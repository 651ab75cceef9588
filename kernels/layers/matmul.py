"""A matmul whose rows keep their bits whatever the row count.

One program owns an output tile and walks the whole inner axis, so no sum is split. Every tile shape runs the same chain
of dots of one depth, so the choice of shape changes speed only.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from prefixattn.counts import cdiv

from ..launch import Launch, Launcher
from .rowwise import silu_times
from .tiles import FLOAT32_TILE, TILES, Tile

GROUP = tl.constexpr(8)  # row tiles that run side by side, so that a column of weights is read from L2 by all but one


@functools.lru_cache(maxsize=4096)
def choose_tile(rows: int, columns: int, element_size: int, sms: int, tiles: tuple[Tile, ...] = TILES) -> Tile:
    """The tile that leaves the busiest SM the least to load."""

    def loads(tile: Tile) -> int:
        return cdiv(_count_programs(tile, rows, columns), sms) * (tile.rows + tile.columns)

    return FLOAT32_TILE if element_size == 4 else min(tiles, key=loads)


def _count_programs(tile: Tile, rows: int, columns: int) -> int:
    return cdiv(rows, tile.rows) * cdiv(columns, tile.columns)


@triton.jit(do_not_specialize=["rows"])
def _matmul_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inner: tl.tensor,
    out_columns: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    residual_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DOTS: tl.constexpr,
    RAGGED: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """If GATED, columns take turns between the weight's halves, which puts a gate and its value in one thread."""
    per_group = GROUP * tl.cdiv(columns, COLUMNS)
    first, within = tl.program_id(0) // per_group * GROUP, tl.program_id(0) % per_group
    height = tl.minimum(tl.cdiv(rows, ROWS) - first, GROUP)
    row = ((first + within % height) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (within // height * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    along = tl.arange(0, DEPTH)
    x += row.to(tl.int64) * x_stride + along[None, :]
    # Columns past the end repeat the last one, and are never stored. A mask would make the largest tile spill.
    weight_row = tl.minimum(column, columns - 1)
    if GATED:
        weight_row = weight_row // 2 + weight_row % 2 * (columns // 2)
    weight += weight_row.to(tl.int64) * weight_stride + along[:, None]

    tl.assume(inner > 0)  # a path around the loop makes ptxas serialize the largest tile's wgmma
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(0, inner, DEPTH * DOTS):
        for dot in tl.static_range(DOTS):
            start = step + dot * DEPTH
            if RAGGED:
                left = tl.load(x + start, (row < rows) & (along[None, :] < inner - start), other=0.0)
                right = tl.load(weight + start, along[:, None] < inner - start, other=0.0)
            else:
                left = tl.load(x + start, row < rows, other=0.0)
                right = tl.load(weight + start)
            total = tl.dot(left, right, total, input_precision="ieee")

    if residual is not None:
        inside = (row < rows) & (column < columns)
        total += tl.load(residual + row.to(tl.int64) * residual_stride + column, inside).to(tl.float32)
    result = total.to(out.dtype.element_ty)
    if GATED:
        gate, up = tl.split(tl.reshape(result, [ROWS, COLUMNS // 2, 2]))
        result = silu_times(gate, up)
    out_column = (within // height * result.shape[1] + tl.arange(0, result.shape[1]))[None, :]
    tl.store(out + row.to(tl.int64) * out_columns + out_column, result, (row < rows) & (out_column < out_columns))


def matmul(x: Tensor, weight: Tensor, residual: Tensor | None, out: Tensor, tile: Tile, arch: str | None) -> Launch:
    """A launch for tensors of these layouts. It is gated if `out` has half as many columns as the product.

    `arch` holds Triton to an older architecture's instructions.
    """
    (rows, inner), columns = x.shape, weight.shape[0]
    launcher = Launcher(
        _matmul_kernel,
        *(rows, columns, inner, out.shape[1]),
        *(x.stride(0), weight.stride(0), 0 if residual is None else residual.stride(0)),
        *(tile.rows, tile.columns, tile.depth, tile.dots),
        inner % (tile.depth * tile.dots) != 0,
        out.shape[1] != columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
        arch=arch,
    )
    return functools.partial(launcher, _count_programs(tile, rows, columns), 1)
