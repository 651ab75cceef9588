"""`varlen_attention`: attention over packed sequences, with gradients."""

from typing import Any

import torch
from torch import Tensor

from prefixattn.counts import check_count

from .attention import paged_attention
from .backends import host_sees
from .checks.batch import INT32
from .checks.tensors import FLOATS, check_last_axis, check_tensor, refuse_tangents
from .dispatch.flash_backward import backward, check_gpu_backward
from .dispatch.library import define_gradient, register

_SETTINGS = "float? softmax_scale, bool causal, int? window, SymInt? max_seqlen"


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    max_seqlen: int | None = None,
    return_lse: bool = False,
    backend: str = "auto",
) -> Any:
    """Self-attention within each packed sequence. Its rows have the bits that `paged_attention` gives them.

    q: [tokens, q_heads, dim]. k, v: [tokens, kv_heads, dim].
    cu_seqlens: int32 [sequences + 1]. Rows past its end are padding, whose output and gradients are 0.
    max_seqlen: at least the longest sequence. It speeds up a GPU.

    Returns the output, or with `return_lse` also the natural log-sum-exp, float32 [tokens, q_heads].
    """
    refuse_tangents(q=q, k=k, v=v)
    if torch.is_grad_enabled() and q.is_cuda and any(x.requires_grad for x in (q, k, v)):
        check_gpu_backward(q)
    out, lse = _attend(q, k, v, cu_seqlens, softmax_scale, causal, window, max_seqlen, backend)
    return (out, lse) if return_lse else out


def _check(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> None:
    check_tensor("q", q, ["tokens", "q_heads", "dim"], FLOATS)
    check_tensor("k", k, [q.shape[0], "kv_heads", q.shape[2]], [q.dtype], q.device)
    check_tensor("v", v, k.shape, [q.dtype], q.device)
    check_tensor("cu_seqlens", cu_seqlens, ["sequences + 1"], INT32, q.device)
    for name, tensor in ("k", k), ("v", v), ("cu_seqlens", cu_seqlens):
        check_last_axis(name, tensor)


def _forward(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    """The keys are a dense cache whose pages all are the whole buffer. Each sequence starts at its own slot."""
    scale, causal, window, longest, backend = settings
    _check(q, k, v, cu_seqlens)
    check_count("the length of cu_seqlens", len(cu_seqlens), 1)
    lengths, is_visible = cu_seqlens.diff(), host_sees(q.device, backend)
    if is_visible and (cu_seqlens[0] or cu_seqlens[-1] > len(q) or (lengths < 0).any()):
        raise ValueError(
            f"cu_seqlens must start at 0, never decrease, and end within {len(q)} tokens, got {cu_seqlens}"
        )
    if is_visible and longest is not None and (lengths > longest).any():
        raise ValueError(f"max_seqlen must be at least the longest sequence, {int(lengths.max())}, got {longest}")
    k_cache, v_cache = (each.detach().expand(len(lengths), *each.shape) for each in (k, v))
    options = {"softmax_scale": scale, "causal": causal, "window": window, "backend": backend, "return_lse": True}
    options |= {"first_slot": cu_seqlens[:-1], "max_seqlen_q": longest, "max_seqlen_k": longest}
    return paged_attention(q.detach(), k_cache, v_cache, cu_seqlens, lengths, None, **options)


def _forward_shapes(_: Any, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, *__: Any) -> tuple[Tensor, Tensor]:
    _check(q, k, v, cu_seqlens)
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


def _gradients(inputs: tuple, outputs: tuple, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple:
    (q, k, v, cu_seqlens, *settings, _), (out, lse) = inputs, outputs
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    grad_q, grad_k, grad_v = _attend_backward(grad_out, q, k, v, out, lse, cu_seqlens, *settings)
    if grad_lse is not None:
        # The scores' gradient is p * (grad_out . v - grad_out . out). With no values, it can be made p * grad_lse.
        first_channel = torch.nn.functional.pad(torch.ones_like(out[..., :1]), (0, out.shape[2] - 1))
        stand_in = -grad_lse[..., None].to(out.dtype) * first_channel
        more_q, more_k, _ = _attend_backward(
            first_channel, q, k, torch.zeros_like(v), stand_in, lse, cu_seqlens, *settings
        )
        grad_q, grad_k = grad_q + more_q, grad_k + more_k
    return grad_q, grad_k, grad_v


_attend = register(
    f"varlen_attention(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens, {_SETTINGS}, str backend) -> (Tensor, Tensor)",
    _forward,
    _forward_shapes,
)
_attend_backward = register(
    "varlen_attention_backward(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
    f"Tensor cu_seqlens, {_SETTINGS}) -> (Tensor, Tensor, Tensor)",
    backward,
    lambda op, grad_out, *args: tuple(each.new_empty(each.shape) for each in args[:3]),
)
define_gradient(_attend, _gradients, keeps_outputs=True)
