"""`_flash_attention_backward` over packed sequences, which torch has for CUDA alone.

Its rules are those of `mha_varlen_bwd`, in torch's `native/transformers/cuda/flash_attn/flash_api.cpp`.
"""

import math
from itertools import pairwise

import torch

import pretend_cuda

OPERATOR = torch.ops.aten._flash_attention_backward.default
KEY_BLOCK = 64  # the kernel's programs take this many keys or more each, and add to a query's gradient as they end
_noise = torch.Generator()


def check(grad_out, q, k, v, out, lse, starts, starts_k, *_, **__):
    rules = {
        "FlashAttention only supports Ampere GPUs or newer": pretend_cuda.capability() >= 80,
        "FlashAttention only support fp16 and bf16 data type": q.dtype in (torch.float16, torch.bfloat16),
        "all of its tensors must have the same dtype": {each.dtype for each in (grad_out, k, v, out)} == {q.dtype},
        "the last axes must be contiguous": all(each.stride(2) == 1 for each in (q, k, v)),
        "head_size should be a multiple of 8, and at most 256": q.shape[2] % 8 == 0 and q.shape[2] <= 256,
        "batch size must be positive": len(starts) == len(starts_k) > 1,
        "cu_seqlens must be contiguous int32": all(
            each.dtype == torch.int32 and each.is_contiguous() for each in (starts, starts_k)
        ),
        # The operator takes the rest on trust.
        "the log-sum-exp is read as float32 [heads, tokens]": (
            lse.is_contiguous() and (lse.dtype, *lse.shape) == (torch.float32, q.shape[1], len(q))
        ),
        "CUDA error: misaligned address": not any(
            each.data_ptr() % 16 or each.stride(0) % 8 or each.stride(1) % 8 for each in (grad_out, q, k, v, out)
        ),
    }
    for message, holds in rules.items():
        if not holds:
            raise RuntimeError(message)
    # Its float32 sums have 128 spare rows for each sequence, empty or not.
    torch.empty(len(q) + 128 * (len(starts) - 1), *q.shape[1:], dtype=torch.float32, device=q.device)


def backward(grad_out, q, k, v, out, lse, starts, starts_k, longest, longest_k, dropout, causal, *_, **options):
    """Rows of no sequence are left unwritten. The queries' gradients repeat only in torch's deterministic mode."""
    assert not dropout and starts.equal(starts_k) and starts.diff().max() <= longest == longest_k
    gradients = [torch.full_like(each, math.nan) for each in (q, k, v)]
    repeats = torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    for first, last in pairwise(starts.tolist()):
        tensors = [each[first:last].double() for each in (grad_out, q, k, v, out, lse.T)]
        grad_q, grad_k, grad_v = _one_sequence(*tensors, causal, **options)
        if not repeats and last - first > KEY_BLOCK:
            grad_q *= 1 + 1e-5 * torch.randn(grad_q.shape, generator=_noise)
        for gradient, part in zip(gradients, (grad_q, grad_k, grad_v)):
            gradient[first:last] = part
    return tuple(gradients)


def _one_sequence(grad_out, q, k, v, out, lse, causal, scale=None, window_size_left=-1, window_size_right=-1):
    scale, group = scale or q.shape[2] ** -0.5, q.shape[1] // k.shape[1]
    k, v = (each.repeat_interleave(group, 1) for each in (k, v))
    age = torch.arange(len(q))[:, None] - torch.arange(len(q))
    left, right = (math.inf if side < 0 else side for side in (window_size_left, 0 if causal else window_size_right))
    weights = (torch.einsum("qhd,khd->hqk", q, k) * scale - lse.T[..., None]).exp()
    weights.masked_fill_((age > left) | (-age > right), 0)
    grad_scores = weights * (torch.einsum("qhd,khd->hqk", grad_out, v) - (grad_out * out).sum(2).T[..., None]) * scale
    grad_k, grad_v = torch.einsum("hqk,qhd->khd", grad_scores, q), torch.einsum("hqk,qhd->khd", weights, grad_out)
    by_kv_head = (each.unflatten(1, (-1, group)).sum(2) for each in (grad_k, grad_v))
    return torch.einsum("hqk,khd->qhd", grad_scores, k), *by_kv_head
