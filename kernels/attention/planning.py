"""The planner for calls with no plan: it runs on the device, splits long rows and shares nothing.

Each request has its own programs. They all read every request's lengths, so they agree on where each record
goes without waiting for one another. Rows of q past the last request count as one more request, with no keys.

A task that is too long is cut into a first piece and later pieces, which are its last segments, one each.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import records
from .addressing import ITEM_ROWS, segment_start
from .records import Entry, Item, Merge

BLOCK = tl.constexpr(128)
MAX_CONTEXT = tl.constexpr(records.MAX_CONTEXT)

tile_span = triton.jit(records.tile_span)
tile_cost = triton.jit(records.tile_cost)
item_cost = triton.jit(records.item_cost)


class Lengths(NamedTuple):
    cu_seqlens_q: Any
    seqused_k: Any
    requests: Any
    tokens: Any
    window: Any


class Task(NamedTuple):
    offset: Any  # of its first token, within its request
    tokens: Any
    tiles: Any


class Cuts(NamedTuple):
    """What decides how many later pieces a task gets."""

    valid: Any  # whether `cu_seqlens_q` is
    room: Any  # the most that one item should cost
    most: Any  # later pieces of one task


class Places(NamedTuple):
    """Where one request's records start, and how many the whole batch has."""

    first_piece: Any  # ranks among the items of one head group
    later_piece: Any
    partial: Any
    merge: Any
    item_count: Any
    merge_count: Any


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
def _task(batch: Lengths, fresh: tl.tensor, keys: tl.tensor, task: tl.tensor, SHAPE: tl.constexpr) -> Task:
    first = task * (ITEM_ROWS // SHAPE.group)
    count = tl.minimum(fresh - first, ITEM_ROWS // SHAPE.group)
    low = keys - fresh + first
    tiles = tile_span(low, low + count - 1, keys, batch.window, tl.constexpr(SHAPE.causal), SHAPE.tile)
    return Task(offset=first, tokens=count, tiles=tiles)


@triton.jit
def _request(batch: Lengths, index: tl.tensor, valid: tl.tensor, SHAPE: tl.constexpr) -> RequestTasks:
    """If `cu_seqlens_q` is not valid, every row counts as padding."""
    first, last = _token_range(batch, index)
    first = tl.where(valid | (index > batch.requests), first, 0)
    fresh = tl.where(valid | (index >= batch.requests), last, 0) - first
    keys = tl.minimum(tl.maximum(tl.load(batch.seqused_k + index, index < batch.requests, 0), 0), MAX_CONTEXT)
    tasks = tl.cdiv(fresh, ITEM_ROWS // SHAPE.group)
    last_task = _task(batch, fresh, keys, tasks - 1, SHAPE)
    first_task = _task(batch, fresh, keys, 0, SHAPE)
    return RequestTasks(
        first_token=first,
        fresh=fresh,
        keys=keys,
        tasks=tasks,
        start=last_task.tiles.start,
        end=last_task.tiles.end,
        first_end=first_task.tiles.end,
        tile_cost=tile_cost(fresh * SHAPE.group),
    )


@triton.jit
def _count_later(request: RequestTasks, room: tl.tensor, most: tl.tensor) -> tl.tensor:
    """How many segments at the end of each task become items of their own, so that the rest fits the room."""
    fits = request.start + room // request.tile_cost
    later = tl.where(fits < request.end, segment_of(request.end - 1) - segment_of(fits) + 1, 0)
    later = tl.minimum(tl.minimum(later, most), segment_of(request.first_end - 1) - segment_of(request.start))
    return tl.where(request.fresh > 0, tl.maximum(later, 0), 0)


@triton.jit
def _first_piece_cost(request: RequestTasks, later: tl.tensor) -> tl.tensor:
    end = tl.minimum(request.end, segment_start(segment_of(request.end - 1) - later + 1))
    return item_cost(end - request.start, request.tile_cost)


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
        cost = item_cost(request.end - request.start, request.tile_cost)
        longest = tl.maximum(longest, tl.where(request.fresh > 0, cost, 0))
        growth = tl.minimum(request.end - request.first_end, request.end - request.start)  # from first task to last
        mean_cost = cost - growth * tile_cost(ITEM_ROWS) // 2
        total += request.tasks.to(tl.float32) * tl.where(request.start > 0, cost, mean_cost)
    valid, load = tl.max(faults, 0) == 0, tl.sum(total, 0) * SHAPE.kv_heads / workers
    rounds = tl.ceil(load / tl.maximum(tl.max(longest, 0), 1))
    # After many rounds the last one's idle SMs cost less than the partial states would.
    return valid, tl.where(valid & (rounds < 8), load / tl.maximum(rounds, 1.0) * 1.04, 2.0**30).to(tl.int32)


@triton.jit
def _most_later(batch: Lengths, valid: tl.tensor, room: tl.tensor, limits: tl.tuple, SHAPE: tl.constexpr) -> tl.tensor:
    """The cap on each task's later pieces that keeps partials and items within their buffers."""
    max_partials, max_later = limits
    zeros = tl.zeros([BLOCK], tl.int32)
    partials, items, tokens, tasks = zeros, zeros, zeros, zeros
    for block in range(0, batch.requests, BLOCK):
        request = _request(batch, block + tl.arange(0, BLOCK), valid, SHAPE)
        later = _count_later(request, room, MAX_CONTEXT)
        partials += tl.where(later > 0, request.fresh * (later + 1), 0)
        items += request.tasks * later
        tokens += tl.where(later > 0, request.fresh, 0)
        tasks += tl.where(later > 0, request.tasks, 0)
    most = tl.minimum(
        max_partials // tl.maximum(tl.sum(tokens, 0), 1) - 1, max_later // tl.maximum(tl.sum(tasks, 0), 1)
    )
    return tl.where((tl.sum(partials, 0) <= max_partials) & (tl.sum(items, 0) <= max_later), MAX_CONTEXT, most)


@triton.jit
def _store(records: tl.tensor, index: tl.tensor, fields: tl.tuple, live: tl.tensor) -> None:
    for i in tl.static_range(len(fields)):
        tl.store(records + index * len(fields) + i, tl.cast(fields[i], tl.int32), live)


@triton.jit
def _queue_start(queue: tl.tensor, count: tl.tensor, queues: tl.tensor) -> tl.tensor:
    """Items go to the queues in snake order, and each queue's lie together."""
    rounds, rest = count // queues, count % queues
    return queue * rounds + tl.where(rounds % 2 == 0, tl.minimum(queue, rest), tl.maximum(queue - queues + rest, 0))


@triton.jit
def _find_places(batch: Lengths, cuts: Cuts, own_cost: tl.tensor, SHAPE: tl.constexpr) -> Places:
    """First pieces rank foremost, the costliest request's in front. Later pieces follow, and fill the gaps."""
    zeros = tl.zeros([BLOCK], tl.int32)
    firsts_before, laters_before, partials_before, merges_before = zeros, zeros, zeros, zeros
    all_firsts, all_laters, all_merges = zeros, zeros, zeros
    for block in range(0, batch.requests + 1, BLOCK):
        index = block + tl.arange(0, BLOCK)
        request = _request(batch, index, cuts.valid, SHAPE)
        later = _count_later(request, cuts.room, cuts.most)
        cost = _first_piece_cost(request, later)
        is_earlier = index < tl.program_id(0)
        merged_tokens = tl.where(later > 0, request.fresh, 0)
        firsts_before += tl.where((cost > own_cost) | ((cost == own_cost) & is_earlier), request.tasks, 0)
        laters_before += tl.where(is_earlier, request.tasks * later, 0)
        partials_before += tl.where(is_earlier, merged_tokens * (later + 1), 0)
        merges_before += tl.where(is_earlier, merged_tokens, 0)
        all_firsts += request.tasks
        all_laters += request.tasks * later
        all_merges += merged_tokens
    return Places(
        first_piece=tl.sum(firsts_before, 0),
        later_piece=tl.sum(all_firsts + laters_before, 0),
        partial=tl.sum(partials_before, 0),
        merge=tl.sum(merges_before, 0),
        item_count=tl.sum(all_firsts + all_laters, 0) * (SHAPE.kv_heads // SHAPE.head_group),
        merge_count=tl.sum(all_merges, 0),
    )


@triton.jit
def _write_ranges(ranges: tl.tensor, item_count: tl.tensor, queues: tl.tensor) -> None:
    for block in range(tl.program_id(1) * BLOCK, queues + 1, tl.num_programs(1) * BLOCK):
        queue = block + tl.arange(0, BLOCK)
        tl.store(ranges + queue, _queue_start(queue, item_count, queues), queue <= queues)


@triton.jit
def _write_tokens(
    entries: tl.tensor,
    merges: tl.tensor,
    batch: Lengths,
    own: RequestTasks,
    later: tl.tensor,
    places: Places,
    SHAPE: tl.constexpr,
) -> None:
    """An entry for each of the request's tokens, and if its tasks are cut, a merge."""
    for block in range(tl.program_id(1) * BLOCK, own.fresh, tl.num_programs(1) * BLOCK):
        nth = block + tl.arange(0, BLOCK)
        token = own.first_token + nth
        first_partial = places.partial + nth * (later + 1)
        task = _task(batch, own.fresh, own.keys, nth // (ITEM_ROWS // SHAPE.group), SHAPE)
        partial_base = first_partial + later - segment_of(task.tiles.end - 1)
        entry = Entry(token=token, position=own.keys - own.fresh + nth, partial_base=partial_base)
        _store(entries, token, entry, nth < own.fresh)
        merge = Merge(token=token, first_partial=first_partial, partials=later + 1)
        _store(merges + 1, places.merge + nth, merge, (nth < own.fresh) & (later > 0))


@triton.jit
def _write_items(
    items: tl.tensor,
    queues: tl.tensor,
    batch: Lengths,
    own: RequestTasks,
    later: tl.tensor,
    places: Places,
    SHAPE: tl.constexpr,
) -> None:
    """An item for each piece of each of the request's tasks, and each head group."""
    HEAD_GROUPS: tl.constexpr = SHAPE.kv_heads // SHAPE.head_group
    for block in range(tl.program_id(1) * BLOCK, own.tasks * (later + 1) * HEAD_GROUPS, tl.num_programs(1) * BLOCK):
        nth = block + tl.arange(0, BLOCK)
        piece = nth // (own.tasks * HEAD_GROUPS)  # 0 for the first, then the later ones from the far end
        task = _task(batch, own.fresh, own.keys, own.tasks - 1 - nth // HEAD_GROUPS % own.tasks, SHAPE)
        last_segment = segment_of(task.tiles.end - 1) - tl.where(piece == 0, later, piece - 1)
        start = tl.where(piece == 0, task.tiles.start, segment_start(last_segment))
        item = Item(
            first_entry=own.first_token + task.offset,
            rows=task.tokens * SHAPE.group,
            head=nth % HEAD_GROUPS * SHAPE.head_group,
            request=tl.program_id(0),
            start=start,
            end=tl.minimum(task.tiles.end, segment_start(last_segment + 1)),
            mask_until=task.tiles.mask_until,
            mask_from=task.tiles.mask_from,
            first_key=own.keys - own.fresh - batch.window + 1,
            keys=own.keys,
            segment=segment_of(start),
            folds=piece == 0,
            resumes=0,
            whole=later == 0,
        )
        rank = nth + tl.where(piece == 0, places.first_piece, places.later_piece - own.tasks) * HEAD_GROUPS
        turn = rank // queues
        queue = tl.where(turn % 2 == 0, rank % queues, queues - 1 - rank % queues)
        _store(items, _queue_start(queue, places.item_count, queues) + turn, item, piece <= later)


@triton.jit(
    do_not_specialize=["requests", "tokens", "window", "workers", "queues", "max_partials", "max_later"],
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
    max_later: tl.int32,
    SHAPE: tl.constexpr,
) -> None:
    """The grid is [requests + 1, any]. Queue g gets the items from ranges[g] to ranges[g + 1]."""
    batch = Lengths(cu_seqlens_q=cu_seqlens_q, seqused_k=seqused_k, requests=requests, tokens=tokens, window=window)
    valid, room = _room(batch, workers, SHAPE)
    cuts = Cuts(valid=valid, room=room, most=_most_later(batch, valid, room, (max_partials, max_later), SHAPE))
    own = _request(batch, tl.program_id(0), valid, SHAPE)
    later = _count_later(own, room, cuts.most)
    places = _find_places(batch, cuts, _first_piece_cost(own, later), SHAPE)
    if tl.program_id(0) == requests:
        tl.store(merges, places.merge_count)
        _write_ranges(ranges, places.item_count, queues)
    _write_tokens(entries, merges, batch, own, later, places, SHAPE)
    _write_items(items, queues, batch, own, later, places, SHAPE)
