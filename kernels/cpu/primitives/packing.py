"""Turns rows of a tensor into operands of the block product, where that takes no transposition."""

from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from .compiling import compiled_apart
from .dtypes import BFLOAT16, read, size_of
from .memory import load_halves, load_int64, load_words, prefetch, store
from .product import Matrix
from .vectors import (
    HALVES,
    LANES,
    VECTOR_BYTES,
    WORDS,
    Vector,
    cdiv,
    cut_to_halves,
    inline,
    shuffle,
    to_bits,
)


@inline
def operand_bytes(length: int, paired: bool) -> int:
    """Of `length` elements, padded to whole vectors of pairs."""
    return cdiv(length, 32) * (VECTOR_BYTES if paired else 2 * VECTOR_BYTES)


@inline
def upper_halves(x: Vector) -> Vector:
    """The bfloat16 of floats that need no rounding."""
    return cut_to_halves(to_bits(x) >> 16)


@compiled_apart
def pack_row(to: int, row: int, length: int, dtype: int, paired: bool) -> None:
    """A row of the left operand. It fills `operand_bytes`."""
    as_they_are = length & -32 if paired and dtype == BFLOAT16 else 0
    for at in range(0, 2 * as_they_are, VECTOR_BYTES):
        store(to + at, load_words(row + at))
    for start in range(as_they_are, cdiv(length, 32) * 32, LANES):
        x = read(row, start, length, dtype)
        if paired:
            store(to + 2 * start, upper_halves(x))
        else:
            store(to + 4 * start, x)


@inline
def fetch_row(row: int, size: int) -> None:
    for line in range(row & -VECTOR_BYTES, row + size, VECTOR_BYTES):
        prefetch(line)


@intrinsic
def _interleave(_: Any, even: Any, odd: Any) -> tuple:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        lanes = [lane + side for lane in range(LANES) for side in (0, LANES)]
        return builder.bitcast(shuffle(builder, values[0], values[1], lanes), WORDS.llvm)

    return WORDS(HALVES, HALVES), lower


@compiled_apart
def pack_rows(panel: Matrix, rows: int, ahead: int, pairs: int, length: int, dtype: int, paired: bool) -> None:
    """The listed rows, two for each of `pairs`, run along the inner axis. Each of their elements is a column.

    `rows` and `ahead` are lists of addresses, as in `columns`.
    """
    size, whole = length * size_of(dtype), length & -LANES if paired and dtype == BFLOAT16 else 0
    for pair in range(pairs):
        listed = rows + pair * 16
        even, odd = load_int64(listed), load_int64(listed + 8)
        fetch_row(load_int64(ahead + pair * 16), size)
        fetch_row(load_int64(ahead + pair * 16 + 8), size)
        to = panel.address + pair * (VECTOR_BYTES if paired else 2 * VECTOR_BYTES)
        for start in range(0, whole, LANES):
            store(to, _interleave(load_halves(even + 2 * start), load_halves(odd + 2 * start)))
            to += panel.stride
        for start in range(whole, length, LANES):
            first, second = read(even, start, length, dtype), read(odd, start, length, dtype)
            if paired:
                store(to, (to_bits(first) >> 16) | to_bits(second))
            else:
                store(to, first)
                store(to + VECTOR_BYTES, second)
            to += panel.stride
