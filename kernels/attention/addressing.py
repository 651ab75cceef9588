"""How kernels find their work, their rows and their partial states. Callers bring the index ranges, with a layout."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import records
from .arithmetic import NO_MAX, State
from .records import Entry, Item, Merge

ITEM_SIZE = tl.constexpr(len(Item._fields))
ENTRY_SIZE = tl.constexpr(len(Entry._fields))
MERGE_SIZE = tl.constexpr(len(Merge._fields))
TOKEN, POSITION, PARTIAL_BASE = (
    tl.constexpr(Entry._fields.index(name)) for name in ("token", "position", "partial_base")
)
HEAD = tl.constexpr(Item._fields.index("head"))
NARROW_ROWS = tl.constexpr(records.NARROW_ROWS)
ITEM_ROWS = tl.constexpr(records.ITEM_ROWS)

segment_start = triton.jit(records.segment_start)


class Rows(NamedTuple):
    """A [tokens, heads, dim] tensor."""

    ptr: Any
    token_stride: Any
    head_stride: Any


class Cache(NamedTuple):
    """A [pages, page_size, heads, dim] tensor.

    Triton compiles anew when a stride stops being a multiple of 16. In bytes, a growing dense cache's never do.
    """

    ptr: Any
    page_bytes: Any
    slot_bytes: Any
    head_bytes: Any


class Buffers(NamedTuple):
    """What an attention call reads and writes, besides the cache."""

    q: Any
    out: Any
    lse: Any
    partials: Any
    totals: Any  # float32 [programs, 128, dim], where the Hopper kernel has no shared memory for them
    entries: Any
    items: Any
    ranges: Any  # of items


class Pages(NamedTuple):
    """Where requests' keys lie. Kernels stay within these sizes, whatever the table and the lengths say."""

    table: Any  # None for a dense cache
    first_slot: Any
    table_stride: Any
    requests: Any
    slots: Any  # per request
    pool: Any  # pages


@triton.jit
def load_item(items: tl.tensor, index: tl.tensor, exists: tl.tensor, member: tl.tensor) -> Item:
    """The item of one member of a head group. One that does not exist has no rows."""
    fields: tl.tuple = ()
    for i in tl.static_range(ITEM_SIZE):
        field = tl.load(items + index * ITEM_SIZE + i, exists, 0)
        fields += (field + member if i == HEAD else field,)
    return Item(*fields)


@triton.jit
def lookup(entries: tl.tensor, FIELD: tl.constexpr, item: Item, rows: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """A field of each row's entry."""
    return tl.load(entries + FIELD + (item.first_entry + rows // SHAPE.group) * ENTRY_SIZE, rows < item.rows, 0)


@triton.jit
def query_heads(item: Item, rows: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return item.head * SHAPE.group + rows % SHAPE.group


@triton.jit
def locate(pages: Pages, item: Item) -> tl.tuple:
    """An item's request, and the slot of its position 0."""
    request, shift = tl.minimum(item.request, pages.requests - 1), 0
    if pages.first_slot is not None:
        shift = tl.minimum(tl.maximum(tl.load(pages.first_slot + request), -(2**30)), 2**30)
    return request, shift


@triton.jit
def row_starts(tensor: Rows, tokens: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return tensor.ptr + (tokens.to(tl.int64) * tensor.token_stride + heads.to(tl.int64) * tensor.head_stride)


@triton.jit
def within_dim(live: tl.tensor, dims: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The mask of a [rows, width] block."""
    if SHAPE.dim == SHAPE.width:
        return live[:, None]
    else:
        return live[:, None] & (dims < SHAPE.dim)[None, :]


@triton.jit
def store_lse(
    ptr: tl.tensor, lse: tl.tensor, tokens: tl.tensor, heads: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr
) -> None:
    tl.store(ptr + tokens.to(tl.int64) * (SHAPE.kv_heads * SHAPE.group) + heads, lse, live)


@triton.jit
def state_pointers(
    buffer: tl.tensor, partials: tl.tensor, heads: tl.tensor, dims: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    start = buffer + partials.to(tl.int64) * SHAPE.partial_size
    stats = start + SHAPE.kv_heads * SHAPE.group * SHAPE.dim + heads * 2
    return stats, live, (start + heads * SHAPE.dim)[:, None] + dims[None, :], within_dim(live, dims, SHAPE)


@triton.jit
def load_state(where: tl.tuple) -> State:
    stats, live, values, inside = where
    return State(tl.load(stats, live, NO_MAX), tl.load(stats + 1, live, 0.0), tl.load(values, inside, 0.0))


@triton.jit
def store_state(where: tl.tuple, state: State) -> None:
    stats, live, values, inside = where
    tl.store(stats, state.max, live)
    tl.store(stats + 1, state.sum, live)
    tl.store(values, state.acc, inside)
