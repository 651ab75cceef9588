"""Cuts a batch's rows into tasks: one tile of rows over one run of keys, for every KV head."""

from typing import NamedTuple

import numpy as np

from prefixattn.counts import cdiv
from prefixattn.kernels.attention.records import Item, tile_span

from ..checks.batch import Batch
from .geometry import Geometry
from .sharing import Sharing

COLUMN = Item(*range(len(Item._fields)))


class Tasks(NamedTuple):
    """Each entry lies in exactly one task that folds, and in exactly one of the first `own`, which end its keys."""

    records: np.ndarray  # [fields, tasks]: each task as one item of head 0
    fields: Item  # its rows, by name
    own: int
    tokens: np.ndarray  # per entry
    positions: np.ndarray


def make_tasks(batch: Batch, geometry: Geometry, sharing: Sharing | None) -> Tasks:
    """Entries follow `sharing.order`, so that the tokens of a shared run lie together."""
    if sharing:
        request, fresh, keys = sharing.order, batch.fresh[sharing.order], batch.keys[sharing.order]
        edges = np.concatenate([[0], fresh.cumsum()])
    else:
        request, fresh, keys, edges = np.arange(len(batch.keys)), batch.fresh, batch.keys, batch.starts
    entries, first_entry, cached = np.arange(edges[-1], dtype=np.int32), edges[:-1], keys - fresh
    tokens = entries + (batch.starts[request] - first_entry).astype(np.int32).repeat(fresh) if sharing else entries
    positions = entries + (cached - first_entry).astype(np.int32).repeat(fresh)

    records = _own_tasks(np.array([request, first_entry, fresh, keys]), geometry)
    own = records.shape[1]
    if sharing:
        records = _with_shared_tasks(records, sharing, edges.tolist(), cached.tolist(), keys.tolist(), geometry)
    return Tasks(records, Item(*records), own, tokens, positions)


def _own_tasks(requests: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Over all of their rows' keys. `requests` has the rows request, first entry, fresh tokens and keys."""
    shape, per_task = geometry.shape, geometry.task_tokens
    counts = cdiv(requests[2], per_task)
    request, first_entry, fresh, keys = requests.repeat(counts, 1)
    offset = (np.arange(len(request)) - (counts.cumsum() - counts).repeat(counts)) * per_task
    size, cached = np.minimum(fresh - offset, per_task), keys - fresh
    low, zero, one = cached + offset, np.zeros_like(size), np.ones_like(size)
    start, end, mask_until, mask_from = tile_span(low, low + size - 1, keys, geometry.reach, shape.causal, shape.tile)
    tiles = start, end, mask_until, mask_from, cached - (geometry.reach - 1), keys
    task = Item(first_entry + offset, size * shape.group, zero, request, *tiles, zero, one, zero, one)
    return np.array(task, np.int32)


def _with_shared_tasks(
    own: np.ndarray, sharing: Sharing, edges: list[int], cached: list[int], keys: list[int], geometry: Geometry
) -> np.ndarray:
    """Add each run's tasks, and make its requests' own start where it ends. The lists follow `sharing.order`."""
    shape, per_task, shared = geometry.shape, geometry.task_tokens, []
    own_edges = own[COLUMN.first_entry].searchsorted(edges).tolist()
    for low, high, start, end, folds in sharing.runs:
        members = own[:, own_edges[low] : own_edges[high]]
        members[COLUMN.start], members[COLUMN.folds], members[COLUMN.whole] = end, 0, 0
        # Every row sees up to the run's end, so only the window masks anything.
        earliest, latest = min(cached[low:high]), max(keys[low:high]) - 1
        mask_until = tile_span(earliest, latest, 0, geometry.reach, True, shape.tile)[2]
        tiles = start, end, mask_until, end, earliest - (geometry.reach - 1), end * shape.tile
        for first in range(edges[low], edges[high], per_task):
            rows = min(edges[high] - first, per_task) * shape.group
            shared.append(Item(first, rows, 0, int(sharing.order[low]), *tiles, 0, folds, 0, 0))
    return np.concatenate([own, np.array(shared, np.int32).T], 1)
