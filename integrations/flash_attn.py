"""`flash_attn_varlen_func` as vLLM's fork spells it, and `flash_attn_with_kvcache` as FlashAttention-3 does.

Neither waits for the device, so the values of lengths and page numbers are checked in CPU tensors only.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prefixattn.ops import paged_attention, write_kv
from prefixattn.ops.checks.batch import INT32, check_pages, check_pool, read_batch
from prefixattn.ops.checks.tensors import FLOATS, FP8, check_tensor

_CACHE_DTYPES = (*FLOATS, FP8)
_VARLEN_UNSUPPORTED = {
    "q_v": None,
    "dropout_p": 0,
    "return_attn_probs": False,
    "output_scale": None,
    "cp_world_size": 1,
    "cp_rank": 0,
    "cp_tot_seqused_k": None,
    "mask_mod": None,
    "block_sparse_tensors": None,
    "aux_tensors": None,
    "aux_tensor_leading_dims": None,
    "dynamic_causal": None,
    "gather_kv_indices": None,
    "gather_kv_valid_length": None,
}
_KVCACHE_UNSUPPORTED = {
    "qv": None,
    "rotary_cos": None,
    "rotary_sin": None,
    "rotary_seqlens": None,
    "attention_chunk": 0,
}


def _refuse(arguments: dict[str, Any], unsupported: Mapping[str, object]) -> None:
    """`unsupported` has the one value that each of those arguments may have, besides None."""
    for name, default in unsupported.items():
        if arguments[name] is not None and (default is None or arguments[name] != default):
            raise NotImplementedError(f"prefixattn cannot honour {name}: leave it at its default")


def _per_head(name: str, values: Tensor | None) -> Tensor | None:
    """FlashAttention takes a row for each request. Only the strides can show without a wait that all are the same."""
    if values is None or values.ndim != 2:
        return values
    if len(values) > 1 and values.stride(0):
        raise NotImplementedError(f"{name} cannot differ between requests: pass one row, or expand it over the batch")
    return values[0] if len(values) else None


def _descale(name: str, descale: Tensor | None, scaled: Tensor) -> Tensor | None:
    """FlashAttention descales FP8 tensors only, and its callers pass ones for the others."""
    if scaled.dtype == FP8:
        return _per_head(name, descale)
    if descale is not None and descale.is_cpu and (descale != 1).any():
        raise ValueError(f"{name} applies to {FP8}, so with {scaled.dtype} it must be None or 1")
    return None


def _options(
    tensors: tuple[Tensor, Tensor, Tensor],
    descales: tuple[Tensor | None, Tensor | None, Tensor | None],
    causal: bool,
    window_size: Sequence[int] | None,
    softcap: float,
) -> dict[str, Any]:
    """`window_size` counts the keys on either side of a token's own; a negative side has no limit."""
    left, right = (-1, -1) if window_size is None else window_size
    causal = bool(causal) or right == 0
    if not causal and max(left, right) >= 0:
        raise NotImplementedError(f"window_size={window_size} shows later keys: it needs causal=True or (left, 0)")
    _, k_scale, v_scale = map(_descale, ("q_descale", "k_descale", "v_descale"), descales, tensors)
    window = left + 1 if left >= 0 else None
    return {"causal": causal, "window": window, "softcap": softcap or None, "k_scale": k_scale, "v_scale": v_scale}


def _check_range(name: str, values: Tensor, low: Tensor | int, high: Tensor | int, meaning: str) -> None:
    if values.is_cpu and ((values < low) | (values > high)).any():
        raise ValueError(f"{name} must {meaning}, got {values}")


def _check_starts(name: str, starts: Tensor, rows: Tensor, requests: int | None = None) -> None:
    check_tensor(name, starts, ["requests + 1" if requests is None else requests + 1], INT32, rows.device)
    _check_range(name, starts[:1], 0, 0, "start at 0")
    _check_range(name, starts[1:], starts[:-1], len(rows), f"never decrease, and end within the {len(rows)} tokens")


def _varlen_keys(
    k: Tensor, v: Tensor, cu_seqlens_k: Tensor | None, seqused_k: Tensor | None, table: Tensor | None, requests: int
) -> dict[str, Any]:
    """Paged or packed keys, as the arguments of `paged_attention`."""
    if cu_seqlens_k is None:
        if seqused_k is None:
            raise ValueError("the lengths of the keys are missing: pass seqused_k or cu_seqlens_k")
        return {"k_cache": k, "v_cache": v, "seqused_k": seqused_k, "block_table": table}
    if table is not None:
        raise ValueError("block_table goes with seqused_k, not with cu_seqlens_k")
    check_tensor("k", k, ["keys", "kv_heads", "dim"], _CACHE_DTYPES)
    check_tensor("v", v, k.shape, [k.dtype])
    _check_starts("cu_seqlens_k", cu_seqlens_k, k, requests)
    # A dense cache whose pages all are the whole buffer. Each request starts at its own slot.
    return {
        "k_cache": k.expand(requests, *k.shape),
        "v_cache": v.expand(requests, *v.shape),
        "seqused_k": cu_seqlens_k.diff() if seqused_k is None else seqused_k,
        "block_table": None,
        "first_slot": cu_seqlens_k[:-1],
    }


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    output_scale: Tensor | None = None,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    mask_mod: object = None,
    block_sparse_tensors: object = None,
    aux_tensors: object = None,
    aux_tensor_leading_dims: object = None,
    dynamic_causal: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
) -> Any:
    """Attention of packed queries, [tokens, q_heads, dim].

    k, v: [pages, page_size, kv_heads, dim] with `block_table` and `seqused_k`, or packed, [keys, kv_heads, dim], with
    `cu_seqlens_k`. `deterministic`, `scheduler_metadata`, `num_splits` and `fa_version` have no effect.

    Returns the output, or with `return_softmax_lse` also the log-sum-exp, float32 [q_heads, tokens].
    """
    _refuse(locals(), _VARLEN_UNSUPPORTED)
    options = _options((q, k, v), (q_descale, k_descale, v_descale), causal, window_size, softcap)
    options |= _varlen_keys(k, v, cu_seqlens_k, seqused_k, block_table, len(cu_seqlens_q) - 1)
    options |= {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k, "softmax_scale": softmax_scale}
    options |= {
        "sinks": None if s_aux is None else s_aux.float(),
        "alibi_slopes": _per_head("alibi_slopes", alibi_slopes),
    }
    result = paged_attention(q, cu_seqlens_q=cu_seqlens_q, out=out, return_lse=return_softmax_lse, **options)
    return (result[0], result[1].mT.contiguous()) if return_softmax_lse else result


def _packed(
    name: str, rows: Tensor, starts_name: str, starts: Tensor | None, requests: int | None = None
) -> tuple[Tensor, Tensor]:
    """[tokens, heads, dim] and each request's first token, from that or from [requests, tokens, heads, dim]."""
    if starts is not None:
        check_tensor(name, rows, ["tokens", "heads", "dim"], FLOATS)
        _check_starts(starts_name, starts, rows, requests)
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
    _check_range("cache_batch_idx", rows, 0, count - 1, f"pick among the {count} rows of the cache")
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


def _check_appending(k: Tensor | None, v: Tensor | None, starts: Tensor | None, cache_seqlens: object) -> None:
    if (k is None) != (v is None) or (k is None and starts is not None):
        raise ValueError("k and v go together, and cu_seqlens_k_new needs both")
    if k is not None and cache_seqlens is None:
        raise ValueError("appending k and v needs cache_seqlens, which says where they go")


def _cached_lengths(
    cache: _Cache, starts: Tensor, used: int | Tensor | None, leftpad: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each request's slots in use, and the keys among them."""
    requests = len(starts) - 1
    if not isinstance(used, Tensor):
        used = starts.new_full((requests,), cache.slots if used is None else used)
    check_tensor("cache_seqlens", used, [requests], INT32, starts.device)
    _check_range("cache_seqlens", used, 0, cache.slots, f"lie within a request's {cache.slots} slots")
    if leftpad is None:
        return used, used.contiguous()
    check_tensor("cache_leftpad", leftpad, [requests], INT32, starts.device)
    _check_range("cache_leftpad", leftpad, 0, used, "lie between 0 and cache_seqlens")
    return used, used - leftpad


def _append(
    cache: _Cache,
    new: tuple[Tensor, Tensor, Tensor | None],
    queries: tuple[Tensor, Tensor],
    used: Tensor,
    keys: Tensor,
    options: dict[str, Any],
) -> Tensor:
    """Write new keys and values after the `used` slots, and return the requests' counts of keys with them."""
    (k, v, cu_seqlens_k_new), (rows, starts), page_size = new, queries, cache.k.shape[1]
    check_tensor("v", v, k.shape, FLOATS)
    k, new_starts = _packed("k", k, "cu_seqlens_k_new", cu_seqlens_k_new, len(used))
    counts = new_starts.diff()
    _check_range("cache_seqlens", used, 0, cache.slots - counts, f"leave room for k in a request's {cache.slots} slots")
    keys = keys + counts
    # What attention would refuse must be refused before the cache changes. With no queries, it only checks.
    paged_attention(rows[:0], cache.k, cache.v, torch.zeros_like(starts), keys, cache.table, **options)
    for reader in (starts, new_starts) if rows.is_cpu else ():
        batch = read_batch(reader, keys, cache.table, options["causal"])
        first_slot = None if options["first_slot"] is None else options["first_slot"].numpy()
        check_pool(check_pages(batch, page_size, options["window"], first_slot), len(cache.k))
    slot_mapping = _slot_mapping(new_starts, len(k), used, cache.table, page_size)
    write_kv(
        k, v.flatten(0, -3), cache.k, cache.v, slot_mapping, k_scale=options["k_scale"], v_scale=options["v_scale"]
    )
    return keys


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append k and v, if given, at slot `cache_seqlens` of each request, then attend.

    q, k, v: [requests, tokens, heads, dim], or packed, with `cu_seqlens_q` and `cu_seqlens_k_new`.
    k_cache, v_cache: [rows, slots, kv_heads, dim], or with `page_table` [pages, page_size, kv_heads, dim].
    cache_seqlens: slots in use before this call, `cache_leftpad` included; all of them by default.
    `scheduler_metadata`, `num_splits`, `pack_gqa` and `sm_margin` have no effect.

    Returns the output, shaped like q, or with `return_softmax_lse` also the log-sum-exp, float32
    [requests, q_heads, tokens], or [q_heads, tokens] if q is packed.
    """
    _refuse(locals(), _KVCACHE_UNSUPPORTED)
    _check_appending(k, v, cu_seqlens_k_new, cache_seqlens)
    options = _options((q, k_cache, v_cache), (q_descale, k_descale, v_descale), causal, window_size, softcap)
    options |= {"softmax_scale": softmax_scale, "first_slot": cache_leftpad}
    rows, starts = _packed("q", q, "cu_seqlens_q", cu_seqlens_q)
    check_tensor("k_cache", k_cache, ["pages", "page_size", "kv_heads", "dim"], _CACHE_DTYPES, q.device)
    cache = _Cache(k_cache, v_cache, _table(page_table, cache_batch_idx, k_cache, len(starts) - 1))
    used, keys = _cached_lengths(cache, starts, cache_seqlens, cache_leftpad)
    if k is not None and v is not None:
        keys = _append(cache, (k, v, cu_seqlens_k_new), (rows, starts), used, keys, options)

    options |= {"max_seqlen_q": max_seqlen_q if q.ndim == 3 else q.shape[1], "return_lse": return_softmax_lse}
    result = paged_attention(rows, k_cache, v_cache, starts, keys, cache.table, **options)
    if return_softmax_lse:
        return result[0].view(q.shape), result[1].view(q.shape[:-1]).mT.contiguous()
    return result.view(q.shape)
