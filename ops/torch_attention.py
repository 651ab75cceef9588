"""Attention on the "torch" back end: float64 throughout, rounded once, in blocks that stay in the CPU's cache.

float32 BLAS rounds a row differently at different places in a matrix. In float64 those differences are some 2**29
times smaller than what the final rounding removes.
"""

import math

import torch
from torch import Tensor

from prefixattn.ops.batch import Batch
from prefixattn.ops.caches import scale_per_head
from prefixattn.ops.call import Call
from prefixattn.ops.checks import FP8

KEY_ELEMENTS = 1 << 19  # of one block of keys
SCORE_ELEMENTS = 1 << 20  # of one block of scores
MAX_BLOCK_TOKENS = 128  # more would waste work above the causal diagonal
LOWEST = torch.finfo(torch.float64).min


def fill_empty(call: Call, start: int, end: int | None = None) -> None:
    """Rows with no keys."""
    call.out[start:end] = 0
    if call.lse is not None:
        call.lse[start:end] = -math.inf if call.sinks is None else call.sinks


def attend(call: Call, batch: Batch) -> None:
    starts = batch.starts.tolist()
    shifts = [0] * len(batch.keys) if call.first_slot is None else call.first_slot.tolist()
    for request, (start, end, keys, shift) in enumerate(zip(starts, starts[1:], batch.keys.tolist(), shifts)):
        if end > start and keys:
            _attend_request(call, request, slice(start, end), keys, shift)
        elif end > start:
            fill_empty(call, start, end)
    if starts[-1] < len(call.q):
        fill_empty(call, starts[-1])


def _gather(call: Call, request: int, first: int, last: int) -> list[Tensor]:
    """K and V in a request's slots, as float64 [kv_heads, slots, dim]."""
    caches, size = (call.k_cache, call.v_cache), call.k_cache.shape[1]
    if call.block_table is None:
        found = [cache[request, first:last] for cache in caches]
    elif first // size == (last - 1) // size:
        found = [
            cache[int(call.block_table[request, first // size]), first % size :][: last - first] for cache in caches
        ]
    elif size <= last - first:
        pages = call.block_table[request, first // size : -(-last // size)]
        found = [cache.index_select(0, pages).flatten(0, 1)[first % size :][: last - first] for cache in caches]
    else:  # whole pages could be far larger than the block
        edge = last // size * size
        return [
            torch.cat(pair, 1) for pair in zip(_gather(call, request, first, edge), _gather(call, request, edge, last))
        ]
    return [part.transpose(0, 1).to(torch.float64, memory_format=torch.contiguous_format) for part in found]


def _attend_request(call: Call, request: int, tokens: slice, keys: int, shift: int) -> None:
    (_, _, kv_heads, dim), fresh = call.k_cache.shape, tokens.stop - tokens.start
    group, cached, window = call.q.shape[1] // kv_heads, keys - fresh, call.window or keys + fresh
    q = call.q[tokens].unflatten(1, (kv_heads, group)).transpose(0, 1)
    q = q.to(torch.float64, memory_format=torch.contiguous_format).flatten(1, 2).mul_(call.scale)
    if call.k_cache.dtype == FP8:
        q *= scale_per_head(call.k_scale, call.k_scales, call.k_cache)[:, None, None]
    # Running max, sum and output of each row, as [kv_heads, tokens * group, ...].
    maxima, sums, acc = q.new_full((*q.shape[:2], 1), LOWEST), q.new_zeros(*q.shape[:2], 1), torch.zeros_like(q)
    key_step = max(KEY_ELEMENTS // (kv_heads * dim), 128)
    token_step = min(max(SCORE_ELEMENTS // (kv_heads * group * min(key_step, keys)), 32), MAX_BLOCK_TOKENS)

    for first in range(max(cached - window + 1, 0), keys, key_step):
        last = min(first + key_step, keys)
        k, v = _gather(call, request, first + shift, last + shift)
        begin, stop = (max(first, cached), min(last + window - 1, keys)) if call.causal else (cached, keys)
        for low in range(begin, stop, token_step):
            high = min(low + token_step, stop)
            near, far = (max(first, low - window + 1), min(last, high)) if call.causal else (first, last)
            rows, seen = slice((low - cached) * group, (high - cached) * group), slice(near - first, far - first)
            scores = torch.bmm(q[:, rows], k[:, seen].mT)
            _apply_options(call, scores.view(kv_heads, high - low, group, -1), low, near, window)
            old = maxima[:, rows]
            new = torch.maximum(old, scores.amax(2, keepdim=True))
            weights, rescale = scores.sub_(new).exp_(), (old - new).exp_()
            sums[:, rows].mul_(rescale).add_(weights.sum(2, keepdim=True))
            acc[:, rows].mul_(rescale).add_(torch.bmm(weights, v[:, seen]))
            old.copy_(new)

    if call.sinks is not None or call.lse is not None:
        lse = (maxima + sums.log()).view(kv_heads, fresh, group)
        if call.sinks is not None:
            lse = torch.logaddexp(lse, call.sinks.double().view(kv_heads, 1, group))
            sums = (lse.view_as(maxima) - maxima).exp_()
        if call.lse is not None:
            call.lse[tokens].view(fresh, kv_heads, group).copy_(lse.transpose(0, 1))
    acc /= sums
    if call.v_cache.dtype == FP8:
        acc *= scale_per_head(call.v_scale, call.v_scales, call.v_cache)[:, None, None]
    call.out[tokens].unflatten(1, (kv_heads, group)).copy_(acc.view(kv_heads, fresh, group, dim).transpose(0, 1))


def _apply_options(call: Call, scores: Tensor, position: int, key: int, window: int) -> None:
    """Cap, bias and mask [kv_heads, tokens, group, keys] in place, given the first position and the first key."""
    kv_heads, tokens, group, keys = scores.shape

    def distances(start: int, end: int) -> Tensor:
        rows = torch.arange(position - key, position - key + tokens, device=scores.device)
        return rows[:, None, None] - torch.arange(start, end, device=scores.device)

    if call.softcap:
        scores.div_(call.softcap).tanh_().mul_(call.softcap)
    if call.alibi_slopes is not None:
        scores.addcmul_(call.alibi_slopes.double().view(kv_heads, 1, group, 1), distances(0, keys).abs(), value=-1)
    # Only the columns at either end can be hidden from any row.
    if call.causal and (future := max(position + 1 - key, 0)) < keys:
        scores[..., future:].masked_fill_(distances(future, keys) < 0, -math.inf)
    if (past := min(position + tokens - window - key, keys)) > 0:
        scores[..., :past].masked_fill_(distances(0, past) >= window, -math.inf)
