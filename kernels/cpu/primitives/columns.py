"""Rows of keys or weights as the columns of a product's right operand, which takes a transposition.

The rows come as a list of int64 addresses, so they may lie on any pages. Each call also takes a second list, `ahead`,
of as many rows that are needed soon, and asks for those meanwhile.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compiling import compiled_apart
from .dtypes import BFLOAT16, FLOAT32, size_of
from .memory import emit_prefetch, emit_switch, load_int64, pointer, store
from .packing import fetch_row, operand_bytes, pack_row
from .product import Matrix, Sums
from .target import ACCUMULATORS, HAS_PAIRS
from .vectors import FLOATS, LANES, VECTOR_BYTES, WORDS, inline, shuffle

# Up to this many rows multiply the columns while they are in registers, and need no panel.
FEW_ROWS = 8 if ACCUMULATORS > 16 else 2
# Heights and widths in strips. A low block takes two strips, or it would wait for its few chains.
_SHAPES = [(1, 2), (2, 2), (4, 2), (8, 1)] if FEW_ROWS == 8 else [(1, 1), (2, 1)]
_MOST_WIDE_ROWS = max(height * (width - 1) for height, width in _SHAPES)

# What the listed words are, and what the product takes.
_FLOATS, _PAIRS, _PAIRS_TO_FLOATS = range(3)
_FORMS = _FLOATS, _PAIRS if HAS_PAIRS else _PAIRS_TO_FLOATS
SPARE_BYTES = 40 << 10  # for two strips of rows that are converted, of up to 256 floats each


def _transpose(builder: ir.IRBuilder, rows: list[ir.Value]) -> list[ir.Value]:
    """Two squares of 8 x 8 words, side by side. Each shuffle is one instruction for a register, on x86 and on Arm."""
    rounds = [
        (1, [at + lane for at in (0, 4, 8, 12) for lane in (0, 16, 1, 17)], 2),
        (2, [at + lane for at in (0, 4, 8, 12) for lane in (0, 1, 16, 17)], 2),
        (4, [at + lane for at in (0, 16, 8, 24) for lane in range(4)], 4),
    ]
    for apart, lanes, shift in rounds:
        for low in (row for row in range(8) if not row & apart):
            pair = rows[low], rows[low + apart]
            rows[low] = shuffle(builder, *pair, lanes)
            rows[low + apart] = shuffle(builder, *pair, [lane + shift for lane in lanes])
    return [rows[index] for index in (0, 2, 1, 3, 4, 6, 5, 7)]


def _chunk_columns(builder: ir.IRBuilder, rows: ir.Value, ahead: ir.Value, chunk: ir.Value, form: int) -> Iterator:
    """The operand's vectors for a chunk, which is 64 bytes of 16 rows. It asks for the same chunk of `ahead`."""

    def place(addresses: ir.Value, row: int) -> ir.Value:
        start = builder.load(pointer(builder, addresses.type, addresses, (row, 8)))
        return pointer(builder, WORDS.llvm, start, (chunk, VECTOR_BYTES))

    for row in range(LANES):
        emit_prefetch(builder, place(ahead, row), 1)
    words = [builder.load(place(rows, row), align=1) for row in range(LANES)]
    halves = [[at + lane for at in (first, first + LANES) for lane in range(8)] for first in (0, 8)]
    squares = [[shuffle(builder, words[row], words[row + 8], lanes) for row in range(8)] for lanes in halves]
    for vector in _transpose(builder, squares[0]) + _transpose(builder, squares[1]):
        if form == _PAIRS_TO_FLOATS:
            yield builder.bitcast(builder.shl(vector, WORDS.llvm([16] * LANES)), FLOATS.llvm)
            yield builder.bitcast(builder.and_(vector, WORDS.llvm([-1 << 16] * LANES)), FLOATS.llvm)
        else:
            yield builder.bitcast(vector, FLOATS.llvm)


@intrinsic
def _pack_strip(_: Any, form: Any, operands: Any) -> tuple:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        rows, ahead, chunks, to = cgutils.unpack_tuple(builder, values[1])
        for form in emit_switch(builder, values[0], _FORMS):
            with cgutils.for_range(builder, chunks) as loop:
                vectors = list(_chunk_columns(builder, rows, ahead, loop.index, form))
                for index, vector in enumerate(vectors):
                    steps = (loop.index, len(vectors) * VECTOR_BYTES), (index, VECTOR_BYTES)
                    builder.store(vector, pointer(builder, FLOATS.llvm, to, *steps))

    return types.void(types.int64, operands), lower


@intrinsic
def _multiply_strips(_: Any, form: Any, count: Any, operands: Any) -> tuple:
    """For `count` rows of the left operand. They take the next height up, where the spare rows repeat the last."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        form, count = values[:2]
        *lists, chunks, out, out_stride, left, left_stride, add = cgutils.unpack_tuple(builder, values[2])
        shape = count.type(0)
        for height, _ in _SHAPES:
            shape = builder.add(shape, builder.zext(builder.icmp_signed(">", count, count.type(height)), count.type))
        for chosen_form in emit_switch(builder, form, _FORMS):
            for index in emit_switch(builder, shape, range(len(_SHAPES))):
                height, width = _SHAPES[index]
                strips = [lists[:2], lists[2:]][:width]
                sums = [Sums(builder, height, 1, chosen_form == _PAIRS, left, left_stride, count) for _ in strips]
                with cgutils.for_range(builder, chunks) as loop:
                    for (rows, ahead), own in zip(strips, sums):
                        vectors = _chunk_columns(builder, rows, ahead, loop.index, chosen_form)
                        own.extend(loop.index, [[vector] for vector in vectors])
                for strip, own in enumerate(sums):
                    own.store(builder.add(out, out.type(strip * VECTOR_BYTES)), out_stride, add)

    return types.void(types.int64, types.int64, operands), lower


@inline
def _readable_strip(rows: int, ahead: int, length: int, dtype: int, paired: bool, spare: int) -> tuple:
    """The form of 16 rows, their two lists and their chunks. Rows that cannot be read in place are converted first."""
    size = length * size_of(dtype)
    if dtype in (BFLOAT16, FLOAT32) and size % VECTOR_BYTES == 0:
        form = _FLOATS if dtype == FLOAT32 else _PAIRS if paired else _PAIRS_TO_FLOATS
        return form, (rows, ahead, size // VECTOR_BYTES)
    padded = operand_bytes(length, paired)
    for row in range(LANES):
        fetch_row(load_int64(ahead + 8 * row), size)
        converted = spare + 8 * LANES + row * padded
        pack_row(converted, load_int64(rows + 8 * row), length, dtype, paired)
        store(spare + 8 * row, converted)
    return _PAIRS if paired else _FLOATS, (spare, spare, padded // VECTOR_BYTES)


@compiled_apart
def pack_columns(
    panel: Matrix, rows: int, ahead: int, strips: int, length: int, dtype: int, paired: bool, spare: int
) -> None:
    """Each row of `length` elements becomes a column of the panel. `spare` has SPARE_BYTES."""
    for strip in range(strips):
        at = 8 * LANES * strip
        form, source = _readable_strip(rows + at, ahead + at, length, dtype, paired, spare)
        _pack_strip(form, (*source, panel.address + strip * panel.stride))


@compiled_apart
def multiply_columns(
    out: Matrix,
    left: Matrix,
    count: int,
    add: bool,
    rows: int,
    ahead: int,
    strips: int,
    length: int,
    dtype: int,
    paired: bool,
    spare: int,
) -> None:
    """The result of `pack_columns` and `multiply`, for a `count` of up to FEW_ROWS rows on the left.

    `out` must have room for an even number of strips.
    """
    width = 2 if count <= _MOST_WIDE_ROWS else 1
    for strip in range(0, strips, width):
        at = 8 * LANES * strip
        form, first = _readable_strip(rows + at, ahead + at, length, dtype, paired, spare)
        second = first
        if width == 2 and strip + 1 < strips:
            at += 8 * LANES
            _, second = _readable_strip(rows + at, ahead + at, length, dtype, paired, spare + SPARE_BYTES // 2)
        to = out.address + strip * VECTOR_BYTES
        _multiply_strips(form, count, (first[0], first[1], *second, to, out.stride, left.address, left.stride, add))
