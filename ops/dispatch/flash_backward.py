"""Attention's gradients, from PyTorch's flash backward. That takes any forward's output and log-sum-exp."""

import math
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import capability, is_capturing
from ..checks.assertions import assert_on_device

BAND_ROWS = 256  # under a window, on the CPU
SPARE_ROWS = 128  # that CUDA's operator allocates for each sequence, in float32, even if it is empty
FEW_SEQUENCES = 64

Gradients = tuple[Tensor, Tensor, Tensor]


class _Saved(NamedTuple):
    """In the order that the operators take them."""

    grad_out: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor


def check_gpu_backward(q: Tensor) -> None:
    if capability(q.device) < 80:
        raise ValueError(f"PyTorch's flash backward needs an NVIDIA GPU of sm_80 or later, and q is on {q.device}")
    if q.dtype == torch.float32:
        raise ValueError("on a GPU, PyTorch's flash backward needs q in bfloat16 or float16, got torch.float32")


def backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seqlens: Tensor,
    scale: float | None,
    causal: bool,
    window: int | None,
    longest: int | None,
) -> Gradients:
    saved = _Saved(grad_out.contiguous(), q, k, v, out.contiguous(), lse)
    if len(q) == 0 or len(cu_seqlens) == 1:
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    if q.is_cpu:
        return _on_cpu(saved, cu_seqlens.diff().tolist(), scale, causal, window)
    return _on_gpu(saved, cu_seqlens, scale, causal, window, longest)


def _on_gpu(
    saved: _Saved, cu_seqlens: Tensor, scale: float | None, causal: bool, window: int | None, longest: int | None
) -> Gradients:
    """The operator wants the log-sum-exp as [heads, tokens], reads 16 bytes at a time, and leaves padding unwritten."""
    tokens, device = len(saved.q), saved.q.device
    if longest is not None:
        assert_on_device((cu_seqlens.diff() <= longest).all(), "max_seqlen is less than the longest sequence")
    if len(cu_seqlens) > max(tokens // SPARE_ROWS, FEW_SEQUENCES) and not is_capturing(device):
        cu_seqlens, longest = _without_empty_sequences(cu_seqlens)
    no_dropout = torch.empty(2, dtype=torch.uint64, device=device), torch.empty(0, device=device)
    gradients = torch.ops.aten._flash_attention_backward(
        *(*map(_aligned, saved[:5]), saved.lse.T.contiguous()),
        *(cu_seqlens, cu_seqlens, *[min(longest or tokens, tokens)] * 2, 0.0, causal, *no_dropout),
        scale=scale,
        window_size_left=-1 if window is None else min(window, tokens) - 1,
        window_size_right=0 if causal else -1,
    )
    is_padding = (torch.arange(tokens, device=device) >= cu_seqlens[-1])[:, None, None]
    grad_q, grad_k, grad_v = (each.contiguous().masked_fill_(is_padding, 0) for each in gradients)
    return grad_q, grad_k, grad_v


def _without_empty_sequences(cu_seqlens: Tensor) -> tuple[Tensor, int]:
    """Also the longest one's length. It waits for the device, which is worth it where padding may outweigh tokens."""
    starts = [0, *(sorted(set(cu_seqlens.tolist()) - {0}) or [0])]  # the operator needs at least one sequence
    longest = max(end - start for start, end in pairwise(starts))
    return torch.tensor(starts, dtype=torch.int32, device="cpu").to(cu_seqlens.device, non_blocking=True), longest


def _aligned(rows: Tensor) -> Tensor:
    is_aligned = rows.data_ptr() % 16 == 0 and not any(stride % 8 for stride in rows.stride()[:2])
    return rows if is_aligned else rows.clone(memory_format=torch.contiguous_format)


def _on_cpu(saved: _Saved, lengths: list[int], scale: float | None, causal: bool, window: int | None) -> Gradients:
    """The operator has no packed form, so it takes neighbouring sequences of one length as a batch."""
    gradients, start = [each.new_zeros(each.shape) for each in (saved.q, saved.k, saved.v)], 0
    for length, equals in groupby(filter(None, lengths)):
        rows = slice(start, start + length * len(list(equals)))
        # In 16 bits, it would also sum in them.
        batch = _Saved(*(each[rows].float().unflatten(0, (-1, length)).transpose(1, 2) for each in saved))
        if window is not None and window < length:
            parts = _in_bands(batch, scale, window)
        else:
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *batch, 0.0, causal, scale=scale
            )
        for gradient, part in zip(gradients, parts):
            gradient[rows].unflatten(0, (-1, length)).copy_(part.transpose(1, 2))
        start = rows.stop
    return gradients[0], gradients[1], gradients[2]


def _in_bands(batch: _Saved, scale: float | None, window: int) -> Gradients:
    """The operator knows a window only as a mask. A band of rows sees few keys, which keeps the mask small."""
    length = batch.q.shape[2]
    grad_q, grad_k, grad_v = (torch.zeros_like(each) for each in (batch.q, batch.k, batch.v))
    for first in range(0, length, BAND_ROWS):
        rows = slice(first, min(first + BAND_ROWS, length))
        keys = slice(max(first - window + 1, 0), rows.stop)
        age = torch.arange(rows.start, rows.stop, device="cpu")[:, None] - torch.arange(
            keys.start, keys.stop, device="cpu"
        )
        mask = batch.q.new_zeros(age.shape).masked_fill_((age < 0) | (age >= window), -math.inf)
        band = [each[:, :, keys if name in ("k", "v") else rows] for name, each in batch._asdict().items()]
        parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *band, 0.0, False, attn_mask=mask, scale=scale
        )
        for gradient, part, where in zip((grad_q, grad_k, grad_v), parts, (rows, keys, keys)):
            gradient[:, :, where] += part
    return grad_q, grad_k, grad_v
