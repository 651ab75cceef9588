"""The arithmetic that decides a row's bits. Every attention kernel calls these, and nothing else rounds.

Logits are in base 2. Kernels compile with `enable_fp_fusion=False`, so each fma is written out.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from .records import Item

NO_MAX = tl.constexpr(-1.0e30)  # finite, so a fully masked tile is an exact no-op
SLACK = tl.constexpr(8.0)  # a row's max lags by up to this many doublings, so that most rescales are by 1
LEAST_SUM = tl.constexpr(0.0625)
LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))


class Options(NamedTuple):
    """A field that is None switches its option off at compile time."""

    scale: Any  # takes a score to a logit, or with a soft cap to the logit over the cap
    softcap: Any
    large_cap: Any  # the cap again, if it is large enough to magnify the quick tanh's error
    window: Any
    sinks: Any
    slopes: Any
    k_scale: Any  # of an FP8 cache; see `scale_of`
    k_stride: Any
    v_scale: Any
    v_stride: Any


class State(NamedTuple):
    """Online softmax over some keys, per row."""

    max: Any
    sum: Any
    acc: Any


@triton.jit
def scale_of(scale: tl.tensor, stride: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    """`scale` is a float, or with a stride it points to one per KV head."""
    if stride is None:
        return scale
    else:
        return tl.load(scale + kv_head * stride)


@triton.jit
def score_factors(opts: Options, kv_head: tl.tensor, q_heads: tl.tensor) -> tl.tuple:
    """The scale and the rows' slopes that `logits` takes."""
    scale, slopes = opts.scale, 0.0
    if opts.k_scale is not None:
        scale = scale * scale_of(opts.k_scale, opts.k_stride, kv_head)
    if opts.slopes is not None:
        slopes = tl.load(opts.slopes + q_heads) * -LOG2_E
    return scale, slopes


@triton.jit
def _tanh(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """Good to 2e-7 absolute, where the hardware's tanh is off by 5e-4, which a cap of 50 would magnify."""
    result = tl.fma(1.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0), -2.0, 1.0)
    if PRECISE:  # that difference cancels near 0, which float32 would notice
        square = x * x
        series = tl.fma(tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
        result = tl.where(square < 0.0625, tl.fma(series * square, x, x), result)
    return result


@triton.jit
def logits(
    scores: tl.tensor,
    factors: tl.tuple,
    opts: Options,
    item: Item,
    tile: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    CAUSAL: tl.constexpr,
    PRECISE: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> tl.tuple:
    """Cap, bias and mask one tile. Returns values and a scale whose product is the logit. `keys` is 0, 1, 2, ..."""
    scale, slopes = factors
    # In an MMA layout bits 1 and 2 of a key come from the lane. Kept apart, they leave immediates, not 25 registers.
    lane, fixed = (keys & 6)[None, :], (keys & ~6)[None, :]
    first = tile * keys.shape[0]
    if opts.softcap is not None:
        if opts.large_cap is not None:
            scores, scale = _tanh(scores * scale, True), opts.softcap
        else:
            scores, scale = _tanh(scores * scale, PRECISE), opts.softcap
    if opts.slopes is not None:
        distance = ((positions - first)[:, None] - lane).to(tl.float32) - fixed.to(tl.float32)
        scores, scale = tl.fma(scores, scale, tl.abs(distance) * slopes[:, None]), 1.0
    masked = tile >= item.mask_from
    if opts.window is not None:
        masked |= tile < item.mask_until
    unmasked = scores
    if masked:
        newest = (positions - first)[:, None] - lane if CAUSAL else item.keys - 1 - first - lane
        visible = fixed <= newest
        if opts.window is not None:
            visible &= fixed > newest - opts.window
        scores = tl.where(visible, scores, float("-inf"))
    if CHAINED:
        # Plain Triton keeps the scores in registers only if it sees that one dot feeds the next, which a branch hides.
        # This select shows it. It changes no value, and a later pass merges it into the branch.
        scores = tl.where(masked, scores, unmasked)
    return scores, scale


@triton.jit
def _blocks(x: tl.tensor) -> tl.tuple:
    """x as blocks of eight columns, from the left.

    Neighbouring blocks are parted first. Where they lie in different warps, x then crosses shared memory only once.
    """
    if x.shape[1] == 8:
        return (x,)
    else:
        even, odd = tl.split(tl.permute(tl.reshape(x, [x.shape[0], x.shape[1] // 16, 2, 8]), [0, 1, 3, 2]))
        evens = _blocks(tl.reshape(even, [x.shape[0], x.shape[1] // 2]))
        odds = _blocks(tl.reshape(odd, [x.shape[0], x.shape[1] // 2]))
        blocks: tl.tuple = ()
        for i in tl.static_range(x.shape[1] // 16):
            blocks += (evens[i], odds[i])
        return blocks


@triton.jit
def _sum_keys(x: tl.tensor) -> tl.tensor:
    """The order of tl.sum follows the layout. This one is fixed, and costs an MMA layout two shuffles."""
    blocks = _blocks(x)
    total = blocks[0]
    for i in tl.static_range(1, x.shape[1] // 8):
        total += blocks[i]
    pairs = tl.reshape(total, [x.shape[0], 2, 2, 2])
    return tl.sum(tl.sum(tl.sum(pairs, 3), 1), 1)


@triton.jit
def softmax_step(
    scores: tl.tensor, scale: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, like: tl.constexpr
) -> tl.tuple:
    """`like(x, y)` gives x the layout of y, which Gluon wants said after a reshape."""
    tile_max = tl.max(scores, 1) * scale
    new_max = tl.where(tile_max > row_max + SLACK, tile_max, row_max)
    weights = tl.exp2(tl.fma(scores, scale, -new_max[:, None]))
    rescale = tl.exp2(row_max - new_max)
    return weights, rescale, new_max, tl.fma(row_sum, rescale, like(_sum_keys(weights), row_sum))


@triton.jit
def fold(total: State, state: State) -> State:
    """Append one segment's state to the state of all segments before it."""
    new_max = tl.maximum(total.max, state.max)
    old, new = tl.exp2(total.max - new_max), tl.exp2(state.max - new_max)
    return State(
        new_max,
        tl.fma(state.sum, new, total.sum * old),
        tl.fma(state.acc, new[:, None], total.acc * old[:, None]),
    )


@triton.jit
def finish(total: State, opts: Options, q_heads: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """The output and the log-sum-exp. A row with no keys gives 0."""
    row_max, row_sum = total.max, total.sum
    if opts.sinks is not None:
        sinks = tl.load(opts.sinks + q_heads) * LOG2_E
        row_max = tl.maximum(total.max, sinks)
        old = tl.exp2(total.max - row_max)
        row_sum = tl.fma(total.sum, old, tl.exp2(sinks - row_max))
    # A row's largest weight is at least 1, but for the rounding of its max. Where logits are so large that this
    # rounding has made the weights vanish, the row must not come out finite.
    factor = 1.0 / tl.where(row_max == NO_MAX, 1.0, row_sum * (row_sum > LEAST_SUM).to(tl.float32))
    if opts.sinks is not None:
        factor *= old
    if opts.v_scale is not None:
        factor *= scale_of(opts.v_scale, opts.v_stride, q_heads // GROUP)
    # Adding 0 turns -0 into +0, as a fold with an empty segment would.
    return tl.fma(total.acc, factor[:, None], 0.0), (row_max + tl.log2(row_sum)) * LN_2
