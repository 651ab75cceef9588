"""exp2, log and tanh of vectors, from exactly rounded steps alone. The C library's bits differ between platforms."""

import math

from .vectors import Vector, absolute, fma, from_bits, inline, jit, maximum, to_bits, to_float, where

LOG2_E = 1.4426950408889634
LN_2 = 0.6931471805599453

# Adding this rounds to a whole number, and leaves it in the low bits with a float's bias.
_ROUNDER = 1.5 * 2**23 + 127
_BITS_OF_ROOT_HALF = 0x3F3504F3


@inline
def exp2(x: Vector) -> Vector:
    """For x below 127. Good to 2e-7 relative, exactly 1 at 0, and 0 below -126."""
    x = maximum(-127.0, x)
    rounded = x + _ROUNDER
    rest = x - (rounded - _ROUNDER)
    series = fma(1.5353362e-4, rest, 1.3398874e-3)
    series = fma(series, rest, 9.6184374e-3)
    series = fma(series, rest, 5.5503325e-2)
    series = fma(series, rest, 0.24022648)
    series = fma(series, rest, 0.69314720)
    return fma(series, rest, 1.0) * from_bits(to_bits(rounded) << 23)


@jit
def log(x: Vector) -> Vector:
    """The natural logarithm, for x of 0 or more. Good to 2e-7 relative."""
    # x is a power of two times a mantissa between the root of 1/2 and the root of 2.
    shifted = to_bits(x) + (0x3F800000 - _BITS_OF_ROOT_HALF)
    exponent = to_float((shifted >> 23) - 127)
    mantissa = from_bits((shifted & 0x7FFFFF) + _BITS_OF_ROOT_HALF)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = fma(fma(fma(fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3), square, 2.0)
    return where(x == 0.0, -math.inf, where(x < math.inf, fma(exponent, LN_2, series * ratio), x))


@inline
def tanh(x: Vector) -> Vector:
    """Good to 5e-7 relative."""
    decay = exp2(absolute(x) * (-2 * LOG2_E))
    far = from_bits(to_bits((1.0 - decay) / (1.0 + decay)) | (to_bits(x) >> 31 << 31))
    square = x * x  # near 0 that difference cancels
    series = fma(fma(fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
    return where(square < 0.0625, fma(series * square, x, x), far)
