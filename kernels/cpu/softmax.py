"""The arithmetic of one row's softmax state: a step over a tile, a fold, and the final division.

Logits are in base 2. A state's `dim` values and its two statistics, the max and the sum, lie in memory as floats.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from .primitives.dtypes import BFLOAT16, FLOAT32, read, round_to_bfloat16, write
from .primitives.functions import LN_2, exp2, log
from .primitives.memory import load_float, load_floats, store
from .primitives.target import HAS_PAIRS
from .primitives.vectors import (
    FLOATS,
    LANES,
    VECTOR_BYTES,
    Vector,
    any_lane,
    first_lane,
    fma,
    inline,
    jit,
    max_of_lanes,
    maximum,
    splat,
    sum_of_lanes,
    where,
)

NO_MAX = float(np.finfo(np.float32).min)  # finite, so a fully masked tile is an exact no-op
SLACK = 8.0  # a row's max lags by up to this many doublings, so that most tiles rescale nothing


class State(NamedTuple):
    """Two addresses."""

    values: int
    stats: int


@inline
def _load_stats(state: State) -> tuple[Vector, Vector]:
    return splat(load_float(state.stats)), splat(load_float(state.stats + 4))


@inline
def _store_stats(state: State, row_max: Vector, row_sum: Vector) -> None:
    store(state.stats, first_lane(row_max))
    store(state.stats + 4, first_lane(row_sum))


@inline
def clear(state: State, dim: int) -> None:
    """For a state in scratch, whose values fill whole vectors."""
    _store_stats(state, splat(NO_MAX), splat(0.0))
    for start in range(0, dim, LANES):
        store(state.values + 4 * start, splat(0.0))


@jit
def copy_state(to: State, source: State, dim: int) -> None:
    row_max, row_sum = _load_stats(source)
    _store_stats(to, row_max, row_sum)
    for start in range(0, dim, LANES):
        write(to.values, start, dim, FLOAT32, read(source.values, start, dim, FLOAT32))


@intrinsic
def _round_to_pairs(_: Any, first: Any, second: Any) -> tuple:
    """32 bfloat16 in one vector."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        if not HAS_PAIRS:
            return values[0]  # never reached
        kind = ir.FunctionType(FLOATS.llvm, [FLOATS.llvm] * 2)
        return builder.asm(kind, "vcvtne2ps2bf16 $1, $2, $0", "=v,v,v", values, side_effect=False)

    return FLOATS(FLOATS, FLOATS), lower


@inline
def softmax_step(state: State, scores: int, keys: int, scale: Vector, dim: int, dtype: int, paired: bool) -> None:
    """Turn a row of scores into weights, in place, as an operand of the product. `keys` is a multiple of 32.

    The weights of bfloat16 queries are rounded to bfloat16, as on a GPU.
    """
    largest = splat(-math.inf)
    for at in range(scores, scores + 4 * keys, 2 * VECTOR_BYTES):
        largest = maximum(maximum(load_floats(at), load_floats(at + VECTOR_BYTES)), largest)
    largest *= scale
    row_max, row_sum = _load_stats(state)
    if any_lane(largest > row_max + SLACK):
        new_max = max_of_lanes(largest)
        if first_lane(row_max) != NO_MAX:  # or there is nothing to rescale
            rescale = exp2(row_max - new_max)
            row_sum *= rescale
            for at in range(state.values, state.values + 4 * dim, VECTOR_BYTES):
                store(at, load_floats(at) * rescale)
        row_max = new_max

    total = splat(0.0)
    for key in range(0, keys, 2 * LANES):
        at = scores + 4 * key
        first = exp2(load_floats(at) * scale - row_max)
        second = exp2(load_floats(at + VECTOR_BYTES) * scale - row_max)
        total += first + second
        if paired:
            store(scores + 2 * key, _round_to_pairs(first, second))
        else:
            store(at, round_to_bfloat16(first) if dtype == BFLOAT16 else first)
            store(at + VECTOR_BYTES, round_to_bfloat16(second) if dtype == BFLOAT16 else second)
    _store_stats(state, row_max, row_sum + sum_of_lanes(total))


@jit
def fold(total: State, state: State, dim: int) -> None:
    """Append one segment's state to `total`, which is in scratch and holds all the segments before it."""
    total_max, total_sum = _load_stats(total)
    state_max, state_sum = _load_stats(state)
    new_max = maximum(total_max, state_max)
    old, new = exp2(total_max - new_max), exp2(state_max - new_max)
    _store_stats(total, new_max, fma(state_sum, new, total_sum * old))
    for start in range(0, dim, LANES):
        at = total.values + 4 * start
        store(at, fma(read(state.values, start, dim, FLOAT32), new, load_floats(at) * old))


@jit
def finish(total: State, dim: int, sink: float, v_scale: float, out: int, dtype: int, lse: int) -> None:
    """Write the output, and the log-sum-exp unless `lse` is 0. A row with no keys gives 0. No sink is one of -inf."""
    row_max, row_sum = _load_stats(total)
    factor = splat(v_scale)
    if sink != -math.inf:
        new_max = maximum(row_max, sink)
        old = exp2(row_max - new_max)
        row_max = new_max
        row_sum = fma(row_sum, old, exp2(splat(sink) - new_max))
        factor *= old
    factor /= where(row_sum == 0.0, 1.0, row_sum)
    for start in range(0, dim, LANES):
        # Adding 0 turns -0 into +0, as a fold with an empty segment would.
        write(out, start, dim, dtype, load_floats(total.values + 4 * start) * factor + 0.0)
    if lse:
        store(lse, first_lane(fma(row_max, LN_2, log(row_sum))))
