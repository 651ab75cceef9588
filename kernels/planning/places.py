"""Finds where a run's records go, among those of the whole batch, from its own block of runs and three tallies.

A tally counts the records of some runs in bins. Items lie in the order of their bins: in each pass the first pieces by
their class of cost, costliest first, and then the later pieces, which fill the gaps. Within a bin, blocks keep their
order. Within a block, first pieces rank by their exact cost.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

CLASSES = tl.constexpr(62)  # of cost, four to each doubling
PASS_BINS = tl.constexpr(63)  # the last is for later pieces
PARTIALS, MERGES, BINS = tl.constexpr(126), tl.constexpr(127), tl.constexpr(128)
AT_ONCE = tl.constexpr(8)  # bins that a block is compared with; all at once would not fit the registers


class Summary(NamedTuple):
    """What it takes to place a run's records among those of the others."""

    tokens: Any
    tasks: Any
    later: Any  # pieces of each task
    partials: Any  # of each token
    cost: Any  # of a first piece
    resumes: Any


class Places(NamedTuple):
    """Where one run's records start, and how many the whole batch has. Items are counted for one head group."""

    first_piece: Any
    later_piece: Any
    partial: Any
    merge: Any
    item_count: Any
    first_pass_items: Any
    merge_count: Any


@triton.jit
def _first_bin(run: Summary) -> tl.tensor:
    """A float's exponent and top two bits count the quarters of doublings, here from a cost of 16."""
    quarters = (run.cost.to(tl.float32).to(tl.int32, bitcast=True) >> 21) - 4 * (127 + 4)
    return run.resumes * PASS_BINS + CLASSES - 1 - tl.minimum(tl.maximum(quarters, 0), CLASSES - 1)


@triton.jit
def _sum_where(condition: tl.tensor, counts: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(condition, counts, 0), 0)


@triton.jit
def tally(block: Summary) -> tl.tensor:
    """The records of a block of runs, in each bin."""
    own_bins, rows = _first_bin(block)[:, None], tl.arange(0, BINS // AT_ONCE)[:, None]
    grid = tl.zeros([BINS // AT_ONCE, AT_ONCE], tl.int32)
    for row in range(tl.min(own_bins) // AT_ONCE, tl.max(own_bins) // AT_ONCE + 1):
        some = row * AT_ONCE + tl.arange(0, AT_ONCE)[None, :]
        grid = tl.where(rows == row, _sum_where(own_bins == some, block.tasks[:, None])[None, :], grid)
    bins, later = tl.arange(0, BINS), block.tasks * block.later
    counts = tl.reshape(grid, [BINS])
    counts = tl.where(bins == CLASSES, _sum_where(block.resumes == 0, later), counts)
    counts = tl.where(bins == PASS_BINS + CLASSES, _sum_where(block.resumes != 0, later), counts)
    counts = tl.where(bins == PARTIALS, tl.sum(block.tokens * block.partials, 0), counts)
    return tl.where(bins == MERGES, _sum_where(block.partials > 0, block.tokens), counts)


@triton.jit
def places_in_block(own: Summary, block: Summary, is_earlier: tl.tensor) -> Places:
    """The places that a run would have if its block were the whole batch."""
    items, merged_tokens = block.tasks * (block.later + 1), tl.where(block.partials > 0, block.tokens, 0)
    earlier_pass = tl.where(block.resumes < own.resumes, items, 0)
    tasks = tl.where(block.resumes == own.resumes, block.tasks, 0)
    is_ahead = (block.cost > own.cost) | ((block.cost == own.cost) & is_earlier)
    return Places(
        first_piece=tl.sum(earlier_pass + tl.where(is_ahead, tasks, 0), 0),
        later_piece=tl.sum(earlier_pass + tasks + tl.where(is_earlier, tasks * block.later, 0), 0),
        partial=_sum_where(is_earlier, block.tokens * block.partials),
        merge=_sum_where(is_earlier, merged_tokens),
        item_count=tl.sum(items, 0),
        first_pass_items=_sum_where(block.resumes == 0, items),
        merge_count=tl.sum(merged_tokens, 0),
    )


@triton.jit
def add_other_blocks(places: Places, own: Summary, tallies: tl.tensor, block: tl.tensor, blocks: tl.tensor) -> Places:
    """Make room for the other blocks' records. Row b of `tallies` counts those of the blocks up to and with b."""
    bins = tl.arange(0, BINS)
    before = tl.load(tallies + (block - 1) * BINS + bins, block > 0, 0)
    has_after = block + 1 < blocks
    total = tl.load(tallies + (blocks - 1) * BINS + bins, has_after, 0)
    others = before + total - tl.load(tallies + block * BINS + bins, has_after, 0)
    first, later = _first_bin(own), own.resumes * PASS_BINS + CLASSES
    return Places(
        first_piece=places.first_piece + _sum_where(bins <= first, tl.where(bins < first, others, before)),
        later_piece=places.later_piece + _sum_where(bins <= later, tl.where(bins < later, others, before)),
        partial=places.partial + _sum_where(bins == PARTIALS, before),
        merge=places.merge + _sum_where(bins == MERGES, before),
        item_count=places.item_count + _sum_where(bins < 2 * PASS_BINS, others),
        first_pass_items=places.first_pass_items + _sum_where(bins < PASS_BINS, others),
        merge_count=places.merge_count + _sum_where(bins == MERGES, others),
    )
