"""The host planner: turns a batch into passes of work items, and says where partial states go."""

from typing import NamedTuple

import numpy as np

from prefixattn.kernels.attention.records import NARROW_ROWS, Entry, Item, Merge

from ..checks.batch import Batch
from .balance import deal
from .geometry import BOUNDS, SEGMENT_OF, Geometry
from .sharing import find_sharing
from .tasks import COLUMN, Tasks, make_tasks

SHORT_TAIL = 16  # tiles; a task that resumes and is no longer than this goes to the second pass whole


class Work(NamedTuple):
    """The records of one batch. Items lie pass by pass in both orders."""

    queued: np.ndarray  # items, queue by queue, for the Hopper kernel
    queue_sizes: np.ndarray  # [passes * queues]
    ranked: np.ndarray  # the same items for the Triton kernel: wide before narrow, longest first
    rank_sizes: list[int]  # [passes * 2]
    entries: np.ndarray
    merges: np.ndarray
    partials: int
    shares: bool


def plan_work(batch: Batch, geometry: Geometry, *, share: bool = True, split: bool = True) -> Work:
    if not batch.starts[-1]:
        items, none = np.empty((0, len(COLUMN)), np.int32), np.empty((0, 0), np.int32)
        return Work(items, none, items, [], none, none, 0, False)
    sharing = find_sharing(batch, geometry) if share else None
    tasks = make_tasks(batch, geometry, sharing)
    # Where each task's folded piece ends, which cutting moves forward.
    fold_ends = tasks.fields.end.copy()
    spare_partials = (geometry.partial_budget - (sharing.partials if sharing else 0)) * split

    queued, queue_sizes, ranked, any_cut = [], [], [], False
    rank_sizes: list[int] = []
    for records, origin in _passes(tasks) if sharing else [(tasks.records, np.arange(len(fold_ends)))]:
        dealt = deal(Item(*records), geometry, spare_partials)
        items = records.T.take(dealt.task, 0)
        item = Item(*items.T)
        item.head[:] = dealt.copy * geometry.shape.head_group
        if dealt.tiles is not None:
            start, end = dealt.tiles
            later, sooner = start > item.start, end < item.end
            item.folds[later] = item.resumes[later] = 0
            item.whole[later | sooner] = 0
            item.start[:], item.end[:] = start, end
            cut = (item.folds & sooner).nonzero()[0]
            fold_ends[origin[dealt.task[cut]]] = end[cut]
            any_cut |= len(cut) > 0
        item.segment[:] = SEGMENT_OF[item.start]
        narrow = item.rows <= NARROW_ROWS
        rank = np.where(narrow, np.int16(0x7FFF), np.int16(0)) - (item.end - item.start).astype(np.int16)
        narrows = int(np.count_nonzero(narrow))
        queued.append(items)
        queue_sizes.append(dealt.counts)
        ranked.append(items.take(rank.argsort(kind="stable"), 0))
        rank_sizes += len(items) - narrows, narrows

    entries = np.zeros((len(tasks.tokens), len(Entry._fields)), np.int32)
    entry, merges, partials = Entry(*entries.T), np.empty((0, len(Merge._fields)), np.int32), 0
    entry.token[:], entry.position[:] = tasks.tokens, tasks.positions
    if sharing or any_cut:
        first_segments, counts = _partial_counts(tasks, fold_ends, geometry)
        merged = (counts > 0).nonzero()[0]
        counts = counts[merged]
        first_partials, partials = counts.cumsum() - counts, int(counts.sum())
        entry.partial_base[merged] = first_partials - first_segments[merged]
        merges = np.array(Merge(tasks.tokens[merged], first_partials, counts), np.int32).T
    queues = np.concatenate(queued), np.concatenate(queue_sizes)
    return Work(*queues, np.concatenate(ranked), rank_sizes, entries, merges, partials, sharing is not None)


def _passes(tasks: Tasks) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each pass's records, and the tasks that they come from.

    A task that starts inside a segment needs the state that a shared run leaves there, so it waits a pass.
    """
    records, task = tasks.records, tasks.fields
    segment = SEGMENT_OF[task.start]
    late = ((task.start != BOUNDS[segment]) & (task.folds == 0)).nonzero()[0]
    if not len(late):
        return [(records, np.arange(len(segment)))]
    first, second = records.copy(), records[:, late]
    boundary, start, end = BOUNDS[segment[late] + 1], task.start[late], task.end[late]
    second[COLUMN.resumes] = 1
    second[COLUMN.end] = first[COLUMN.start, late] = np.where(end - start <= SHORT_TAIL, end, np.minimum(end, boundary))
    early = (first[COLUMN.start] < task.end).nonzero()[0]
    return [(first[:, early], early), (second, late)]


def _partial_counts(tasks: Tasks, fold_ends: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """Per entry, the segment of its first partial state, and how many it has: 0 or less if one item covers it."""
    task, own = tasks.fields, tasks.own
    sizes, folding = task.rows // geometry.shape.group, task.folds.nonzero()[0]
    folding = folding[task.first_entry[folding].argsort()]
    first = SEGMENT_OF[fold_ends[folding] - 1].repeat(sizes[folding])
    split = (task.whole[:own] == 0) | (fold_ends[:own] < task.end[:own])
    ends = np.where(split, SEGMENT_OF[task.end[:own] - 1] + 1, 0).repeat(sizes[:own])
    return first, ends - first
