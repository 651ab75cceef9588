"""A batch's lengths and pages as the host sees them, and the checks of their values."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from prefixattn.counts import cdiv, check_count

from .limits import MAX_CONTEXT, MAX_REQUESTS, MAX_TOKENS
from .tensors import check_last_axis, check_tensor

INT32 = (torch.int32,)


class Batch(NamedTuple):
    starts: np.ndarray  # cu_seqlens_q
    fresh: np.ndarray
    keys: np.ndarray  # seqused_k
    table: np.ndarray | None

    def padded(self, tokens: int) -> "Batch":
        """Padding rows are one more request with no keys, whose output is 0."""
        if tokens == self.starts[-1]:
            return self
        starts = np.append(self.starts, tokens)
        return Batch(starts, np.diff(starts), np.append(self.keys, 0), self.table)


def check_batch_tensors(
    cu_seqlens_q: Tensor, seqused_k: Tensor, table: Tensor | None, device: torch.device | None
) -> int:
    """Returns the number of requests."""
    check_tensor("seqused_k", seqused_k, ["requests"], INT32, device)
    requests = seqused_k.shape[0]
    check_count("seqused_k", requests, most=MAX_REQUESTS, of="requests")
    check_tensor("cu_seqlens_q", cu_seqlens_q, ["requests + 1"], INT32, device)
    if cu_seqlens_q.shape[0] != requests + 1:
        raise ValueError(f"cu_seqlens_q must be one longer than seqused_k, got {len(cu_seqlens_q)} and {requests}")
    if table is not None:
        check_tensor("block_table", table, [requests, "max_pages"], INT32, device)
        check_last_axis("block_table", table)
    return requests


def read_batch(cu_seqlens_q: Tensor, seqused_k: Tensor, table: Tensor | None, causal: bool) -> Batch:
    """Waits for the device if the tensors are there."""
    starts, keys = cu_seqlens_q.cpu().numpy().astype(np.int64), seqused_k.cpu().numpy().astype(np.int64)
    fresh = starts[1:] - starts[:-1]
    if starts[0] or np.count_nonzero(fresh < 0):
        raise ValueError(f"cu_seqlens_q must start at 0 and never decrease, got {starts}")
    check_count("cu_seqlens_q", starts[-1], most=MAX_TOKENS, of="fresh tokens")
    wrong = keys.view(np.uint64) > MAX_CONTEXT
    if causal:
        wrong |= (keys < fresh) & (keys > 0)
    if np.count_nonzero(wrong):
        r = wrong.argmax()
        check_count(f"seqused_k[{r}]", keys[r], most=MAX_CONTEXT, of="keys")
        raise ValueError(
            f"seqused_k[{r}] counts cached plus fresh tokens, so it needs {fresh[r]} or more; got {keys[r]}"
        )
    return Batch(starts, fresh, keys, None if table is None else table.cpu().numpy())


def check_pages(batch: Batch, page_size: int, window: int | None, first_slot: np.ndarray | None = None) -> int:
    """Check that each visible key has a slot. Returns how many pages the pool needs."""
    active = ((batch.fresh > 0) & (batch.keys > 0)).nonzero()[0]
    if not len(active):
        return 0
    high = batch.keys[active]
    low = np.maximum(high - batch.fresh[active] - (window - 1), 0) if window else np.zeros(len(high), np.int64)
    if first_slot is not None:
        low, high = low + first_slot[active], high + first_slot[active]
        if low.min() < 0:
            r = active[low.argmin()]
            raise ValueError(f"first_slot[{r}] is {first_slot[r]}, which drops keys that the request can still see")
    columns = 1 if batch.table is None else batch.table.shape[1]
    if np.count_nonzero(high > columns * page_size):
        holder = "a dense k_cache" if batch.table is None else f"block_table, with pages of {page_size},"
        raise ValueError(
            f"seqused_k[{active[high.argmax()]}] needs {high.max()} slots, and {holder} holds {columns * page_size}"
        )
    if batch.table is None:
        return 0
    # Even spans are the requests' pages. The last span runs to the end of the array by itself.
    row = active * columns
    edges = np.empty(2 * len(active), np.int64)
    edges[::2], edges[1::2] = row + low // page_size, row + cdiv(high, page_size)
    highest = np.maximum.reduceat(batch.table.reshape(-1)[: edges[-1]].view(np.uint32), edges[:-1])[::2]
    needed = int(highest.max()) + 1
    if needed > 2**31:
        raise ValueError(f"block_table[{active[highest.argmax()]}] has page {needed - 1 - 2**32} among those in use")
    return needed


def check_pool(needed: int, pool: int) -> None:
    if needed > pool:
        raise ValueError(f"block_table uses page {needed - 1}, and k_cache has {pool} pages")
