"""Reading and writing by address. Addresses and strides are integers, in bytes, and nothing needs to be aligned.

Kernels use no arrays: a tensor may have any strides, and a view of an array would cost an atomic count.
"""

from collections.abc import Iterable, Iterator
from typing import Any, get_type_hints

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .vectors import BYTES, FLOATS, HALVES, VECTOR_BYTES, WORDS

Record = Any  # in annotations: what `record_at` gives
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def pointer(builder: ir.IRBuilder, to: ir.Type, address: ir.Value, *steps: tuple[Any, Any]) -> ir.Value:
    """To the address plus the sum of index times stride, for the pairs in `steps`."""
    for step in steps:
        index, stride = (_INT64(factor) if isinstance(factor, int) else factor for factor in step)
        address = builder.add(address, builder.mul(index, stride))
    return builder.inttoptr(address, to.as_pointer())


def _loader(kind: types.Type) -> Any:
    @intrinsic
    def load(_: Any, address: Any) -> tuple:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
            return builder.load(pointer(builder, context.get_value_type(kind), values[0]), align=1)

        return kind(types.int64), lower

    return load


load_int32 = _loader(types.int32)
load_int64 = _loader(types.int64)
load_float = _loader(types.float32)
load_floats = _loader(FLOATS)
load_words = _loader(WORDS)
load_halves = _loader(HALVES)
load_bytes = _loader(BYTES)


@intrinsic
def int32s_at(_: Any, address: Any) -> tuple:
    """A pointer to index. LLVM vectorizes a loop over one, and not a loop that computes addresses."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return pointer(builder, _INT32, values[0])

    return types.CPointer(types.int32)(types.int64), lower


@intrinsic
def store(_: Any, address: Any, value: Any) -> tuple:
    """A number or a vector, in the type that it has."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        builder.store(values[1], pointer(builder, values[1].type, values[0]), align=1)

    return types.void(types.int64, types.unliteral(value)), lower


@intrinsic
def copy_bytes(_: Any, to: Any, source: Any, count: Any) -> tuple:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        to, source = (pointer(builder, cgutils.int8_t, address) for address in values[:2])
        cgutils.raw_memmove(builder, to, source, values[2], 1)

    return types.void(types.int64, types.int64, types.int64), lower


@intrinsic
def stack_space(_: Any) -> tuple:
    """The address of 64 bytes that last until the calling function returns."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        with builder.goto_entry_block():
            space = builder.alloca(ir.ArrayType(cgutils.int8_t, VECTOR_BYTES))
            space.align = VECTOR_BYTES
        return builder.ptrtoint(space, _INT64)

    return types.int64(), lower


def emit_switch(builder: ir.IRBuilder, value: ir.Value, cases: Iterable[int]) -> Iterator[int]:
    """The body of a loop over this writes the code for each of the cases."""
    done = builder.append_basic_block()
    switch = builder.switch(value, done)
    for case in cases:
        start = builder.append_basic_block()
        switch.add_case(case, start)
        builder.position_at_end(start)
        yield case
        builder.branch(done)
    builder.position_at_end(done)


def emit_prefetch(builder: ir.IRBuilder, place: ir.Value, level: int) -> None:
    """Ask for a line to be in the cache of that level. Any address is safe."""
    read, locality, data = _INT32(0), _INT32(4 - level), _INT32(1)
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(place, cgutils.voidptr_t), read, locality, data])


@intrinsic
def prefetch(_: Any, address: Any) -> tuple:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        emit_prefetch(builder, pointer(builder, _INT64, values[0]), 1)

    return types.void(types.int64), lower


@intrinsic
def take_next(_: Any, counter: Any) -> tuple:
    """Add 1 to an int64 that threads share, and return what it was."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.atomic_rmw("add", pointer(builder, _INT64, values[0]), _INT64(1), "monotonic")

    return types.int64(types.int64), lower


def layout_of(*records: type) -> np.dtype:
    """The fields of some named tuples, end to end. Each is an int64, a float64 or another named tuple."""
    scalars = {int: np.dtype(np.int64), float: np.dtype(np.float64)}
    hints = [pair for record in records for pair in get_type_hints(record).items()]
    return np.dtype([(name, scalars[kind] if kind in scalars else layout_of(kind)) for name, kind in hints])


@intrinsic
def record_at(_: Any, address: Any, layout: Any) -> tuple:
    """`layout` is a numpy dtype with fields, which are then read and written in place."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.inttoptr(values[0], context.get_value_type(layout.dtype))

    return layout.dtype(types.int64, layout), lower
