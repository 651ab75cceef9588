"""What the attention kernels are given. An address is 0 for a tensor that is absent, and strides are in bytes."""

from typing import NamedTuple


class Tensors(NamedTuple):
    """Their addresses, which change from layer to layer."""

    q: int
    k_cache: int
    v_cache: int
    out: int
    lse: int
    sinks: int
    slopes: int
    k_scales: int
    v_scales: int
    table: int
    first_slot: int
    partials: int


class Settings(NamedTuple):
    tokens: int
    kv_heads: int
    group: int
    dim: int
    tile: int
    page_size: int
    dtype: int
    cache_dtype: int
    paired: int
    q_token_stride: int
    q_head_stride: int
    out_token_stride: int
    out_head_stride: int
    k_page_stride: int
    k_slot_stride: int
    k_head_stride: int
    v_page_stride: int
    v_slot_stride: int
    v_head_stride: int
    table_stride: int
    k_scales_stride: int
    v_scales_stride: int
    k_scale: float  # where there is no tensor of them
    v_scale: float
    scale: float  # takes a score to a logit, or with a soft cap to the logit over the cap
    softcap: float  # or 0
    causal: int
    window: int  # one that hides nothing, if there is none
    partial_bytes: int


class Work(NamedTuple):
    """Where a plan's records lie."""

    entries: int
    items: int
    ranges: int  # three int32: the first of a pass's wide items, the first of its narrow ones, and their end
    merges: int
    head_group: int
    threads: int
