"""Deals one wave's chains to the gangs of SMs, cutting long ones at segment boundaries to even the load."""

import heapq
from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from prefixattn.kernels.records import HALF_TILE_COST, ITEM_COST, ITEM_ROWS, TILE_COST, Item
from prefixattn.ops.geometry import BOUNDS, SEGMENT_OF, Geometry

TOLERANCE = 1.02  # of the mean load
_BOUNDS, _SEGMENT_OF = BOUNDS.tolist(), SEGMENT_OF.tolist()


class Deal(NamedTuple):
    """Pieces of chains, gang by gang, each gang's in the order that it takes them."""

    chain: np.ndarray
    copy: np.ndarray  # which of the chain's records over the KV heads
    tiles: np.ndarray | None  # [start, end] of each piece; None if no chain was cut
    counts: np.ndarray  # pieces per gang


def deal(chains: Item, geometry: Geometry, spare_slots: int) -> Deal:
    """`chains` has an array per field. Cuts add at most `spare_slots` partial states; with none, nothing is cut."""
    rates = np.where(chains.rows > ITEM_ROWS // 2, TILE_COST, HALF_TILE_COST)
    costs = (chains.end - chains.start) * rates + ITEM_COST
    order = (-costs).argsort(kind="stable")
    mean = int(costs.sum()) * geometry.copies / geometry.gangs
    target = int(mean * TOLERANCE) + ITEM_COST
    if len(order) * geometry.copies >= geometry.gangs and (even := _back_and_forth(costs, order, target, geometry)):
        return even
    return _fill(chains, rates, order, target, geometry, spare_slots)


def _back_and_forth(costs: np.ndarray, order: np.ndarray, target: int, geometry: Geometry) -> Deal | None:
    """Many even chains need no cuts and no search. Head by head is tried first, since it keeps keys in L2."""
    gangs, copies, count = geometry.gangs, geometry.copies, len(order) * geometry.copies
    ranks = np.arange(-(-count // gangs) * gangs).reshape(-1, gangs)
    ranks[1::2] = ranks[1::2, ::-1]
    dealt, sorted_costs = np.zeros(ranks.size, np.int64), costs[order]
    for by_head in (True, False)[copies == 1 :]:
        dealt[:count].reshape((copies, -1) if by_head else (-1, copies))[:] = (
            sorted_costs if by_head else sorted_costs[:, None]
        )
        if dealt[ranks].sum(0).max() <= (target - ITEM_COST if by_head else target):
            real = count > ranks.T
            major, minor = np.divmod(ranks.T[real], len(order) if by_head else copies)
            return Deal(order[minor if by_head else major], major if by_head else minor, None, real.sum(1))
    return None


def _fill(
    chains: Item, rates: np.ndarray, order: np.ndarray, target: int, geometry: Geometry, spare_slots: int
) -> Deal:
    """Give the least loaded gang the next piece, and fill each up to the target."""
    gangs, copies = geometry.gangs, range(geometry.copies)
    last_taker = min(len(copies), gangs) - 1
    # A load is kept as load * gangs + gang, in a sorted list.
    loads, rests = list(range(gangs)), []
    pieces: list[int] = []  # load before it, chain, copy, start, end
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
                pieces += load, chain, copy, start, cut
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
        pieces += load, chain, copy, cut, end
        if cut > start:
            heapq.heappush(rests, (-_longest_segment(start, cut), -cut, copy, chain, start, rate))

    table = np.array(pieces, np.int64).reshape(-1, 5)
    gang = (table[:, 0] % gangs).astype(np.int16)
    table = table[gang.argsort(kind="stable")].T
    return Deal(table[1], table[2], table[3:], np.bincount(gang, minlength=gangs))


def _longest_segment(start: int, end: int) -> int:
    """Segments never get shorter, so it is the last, if that is whole enough, or the one before."""
    last = _SEGMENT_OF[end - 1]
    edge = _BOUNDS[last]
    return max(end - edge, edge - max(start, _BOUNDS[last - 1])) if edge > start else end - start
