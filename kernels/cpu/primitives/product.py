"""The block product that serves scores, values and the matmul.

A lane holds one element of the result, whose sum is one chain of fma. The chain takes the inner axis pair by pair,
the odd element of a pair first, as `vdpbf16ps` does. So bits depend on no block shape and no instruction set.

Operands are made of 32-bit words. A word is a float, or where `paired` is true, two neighbouring bfloat16.
The left operand has a row of words for each row of the result. The right one is a panel, made by `columns` or
`packing`. It lies in strips of 16 columns, and a strip has a vector for each word of the inner axis.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compiling import compiled_apart
from .memory import emit_prefetch, emit_switch, pointer
from .target import ACCUMULATORS, HAS_PAIRS
from .vectors import FLOATS, VECTOR_BYTES, broadcast, call_llvm, cdiv

MOST_ROWS = 6  # of a block
WIDTHS = (4, 2, 1)  # of a block, in strips of 16 columns


class Matrix(NamedTuple):
    """`stride` leads to the next row, or in a panel to the next strip."""

    address: int
    stride: int


class Span(NamedTuple):
    start: int
    end: int


class Sums:
    """Writes the code for a block's chains, with a register for each. Rows from `count` on repeat the last one."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        height: int,
        width: int,
        paired: bool,
        left: ir.Value,
        left_stride: ir.Value,
        count: ir.Value,
    ) -> None:
        self._builder, self._paired, self._count = builder, paired, count
        self._sums = [
            [cgutils.alloca_once_value(builder, FLOATS.llvm(None)) for _ in range(width)] for _ in range(height)
        ]
        self._left_rows = [left]
        for row in range(1, height):
            step = builder.select(self._exists(row), left_stride, left.type(0))
            self._left_rows.append(builder.add(self._left_rows[-1], step))

    def extend(self, step: ir.Value, words: list[list[ir.Value]]) -> None:
        """Take in a loop's step. It has some words of the inner axis, each with a vector for every strip."""
        builder = self._builder
        for position in range(len(words)):
            word = position if self._paired else position ^ 1
            for left_row, sums in zip(self._left_rows, self._sums):
                place = pointer(builder, ir.FloatType(), left_row, (step, 4 * len(words)), (word, 4))
                factor = broadcast(builder, builder.load(place, align=1))
                for columns, total in zip(words[word], sums):
                    builder.store(self._multiply_add(factor, columns, builder.load(total)), total)

    def store(self, out: ir.Value, out_stride: ir.Value, add: ir.Value) -> None:
        builder = self._builder
        for row, sums in enumerate(self._sums):
            with builder.if_then(self._exists(row)):
                places = [
                    pointer(builder, FLOATS.llvm, out, (row, out_stride), (at, VECTOR_BYTES)) for at in range(len(sums))
                ]
                with builder.if_then(add):
                    for place, total in zip(places, sums):
                        builder.store(builder.fadd(builder.load(place), builder.load(total)), total)
                for place, total in zip(places, sums):
                    builder.store(builder.load(total), place)

    def _exists(self, row: int) -> ir.Value:
        return self._builder.icmp_signed(">", self._count, self._count.type(row))

    def _multiply_add(self, *operands: ir.Value) -> ir.Value:
        if not self._paired:
            return call_llvm(self._builder, "fma", *operands)
        signature = ir.FunctionType(FLOATS.llvm, [FLOATS.llvm] * 3)
        return self._builder.asm(signature, "vdpbf16ps $1, $2, $0", "=v,v,v,0", operands, side_effect=False)


def _emit_block(builder: ir.IRBuilder, height: int, width: int, paired: bool, operands: list[ir.Value]) -> None:
    out, out_stride, left, left_stride, panel, panel_stride, pairs, add, ahead, pace = operands
    sums, words = Sums(builder, height, width, paired, left, left_stride, pairs.type(height)), 1 if paired else 2
    with cgutils.for_range(builder, pairs) as loop:
        emit_prefetch(builder, pointer(builder, FLOATS.llvm, ahead, (loop.index, pace)), 2)
        emit_prefetch(builder, pointer(builder, FLOATS.llvm, ahead, (loop.index, pace), (1, VECTOR_BYTES)), 2)

        def columns(word: int, strip: int) -> ir.Value:
            steps = (strip, panel_stride), (loop.index, words * VECTOR_BYTES), (word, VECTOR_BYTES)
            return builder.load(pointer(builder, FLOATS.llvm, panel, *steps))

        sums.extend(loop.index, [[columns(word, strip) for strip in range(width)] for word in range(words)])
    sums.store(out, out_stride, add)


@intrinsic
def _block(_: Any, height: Any, width: Any, paired: Any, operands: Any) -> tuple:
    """Jumps to the loop for a block's shape."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        for paired in emit_switch(builder, values[2], range(1 + HAS_PAIRS)):
            for width in emit_switch(builder, values[1], WIDTHS):
                for height in emit_switch(builder, values[0], range(1, min(MOST_ROWS, ACCUMULATORS // width) + 1)):
                    _emit_block(builder, height, width, bool(paired), cgutils.unpack_tuple(builder, values[3]))

    return types.void(types.int64, types.int64, types.int64, operands), lower


@compiled_apart
def multiply(
    out: Matrix, left: Matrix, count: int, add: bool, panel: Matrix, strips: int, pairs: int, paired: bool, ahead: Span
) -> None:
    """`count` rows of `left` times the panel, stored in `out` or added to it. `out` and `panel` are aligned to vectors.

    Meanwhile it asks for the memory of `ahead`, a cache line with each step, or two if the steps are few.
    """
    strip, wanted = 0, ahead.start
    pace = VECTOR_BYTES if count > 3 * MOST_ROWS else 2 * VECTOR_BYTES
    while strip < strips:
        width = WIDTHS[0]
        while width > strips - strip or width * min(count, MOST_ROWS) > ACCUMULATORS:
            width >>= 1
        columns, row = panel.address + strip * panel.stride, 0
        while row < count:
            remaining = count - row
            # Low blocks have too few chains to hide the latency, so the last two are made even.
            height = cdiv(remaining, 2) if MOST_ROWS < remaining < 2 * MOST_ROWS else min(remaining, MOST_ROWS)
            to, source = out.address + row * out.stride + strip * VECTOR_BYTES, left.address + row * left.stride
            fetched = wanted if wanted < ahead.end else columns
            _block(
                height,
                width,
                paired,
                (to, out.stride, source, left.stride, columns, panel.stride, pairs, add, fetched, pace),
            )
            row += height
            wanted += pairs * pace
        strip += width
