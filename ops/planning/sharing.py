"""Finds, from the block table alone, the runs of tiles that several requests can read together."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from prefixattn.counts import cdiv

from ..checks.batch import Batch
from .geometry import BOUNDS, SEGMENT_OF, Geometry

WORTHWHILE = 0.8  # share when it leaves this fraction of the tiles of rows, or less
SECOND_PASS_TILES = 4  # what a second launch must save each SM


class Run(NamedTuple):
    """Tiles that `order[low:high]` have in common."""

    low: int
    high: int
    start: int
    end: int
    folds: bool  # it holds their first keys


class Sharing(NamedTuple):
    order: np.ndarray  # all requests, so that each run's lie together
    runs: list[Run]  # a run comes before those that continue it
    partials: int  # the most partial states that they can cost


def find_sharing(batch: Batch, geometry: Geometry) -> Sharing | None:
    """Only a request's first run folds in the kernel, so sharing costs partial states. Those are kept to budget."""
    tile, page = geometry.shape.tile, geometry.shape.page
    if batch.table is None or page is None or len(batch.keys) < 2:
        return None
    if not (-batch.fresh % geometry.task_tokens * WORTHWHILE >= batch.fresh * (1 - WORTHWHILE)).any():
        return None  # every request all but fills its own tiles of rows
    cached = batch.keys - batch.fresh
    first = np.maximum(cached - (geometry.reach - 1), 0) // tile
    # Every row sees the whole of these tiles, but for its window, and has a later tile of its own.
    last = (cached if geometry.shape.causal else batch.keys - 1) // tile
    eligible = (last > first) & (batch.fresh > 0)
    if geometry.window:  # the later rows of a long suffix start on later tiles
        eligible &= batch.fresh <= tile
    members = eligible.nonzero()[0]
    if len(set(batch.table[members, first[members] * tile // page].tolist())) == len(members):
        return None

    members, common = _sort_by_pages(batch.table, members, first, last, tile, page)
    order = np.concatenate([members, (~eligible).nonzero()[0]])
    fresh, last_segments = batch.fresh[members], SEGMENT_OF[(batch.keys[members] - 1) // tile]
    count, budget = len(members), geometry.partial_budget * 3 // 4  # the rest is for splitting
    while count > 1:
        runs = _runs(common[: count - 1], first[members].tolist(), fresh, geometry)
        partials = sum(
            int(fresh[run.low : run.high] @ (last_segments[run.low : run.high] - (SEGMENT_OF[run.end - 1] - 1)))
            for run in runs
            if run.folds
        )
        if partials <= budget:
            return Sharing(order, runs, partials) if runs else None
        count = int(count * min(budget / partials, 0.9))
    return None


def _sort_by_pages(
    table: np.ndarray, members: np.ndarray, first: np.ndarray, last: np.ndarray, tile: int, page: int
) -> tuple[np.ndarray, np.ndarray]:
    """The requests in the order of their pages, and the tile at which each parts from the next."""
    tiles = int(last[members].max())
    # One page per tile orders them well enough: a wrong order loses sharing, and the comparison below is exact.
    samples = (table[:, :: tile // page] if tile % page == 0 else table[:, np.arange(tiles) * tile // page]).tobytes()
    row = len(samples) // len(table)
    spans = zip(members.tolist(), first[members].tolist(), last[members].tolist())
    members = np.array([r for *_, r in sorted((a, samples[r * row + 4 * a : r * row + 4 * b], r) for r, a, b in spans)])

    first, last = first[members], last[members]
    pages = table[members, : cdiv(tiles * tile, page)]
    differs = np.ones((len(members) - 1, pages.shape[1] + 1), bool)
    np.not_equal(pages[1:], pages[:-1], out=differs[:, :-1])
    if first[-1]:  # pages behind a window may have been given away
        differs &= np.arange(differs.shape[1]) >= (first[1:] * tile // page)[:, None]
    common = np.minimum(differs.argmax(1) * page // tile, np.minimum(last[1:], last[:-1]))
    return members, np.where((first[1:] == first[:-1]) & (common > first[1:]), common, -1)


def _runs(common: np.ndarray, first: list[int], fresh: np.ndarray, geometry: Geometry) -> list[Run]:
    """Walk the tree of shared pages. It forks only at segment boundaries, which bounds its depth."""
    forks = np.where(common < 0, -1, BOUNDS[SEGMENT_OF[common]]).tolist()
    tokens_before, per_task, runs = [0, *fresh.cumsum().tolist()], geometry.task_tokens, []

    def children(low: int, high: int, fork: int) -> list[tuple[int, int]]:
        return list(pairwise([low, *(i + 1 for i in range(low, high - 1) if forks[i] == fork), high]))

    def tasks(groups: list[tuple[int, int]]) -> int:
        return -sum([(tokens_before[low] - tokens_before[high]) // per_task for low, high in groups])

    def walk(low: int, high: int, start: int) -> None:
        fork = min(forks[low : high - 1])
        groups = children(low, high, fork)
        apart, together = tasks(groups), tasks([(low, high)])
        if together <= WORTHWHILE * apart:
            if fork > start:
                runs.append(Run(low, high, start, fork, start == first[low]))
                start = fork
            # Going on into the segment needs a second pass, which has to pay for its launch.
            if len(groups) == high - low:
                end = int(common[low : high - 1].min())
                if (end - start) * (apart - together) * geometry.shape.kv_heads > SECOND_PASS_TILES * geometry.workers:
                    runs.append(Run(low, high, start, end, start == first[low]))
        for child_low, child_high in groups:
            if child_high - child_low > 1:
                walk(child_low, child_high, start)

    for low, high in children(0, len(forks) + 1, -1):
        if high - low > 1:
            walk(low, high, first[low])
    return runs
