"""Cuts a batch's rows into chains: one tile of rows over one run of keys, for every KV head."""

from typing import NamedTuple

import numpy as np

from prefixattn.kernels.records import Item, tile_span
from prefixattn.ops.batch import Batch
from prefixattn.ops.geometry import Geometry
from prefixattn.ops.sharing import Sharing

COLUMN = Item(*range(len(Item._fields)))


class Chains(NamedTuple):
    """Each entry lies in exactly one chain that folds, and in exactly one of the first `own`, which end its keys."""

    records: np.ndarray  # [fields, chains]: each chain as one item of head 0
    own: int
    tokens: np.ndarray  # per entry
    positions: np.ndarray


def make_chains(batch: Batch, geometry: Geometry, sharing: Sharing | None) -> Chains:
    shape, per_chain, total = geometry.shape, geometry.chain_tokens, int(batch.starts[-1])
    if sharing:
        request, fresh, keys = sharing.order, batch.fresh[sharing.order], batch.keys[sharing.order]
        edges = np.concatenate([[0], fresh.cumsum()])
    else:
        request, fresh, keys, edges = np.arange(len(batch.keys)), batch.fresh, batch.keys, batch.starts
    entries, first_entry, cached = np.arange(total, dtype=np.int32), edges[:-1], keys - fresh
    tokens = entries + (batch.starts[request] - first_entry).astype(np.int32).repeat(fresh) if sharing else entries
    positions = entries + (cached - first_entry).astype(np.int32).repeat(fresh)

    # A span is a request's own keys or a shared run: (request, first entry, tokens, keys, least cached, most keys).
    spans = np.array([request, first_entry, fresh, keys, cached, keys])
    if sharing:
        starts = np.full(len(request) + len(sharing.runs), -1)  # -1: at the rows' first key
        shared = []
        for index, (low, high, first, last, folds) in enumerate(sharing.runs, len(request)):
            starts[low:high], starts[index] = last, -1 if folds else first
            extent = (cached[low:high].min(), keys[low:high].max()) if geometry.window else (0, 0)
            shared.append((request[low], edges[low], edges[high] - edges[low], last * shape.tile, *extent))
        spans = np.concatenate([spans, np.array(shared).T], 1)

    counts = (spans[2] + (per_chain - 1)) // per_chain
    span, ends = np.arange(len(counts)).repeat(counts), counts.cumsum()
    offset = (np.arange(len(span)) - (ends - counts)[span]) * per_chain
    request, first_entry, fresh, keys, cached, most_keys = spans[:, span]
    size, own = np.minimum(fresh - offset, per_chain), int(ends[len(batch.keys) - 1])
    position = cached + offset
    start, end, mask_until, mask_from = tile_span(
        position, position + size - 1, keys, geometry.reach, shape.causal, shape.tile
    )

    records = np.zeros((len(COLUMN), len(span)), np.int32)
    chain = Item(*records)
    chain.folds[:] = 1
    if sharing:
        oldest, _, until, _ = tile_span(cached[own:], most_keys[own:] - 1, 0, geometry.reach, True, shape.tile)
        start[own:], mask_until[own:] = oldest, until
        end[own:] = mask_from[own:] = keys[own:] // shape.tile
        chain.folds[:] = starts[span] < 0
        start = np.where(chain.folds, start, starts[span])
    chain.first_entry[:], chain.rows[:], chain.request[:] = first_entry + offset, size * shape.group, request
    chain.start[:], chain.end[:], chain.mask_until[:], chain.mask_from[:] = start, end, mask_until, mask_from
    chain.first_key[:], chain.keys[:] = cached - (geometry.reach - 1), keys
    chain.whole[:own] = chain.folds[:own]
    return Chains(records, own, tokens, positions)
