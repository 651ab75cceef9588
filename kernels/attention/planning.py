"""The planner for calls with no plan: it runs on the device, splits long rows and shares nothing.

Each request has its own programs. They all read every request's lengths, so they agree on where each record
goes without waiting for one another. Rows of q past the last request count as one more request, with no keys.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import records
from .addressing import ITEM_ROWS, segment_start
from .records import Entry, Item, Merge

BLOCK = tl.constexpr(128)
MAX_CONTEXT = tl.constexpr(records.MAX_CONTEXT)
TILE_COST = tl.constexpr(records.TILE_COST)
HALF_TILE_COST = tl.constexpr(records.HALF_TILE_COST)
ITEM_COST = tl.constexpr(records.ITEM_COST)

tile_span = triton.jit(records.tile_span)


class Lengths(NamedTuple):
    cu_seqlens_q: Any
    seqused_k: Any
    requests: Any
    tokens: Any
    window: Any


class RequestTasks(NamedTuple):
    first_token: Any
    fresh: Any
    keys: Any
    tasks: Any  # tiles of rows
    start: Any  # of its last task, which is its longest
    end: Any
    first_end: Any  # of its first task
    tile_cost: Any


@triton.jit
def segment_of(tile: tl.tensor) -> tl.tensor:
    """The inverse of `segment_start`. A float's exponent counts the doublings past 64 tiles."""
    octave = tl.maximum((tile.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - (127 + 6), 0)
    return tl.where(tile < 16, tile // 4, (tile >> (3 + octave)) + 2 + 8 * octave)


@triton.jit
def _token_range(batch: Lengths, index: tl.tensor) -> tl.tuple:
    first = tl.load(batch.cu_seqlens_q + index, index <= batch.requests, batch.tokens)
    return first, tl.load(batch.cu_seqlens_q + index + 1, index < batch.requests, batch.tokens)


@triton.jit
def _task(batch: Lengths, fresh: tl.tensor, keys: tl.tensor, task: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """A task's first token within its request, its token count, and its span of tiles."""
    first = task * (ITEM_ROWS // SHAPE.group)
    count = tl.minimum(fresh - first, ITEM_ROWS // SHAPE.group)
    low = keys - fresh + first
    return first, count, tile_span(low, low + count - 1, keys, batch.window, tl.constexpr(SHAPE.causal), SHAPE.tile)


@triton.jit
def _request(batch: Lengths, index: tl.tensor, valid: tl.tensor, SHAPE: tl.constexpr) -> RequestTasks:
    """If `cu_seqlens_q` is not valid, every row counts as padding."""
    first, last = _token_range(batch, index)
    first = tl.where(valid | (index > batch.requests), first, 0)
    fresh = tl.where(valid | (index >= batch.requests), last, 0) - first
    keys = tl.minimum(tl.maximum(tl.load(batch.seqused_k + index, index < batch.requests, 0), 0), MAX_CONTEXT)
    tasks = tl.cdiv(fresh, ITEM_ROWS // SHAPE.group)
    span, first_span = _task(batch, fresh, keys, tasks - 1, SHAPE)[2], _task(batch, fresh, keys, 0, SHAPE)[2]
    tile_cost = tl.where(fresh * SHAPE.group <= ITEM_ROWS // 2, HALF_TILE_COST, TILE_COST)
    return RequestTasks(first, fresh, keys, tasks, span[0], span[1], first_span[1], tile_cost)


@triton.jit
def _tails(batch: Lengths, request: RequestTasks, room: tl.tensor, most: tl.tensor) -> tl.tensor:
    """How many segments at the end of each task become items of their own, so that the rest fits the room."""
    fits = request.start + room // request.tile_cost
    tails = tl.where(fits < request.end, segment_of(request.end - 1) - segment_of(fits) + 1, 0)
    tails = tl.minimum(tl.minimum(tails, most), segment_of(request.first_end - 1) - segment_of(request.start))
    return tl.where(request.fresh > 0, tl.maximum(tails, 0), 0)


@triton.jit
def _head_cost(request: RequestTasks, tails: tl.tensor) -> tl.tensor:
    end = tl.minimum(request.end, segment_start(segment_of(request.end - 1) - tails + 1))
    return (end - request.start) * request.tile_cost


@triton.jit
def _room(batch: Lengths, workers: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Whether `cu_seqlens_q` is valid, and the most that one item should cost.

    Items like the longest take some number of rounds over the SMs, and together they should fit the mean load.
    """
    faults, longest, total = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.float32)
    for block in range(0, batch.requests + 1, BLOCK):
        index = block + tl.arange(0, BLOCK)
        first, last = _token_range(batch, index)
        faults |= ((first > last) | ((index == 0) & (first != 0))).to(tl.int32)
        request = _request(batch, index, True, SHAPE)
        cost = (request.end - request.start) * request.tile_cost + ITEM_COST
        longest = tl.maximum(longest, tl.where(request.fresh > 0, cost, 0))
        mean_cost = cost - tl.minimum(request.end - request.first_end, request.end - request.start) * TILE_COST // 2
        total += request.tasks.to(tl.float32) * tl.where(request.start > 0, cost, mean_cost)
    valid, load = tl.max(faults, 0) == 0, tl.sum(total, 0) * SHAPE.kv_heads / workers
    rounds = tl.ceil(load / tl.maximum(tl.max(longest, 0), 1))
    # After many rounds the last one's idle SMs cost less than the partial states would.
    return valid, tl.where(valid & (rounds < 8), load / tl.maximum(rounds, 1.0) * 1.04, 2.0**30).to(tl.int32)


@triton.jit
def _most_tails(batch: Lengths, valid: tl.tensor, room: tl.tensor, limits: tl.tuple, SHAPE: tl.constexpr) -> tl.tensor:
    """The cap on each task's tails that keeps partials and items within their buffers."""
    max_partials, max_tails = limits
    zeros = tl.zeros([BLOCK], tl.int32)
    partials, items, tokens, tasks = zeros, zeros, zeros, zeros
    for block in range(0, batch.requests, BLOCK):
        request = _request(batch, block + tl.arange(0, BLOCK), valid, SHAPE)
        tails = _tails(batch, request, room, MAX_CONTEXT)
        partials += tl.where(tails > 0, request.fresh * (tails + 1), 0)
        items += request.tasks * tails
        tokens += tl.where(tails > 0, request.fresh, 0)
        tasks += tl.where(tails > 0, request.tasks, 0)
    most = tl.minimum(
        max_partials // tl.maximum(tl.sum(tokens, 0), 1) - 1, max_tails // tl.maximum(tl.sum(tasks, 0), 1)
    )
    return tl.where((tl.sum(partials, 0) <= max_partials) & (tl.sum(items, 0) <= max_tails), MAX_CONTEXT, most)


@triton.jit
def _store(records: tl.tensor, index: tl.tensor, fields: tl.tuple, live: tl.tensor) -> None:
    for i in tl.static_range(len(fields)):
        tl.store(records + index * len(fields) + i, tl.cast(fields[i], tl.int32), live)


@triton.jit
def _queue_start(queue: tl.tensor, count: tl.tensor, queues: tl.tensor) -> tl.tensor:
    """Items are dealt to the queues back and forth, and each queue's lie together."""
    rounds, rest = count // queues, count % queues
    return queue * rounds + tl.where(rounds % 2 == 0, tl.minimum(queue, rest), tl.maximum(queue - queues + rest, 0))


@triton.jit(
    do_not_specialize=["requests", "tokens", "window", "workers", "queues", "max_partials", "max_tails"],
    do_not_specialize_on_alignment=["cu_seqlens_q", "seqused_k"],
)
def schedule(
    entries: tl.tensor,
    merges: tl.tensor,
    items: tl.tensor,
    ranges: tl.tensor,
    cu_seqlens_q: tl.tensor,
    seqused_k: tl.tensor,
    requests: tl.int32,
    tokens: tl.int32,
    window: tl.int32,
    workers: tl.int32,
    queues: tl.int32,
    max_partials: tl.int32,
    max_tails: tl.int32,
    SHAPE: tl.constexpr,
) -> None:
    """The grid is [requests + 1, any]. Queue g gets the items from ranges[g] to ranges[g + 1]."""
    HEAD_GROUPS: tl.constexpr = SHAPE.kv_heads // SHAPE.head_group
    batch, own_index = Lengths(cu_seqlens_q, seqused_k, requests, tokens, window), tl.program_id(0)
    valid, room = _room(batch, workers, SHAPE)
    most = _most_tails(batch, valid, room, (max_partials, max_tails), SHAPE)
    own = _request(batch, own_index, valid, SHAPE)
    own_tails = _tails(batch, own, room, most)
    own_cost = _head_cost(own, own_tails)

    # The tasks' heads go first, the costliest request's foremost, and then the tails, which fill the gaps.
    zeros = tl.zeros([BLOCK], tl.int32)
    heads_before, tails_before, partials_before, merges_before = zeros, zeros, zeros, zeros
    all_heads, all_tails, all_merges = zeros, zeros, zeros
    for block in range(0, requests + 1, BLOCK):
        index = block + tl.arange(0, BLOCK)
        request = _request(batch, index, valid, SHAPE)
        tails = _tails(batch, request, room, most)
        cost, earlier, split = _head_cost(request, tails), index < own_index, tl.where(tails > 0, request.fresh, 0)
        heads_before += tl.where((cost > own_cost) | ((cost == own_cost) & earlier), request.tasks, 0)
        tails_before += tl.where(earlier, request.tasks * tails, 0)
        partials_before += tl.where(earlier, split * (tails + 1), 0)
        merges_before += tl.where(earlier, split, 0)
        all_heads += request.tasks
        all_tails += request.tasks * tails
        all_merges += split
    first_head, first_tail = tl.sum(heads_before, 0), tl.sum(all_heads + tails_before, 0)
    first_partial, first_merge = tl.sum(partials_before, 0), tl.sum(merges_before, 0)
    count, merge_count = tl.sum(all_heads + all_tails, 0) * HEAD_GROUPS, tl.sum(all_merges, 0)

    begin, step = tl.program_id(1) * BLOCK, tl.num_programs(1) * BLOCK
    if own_index == requests:
        tl.store(merges, merge_count)
        for block in range(begin, queues + 1, step):
            queue = block + tl.arange(0, BLOCK)
            tl.store(ranges + queue, _queue_start(queue, count, queues), queue <= queues)

    for block in range(begin, own.fresh, step):
        nth = block + tl.arange(0, BLOCK)
        token, partial, live = own.first_token + nth, first_partial + nth * (own_tails + 1), nth < own.fresh
        end = _task(batch, own.fresh, own.keys, nth // (ITEM_ROWS // SHAPE.group), SHAPE)[2][1]
        entry = Entry(token, own.keys - own.fresh + nth, partial + own_tails - segment_of(end - 1))
        _store(entries, token, entry, live)
        _store(merges + 1, first_merge + nth, Merge(token, partial, own_tails + 1), live & (own_tails > 0))

    for block in range(begin, own.tasks * (own_tails + 1) * HEAD_GROUPS, step):
        nth = block + tl.arange(0, BLOCK)
        part = nth // (own.tasks * HEAD_GROUPS)  # 0 for a head, then the tails from the far end
        first, fresh, span = _task(batch, own.fresh, own.keys, own.tasks - 1 - nth // HEAD_GROUPS % own.tasks, SHAPE)
        start, end, mask_until, mask_from = span
        last_segment = segment_of(end - 1) - tl.where(part == 0, own_tails, part - 1)
        start = tl.where(part == 0, start, segment_start(last_segment))
        item = Item(
            own.first_token + first,
            fresh * SHAPE.group,
            nth % HEAD_GROUPS * SHAPE.head_group,
            own_index,
            start,
            tl.minimum(end, segment_start(last_segment + 1)),
            mask_until,
            mask_from,
            own.keys - own.fresh - window + 1,
            own.keys,
            segment_of(start),
            part == 0,
            0,
            own_tails == 0,
        )
        rank = nth + tl.where(part == 0, first_head, first_tail - own.tasks) * HEAD_GROUPS
        turn = rank // queues
        queue = tl.where(turn % 2 == 0, rank % queues, queues - 1 - rank % queues)
        _store(items, _queue_start(queue, count, queues) + turn, item, part <= own_tails)
