"""Attention in plain Triton, for any GPU and every option."""

import triton
import triton.language as tl

from .addressing import (
    NARROW_ROWS,
    PARTIAL_BASE,
    POSITION,
    TOKEN,
    Buffers,
    Cache,
    Pages,
    load_item,
    load_state,
    locate,
    lookup,
    query_heads,
    row_starts,
    segment_start,
    state_pointers,
    store_lse,
    store_state,
    within_dim,
)
from .arithmetic import NO_MAX, Options, State, finish, fold, logits, score_factors, softmax_step
from .records import Item


@triton.jit
def _like(x: tl.tensor, _: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def _widen(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Exact. FP8 goes by way of float16, since Triton 3.6's direct way to bfloat16 does not assemble for sm_89."""
    if x.dtype == dtype:
        return x
    else:
        return x.to(tl.float16).to(dtype)


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> State:
    return State(tl.full([ROWS], NO_MAX, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32))


@triton.jit
def slot_starts(cache: Cache, page: tl.tensor, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    SIZE: tl.constexpr = cache.ptr.dtype.element_ty.primitive_bitwidth // 8
    start = cache.ptr + head.to(tl.int64) * (cache.head_bytes // SIZE)
    return start + (page.to(tl.int64) * (cache.page_bytes // SIZE) + slot.to(tl.int64) * (cache.slot_bytes // SIZE))


@triton.jit
def _attend_tiles(
    state: State,
    queries: tl.tuple,
    caches: tl.tuple,
    opts: Options,
    item: Item,
    first: tl.tensor,
    last: tl.tensor,
    SHAPE: tl.constexpr,
) -> State:
    q, positions, factors = queries
    k_cache, v_cache, pages = caches
    row_max, row_sum, acc = state
    request, shift = locate(pages, item)
    end_slot = tl.minimum(item.keys + shift, pages.slots)
    keys, dims = tl.arange(0, SHAPE.tile), tl.arange(0, SHAPE.width)
    for tile in range(first, last):
        slot = tile * SHAPE.tile + keys + shift
        live = slot < end_slot
        if opts.window is not None or pages.first_slot is not None:
            live &= slot >= tl.maximum(tl.maximum(item.first_key, 0) + shift, 0)
        slot = slot.to(tl.uint32)
        if SHAPE.page is None:
            page = request
        else:
            page = tl.load(pages.table + request.to(tl.int64) * pages.table_stride + slot // SHAPE.page, live, 0)
            page, slot = tl.minimum(page.to(tl.uint32), (pages.pool - 1).to(tl.uint32)), slot % SHAPE.page
        inside = within_dim(live, dims, SHAPE)
        k = tl.load(slot_starts(k_cache, page, slot, item.head)[:, None] + dims[None, :], inside, 0.0)
        scores = tl.dot(q, tl.trans(_widen(k, q.dtype)), input_precision="ieee")
        scores, scale = logits(scores, factors, opts, item, tile, positions, keys, SHAPE.causal, q.dtype == tl.float32)
        weights, rescale, row_max, row_sum = softmax_step(scores, scale, row_max, row_sum, _like)
        v = tl.load(slot_starts(v_cache, page, slot, item.head)[:, None] + dims[None, :], inside, 0.0)
        acc = tl.dot(weights.to(q.dtype), _widen(v, q.dtype), acc * rescale[:, None], input_precision="ieee")
    return State(row_max, row_sum, acc)


@triton.jit
def store_output(
    buffers: Buffers,
    opts: Options,
    total: State,
    tokens: tl.tensor,
    heads: tl.tensor,
    live: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    out, lse = finish(total, opts, heads, SHAPE.group)
    dims = tl.arange(0, SHAPE.width)
    where = row_starts(buffers.out, tokens, heads)[:, None] + dims[None, :]
    tl.store(where, out.to(where.dtype.element_ty), within_dim(live, dims, SHAPE))
    if buffers.lse is not None:
        store_lse(buffers.lse, lse, tokens, heads, live, SHAPE)


@triton.jit
def _attend_rows(
    buffers: Buffers,
    caches: tl.tuple,
    opts: Options,
    item: Item,
    rows: tl.tensor,
    token_count: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    tokens, heads = lookup(buffers.entries, TOKEN, item, rows, SHAPE), query_heads(item, rows, SHAPE)
    live, dims = (rows < item.rows) & (tokens < token_count), tl.arange(0, SHAPE.width)
    q = tl.load(row_starts(buffers.q, tokens, heads)[:, None] + dims[None, :], within_dim(live, dims, SHAPE), 0.0)
    queries = q, lookup(buffers.entries, POSITION, item, rows, SHAPE), score_factors(opts, item.head, heads)
    partial_base = lookup(buffers.entries, PARTIAL_BASE, item, rows, SHAPE)

    total = empty_state(rows.shape[0], SHAPE.width)
    first, segment = item.start, item.segment
    while first < item.end:
        last = tl.minimum(segment_start(segment + 1), item.end)
        stored = state_pointers(buffers.partials, partial_base + segment, heads, dims, live, SHAPE)
        state = empty_state(rows.shape[0], SHAPE.width)
        if (first == item.start) & (item.resumes != 0):
            state = load_state(stored)
        state = _attend_tiles(state, queries, caches, opts, item, first, last, SHAPE)
        if item.folds != 0:
            total = fold(total, state)
            state = total
        if (item.folds == 0) | ((last == item.end) & (item.whole == 0)):
            store_state(stored, state)
        first, segment = last, segment + 1
    if item.whole != 0:
        store_output(buffers, opts, total, tokens, heads, live, SHAPE)


@triton.jit(
    do_not_specialize=["table_stride", "requests", "slots", "pool", "tokens", "ranges_at"],
    do_not_specialize_on_alignment=["table", "first_slot"],
)
def attend(
    buffers: Buffers,
    opts: Options,
    k_cache: Cache,
    v_cache: Cache,
    table: tl.tensor,
    first_slot: tl.tensor,
    table_stride: tl.int32,
    requests: tl.int32,
    slots: tl.int32,
    pool: tl.int32,
    tokens: tl.int32,
    ranges_at: tl.int32,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:
    """Takes the narrow items of a range or the wide ones, as BLOCKS blocks of ROWS rows. Any grid covers them all."""
    PER_RECORD: tl.constexpr = SHAPE.head_group * BLOCKS
    caches = k_cache, v_cache, Pages(table, first_slot, table_stride, requests, slots, pool)
    first, last = tl.load(buffers.ranges + ranges_at), tl.load(buffers.ranges + ranges_at + 1)
    for turn in range(first * PER_RECORD + tl.program_id(0), last * PER_RECORD, tl.num_programs(0)):
        item = load_item(buffers.items, turn // PER_RECORD, True, turn // BLOCKS % SHAPE.head_group)
        first_row = turn % BLOCKS * ROWS
        if (first_row < item.rows) & ((item.rows <= NARROW_ROWS) == NARROW):
            rows = first_row + tl.arange(0, ROWS)
            _attend_rows(buffers, caches, opts, item, rows, tokens, SHAPE)
