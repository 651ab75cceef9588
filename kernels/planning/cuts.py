"""Decides where runs are cut, from the sizes of the whole batch.

A task that is too long is cut into a first piece and later pieces, which are its last segments, one each.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..attention import records
from ..attention.addressing import ITEM_ROWS, segment_start
from .batch import MAX_CONTEXT, segment_of
from .places import BINS, Summary, tally
from .runs import Run, Runs, count_runs, fewest_later, load_run, root_of, tile_cost, token_range
from .sharing import Tree

item_cost = triton.jit(records.item_cost)


class Cuts(NamedTuple):
    """What decides how many later pieces a task gets."""

    room: Any  # the most that one item should cost
    second_room: Any  # in the second pass
    most: Any  # later pieces of one task


SUMMARY_SIZE = tl.constexpr(len(Summary._fields))
HEADER = tl.constexpr(2)  # before a batch's summaries: `sharers` and `valid` of its runs


@triton.jit
def _is_valid(runs: Runs, BLOCK: tl.constexpr) -> tl.tensor:
    faults = tl.zeros([BLOCK], tl.int32)
    for block in range(0, runs.requests + 1, BLOCK):
        index = block + tl.arange(0, BLOCK)
        first, last = token_range(runs, index)
        faults |= ((first > last) | ((index == 0) & (first != 0))).to(tl.int32)
    return tl.max(faults, 0) == 0


@triton.jit
def _count_later(run: Run, cuts: Cuts) -> tl.tensor:
    """How many segments at the end of each task become items of their own, so that the rest fits the room."""
    fits = run.start + tl.where(run.resumes, cuts.second_room, cuts.room) // run.tile_cost
    later = tl.where(fits < run.end, segment_of(run.end - 1) - segment_of(fits) + 1, 0)
    later = tl.minimum(tl.minimum(later, cuts.most), segment_of(run.first_end - 1) - segment_of(run.start))
    return tl.where(run.tokens > 0, tl.maximum(later, fewest_later(run)), 0)


@triton.jit
def _fold_segment(runs: Runs, number: tl.tensor, run: Run, cuts: Cuts, SHAPE: tl.constexpr) -> tl.tensor:
    """The last segment that is folded in the kernel, for the last token of a request's run."""
    segment = segment_of(run.end - 1) - _count_later(run, cuts)
    if runs.tree is not None:
        root = root_of(runs, number, run, SHAPE)
        segment = tl.where(run.follows, segment_of(root.end - 1) - _count_later(root, cuts), segment)
    return segment


@triton.jit
def _count_partials(runs: Runs, number: tl.tensor, run: Run, cuts: Cuts, SHAPE: tl.constexpr) -> tl.tensor:
    """That each token of a request's run has room for. They are counted for no node."""
    count = segment_of(run.end - 1) - _fold_segment(runs, number, run, cuts, SHAPE) + 1
    return tl.where(~run.is_node & (run.follows | (count > 1)), count, 0)


@triton.jit
def _count_sharers(runs: Runs, max_partials: tl.tensor, BLOCK: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """How many requests can share within three quarters of the partial states. The rest are for cuts."""
    uncut = Cuts(room=2**30, second_room=2**30, most=0)
    before, sharers = 0, 0
    for block in range(0, runs.sharers, BLOCK):
        number = block + tl.arange(0, BLOCK)
        run = load_run(runs, number, SHAPE)
        partials = run.tokens * _count_partials(runs, number, run, uncut, SHAPE)
        fits = before + tl.cumsum(partials, 0) <= max_partials - max_partials // 4
        sharers += tl.sum((fits & (number < runs.sharers)).to(tl.int32), 0)
        before += tl.sum(partials, 0)
    return sharers


@triton.jit
def _room(runs: Runs, workers: tl.tensor, SECOND: tl.constexpr, BLOCK: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """The most that one item of a pass should cost.

    Items like the longest take some number of rounds over the SMs, and together they should fit the mean load.
    """
    longest, widest, total = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.float32)
    for block in range(0, count_runs(runs), BLOCK):
        run = load_run(runs, block + tl.arange(0, BLOCK), SHAPE)
        counts = (run.tokens > 0) & (run.resumes == SECOND)
        cost = item_cost(run.end - run.start, run.tile_cost)
        longest = tl.maximum(longest, tl.where(counts, cost, 0))
        segment = segment_of(run.end - 1)
        whole_segment = tl.minimum(
            segment_start(segment) - segment_start(tl.maximum(segment - 1, 0)), run.end - run.start
        )
        widest = tl.maximum(widest, tl.where(counts, whole_segment * run.tile_cost, 0))
        growth = tl.minimum(run.end - run.first_end, run.end - run.start)  # from first task to last
        mean_cost = tl.where((run.start > 0) & ~run.follows, cost, cost - growth * tile_cost(ITEM_ROWS) // 2)
        total += tl.where(counts, run.tasks.to(tl.float32) * mean_cost, 0.0)
    load = tl.sum(total, 0) * SHAPE.kv_heads / workers
    rounds = tl.ceil(load / tl.maximum(tl.max(longest, 0), 1))
    # After many rounds the last one's idle SMs cost less than the partial states would.
    room = tl.where(runs.valid & (rounds < 8), load / tl.maximum(rounds, 1.0) * 1.04, 2.0**30).to(tl.int32)
    return tl.maximum(room, tl.max(widest, 0))  # no cut makes a pass shorter than its longest segment


@triton.jit
def _most_later(runs: Runs, cuts: Cuts, limits: tl.tuple, BLOCK: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """The cap on each task's later pieces that keeps partials and items within their buffers."""
    max_partials, max_later = limits
    uncut, zeros = Cuts(room=cuts.room, second_room=cuts.second_room, most=0), tl.zeros([BLOCK], tl.int32)
    partials, uncut_partials, items, tokens, tasks = zeros, zeros, zeros, zeros, zeros
    for block in range(0, count_runs(runs), BLOCK):
        number = block + tl.arange(0, BLOCK)
        run = load_run(runs, number, SHAPE)
        later = _count_later(run, cuts)
        partials += run.tokens * _count_partials(runs, number, run, cuts, SHAPE)
        if runs.tree is not None:
            uncut_partials += run.tokens * _count_partials(runs, number, run, uncut, SHAPE)
        items += run.tasks * later
        tokens += tl.where((later > 0) & ~run.follows, run.tokens, 0)
        tasks += tl.where(later > 0, run.tasks, 0)
    spare = max_partials - tl.sum(uncut_partials, 0)
    most = tl.minimum(spare // tl.maximum(tl.sum(tokens, 0), 1) - 1, max_later // tl.maximum(tl.sum(tasks, 0), 1))
    return tl.where((tl.sum(partials, 0) <= max_partials) & (tl.sum(items, 0) <= max_later), MAX_CONTEXT, most)


@triton.jit
def decide(
    lengths: tl.tuple, tree: Tree, workers: tl.tensor, limits: tl.tuple, BLOCK: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tuple:
    """The last two fields of `Runs`, given its first in `lengths`; and the cuts. `limits` is for `_most_later`."""
    starts, keys, requests, tokens, window = lengths
    valid = _is_valid(Runs(starts, keys, requests, tokens, window, None, 0, True), BLOCK)
    sharers = tl.where(valid, requests, 0)
    if tree is not None:
        everyone = Runs(starts, keys, requests, tokens, window, tree, sharers, valid)
        sharers = _count_sharers(everyone, limits[0], BLOCK, SHAPE)
    runs = Runs(starts, keys, requests, tokens, window, tree, sharers, valid)
    room = _room(runs, workers, False, BLOCK, SHAPE)
    second_room = room if tree is None else _room(runs, workers, True, BLOCK, SHAPE)
    most = _most_later(runs, Cuts(room, second_room, MAX_CONTEXT), limits, BLOCK, SHAPE)
    return sharers, valid, Cuts(room=room, second_room=second_room, most=most)


@triton.jit
def summarize(runs: Runs, cuts: Cuts, number: tl.tensor, SHAPE: tl.constexpr) -> Summary:
    run = load_run(runs, number, SHAPE)
    later = _count_later(run, cuts)
    first_piece_end = tl.minimum(run.end, segment_start(segment_of(run.end - 1) - later + 1))
    return Summary(
        tokens=run.tokens,
        tasks=run.tasks,
        later=later,
        partials=_count_partials(runs, number, run, cuts, SHAPE),
        cost=item_cost(first_piece_end - run.start, run.tile_cost),
        resumes=run.resumes.to(tl.int32),
    )


@triton.jit
def store_records(records: tl.tensor, index: tl.tensor, fields: tl.tuple, live: tl.tensor) -> None:
    for i in tl.static_range(len(fields)):
        tl.store(records + index * len(fields) + i, tl.cast(fields[i], tl.int32), live)


@triton.jit(
    do_not_specialize=["requests", "tokens", "window", "workers", "max_partials", "max_later"],
    do_not_specialize_on_alignment=["cu_seqlens_q", "seqused_k"],
)
def cut_runs(
    summaries: tl.tensor,
    tallies: tl.tensor,
    cu_seqlens_q: tl.tensor,
    seqused_k: tl.tensor,
    requests: tl.int32,
    tokens: tl.int32,
    window: tl.int32,
    tree: Tree,
    workers: tl.int32,
    max_partials: tl.int32,
    max_later: tl.int32,
    SCAN: tl.constexpr,
    BLOCK: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """One program, which decides from SCAN runs at a time. Then it summarizes and tallies `schedule`'s blocks."""
    lengths = cu_seqlens_q, seqused_k, requests, tokens, window
    sharers, valid, cuts = decide(lengths, tree, workers, (max_partials, max_later), SCAN, SHAPE)
    store_records(summaries, 0, (sharers, valid), True)
    runs, so_far = Runs(*lengths, tree, sharers, valid), tl.zeros([BINS], tl.int32)
    for block in range(tl.cdiv(count_runs(runs), BLOCK)):
        number = block * BLOCK + tl.arange(0, BLOCK)
        summary = summarize(runs, cuts, number, SHAPE)
        store_records(summaries + HEADER, number, summary, number < count_runs(runs))
        if count_runs(runs) > BLOCK:  # a lone block has no others to make room for
            so_far += tally(summary)
            tl.store(tallies + block * BINS + tl.arange(0, BINS), so_far)
