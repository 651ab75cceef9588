"""`flash_attn_with_kvcache`, whatever its spelling."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from prefixattn.ops import write_kv
from prefixattn.ops.backends import host_sees
from prefixattn.ops.checks.assertions import assert_on_device
from prefixattn.ops.checks.batch import INT32, check_pages, check_pool, read_batch
from prefixattn.ops.checks.tensors import FLOATS, FP8, check_tensor

from .arguments import CACHE_DTYPES, Arguments, check_range, check_starts
from .attend import Keys, attend


def _packed(
    name: str, rows: Tensor, starts_name: str, starts: Tensor | None, requests: int | None = None
) -> tuple[Tensor, Tensor]:
    """[tokens, heads, dim] and each request's first token, from that or from [requests, tokens, heads, dim]."""
    if starts is not None:
        check_tensor(name, rows, ["tokens", "heads", "dim"], FLOATS)
        check_starts(starts_name, starts, rows, requests)
        return rows, starts
    check_tensor(name, rows, ["requests" if requests is None else requests, "tokens", "heads", "dim"], FLOATS)
    return rows.flatten(0, 1), torch.arange(len(rows) + 1, dtype=torch.int32, device=rows.device) * rows.shape[1]


def _table(page_table: Tensor | None, rows: Tensor | None, k_cache: Tensor, requests: int) -> Tensor | None:
    """`rows` is `cache_batch_idx`, which picks each request's row of the table or of a dense cache."""
    if page_table is not None:
        shape = [requests if rows is None else "rows", "max_pages"]
        check_tensor("page_table", page_table, shape, INT32, k_cache.device)
    if rows is None:
        return page_table
    check_tensor("cache_batch_idx", rows, [requests], INT32, k_cache.device)
    count = len(k_cache if page_table is None else page_table)
    check_range("cache_batch_idx", rows, 0, count - 1, f"pick among the {count} rows of the cache")
    return rows[:, None] if page_table is None else page_table[rows]


def _slot_mapping(starts: Tensor, tokens: int, cached: Tensor, table: Tensor | None, page_size: int) -> Tensor:
    """Where appended tokens go. One with no room gets -1, so that it cannot spill into another request's page."""
    token = torch.arange(tokens, device=starts.device)
    request = (torch.searchsorted(starts, token, right=True) - 1).clamp(0, len(cached) - 1)
    slot = (cached - starts[:-1])[request] + token
    column = slot // page_size
    inside = column.clamp(0, 0 if table is None else table.shape[1] - 1)
    page = request if table is None else table[request, inside].long()
    return torch.where((column == inside) & (token < starts[-1]), page * page_size + slot % page_size, -1)


class _Cache(NamedTuple):
    k: Tensor
    v: Tensor
    table: Tensor | None

    @property
    def slots(self) -> int:
        """Of one request."""
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])


def _cached_lengths(
    cache: _Cache, starts: Tensor, used: int | Tensor | None, leftpad: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each request's slots in use, and the keys among them."""
    requests = len(starts) - 1
    if not isinstance(used, Tensor):
        used = starts.new_full((requests,), cache.slots if used is None else used)
    check_tensor("cache_seqlens", used, [requests], INT32, starts.device)
    check_range("cache_seqlens", used, 0, cache.slots, f"lie within a request's {cache.slots} slots")
    if leftpad is None:
        return used, used.contiguous()
    check_tensor("cache_leftpad", leftpad, [requests], INT32, starts.device)
    check_range("cache_leftpad", leftpad, 0, used, "lie between 0 and cache_seqlens")
    return used, used - leftpad


def _append(call: Arguments, cache: _Cache, used: Tensor, keys: Keys, queries: tuple[Tensor, Tensor]) -> Keys:
    """Write new keys and values after the `used` slots, and return all keys with them."""
    (rows, starts), page_size, options = queries, cache.k.shape[1], call.options(cache.k)
    k, v = call.widened(call.k), call.widened(call.v)
    check_tensor("v", v, k.shape, FLOATS)
    k, new_starts = _packed("k", k, "cu_seqlens_k_new", call.cu_seqlens_k_new, len(used))
    counts = new_starts.diff()
    most, meaning = cache.slots - counts, f"leave room for k in a request's {cache.slots} slots"
    check_range("cache_seqlens", used, 0, most, meaning)
    if not host_sees(used.device):  # or a token would be lost in silence
        assert_on_device(((used >= 0) & (used <= most)).all(), f"cache_seqlens must {meaning}")
    keys = keys._replace(seqused_k=keys.seqused_k + counts)
    # What attention would refuse must be refused before the cache changes. With no queries, it only checks.
    attend(rows[:0], torch.zeros_like(starts), keys, **options)
    for reader in (starts, new_starts) if host_sees(rows.device) else ():
        batch = read_batch(reader, keys.seqused_k, cache.table, causal=False)
        first_slot = None if keys.first_slot is None else keys.first_slot.cpu().numpy()
        check_pool(check_pages(batch, page_size, options["window"], first_slot), len(cache.k))
    scales = {} if call.k.dtype == FP8 else call.descales(cache.k)  # FP8 rows are already scaled
    write_kv(
        k, v.flatten(0, -3), cache.k, cache.v, _slot_mapping(new_starts, len(k), used, cache.table, page_size), **scales
    )
    return keys


def attend_to_cache(call: Arguments) -> Any:
    """Append k and v, if given, at slot `cache_seqlens` of each request, then attend.

    q, k, v: [requests, tokens, heads, dim], or packed, with `cu_seqlens_q` and `cu_seqlens_k_new`.
    k_cache, v_cache: [rows, slots, kv_heads, dim], or with a table [pages, page_size, kv_heads, dim].
    cache_seqlens: slots in use before this call, `cache_leftpad` included; all of them by default.

    Returns the output, shaped like q, or with `return_softmax_lse` also the log-sum-exp, float32
    [requests, q_heads, tokens], or [q_heads, tokens] if q is packed.
    """
    if (call.k is None) != (call.v is None):
        raise ValueError("k and v go together")
    if call.k is not None and call.cache_seqlens is None:
        raise ValueError("appending k and v needs cache_seqlens, which says where they go")
    q = call.widened(call.q)
    rows, starts = _packed("q", q, "cu_seqlens_q", call.cu_seqlens_q)
    check_tensor("k_cache", call.keys, ["pages", "page_size", "kv_heads", "dim"], CACHE_DTYPES, q.device)
    if call.out is not None:
        check_tensor("out", call.out, q.shape, [q.dtype], q.device)
    out = None if call.out is None else call.out.view(rows.shape)
    cache = _Cache(call.keys, call.values, _table(call.block_table, call.cache_batch_idx, call.keys, len(starts) - 1))
    used, lengths = _cached_lengths(cache, starts, call.cache_seqlens, call.cache_leftpad)
    keys = Keys(cache.k, cache.v, lengths, cache.table, call.cache_leftpad)
    if call.k is not None:
        keys = _append(call, cache, used, keys, (rows, starts))

    hints = {"max_seqlen_q": call.max_seqlen_q if q.ndim == 3 else q.shape[1], "max_seqlen_k": call.max_seqlen_k}
    options = {**call.options(cache.k), **hints, "plan": call.plan, "out": out, "return_lse": call.return_softmax_lse}
    result = attend(rows, starts, keys, **options)
    if call.return_softmax_lse:
        return result[0].view(q.shape), result[1].view(q.shape[:-1]).mT.contiguous()
    return result.view(q.shape) if call.out is None else call.out
