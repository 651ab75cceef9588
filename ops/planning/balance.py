"""Deals one pass's tasks to the queues of SMs, cutting long ones at segment boundaries to even the load."""

import heapq
from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from prefixattn.kernels.attention.records import HALF_TILE_COST, ITEM_COST, ITEM_ROWS, TILE_COST, Item

from .geometry import BOUNDS, SEGMENT_OF, Geometry

TOLERANCE = 1.02  # of the mean load
_BOUNDS, _SEGMENT_OF = BOUNDS.tolist(), SEGMENT_OF.tolist()


class Deal(NamedTuple):
    """Pieces of tasks, queue by queue, each queue's in the order that it takes them."""

    task: np.ndarray
    copy: np.ndarray  # which of the task's records over the KV heads
    tiles: np.ndarray | None  # [start, end] of each piece; None if no task was cut
    counts: np.ndarray  # pieces per queue


def deal(tasks: Item, geometry: Geometry, spare_partials: int) -> Deal:
    """`tasks` has an array per field. Cuts to those that fold add at most `spare_partials` partial states."""
    queues, copies = geometry.queues, geometry.head_groups
    rates = np.where(tasks.rows > ITEM_ROWS // 2, TILE_COST, HALF_TILE_COST)
    costs = (tasks.end - tasks.start) * rates + ITEM_COST
    order = (-costs).argsort(kind="stable")
    target = int(int(costs.sum()) * copies / queues * TOLERANCE) + ITEM_COST
    count, pieces = len(order) * copies, []
    loads: np.ndarray = np.zeros(queues)

    if count >= queues:
        # Many even tasks need no cuts and no search: they go to the queues back and forth, longest first.
        # Head by head is tried first, since it keeps keys in L2.
        ranks = np.arange(count)
        queue = np.minimum(turn := ranks % (2 * queues), 2 * queues - 1 - turn)
        for by_head in (True, False)[copies == 1 :]:
            copy, rank = np.divmod(ranks, len(order)) if by_head else np.divmod(ranks, copies)[::-1]
            task = order[rank]
            if np.bincount(queue, dealt := costs[task]).max() <= target - ITEM_COST:
                return _by_queue(np.array([queue, task, copy]), queues)
        # So do the first rounds of uneven ones, as long as they leave each queue room for the longest.
        early = int(dealt[::queues].cumsum().searchsorted(target - dealt[0])) * queues // copies
        queue, task, copy, dealt = (column[: early * copies] for column in (queue, task, copy, dealt))
        pieces.append(np.array([queue, task, copy, tasks.start[task], tasks.end[task]]))
        loads, order = np.bincount(queue, dealt, queues), order[early:]

    pieces.append(_fill(tasks, rates, order, loads, target, geometry, spare_partials))
    return _by_queue(np.concatenate(pieces, 1), queues)


def _by_queue(pieces: np.ndarray, queues: int) -> Deal:
    """`pieces` has the rows queue, task and copy, and if any task was cut, start and end."""
    queue = pieces[0].astype(np.int16)  # which numpy sorts by radix
    pieces = pieces.take(queue.argsort(kind="stable"), 1)
    return Deal(pieces[1], pieces[2], pieces[3:] if len(pieces) > 3 else None, np.bincount(queue, minlength=queues))


def _fill(
    tasks: Item,
    rates: np.ndarray,
    order: np.ndarray,
    taken: np.ndarray,
    target: int,
    geometry: Geometry,
    spare_partials: int,
) -> np.ndarray:
    """Give the least loaded queue the next piece, and fill each up from what it has `taken` to the target."""
    queues, copies = geometry.queues, range(geometry.head_groups)
    last_taker = min(len(copies), queues) - 1
    # A load is kept as load * queues + queue, in a sorted list.
    loads, rests = sorted((taken.astype(np.int64) * queues + np.arange(queues)).tolist()), []
    pieces: list[int] = []
    columns = np.array([order, tasks.start[order], tasks.end[order], tasks.folds[order], rates[order]])
    for task, start, end, folds, rate in zip(*columns.tolist()):
        cut = start
        if folds:
            # Only a piece from the rows' first tile folds in the kernel, and all heads must stop at one segment.
            cut = start + (target - ITEM_COST - loads[last_taker] // queues) // rate
            if cut < end:
                last = _SEGMENT_OF[end - 1]
                affordable = spare_partials // (tokens := int(tasks.rows[task]) // geometry.shape.group)
                segment = max(_SEGMENT_OF[max(cut, 0)], _SEGMENT_OF[start] + 1, last + 2 - affordable)
                cut = _BOUNDS[segment] if segment <= last else end
                spare_partials -= tokens * (last + 2 - segment) * (cut < end)
            else:
                cut = end
            cost = ((cut - start) * rate + ITEM_COST) * queues
            for copy in copies:
                load = loads.pop(0)
                insort(loads, load + cost)
                pieces += load % queues, task, copy, start, cut
        if cut < end:
            rests += [(-_longest_segment(cut, end), -end, copy, task, cut, rate) for copy in copies]

    # The rest goes from the far end, so that short segments are left to fill the gaps.
    heapq.heapify(rests)
    while rests:
        _, end, copy, task, start, rate = heapq.heappop(rests)
        end, load = -end, loads.pop(0)
        earliest = end - (target - ITEM_COST - load // queues) // rate
        cut = start
        if earliest > start:
            cut = max(start, _BOUNDS[min(bisect_left(_BOUNDS, earliest), _SEGMENT_OF[end - 1])])
        insort(loads, load + ((end - cut) * rate + ITEM_COST) * queues)
        pieces += load % queues, task, copy, cut, end
        if cut > start:
            heapq.heappush(rests, (-_longest_segment(start, cut), -cut, copy, task, start, rate))

    return np.array(pieces, np.int64).reshape(-1, 5).T


def _longest_segment(start: int, end: int) -> int:
    """Segments never get shorter, so it is the last, if that is whole enough, or the one before."""
    last = _SEGMENT_OF[end - 1]
    edge = _BOUNDS[last]
    return max(end - edge, edge - max(start, _BOUNDS[last - 1])) if edge > start else end - start
