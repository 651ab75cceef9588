"""The host planner: turns a batch into waves of work items, and says where partial states go."""

from typing import NamedTuple

import numpy as np

from prefixattn.kernels.attention.records import NARROW_ROWS, Entry, Item, Merge

from ..checks.batch import Batch
from .balance import deal
from .geometry import BOUNDS, SEGMENT_OF, Geometry
from .sharing import find_sharing
from .tasks import COLUMN, Chains, make_chains

SHORT_TAIL = 16  # tiles; a chain that resumes and is no longer than this goes to the second wave whole


class Work(NamedTuple):
    """The records of one batch. Items lie wave by wave in both orders."""

    queued: np.ndarray  # items, gang by gang, for the Hopper kernel
    queue_sizes: np.ndarray  # [waves * gangs]
    ranked: np.ndarray  # the same items for the plain kernel: wide before narrow, longest first
    rank_sizes: list[int]  # [waves * 2]
    entries: np.ndarray
    merges: np.ndarray
    slots: int
    shares: bool


def plan_work(batch: Batch, geometry: Geometry, *, share: bool = True, split: bool = True) -> Work:
    if not batch.starts[-1]:
        items, none = np.empty((0, len(COLUMN)), np.int32), np.empty((0, 0), np.int32)
        return Work(items, none, items, [], none, none, 0, False)
    sharing = find_sharing(batch, geometry) if share else None
    chains = make_chains(batch, geometry, sharing)
    # Where each chain's folded piece ends, which cutting moves forward.
    fold_ends = chains.fields.end.copy()
    spare_slots = (geometry.slot_budget - (sharing.slots if sharing else 0)) * split

    queued, queue_sizes, ranked, any_cut = [], [], [], False
    rank_sizes: list[int] = []
    for records, origin in _waves(chains) if sharing else [(chains.records, np.arange(len(fold_ends)))]:
        dealt = deal(Item(*records), geometry, spare_slots)
        items = records.T.take(dealt.chain, 0)
        item = Item(*items.T)
        item.head[:] = dealt.copy * geometry.shape.gang
        if dealt.tiles is not None:
            start, end = dealt.tiles
            later, sooner = start > item.start, end < item.end
            item.folds[later] = item.resumes[later] = 0
            item.whole[later | sooner] = 0
            item.start[:], item.end[:] = start, end
            cut = (item.folds & sooner).nonzero()[0]
            fold_ends[origin[dealt.chain[cut]]] = end[cut]
            any_cut |= len(cut) > 0
        item.segment[:] = SEGMENT_OF[item.start]
        narrow = item.rows <= NARROW_ROWS
        rank = np.where(narrow, np.int16(0x7FFF), np.int16(0)) - (item.end - item.start).astype(np.int16)
        narrows = int(np.count_nonzero(narrow))
        queued.append(items)
        queue_sizes.append(dealt.counts)
        ranked.append(items.take(rank.argsort(kind="stable"), 0))
        rank_sizes += len(items) - narrows, narrows

    entries = np.zeros((len(chains.tokens), len(Entry._fields)), np.int32)
    entry, merges, slots = Entry(*entries.T), np.empty((0, len(Merge._fields)), np.int32), 0
    entry.token[:], entry.position[:] = chains.tokens, chains.positions
    if sharing or any_cut:
        first_segments, counts = _slot_counts(chains, fold_ends, geometry)
        merged = (counts > 0).nonzero()[0]
        counts = counts[merged]
        first_slots, slots = counts.cumsum() - counts, int(counts.sum())
        entry.slot_base[merged] = first_slots - first_segments[merged]
        merges = np.array(Merge(chains.tokens[merged], first_slots, counts), np.int32).T
    queues = np.concatenate(queued), np.concatenate(queue_sizes)
    return Work(*queues, np.concatenate(ranked), rank_sizes, entries, merges, slots, sharing is not None)


def _waves(chains: Chains) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each wave's records, and the chains that they come from.

    A chain that starts inside a segment needs the state that a shared run leaves there, so it waits a wave.
    """
    records, chain = chains.records, chains.fields
    segment = SEGMENT_OF[chain.start]
    late = ((chain.start != BOUNDS[segment]) & (chain.folds == 0)).nonzero()[0]
    if not len(late):
        return [(records, np.arange(len(segment)))]
    first, second = records.copy(), records[:, late]
    boundary, start, end = BOUNDS[segment[late] + 1], chain.start[late], chain.end[late]
    second[COLUMN.resumes] = 1
    second[COLUMN.end] = first[COLUMN.start, late] = np.where(end - start <= SHORT_TAIL, end, np.minimum(end, boundary))
    early = (first[COLUMN.start] < chain.end).nonzero()[0]
    return [(first[:, early], early), (second, late)]


def _slot_counts(chains: Chains, fold_ends: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """Per entry, the segment of its first partial state, and how many it has: 0 or less if one item covers it."""
    chain, own = chains.fields, chains.own
    sizes, folding = chain.rows // geometry.shape.group, chain.folds.nonzero()[0]
    folding = folding[chain.first_entry[folding].argsort()]
    first = SEGMENT_OF[fold_ends[folding] - 1].repeat(sizes[folding])
    split = (chain.whole[:own] == 0) | (fold_ends[:own] < chain.end[:own])
    ends = np.where(split, SEGMENT_OF[chain.end[:own] - 1] + 1, 0).repeat(sizes[:own])
    return first, ends - first
