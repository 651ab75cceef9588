"""Attention on the host planner's work items, and the merge of their partial states.

A task is an item for one KV head. A narrow item is bound by memory, so its task takes several heads, tile by tile,
which uses more of each page while the page is at hand.
"""

import math

import numpy as np

from ..attention import records
from ..attention.records import ITEM_ROWS, NARROW_ROWS, Entry, Item, Merge
from .attention_args import Settings, Tensors, Work
from .primitives.columns import FEW_ROWS, SPARE_BYTES, multiply_columns, pack_columns
from .primitives.dtypes import size_of
from .primitives.functions import LOG2_E, tanh
from .primitives.memory import Record, load_float, load_floats, load_int32, record_at, store
from .primitives.packing import operand_bytes, pack_row, pack_rows
from .primitives.product import Matrix, Span, multiply
from .primitives.vectors import (
    LANES,
    VECTOR_BYTES,
    Vector,
    absolute,
    cdiv,
    fma,
    inline,
    jit,
    lane_numbers,
    splat,
    where,
)
from .runtime.kernel import Kernel
from .softmax import State, clear, copy_state, finish, fold, softmax_step

_ITEM, _ENTRY, _MERGE = (np.dtype([(name, np.int32) for name in record._fields]) for record in (Item, Entry, Merge))
_ITEM_BYTES, _ENTRY_BYTES, _MERGE_BYTES = _ITEM.itemsize, _ENTRY.itemsize, _MERGE.itemsize
_segment_start = inline(records.segment_start)

AHEAD = 32  # keys or values that are asked for before their turn
DIAGONAL_ROWS = 24  # taken at a time where rows see different numbers of a tile's keys

# In a thread's scratch. A row of floats takes at most 1 KiB, and a vector more so that rows use all sets of L1.
_ROWS_BYTES = ITEM_ROWS * (1024 + VECTOR_BYTES)
_ZEROS = 0  # stands for a key or value that no row sees
_LIST = 1 << 10  # of a tile's keys, its values, and the next keys
_POSITIONS = 4 << 10
_STATS = 5 << 10
_TOTAL_STATS = 6 << 10
_SPARE = 8 << 10
_QUERIES = _SPARE + SPARE_BYTES
_SCORES = _QUERIES + _ROWS_BYTES
_VALUES = _SCORES + _ROWS_BYTES
_TOTAL_VALUES = _VALUES + _ROWS_BYTES
_K_PANEL = _TOTAL_VALUES + _ROWS_BYTES
_V_PANEL = _K_PANEL + _ROWS_BYTES


@inline
def _row_stride(length: int, paired: bool) -> int:
    return operand_bytes(length, paired) + VECTOR_BYTES


@inline
def _running(args: Record, scratch: int, row: int) -> State:
    """The state of the segment that is being read."""
    return State(scratch + _VALUES + row * _row_stride(args.dim, False), scratch + _STATS + 8 * row)


@inline
def _total(args: Record, scratch: int, row: int) -> State:
    """The state of the segments before it."""
    return State(scratch + _TOTAL_VALUES + row * _row_stride(args.dim, False), scratch + _TOTAL_STATS + 8 * row)


@inline
def _partial(args: Record, number: int, q_head: int) -> State:
    start = args.partials + number * args.partial_bytes
    return State(start + 4 * q_head * args.dim, start + 4 * args.kv_heads * args.group * args.dim + 8 * q_head)


@inline
def _entry(args: Record, item: Record, index: int) -> Record:
    return record_at(args.entries + (item.first_entry + index) * _ENTRY_BYTES, _ENTRY)


@jit
def _write_output(args: Record, total: State, token: int, kv_head: int, q_head: int) -> None:
    sink = load_float(args.sinks + 4 * q_head) * LOG2_E if args.sinks else -math.inf
    v_scale = load_float(args.v_scales + kv_head * args.v_scales_stride) if args.v_scales else args.v_scale
    out = args.out + token * args.out_token_stride + q_head * args.out_head_stride
    lse = args.lse + 4 * (token * args.kv_heads * args.group + q_head) if args.lse else 0
    finish(total, args.dim, sink, v_scale, out, args.dtype, lse)


@inline
def _start_rows(args: Record, item: Record, tokens: int, kv_head: int, first_row: int, scratch: int) -> None:
    """Bring one head's queries and states into scratch."""
    paired = args.paired != 0
    for index in range(tokens):
        entry = _entry(args, item, index)
        for member in range(args.group):
            row, q_head = first_row + index * args.group + member, kv_head * args.group + member
            query = args.q + entry.token * args.q_token_stride + q_head * args.q_head_stride
            pack_row(_queries(args, scratch, row).address, query, args.dim, args.dtype, paired)
            store(scratch + _POSITIONS + 4 * row, entry.position)
            clear(_running(args, scratch, row), args.dim)
            if item.resumes:
                left_off = _partial(args, entry.partial_base + item.segment, q_head)
                copy_state(_running(args, scratch, row), left_off, args.dim)


@inline
def _close_segment(
    args: Record, item: Record, tokens: int, kv_head: int, first_row: int, segment: int, is_last: bool, scratch: int
) -> None:
    """Fold or store one head's running states. After the item's last segment, hand on its totals.

    A first segment needs no fold, since one into the empty state changes nothing.
    """
    for index in range(tokens):
        entry = _entry(args, item, index)
        for member in range(args.group):
            row, q_head = first_row + index * args.group + member, kv_head * args.group + member
            running, total = _running(args, scratch, row), _total(args, scratch, row)
            if item.folds and segment > item.segment:
                fold(total, running, args.dim)
            elif item.folds and not is_last:
                copy_state(total, running, args.dim)
            else:
                total = running
            if is_last and item.whole:
                _write_output(args, total, entry.token, kv_head, q_head)
            elif is_last or not item.folds:
                copy_state(_partial(args, entry.partial_base + segment, q_head), total, args.dim)
            if not is_last:
                clear(running, args.dim)


@jit
def _list_slots(
    to: int, args: Record, item: Record, cache: tuple, first: int, count: int, end: int, zeros: int
) -> None:
    """The addresses of `count` positions from `first` on. Those that may hold garbage get `zeros`."""
    base, page_stride, slot_stride = cache
    low, high = max(first, item.first_key), min(first + count, end)
    if low > first or high < first + count:
        for index in range(count):
            store(to + 8 * index, zeros)
    if low >= high:
        return
    slot = low + (load_int32(args.first_slot + 4 * item.request) if args.first_slot else 0)
    column, offset = divmod(slot, args.page_size)
    while low < high:
        page = load_int32(args.table + item.request * args.table_stride + 4 * column) if args.table else item.request
        start, run = base + page * page_stride + offset * slot_stride, min(args.page_size - offset, high - low)
        for index in range(run):
            store(to + 8 * (low - first + index), start + index * slot_stride)
        low += run
        column += 1
        offset = 0


@inline
def _k_cache(args: Record, kv_head: int) -> tuple:
    return args.k_cache + kv_head * args.k_head_stride, args.k_page_stride, args.k_slot_stride


@inline
def _v_cache(args: Record, kv_head: int) -> tuple:
    return args.v_cache + kv_head * args.v_head_stride, args.v_page_stride, args.v_slot_stride


@inline
def _cap_and_bias(args: Record, scores: int, keys: int, scale: Vector, q_head: int, own_key: int) -> None:
    """Turn scores into logits. `own_key` is the row's position, counted from the tile's start."""
    slope = splat(load_float(args.slopes + 4 * q_head) * -LOG2_E if args.slopes else 0.0)
    for key in range(0, keys, LANES):
        logits = load_floats(scores + 4 * key) * scale
        if args.softcap:
            logits = tanh(logits) * args.softcap
        store(scores + 4 * key, fma(absolute(lane_numbers() + (key - own_key)), slope, logits))


@inline
def _mask(scores: int, keys: int, oldest: int, newest: int) -> None:
    """Hide the keys before `oldest` and after `newest`."""
    for key in range(0, min(oldest, keys), LANES):
        store(scores + 4 * key, where(lane_numbers() < oldest - key, -math.inf, load_floats(scores + 4 * key)))
    for key in range(max(newest + 1, 0) & -LANES, keys, LANES):
        store(scores + 4 * key, where(lane_numbers() > newest - key, -math.inf, load_floats(scores + 4 * key)))


@inline
def _weigh_rows(args: Record, scores: Matrix, rows: range, first: int, seen: int, kv_head: int, scratch: int) -> None:
    """Turn the rows' scores for `seen` keys from position `first` on into weights."""
    k_scale = load_float(args.k_scales + kv_head * args.k_scales_stride) if args.k_scales else args.k_scale
    scale, keys = splat(args.scale) * k_scale, cdiv(seen, 32) * 32
    has_options = args.softcap != 0 or args.slopes != 0
    dim, dtype, paired, causal, window = args.dim, args.dtype, args.paired != 0, args.causal, args.window
    at = scores.address
    for row in rows:
        own_key = load_int32(scratch + _POSITIONS + 4 * row) - first
        if has_options:
            _cap_and_bias(args, at, keys, scale, kv_head * args.group + row % args.group, own_key)
        _mask(at, keys, own_key - window + 1, min(own_key, seen - 1) if causal else seen - 1)
        softmax_step(_running(args, scratch, row), at, keys, splat(1.0) if has_options else scale, dim, dtype, paired)
        at += scores.stride


@inline
def _queries(args: Record, scratch: int, row: int) -> Matrix:
    stride = _row_stride(args.dim, args.paired != 0)
    return Matrix(scratch + _QUERIES + row * stride, stride)


@inline
def _panel(start: int, inner: int, paired: bool) -> Matrix:
    return Matrix(start, operand_bytes(inner, paired) * LANES + VECTOR_BYTES)


@inline
def _attend_tile(args: Record, rows: range, first: int, seen: int, kv_head: int, scratch: int) -> None:
    """One head's rows over the `seen` keys and values that are listed in scratch."""
    dim, dtype, paired, spare = args.dim, args.cache_dtype, args.paired != 0, scratch + _SPARE
    k_panel, v_panel = _panel(scratch + _K_PANEL, dim, paired), _panel(scratch + _V_PANEL, args.tile, paired)
    scores = Matrix(scratch + _SCORES, _row_stride(args.tile, False))
    strips, k_list = cdiv(seen, LANES), scratch + _LIST
    v_list, k_ahead = k_list + 8 * LANES * strips, k_list + 8 * AHEAD
    needs_panel = len(rows) > FEW_ROWS
    if needs_panel:
        pack_columns(k_panel, k_list, k_ahead, strips, dim, dtype, paired, spare)
    else:
        queries = _queries(args, scratch, rows.start)
        multiply_columns(scores, queries, len(rows), False, k_list, k_ahead, strips, dim, dtype, paired, spare)
    pack_rows(v_panel, v_list, v_list + 8 * AHEAD, cdiv(seen, 2), dim, dtype, paired)

    on_diagonal = args.causal and load_int32(scratch + _POSITIONS + 4 * rows.start) + 1 < first + seen
    step = DIAGONAL_ROWS if on_diagonal else ITEM_ROWS
    for low in range(rows.start, rows.stop, step):
        count = min(step, rows.stop - low)
        # On the diagonal the rows are one request's, in order, so the last sees the most.
        last_position = load_int32(scratch + _POSITIONS + 4 * (low + count - 1))
        keys = min(seen, last_position + 1 - first) if on_diagonal else seen
        if keys <= 0:
            continue
        if needs_panel:
            queries = _queries(args, scratch, low)
            multiply(scores, queries, count, False, k_panel, cdiv(keys, LANES), dim // 2, paired, Span(0, 0))
        _weigh_rows(args, scores, range(low, low + count), first, keys, kv_head, scratch)
        values = Matrix(_running(args, scratch, low).values, _row_stride(dim, False))
        multiply(values, scores, count, True, v_panel, cdiv(dim, LANES), cdiv(keys, 2), paired, Span(0, 0))


@inline
def _attend_item(args: Record, item: Record, first_head: int, heads: int, scratch: int) -> None:
    tokens = item.rows // args.group
    if item.keys == 0:  # a plan's padding may go on past the end of q
        tokens = max(min(tokens, args.tokens - _entry(args, item, 0).token), 0)
    rows, zeros, listed = tokens * args.group, scratch + _ZEROS, scratch + _LIST
    for at in range(zeros, zeros + args.dim * size_of(args.cache_dtype), VECTOR_BYTES):
        store(at, splat(0.0))
    for head in range(heads):
        _start_rows(args, item, tokens, first_head + head, head * rows, scratch)
    end = min(item.keys, item.end * args.tile)
    if args.causal and tokens:
        end = min(end, _entry(args, item, tokens - 1).position + 1)

    segment = item.segment
    for tile in range(item.start, item.end):
        first = tile * args.tile
        seen = min(end - first, args.tile)
        padded = cdiv(seen, LANES) * LANES
        for head in range(heads if seen > 0 else 0):
            _list_slots(listed, args, item, _k_cache(args, first_head + head), first, padded, end, zeros)
            _list_slots(listed + 8 * padded, args, item, _v_cache(args, first_head + head), first, padded, end, zeros)
            next_head, next_first = (head + 1, first) if head + 1 < heads else (0, first + args.tile)
            next_keys = _k_cache(args, first_head + next_head)
            _list_slots(listed + 16 * padded, args, item, next_keys, next_first, AHEAD, end, zeros)
            _attend_tile(args, range(head * rows, (head + 1) * rows), first, seen, first_head + head, scratch)
        is_last = tile + 1 == item.end
        if is_last or tile + 1 == _segment_start(segment + 1):
            for head in range(heads):
                _close_segment(args, item, tokens, first_head + head, head * rows, segment, is_last, scratch)
            segment += 1


@jit
def _heads_together(args: Record) -> int:
    """Of a narrow item, in one task: as many as fit the scratch and still leave each thread a task."""
    items, heads = load_int32(args.ranges + 8) - load_int32(args.ranges), ITEM_ROWS // NARROW_ROWS
    while heads > 1 and (args.head_group % heads or items * args.head_group < heads * args.threads):
        heads -= 1
    return heads


@inline
def _count_items(args: Record) -> int:
    wide, narrow, end = load_int32(args.ranges), load_int32(args.ranges + 4), load_int32(args.ranges + 8)
    return (narrow - wide) * args.head_group + (end - narrow) * (args.head_group // _heads_together(args))


@inline
def _attend(args: Record, task: int, scratch: int) -> None:
    first, narrow, heads = load_int32(args.ranges), load_int32(args.ranges + 4), 1
    if task >= (narrow - first) * args.head_group:
        task, first, heads = task - (narrow - first) * args.head_group, narrow, _heads_together(args)
    index, member = divmod(task * heads, args.head_group)
    item = record_at(args.items + (first + index) * _ITEM_BYTES, _ITEM)
    _attend_item(args, item, item.head + member, heads, scratch)


@inline
def _count_merges(args: Record) -> int:
    return load_int32(args.merges)


@inline
def _merge_partials(args: Record, task: int, scratch: int) -> None:
    merge, total = record_at(args.merges + 4 + task * _MERGE_BYTES, _MERGE), _total(args, scratch, 0)
    for q_head in range(args.kv_heads * args.group):
        clear(total, args.dim)
        for number in range(merge.first_partial, merge.first_partial + merge.partials):
            fold(total, _partial(args, number, q_head), args.dim)
        _write_output(args, total, merge.token, q_head // args.group, q_head)


attend = Kernel(_count_items, _attend, Settings, Work, Tensors)
merge_partials = Kernel(_count_merges, _merge_partials, Settings, Work, Tensors)
