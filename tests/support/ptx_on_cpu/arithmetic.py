"""Instructions that compute within each lane."""

import functools
from collections.abc import Callable

import numpy as np

from ptx_on_cpu.machine import Warp
from ptx_on_cpu.ptx import DTYPES, Statement, Step, decodes, members

Array = np.ndarray
INTEGER = "([bsu](?:16|32|64))"


def _e4m3_values() -> Array:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    values = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    values[-1] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


VALUES = {  # of each pattern of bits
    "f16": np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32),
    "bf16": (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32),
    "e4m3": _e4m3_values(),
}


def _narrow(x: Array, kind: str) -> Array:
    """The bits of the nearest value, with ties to even. e4m3 saturates."""
    if kind == "f16":
        return x.astype(np.float16).view(np.uint16)
    if kind == "bf16":
        bits = x.view(np.uint32)
        return np.where(x != x, 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16)
    size = np.minimum(np.abs(x), 448)
    step = np.ldexp(1.0, np.maximum(np.frexp(size)[1] - 4, -9))
    return (VALUES[kind][:127].searchsorted(np.rint(size / step) * step) | np.signbit(x) << 7).astype(np.uint8)


def _flush(x: Array) -> Array:
    return x * ~(np.abs(x) < 2.0**-126)


def _lanewise(s: Statement, function: Callable[..., Array], result: str, *sources: str) -> Step:
    write = s.writer(s.operands[0], result)
    reads = [s.reader(token, kind) for token, kind in zip(s.operands[1:], sources, strict=True)]
    match reads:  # spelled out for speed
        case [a]:
            return lambda warp: write(warp, function(a(warp)))
        case [a, b]:
            return lambda warp: write(warp, function(a(warp), b(warp)))
    return lambda warp: write(warp, function(*[read(warp) for read in reads]))


def _alike(s: Statement, function: Callable[..., Array], kind: str) -> Step:
    return _lanewise(s, function, kind, *[kind] * (len(s.operands) - 1))


@decodes(r"mov.([bsuf]\d+|pred)")
def _move(s: Statement, kind: str) -> Step:
    targets, sources = map(members, s.operands)
    part = f"b{8 * DTYPES[kind].itemsize // max(len(targets), len(sources))}"
    if len(sources) > 1:
        write, reads = s.writer(targets[0], kind), [s.reader(token, part) for token in sources]
        return lambda warp: write(warp, np.stack([read(warp) for read in reads], 1).view(DTYPES[kind])[:, 0])
    if len(targets) > 1:
        whole = s.reader(sources[0], kind)
        writes = [(i, s.writer(token, part)) for i, token in enumerate(targets) if token != "_"]

        def unpack(warp: Warp) -> None:
            parts = whole(warp)[:, None].view(DTYPES[part])
            for i, write in writes:
                write(warp, parts[:, i])

        return unpack
    if register := s.scope.get(sources[0]):  # the same array, so that a copy of a wgmma's result arrives with it
        write, index = s.writer(targets[0], kind), register[0]
        return lambda warp: write(warp, warp.registers[index])
    return _alike(s, lambda x: x, kind)


@decodes("cvta.param.u64")
def _generic_address(s: Statement) -> Step:
    return _alike(s, lambda x: x, "u64")


_INTEGER_OPS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mul.hi": lambda a, b: (a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype),
    "mad.lo": lambda a, b, c: a * b + c,
    "div": lambda a, b: np.where(b == 0, ~b, (a - np.fmod(a, b)) // b),
    "rem": lambda a, b: np.where(b == 0, ~b, np.fmod(a, b)),
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "min.relu": lambda a, b: np.maximum(np.minimum(a, b), 0),
    "max.relu": lambda a, b: np.maximum(np.maximum(a, b), 0),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "popc": lambda a: np.unpackbits(a[:, None].view(np.uint8), axis=1).sum(1).astype(a.dtype),
}


@decodes(f"({'|'.join(_INTEGER_OPS)}).([bsu](?:16|32|64)|pred)")
def _integer(s: Statement, name: str, kind: str) -> Step:
    return _alike(s, _INTEGER_OPS[name], kind)


@decodes("(mul|mad).wide.([su])(16|32)")
def _wide_product(s: Statement, name: str, sign: str, bits: str) -> Step:
    kind, wide = sign + bits, f"{sign}{2 * int(bits)}"
    product = functools.partial(np.multiply, dtype=DTYPES[wide])
    if name == "mad":
        return _lanewise(s, lambda a, b, c: product(a, b) + c, wide, kind, kind, wide)
    return _lanewise(s, product, wide, kind, kind)


@decodes(f"(shl|shr).{INTEGER}")
def _shift(s: Statement, name: str, kind: str) -> Step:
    """Like PTX, numpy lets every bit go when the count passes the width."""
    shift = np.left_shift if name == "shl" else np.right_shift
    return _lanewise(s, lambda a, count: shift(a, np.minimum(count, 64).astype(a.dtype)), kind, kind, "u32")


@decodes(f"bfe.{INTEGER}")
def _extract_bits(s: Statement, kind: str) -> Step:
    def extract(a: Array, start: Array, length: Array) -> Array:
        start, length = (start & 255).astype(a.dtype), (length & 255).astype(a.dtype)
        above = 8 * a.itemsize - np.minimum(start + length, 8 * a.itemsize)
        return (a << above >> above + start) * (length > 0)

    return _lanewise(s, extract, kind, kind, "u32", "u32")


@decodes("prmt.b32")
def _permute_bytes(s: Statement) -> Step:
    def permute(a: Array, b: Array, choice: Array) -> Array:
        nibbles = choice[:, None] >> np.arange(0, 16, 4, dtype=np.uint32)
        picked = ((b.astype(np.uint64) << 32 | a)[:, None] >> 8 * (nibbles & 7)).astype(np.int8)
        return np.where(nibbles & 8, picked >> 7, picked).view(np.uint32)[:, 0]

    return _alike(s, permute, "b32")


def _in_float64(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, *others: function(x.astype(np.float64), *others).astype(np.float32)


_FLOAT_OPS: dict[str, Callable[..., Array]] = {  # add, sub and mul with no .rn are absent: ptxas may fuse those
    "add.rn": np.add,
    "sub.rn": np.subtract,
    "mul.rn": np.multiply,
    "fma.rn": _in_float64(lambda a, b, c: a * b + c),
    "div.rn": np.divide,
    "div.full": np.divide,
    "div.approx": np.divide,
    "ex2.approx": _in_float64(np.exp2),
    "rsqrt.approx": _in_float64(lambda x: 1 / np.sqrt(x)),
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
    "min.NaN.xorsign.abs": lambda a, b: np.copysign(np.minimum(abs(a), abs(b)), np.copysign(1, a) * np.copysign(1, b)),
}


@decodes(f"({'|'.join(_FLOAT_OPS)})(.ftz)?.f32")
def _float(s: Statement, name: str, ftz: str | None) -> Step:
    function = _FLOAT_OPS[name]
    if ftz and name == "ex2.approx":  # the commonest, and a tiny input gives 1 anyway
        return _alike(s, lambda x: _flush(function(x)), "f32")
    return _alike(s, (lambda *xs: _flush(function(*map(_flush, xs)))) if ftz else function, "f32")


@decodes("abs.(f16|bf16)")
def _clear_sign(s: Statement, kind: str) -> Step:
    return _alike(s, lambda bits: bits & 0x7FFF, kind)


_COMPARISONS: dict[str, Callable[..., Array]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "nan": lambda a, b: (a != a) | (b != b),
}


@decodes(f"setp.({'|'.join(_COMPARISONS)})(u)?(?:.(and|or))?.([bsu](?:16|32|64)|f32|f16|bf16)")
def _compare(s: Statement, name: str, unordered: str | None, joiner: str | None, kind: str) -> Step:
    def test(a: Array, b: Array) -> Array:
        if kind in VALUES:
            a, b = VALUES[kind].take(a), VALUES[kind].take(b)
        holds = _COMPARISONS[name](a, b)
        return holds | _COMPARISONS["nan"](a, b) if unordered else holds

    if joiner:
        return _lanewise(s, lambda a, b, c: _INTEGER_OPS[joiner](test(a, b), c), "pred", kind, kind, "pred")
    return _lanewise(s, test, "pred", kind, kind)


@decodes(r"selp.([bsuf]\d+)")
def _select(s: Statement, kind: str) -> Step:
    def select(a: Array, b: Array, chosen: Array) -> Array:
        return np.where(chosen, a, b)

    return _lanewise(s, select, kind, kind, kind, "pred")


@decodes(r"cvt.([su]\d+).([su]\d+)")
@decodes(r"cvt.rn.(f32).([su]\d+)")
def _convert_integer(s: Statement, to: str, kind: str) -> Step:
    return _lanewise(s, lambda x: x.astype(DTYPES[to]), to, kind)


@decodes("cvt.r([nzmp])i(.ftz)?.(f32|s32).f32")
def _round(s: Statement, mode: str, ftz: str | None, to: str) -> Step:
    def convert(x: Array) -> Array:
        whole = {"n": np.rint, "z": np.trunc, "m": np.floor, "p": np.ceil}[mode](_flush(x) if ftz else x)
        return whole if to == "f32" else np.nan_to_num(whole.astype(float)).clip(-(2**31), 2**31 - 1).astype(np.int32)

    return _lanewise(s, convert, to, "f32")


@decodes("cvt.(f32).(f16|bf16)")
@decodes("cvt.rn.(f16|bf16).(f32)")
@decodes("cvt(?:.rn)?.(bf16).(f16)")
def _convert_float(s: Statement, to: str, kind: str) -> Step:
    def convert(x: Array) -> Array:
        x = x if kind == "f32" else VALUES[kind].take(x)
        return x if to == "f32" else _narrow(x, to)

    return _lanewise(s, convert, to, kind)


@decodes("cvt.rz.(f16|bf16).f32")
def _truncate(s: Statement, to: str) -> Step:
    def convert(x: Array) -> Array:
        nearest = _narrow(x, to)
        return nearest - (np.abs(VALUES[to][nearest]) > np.abs(x))

    return _lanewise(s, convert, to, "f32")


def _pair(high: Array, low: Array, kind: str) -> Array:
    return _narrow(np.array([low, high]).T.ravel(), kind).view(DTYPES[f"{kind}x2"])


@decodes("cvt.rn.(f16|bf16)x2.f32")
@decodes("cvt.rn.satfinite.(e4m3)x2.f32")
def _convert_to_pair(s: Statement, to: str) -> Step:
    return _lanewise(s, lambda high, low: _pair(high, low, to), f"{to}x2", "f32", "f32")


@decodes("cvt.rn.(f16)x2.(e4m3)x2")
@decodes("cvt.rn.satfinite.(e4m3)x2.(f16)x2")
def _convert_pair(s: Statement, to: str, kind: str) -> Step:
    def convert(x: Array) -> Array:
        high, low = np.divmod(x.astype(np.int64), len(VALUES[kind]))
        return _pair(VALUES[kind][high], VALUES[kind][low], to)

    return _lanewise(s, convert, f"{to}x2", f"{kind}x2")
