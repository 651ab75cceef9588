"""Vectors of floats from and to the dtypes of tensors. Widening is exact, and rounding is to the nearest, ties to even.

A dtype is a number that a kernel gets at run time, so one compilation serves them all.
"""

from typing import Any

import torch
from llvmlite import ir
from numba.extending import intrinsic

from .memory import copy_bytes, load_bytes, load_floats, load_halves, stack_space, store
from .target import HAS_FLOAT16
from .vectors import (
    FLOATS,
    HALVES,
    LANES,
    Vector,
    absolute,
    cut_to_bytes,
    cut_to_halves,
    extend_to_halves,
    extend_to_words,
    from_bits,
    inline,
    jit,
    maximum,
    splat,
    to_bits,
    to_float,
    where,
)

BFLOAT16, FLOAT16, FLOAT32, FP8 = range(4)
DTYPES = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32, torch.float8_e4m3fn: FP8}
FP8_MAX = 448.0


@inline
def size_of(dtype: int) -> int:
    return 4 if dtype == FLOAT32 else 1 if dtype == FP8 else 2


@intrinsic
def _widen_float16_by_instruction(_: Any, halves: Any) -> tuple:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.fpext(builder.bitcast(values[0], ir.VectorType(ir.HalfType(), LANES)), FLOATS.llvm)

    return FLOATS(HALVES), lower


@inline
def _widen_float16_by_arithmetic(halves: Vector) -> Vector:
    bits = extend_to_words(halves)
    size = bits & 0x7FFF
    normal = (size << 13) + ((127 - 15) << 23)
    finite = where(size < 0x400, to_bits(to_float(size) * 2.0**-24), normal)
    return from_bits(where(size < 0x7C00, finite, normal | 0x7F800000) | (bits >> 15 << 31))


_widen_float16 = _widen_float16_by_instruction if HAS_FLOAT16 else _widen_float16_by_arithmetic


@inline
def load(address: int, dtype: int) -> Vector:
    """16 elements."""
    if dtype == BFLOAT16:
        return from_bits(extend_to_words(load_halves(address)) << 16)
    if dtype == FLOAT32:
        return load_floats(address)
    if dtype == FLOAT16:
        return _widen_float16(load_halves(address))
    # FP8's fields, moved to their places in a float16, give 1/256 of its value.
    bits = extend_to_halves(load_bytes(address))
    size = bits & 0x7F
    return _widen_float16(where(size == 0x7F, 0x7E00, (size << 7) | (bits >> 7 << 15))) * 256.0


@inline
def round_to_bfloat16(x: Vector) -> Vector:
    """The result is still a float."""
    bits = to_bits(x)
    return from_bits(where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000, 0x7FC00000))


@inline
def _round_size(x: Vector, mantissa_bits: int, bias: int) -> Vector:
    """The exponent and mantissa of |x| in a smaller format, as words."""
    size, dropped = absolute(x), 23 - mantissa_bits
    bits = to_bits(size) - ((127 - bias) << 23)
    normal = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
    # Adding a number whose last place is the format's smallest step rounds a subnormal.
    smallest_normal = splat(2.0 / (1 << bias))
    anchor = smallest_normal * (1 << dropped)
    return where(size < smallest_normal, to_bits(size + anchor) - to_bits(anchor), normal)


@jit
def _store_float16(address: int, x: Vector) -> None:
    size = _round_size(x, 10, 15)
    bits = where(size < 0x7C00, size, 0x7C00) | (to_bits(x) >> 31 << 15)
    store(address, cut_to_halves(where(x == x, bits, 0x7E00)))


@jit
def _store_fp8(address: int, x: Vector) -> None:
    """Saturates."""
    size = _round_size(0.0 - maximum(-FP8_MAX, 0.0 - absolute(x)), 3, 7)
    store(address, cut_to_bytes(where(x == x, size | (to_bits(x) >> 31 << 7), 0x7F)))


@inline
def _store_rounded(address: int, x: Vector, dtype: int) -> None:
    if dtype == BFLOAT16:
        store(address, cut_to_halves(to_bits(round_to_bfloat16(x)) >> 16))
    elif dtype == FLOAT32:
        store(address, x)
    elif dtype == FLOAT16:
        _store_float16(address, x)
    else:
        _store_fp8(address, x)


@jit
def _read_end(address: int, count: int, dtype: int) -> Vector:
    padded = stack_space()
    store(padded, splat(0.0))
    copy_bytes(padded, address, max(count, 0) * size_of(dtype))
    return load(padded, dtype)


@jit
def _write_end(address: int, x: Vector, count: int, dtype: int) -> None:
    whole = stack_space()
    _store_rounded(whole, x, dtype)
    copy_bytes(address, whole, count * size_of(dtype))


@inline
def read(row: int, start: int, length: int, dtype: int) -> Vector:
    """The 16 elements from `start` on, of a row that has `length`. Lanes past its end are 0."""
    address = row + start * size_of(dtype)
    return load(address, dtype) if start + LANES <= length else _read_end(address, length - start, dtype)


@inline
def write(row: int, start: int, length: int, dtype: int, x: Vector) -> None:
    """The reverse of `read`. Nothing is written past the row's end."""
    address = row + start * size_of(dtype)
    if start + LANES <= length:
        _store_rounded(address, x, dtype)
    else:
        _write_end(address, x, length - start, dtype)
