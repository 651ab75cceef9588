"""Writes the records that the attention kernels read. Each program takes some runs."""

import triton
import triton.language as tl

from ..attention.addressing import ITEM_ROWS, segment_start
from ..attention.records import Entry, Item, Merge
from .batch import segment_of
from .cuts import HEADER, SUMMARY_SIZE, Cuts, decide, store_records, summarize
from .places import Places, Summary, add_other_blocks, places_in_block
from .runs import Run, Runs, count_runs, load_run, load_task
from .sharing import Tree


@triton.jit
def _summary(runs: Runs, cuts: Cuts, summaries: tl.tensor, number: tl.tensor, SHAPE: tl.constexpr) -> Summary:
    if summaries is None:
        return summarize(runs, cuts, number, SHAPE)
    else:
        fields: tl.tuple = ()
        for i in tl.static_range(SUMMARY_SIZE):
            fields += (tl.load(summaries + HEADER + number * SUMMARY_SIZE + i, number < count_runs(runs), 0),)
        return Summary(*fields)


@triton.jit
def _find_places(
    batch: tl.tuple, own_number: tl.tensor, own: Summary, BLOCK: tl.constexpr, SHAPE: tl.constexpr
) -> Places:
    """The work that this takes does not grow with the batch."""
    runs, cuts, summaries, tallies = batch
    block = own_number // BLOCK
    number = block * BLOCK + tl.arange(0, BLOCK)
    places = places_in_block(own, _summary(runs, cuts, summaries, number, SHAPE), number < own_number)
    if tallies is not None:
        places = add_other_blocks(places, own, tallies, block, tl.cdiv(count_runs(runs), BLOCK))
    return places


@triton.jit
def snake(turn: tl.tensor, place: tl.tensor, queues: tl.tensor) -> tl.tensor:
    """The queue that takes a place in a turn: 0, 1, 2, then 2, 1, 0. It is its own inverse."""
    return tl.where(turn % 2 == 0, place, queues - 1 - place)


@triton.jit
def _queue_start(queue: tl.tensor, count: tl.tensor, queues: tl.tensor) -> tl.tensor:
    """Items go to the queues in snake order, and each queue's lie together."""
    rounds, rest = count // queues, count % queues
    return queue * rounds + tl.where(rounds % 2 == 0, tl.minimum(queue, rest), tl.maximum(queue - queues + rest, 0))


@triton.jit
def _write_ranges(
    ranges: tl.tensor, places: Places, queues: tl.tensor, BLOCK: tl.constexpr, SHAPE: tl.constexpr
) -> None:
    """With no queues, the ranges are those of a plan's ranked items: wide and narrow ones mixed, pass by pass."""
    HEAD_GROUPS: tl.constexpr = SHAPE.kv_heads // SHAPE.head_group
    if queues is None:
        edge = tl.arange(0, 8)
        starts = tl.where(edge == 0, 0, tl.where(edge < 3, places.first_pass_items, places.item_count))
        tl.store(ranges + edge, starts * HEAD_GROUPS, edge < 5)
    else:
        for block in range(tl.program_id(1) * BLOCK, queues + 1, tl.num_programs(1) * BLOCK):
            queue = block + tl.arange(0, BLOCK)
            tl.store(ranges + queue, _queue_start(queue, places.item_count * HEAD_GROUPS, queues), queue <= queues)


@triton.jit
def _write_tokens(
    entries: tl.tensor,
    merges: tl.tensor,
    runs: Runs,
    own: Run,
    partials: tl.tensor,
    places: Places,
    BLOCK: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """An entry for each of a request's tokens, and if each has room for `partials` partial states, a merge."""
    for block in range(tl.program_id(1) * BLOCK, own.tokens, tl.num_programs(1) * BLOCK):
        nth = block + tl.arange(0, BLOCK)
        token, first_partial = own.first_token + nth, places.partial + nth * partials
        last = segment_of(load_task(runs, own, nth // (ITEM_ROWS // SHAPE.group), SHAPE).tiles.end - 1)
        folded = tl.where(own.follows, segment_of(own.end - 1), last) - partials + 1
        entry = Entry(token=token, position=own.keys - own.tokens + nth, partial_base=first_partial - folded)
        store_records(entries, own.first_entry + nth, entry, nth < own.tokens)
        merge = Merge(token=token, first_partial=first_partial, partials=last - folded + 1)
        store_records(merges + 1, places.merge + nth, merge, (nth < own.tokens) & (partials > 0))


@triton.jit
def _write_items(
    items: tl.tensor,
    queues: tl.tensor,
    runs: Runs,
    own: Run,
    later: tl.tensor,
    places: Places,
    BLOCK: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """An item for each piece of each of the run's tasks, and each head group."""
    HEAD_GROUPS: tl.constexpr = SHAPE.kv_heads // SHAPE.head_group
    for block in range(tl.program_id(1) * BLOCK, own.tasks * (later + 1) * HEAD_GROUPS, tl.num_programs(1) * BLOCK):
        nth = block + tl.arange(0, BLOCK)
        piece = nth // (own.tasks * HEAD_GROUPS)  # 0 for the first, then the later ones from the far end
        task = load_task(runs, own, own.tasks - 1 - nth // HEAD_GROUPS % own.tasks, SHAPE)
        last_segment = segment_of(task.tiles.end - 1) - tl.where(piece == 0, later, piece - 1)
        start = tl.where(piece == 0, task.tiles.start, segment_start(last_segment))
        item = Item(
            first_entry=own.first_entry + task.offset,
            rows=task.tokens * SHAPE.group,
            head=nth % HEAD_GROUPS * SHAPE.head_group,
            request=own.request,
            start=start,
            end=tl.minimum(task.tiles.end, segment_start(last_segment + 1)),
            mask_until=task.tiles.mask_until,
            mask_from=task.tiles.mask_from,
            first_key=own.oldest_key,
            keys=own.keys,
            segment=segment_of(start),
            folds=(piece == 0) & ~own.follows,
            resumes=(piece == 0) & own.resumes,
            whole=(later == 0) & ~own.follows & ~own.is_node,
        )
        place = nth + tl.where(piece == 0, places.first_piece, places.later_piece - own.tasks) * HEAD_GROUPS
        if queues is not None:
            turn = place // queues
            place = _queue_start(snake(turn, place % queues, queues), places.item_count * HEAD_GROUPS, queues) + turn
        store_records(items, place, item, piece <= later)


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
    tree: Tree,
    summaries: tl.tensor,
    tallies: tl.tensor,
    workers: tl.int32,
    queues: tl.tensor,
    max_partials: tl.int32,
    max_later: tl.int32,
    BLOCK: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Any grid covers the runs on its first axis, and a run's records on its second.

    Queue g gets the items from ranges[g] to ranges[g + 1]. If `queues` is None they are left ranked, for `balance`.
    `summaries` and `tallies` come from `cut_runs`. Without them the runs must fit one block, and each program decides.
    """
    lengths = cu_seqlens_q, seqused_k, requests, tokens, window
    if summaries is None:
        sharers, valid, cuts = decide(lengths, tree, workers, (max_partials, max_later), BLOCK, SHAPE)
    else:
        sharers, valid, cuts = tl.load(summaries), tl.load(summaries + 1) != 0, Cuts(0, 0, 0)
    runs = Runs(*lengths, tree, sharers, valid)
    for each in range(tl.program_id(0), count_runs(runs), tl.num_programs(0)):
        number = tl.cast(each, tl.int32)
        summary = _summary(runs, cuts, summaries, number, SHAPE)
        if (summary.tokens > 0) | (number == requests):
            own = load_run(runs, number, SHAPE)
            places = _find_places((runs, cuts, summaries, tallies), number, summary, BLOCK, SHAPE)
            if number == requests:
                tl.store(merges, places.merge_count)
                _write_ranges(ranges, places, queues, BLOCK, SHAPE)
            if number <= requests:
                _write_tokens(entries, merges, runs, own, summary.partials, places, BLOCK, SHAPE)
            _write_items(items, queues, runs, own, summary.later, places, BLOCK, SHAPE)
