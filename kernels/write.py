"""Scatters fresh keys and values into their slots."""

import triton
import triton.language as tl

from .attention.addressing import Cache, Rows, row_starts
from .attention.arithmetic import scale_of
from .attention.triton import slot_starts

FP8_MAX = tl.constexpr(448.0)


@triton.jit
def _load(source: Rows, token: tl.tensor, heads: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(row_starts(source, token, heads)[:, None] + tl.arange(0, WIDTH)[None, :], inside, 0.0).to(tl.float32)


@triton.jit
def _store(values: tl.tensor, cache: Cache, scale: tl.tensor, stride: tl.tensor, place: tl.tuple) -> None:
    page, slot, heads, live, inside = place
    if scale is not None:
        values = tl.div_rn(values, scale_of(scale, stride, tl.where(live, heads, 0)[:, None]))
        values = tl.clamp(values, -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
    where = slot_starts(cache, page, slot, heads)[:, None] + tl.arange(0, values.shape[1])[None, :]
    tl.store(where, values.to(cache.ptr.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["slot_stride", "page_size", "pool"], do_not_specialize_on_alignment=["slot_mapping"])
def write(
    k: Rows,
    k_cache: Cache,
    k_scale: tl.tensor,
    k_stride: tl.tensor,
    v: Rows,
    v_cache: Cache,
    v_scale: tl.tensor,
    v_stride: tl.tensor,
    slot_mapping: tl.tensor,
    slot_stride: tl.int64,
    page_size: tl.int64,
    pool: tl.int64,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program per token and BLOCK heads. A slot outside the pool writes nothing."""
    token, heads = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slot_mapping + token.to(tl.int64) * slot_stride).to(tl.int64)
    if (slot >= 0) & (slot < pool * page_size):
        inside = (heads < HEADS)[:, None] & (tl.arange(0, WIDTH) < DIM)[None, :]
        keys, values = _load(k, token, heads, inside, WIDTH), _load(v, token, heads, inside, WIDTH)
        is_finite = (tl.abs(keys) < float("inf")) & (tl.abs(values) < float("inf"))
        is_sound = (tl.min(is_finite.to(tl.int32), 1) != 0)[:, None]
        place = slot // page_size, slot % page_size, heads, heads < HEADS, inside
        _store(tl.where(is_sound, keys, float("nan")), k_cache, k_scale, k_stride, place)
        _store(tl.where(is_sound, values, 0.0), v_cache, v_scale, v_stride, place)
