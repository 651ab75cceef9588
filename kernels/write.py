"""Scatters fresh keys and values into their slots."""

import triton
import triton.language as tl

from .attention.addressing import Cache, Rows, row_starts
from .attention.arithmetic import scale_of
from .attention.triton import slot_starts

FP8_MAX = tl.constexpr(448.0)


@triton.jit
def _write(
    source: Rows,
    cache: Cache,
    scale: tl.tensor,
    stride: tl.tensor,
    place: tl.tuple,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, page, slot, heads, live = place
    dims = tl.arange(0, WIDTH)[None, :]
    inside = live[:, None] & (dims < DIM)
    values = tl.load(row_starts(source, token, heads)[:, None] + dims, inside)
    if scale is not None:
        values = tl.div_rn(values.to(tl.float32), scale_of(scale, stride, tl.where(live, heads, 0)[:, None]))
        values = tl.clamp(values, -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
    tl.store(slot_starts(cache, page, slot, heads)[:, None] + dims, values.to(cache.ptr.dtype.element_ty), inside)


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
        place = token, slot // page_size, slot % page_size, heads, heads < HEADS
        _write(k, k_cache, k_scale, k_stride, place, DIM, WIDTH)
        _write(v, v_cache, v_scale, v_stride, place, DIM, WIDTH)
