"""Deals one wave's chains to the gangs of SMs, cutting long ones at segment boundaries to even the load."""

import heapq
from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from prefixattn.kernels.attention.records import HALF_TILE_COST, ITEM_COST, ITEM_ROWS, TILE_COST, Item

from .geometry import BOUNDS, SEGMENT_OF, Geometry

TOLERANCE = 1.02  # of the mean load
_BOUNDS, _SEGMENT_OF = BOUNDS.tolist(), SEGMENT_OF.tolist()


class Deal(NamedTuple):
    """Pieces of chains, gang by gang, each gang's in the order that it takes them."""

    chain: np.ndarray
    copy: np.ndarray  # which of the chain's records over the KV heads
    tiles: np.ndarray | None  # [start, end] of each piece; None if no chain was cut
    counts: np.ndarray  # pieces per gang


def deal(chains: Item, geometry: Geometry, spare_slots: int) -> Deal:
    """`chains` has an array per field. Cuts to those that fold add at most `spare_slots` partial states."""
    gangs, copies = geometry.gangs, geometry.copies
    rates = np.where(chains.rows > ITEM_ROWS // 2, TILE_COST, HALF_TILE_COST)
    costs = (chains.end - chains.start) * rates + ITEM_COST
    order = (-costs).argsort(kind="stable")
    target = int(int(costs.sum()) * copies / gangs * TOLERANCE) + ITEM_COST
    count, pieces = len(order) * copies, []
    loads: np.ndarray = np.zeros(gangs)

    if count >= gangs:
        # Many even chains need no cuts and no search: they go to the gangs back and forth, longest first.
        # Head by head is tried first, since it keeps keys in L2.
        ranks = np.arange(count)
        gang = np.minimum(turn := ranks % (2 * gangs), 2 * gangs - 1 - turn)
        for by_head in (True, False)[copies == 1 :]:
            copy, rank = np.divmod(ranks, len(order)) if by_head else np.divmod(ranks, copies)[::-1]
            chain = order[rank]
            if np.bincount(gang, dealt := costs[chain]).max() <= target - ITEM_COST:
                return _by_gang(np.array([gang, chain, copy]), gangs)
        # So do the first rounds of uneven ones, as long as they leave each gang room for the longest.
        early = int(dealt[::gangs].cumsum().searchsorted(target - dealt[0])) * gangs // copies
        gang, chain, copy, dealt = (column[: early * copies] for column in (gang, chain, copy, dealt))
        pieces.append(np.array([gang, chain, copy, chains.start[chain], chains.end[chain]]))
        loads, order = np.bincount(gang, dealt, gangs), order[early:]

    pieces.append(_fill(chains, rates, order, loads, target, geometry, spare_slots))
    return _by_gang(np.concatenate(pieces, 1), gangs)


def _by_gang(pieces: np.ndarray, gangs: int) -> Deal:
    """`pieces` has the rows gang, chain and copy, and if any chain was cut, start and end."""
    gang = pieces[0].astype(np.int16)  # which numpy sorts by radix
    pieces = pieces.take(gang.argsort(kind="stable"), 1)
    return Deal(pieces[1], pieces[2], pieces[3:] if len(pieces) > 3 else None, np.bincount(gang, minlength=gangs))


def _fill(
    chains: Item,
    rates: np.ndarray,
    order: np.ndarray,
    taken: np.ndarray,
    target: int,
    geometry: Geometry,
    spare_slots: int,
) -> np.ndarray:
    """Give the least loaded gang the next piece, and fill each up from what it has `taken` to the target."""
    gangs, copies = geometry.gangs, range(geometry.copies)
    last_taker = min(len(copies), gangs) - 1
    # A load is kept as load * gangs + gang, in a sorted list.
    loads, rests = sorted((taken.astype(np.int64) * gangs + np.arange(gangs)).tolist()), []
    pieces: list[int] = []
    columns = np.array([order, chains.start[order], chains.end[order], chains.folds[order], rates[order]])
    for chain, start, end, folds, rate in zip(*columns.tolist()):
        cut = start
        if folds:
            # Only a piece from the rows' first tile folds in the kernel, and all heads must stop at one segment.
            cut = start + (target - ITEM_COST - loads[last_taker] // gangs) // rate
            if cut < end:
                last = _SEGMENT_OF[end - 1]
                affordable = spare_slots // (tokens := int(chains.rows[chain]) // geometry.shape.group)
                segment = max(_SEGMENT_OF[max(cut, 0)], _SEGMENT_OF[start] + 1, last + 2 - affordable)
                cut = _BOUNDS[segment] if segment <= last else end
                spare_slots -= tokens * (last + 2 - segment) * (cut < end)
            else:
                cut = end
            cost = ((cut - start) * rate + ITEM_COST) * gangs
            for copy in copies:
                load = loads.pop(0)
                insort(loads, load + cost)
                pieces += load % gangs, chain, copy, start, cut
        if cut < end:
            rests += [(-_longest_segment(cut, end), -end, copy, chain, cut, rate) for copy in copies]

    # The rest goes from the far end, so that short segments are left to fill the gaps.
    heapq.heapify(rests)
    while rests:
        _, end, copy, chain, start, rate = heapq.heappop(rests)
        end, load = -end, loads.pop(0)
        earliest = end - (target - ITEM_COST - load // gangs) // rate
        cut = start
        if earliest > start:
            cut = max(start, _BOUNDS[min(bisect_left(_BOUNDS, earliest), _SEGMENT_OF[end - 1])])
        insort(loads, load + ((end - cut) * rate + ITEM_COST) * gangs)
        pieces += load % gangs, chain, copy, cut, end
        if cut > start:
            heapq.heappush(rests, (-_longest_segment(start, cut), -cut, copy, chain, start, rate))

    return np.array(pieces, np.int64).reshape(-1, 5).T


def _longest_segment(start: int, end: int) -> int:
    """Segments never get shorter, so it is the last, if that is whole enough, or the one before."""
    last = _SEGMENT_OF[end - 1]
    edge = _BOUNDS[last]
    return max(end - edge, edge - max(start, _BOUNDS[last - 1])) if edge > start else end - start
