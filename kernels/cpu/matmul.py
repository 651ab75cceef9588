"""x @ weight.T + residual, on the block product. The weights are read in place.

An element is the sum, from the left, of one chain for each block of the inner axis. The blocks are about equal,
and follow from the length of that axis alone.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .primitives.columns import FEW_ROWS, SPARE_BYTES, multiply_columns, pack_columns
from .primitives.dtypes import BFLOAT16, DTYPES, FLOAT32, read, size_of, write
from .primitives.memory import Record, load_floats, store
from .primitives.packing import operand_bytes, pack_row
from .primitives.product import Matrix, Span, multiply
from .primitives.target import HAS_PAIRS
from .primitives.vectors import LANES, VECTOR_BYTES, cdiv, inline
from .runtime.kernel import ALL_THREADS, Kernel
from .runtime.recording import submit, workspace

MOST_DEPTH = 256
PANEL_STRIPS = 4
MOST_TASK_ROWS = 256
FEWEST_TASK_ROWS = 96
THREAD_WORK = 1 << 20  # products that are worth another thread
TASK_WORK = 1 << 27  # and another task for each thread

# In a thread's scratch.
_LIST = 0
_AHEAD = 512
_SPARE = 1 << 10
_PANEL = _SPARE + SPARE_BYTES
_SUMS = 128 << 10
_SUMS_STRIDE = PANEL_STRIPS * VECTOR_BYTES


class Matmul(NamedTuple):
    x: int  # as an operand of the product
    x_stride: int
    weight: int
    weight_stride: int
    residual: int  # or 0
    residual_stride: int
    out: int
    rows: int
    columns: int
    inner: int
    dtype: int
    paired: int
    row_parts: int  # a task is one part of the rows and one of the columns
    column_parts: int
    depth: int


@inline
def _list_rows(to: int, first: int, stride: int, count: int, last: int) -> None:
    """Rows past the address `last` repeat it."""
    for index in range(count):
        store(to + 8 * index, min(first + index * stride, last))


@inline
def _multiply_panel(args: Record, first_row: int, rows: int, column: int, strips: int, scratch: int) -> None:
    """Leaves the sums in scratch. Meanwhile the weights that follow are fetched, in the order of memory."""
    dtype, paired, size, stride = args.dtype, args.paired != 0, size_of(args.dtype), args.weight_stride
    panel = Matrix(scratch + _PANEL, operand_bytes(args.depth, paired) * LANES + VECTOR_BYTES)
    sums, listed, ahead, count = (
        Matrix(scratch + _SUMS, _SUMS_STRIDE),
        scratch + _LIST,
        scratch + _AHEAD,
        strips * LANES,
    )
    first, last = args.weight + column * stride, args.weight + (args.columns - 1) * stride
    for start in range(0, args.inner, args.depth):
        length = min(args.inner - start, args.depth)
        x = Matrix(args.x + first_row * args.x_stride + operand_bytes(start, paired), args.x_stride)
        following = first + count * (stride + start * size)
        _list_rows(listed, first + start * size, stride, count, last + start * size)
        if rows <= FEW_ROWS:
            _list_rows(ahead, following, length * size, count, last)
            multiply_columns(sums, x, rows, start > 0, listed, ahead, strips, length, dtype, paired, scratch + _SPARE)
        else:
            pack_columns(panel, listed, listed, strips, length, dtype, paired, scratch + _SPARE)
            wanted = Span(following, following + count * length * size)
            multiply(sums, x, rows, start > 0, panel, strips, cdiv(length, 2), paired, wanted)


@inline
def _write_panel(args: Record, sums: int, first_row: int, rows: int, column: int, strips: int) -> None:
    dtype, columns = args.dtype, args.columns
    for row in range(rows):
        out = args.out + (first_row + row) * columns * size_of(dtype)
        for strip in range(strips):
            total, start = load_floats(sums + row * _SUMS_STRIDE + strip * VECTOR_BYTES), column + strip * LANES
            if args.residual:
                total += read(args.residual + (first_row + row) * args.residual_stride, start, columns, dtype)
            write(out, start, columns, dtype, total + 0.0)  # a sum that underflows may be either zero


@inline
def _panel_strips(rows: int) -> int:
    return 2 if rows <= FEW_ROWS else PANEL_STRIPS


@inline
def _count_matmul_tasks(args: Record) -> int:
    return args.row_parts * args.column_parts


@inline
def _matmul(args: Record, task: int, scratch: int) -> None:
    row_part, column_part = divmod(task, args.column_parts)
    first_row = args.rows * row_part // args.row_parts
    rows = args.rows * (row_part + 1) // args.row_parts - first_row
    all_strips, step = cdiv(args.columns, LANES), _panel_strips(args.rows)
    panels = cdiv(all_strips, step)
    for panel in range(panels * column_part // args.column_parts, panels * (column_part + 1) // args.column_parts):
        strip = panel * step
        strips = min(all_strips - strip, step)
        _multiply_panel(args, first_row, rows, strip * LANES, strips, scratch)
        _write_panel(args, scratch + _SUMS, first_row, rows, strip * LANES, strips)


_MATMUL = Kernel(_count_matmul_tasks, _matmul, Matmul)


class PackInput(NamedTuple):
    x: int
    x_stride: int
    to: int
    to_stride: int
    rows: int
    inner: int
    dtype: int
    paired: int


@inline
def _count_row_tasks(args: Record) -> int:
    return cdiv(args.rows, 16)


@inline
def _pack_input(args: Record, task: int, scratch: int) -> None:
    for row in range(16 * task, min(16 * task + 16, args.rows)):
        pack_row(args.to + row * args.to_stride, args.x + row * args.x_stride, args.inner, args.dtype, args.paired != 0)


_PACK_INPUT = Kernel(_count_row_tasks, _pack_input, PackInput)


def matmul(x: Tensor, weight: Tensor, residual: Tensor | None, out: Tensor) -> None:
    (rows, inner), columns, dtype, size = x.shape, weight.shape[0], DTYPES[x.dtype], x.itemsize
    paired, launches = HAS_PAIRS and dtype == BFLOAT16, b""
    operand, x_address, x_stride = x, x.data_ptr(), x.stride(0) * size
    # Rows that lie a multiple of 4 KiB apart would all compete for one set of L1.
    if not (paired or dtype == FLOAT32) or inner % 32 or (rows > 4 and x_stride % 2048 == 0):
        stride = operand_bytes(inner, paired) + VECTOR_BYTES
        operand = workspace(rows * stride)
        launches = _PACK_INPUT.launch(
            ALL_THREADS, x_address, x_stride, operand.data_ptr(), stride, rows, inner, dtype, paired
        )
        x_address, x_stride = operand.data_ptr(), stride
    launches += _MATMUL.launch(
        *(ALL_THREADS, x_address, x_stride, weight.data_ptr(), weight.stride(0) * size),
        *((0, 0) if residual is None else (residual.data_ptr(), residual.stride(0) * size)),
        *(out.data_ptr(), rows, columns, inner, dtype, paired),
        *_split(rows, columns, inner, torch.get_num_threads()),
    )
    submit(launches, x, operand, weight, residual, out)


@functools.lru_cache(maxsize=1024)
def _split(rows: int, columns: int, inner: int, threads: int) -> tuple[int, int, int]:
    """Into how many parts the rows and the columns go, and the depth of a block.

    Each thread gets a few tasks, if the work is worth it.
    """
    work = max(rows, 16) * columns * inner  # few rows take as long as the weights do to arrive
    tasks = min(threads * min(cdiv(work, threads * TASK_WORK), 8), cdiv(work, THREAD_WORK))
    panels = cdiv(columns, _panel_strips(rows) * LANES)
    # Each part of the rows packs the weights again, so the columns are split first.
    row_parts = max(cdiv(rows, MOST_TASK_ROWS), min(cdiv(tasks, max(panels, 1)), rows // FEWEST_TASK_ROWS))
    depth = 32 * cdiv(inner, 32 * cdiv(inner, MOST_DEPTH))
    return row_parts, min(cdiv(tasks, max(row_parts, 1)), panels), depth
