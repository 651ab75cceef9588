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
from .strips import add_values, cut, join, load_strips, score


@triton.jit
def _like(x: tl.tensor, _: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> State:
    return State(tl.full([ROWS], NO_MAX, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32))


@triton.jit
def _times(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """In 64 bits. No stride is negative, and saying so spares the instructions that would carry its sign."""
    return index.to(tl.int64) * tl.maximum(stride, 0).to(tl.int64)


@triton.jit
def slot_starts(cache: Cache, page: tl.tensor, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    start = cache.ptr.to(tl.pointer_type(tl.int8)) + _times(head, cache.head_bytes) + _times(slot, cache.slot_bytes)
    return (start + _times(page, cache.page_bytes)).to(cache.ptr.dtype)


@triton.jit
def _tile_slots(
    pages: Pages, opts: Options, item: Item, shift: tl.tensor, tile: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """The slots of a tile's keys among those of their request, and which of them hold no garbage."""
    start, keys = tile * SHAPE.tile + shift, tl.arange(0, SHAPE.tile)
    live = keys < tl.minimum(item.keys + shift, pages.slots) - start
    if opts.window is not None or pages.first_slot is not None:
        live &= keys >= tl.maximum(tl.maximum(item.first_key, 0) + shift, 0) - start
    return (start + keys).to(tl.uint32), live


@triton.jit
def _tile_pages(
    pages: Pages, opts: Options, item: Item, place: tl.tuple, tile: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """The page of each of a tile's keys, or one outside the pool for garbage. A dense cache has a page per request."""
    request, shift = place
    if SHAPE.page is None:
        return request
    else:
        slot, live = _tile_slots(pages, opts, item, shift, tile, SHAPE)
        row = pages.table + request.to(tl.int64) * pages.table_stride
        if pages.first_slot is None and SHAPE.tile % SHAPE.page == 0:  # a thread's columns are constants apart
            where = row + tile * (SHAPE.tile // SHAPE.page) + tl.arange(0, SHAPE.tile) // SHAPE.page
        else:
            where = row + slot // SHAPE.page
        return tl.load(where, live, -1).to(tl.uint32)


@triton.jit
def _attend_tiles(
    state: State,
    queries: tl.tuple,
    caches: tl.tuple,
    opts: Options,
    item: Item,
    first: tl.tensor,
    last: tl.tensor,
    TILING: tl.constexpr,
    SHAPE: tl.constexpr,
) -> State:
    q, positions, factors = queries
    k_cache, v_cache, pages = caches
    row_max, row_sum, acc = state.max, state.sum, cut(state.acc, TILING.strip)
    place, keys = locate(pages, item), tl.arange(0, SHAPE.tile)
    PRECISE: tl.constexpr = q[0].dtype == tl.float32
    # Pages are looked up a tile ahead. Otherwise each load waits for its lookup, and Triton spends a stage on that.
    next_page = _tile_pages(pages, opts, item, place, first, SHAPE)
    for tile in range(first, last):
        page, next_page = next_page, _tile_pages(pages, opts, item, place, tile + 1, SHAPE)
        slot, live = _tile_slots(pages, opts, item, place[1], tile, SHAPE)
        if SHAPE.page is not None:
            slot, live = slot % SHAPE.page, page < pages.pool.to(tl.uint32)
        scores = score(q, load_strips(slot_starts(k_cache, page, slot, item.head), live, TILING.strip, SHAPE))
        scores, scale = logits(
            scores, factors, opts, item, tile, positions, keys, SHAPE.causal, PRECISE, TILING.chained
        )
        weights, rescale, row_max, row_sum = softmax_step(scores, scale, row_max, row_sum, _like)
        v = load_strips(slot_starts(v_cache, page, slot, item.head), live, TILING.strip, SHAPE)
        acc = add_values(acc, rescale, weights.to(q[0].dtype), v)
    return State(row_max, row_sum, join(acc))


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
    TILING: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    tokens, heads = lookup(buffers.entries, TOKEN, item, rows, SHAPE), query_heads(item, rows, SHAPE)
    live, dims = (rows < item.rows) & (tokens < token_count), tl.arange(0, SHAPE.width)
    q = load_strips(row_starts(buffers.q, tokens, heads), live, TILING.strip, SHAPE)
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
        state = _attend_tiles(state, queries, caches, opts, item, first, last, TILING, SHAPE)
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
    TILING: tl.constexpr,
    BLOCKS: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:
    """Takes the narrow items of a range or the wide ones, each as BLOCKS blocks of rows. Any grid covers them all."""
    PER_RECORD: tl.constexpr = SHAPE.head_group * BLOCKS
    caches = k_cache, v_cache, Pages(table, first_slot, table_stride, requests, slots, pool)
    first, last = tl.load(buffers.ranges + ranges_at), tl.load(buffers.ranges + ranges_at + 1)
    for turn in range(first * PER_RECORD + tl.program_id(0), last * PER_RECORD, tl.num_programs(0)):
        item = load_item(buffers.items, turn // PER_RECORD, True, turn // BLOCKS % SHAPE.head_group)
        first_row = turn % BLOCKS * TILING.rows
        if (first_row < item.rows) & ((item.rows <= NARROW_ROWS) == NARROW):
            rows = first_row + tl.arange(0, TILING.rows)
            _attend_rows(buffers, caches, opts, item, rows, tokens, TILING, SHAPE)
