"""The arguments of `torch.ops.prefixattn.paged_attention`, and the checks that need no values."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from prefixattn.counts import check_count

from ..checks import limits
from ..checks.batch import INT32, check_batch_tensors
from ..checks.caches import check_caches, check_scale
from ..checks.overlap import check_no_self_overlap
from ..checks.tensors import FLOATS, check_last_axis, check_positive, check_tensor

SCHEMA = (
    "paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor(a!) out, Tensor(b!)? lse, Tensor? sinks, "
    "Tensor? alibi_slopes, Tensor? k_scales, Tensor? v_scales, Tensor cu_seqlens_q, Tensor seqused_k, "
    "Tensor? block_table, Tensor? first_slot, float? k_scale, float? v_scale, float? softmax_scale, float? softcap, "
    "bool causal, int? window, str backend, Tensor? plan, SymInt? max_seqlen_q, SymInt? max_seqlen_k) -> ()"
)


class Call(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    out: Tensor
    lse: Tensor | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    k_scales: Tensor | None
    v_scales: Tensor | None
    cu_seqlens_q: Tensor
    seqused_k: Tensor
    block_table: Tensor | None
    first_slot: Tensor | None
    k_scale: float | None
    v_scale: float | None
    softmax_scale: float | None
    softcap: float | None
    causal: bool
    window: int | None
    backend: str
    plan: Tensor | None
    max_seqlen_q: int | None
    max_seqlen_k: int | None

    @property
    def page(self) -> int | None:
        """None for a dense cache."""
        return None if self.block_table is None else self.k_cache.shape[1]

    @property
    def slots(self) -> int:
        """How many a request can have."""
        return self.k_cache.shape[1] * (1 if self.block_table is None else self.block_table.shape[1])

    @property
    def packed(self) -> bool:
        """Every request has the same dense page, and `first_slot` tells them apart."""
        return self.block_table is None and self.k_cache.stride(0) == self.v_cache.stride(0) == 0

    @property
    def scale(self) -> float:
        return self.softmax_scale or 1 / math.sqrt(self.q.shape[2])

    @property
    def logit_factors(self) -> tuple[float, float | None]:
        """In base 2: what takes a score to a logit, or with a soft cap to the logit over the cap; and the cap."""
        if self.softcap:
            return self.scale / self.softcap, self.softcap * math.log2(math.e)
        return self.scale * math.log2(math.e), None


TENSORS = slice(Call._fields.index("k_scale"))
SETTINGS = slice(TENSORS.stop, Call._fields.index("plan"))
# The tensors whose values are checked, where the host can see them.
VALUES = "cu_seqlens_q", "seqused_k", "block_table", "first_slot", "k_scales", "v_scales"


def check_call(call: Call) -> None:
    q, device = call.q, call.q.device
    check_tensor("q", q, ["tokens", "q_heads", "dim"], FLOATS)
    tokens, q_heads, _ = q.shape
    check_count("q", tokens, most=limits.MAX_TOKENS, of="tokens")
    check_caches(call.k_cache, call.v_cache, "q", q)
    pool, _, kv_heads, _ = call.k_cache.shape
    check_count("k_cache", pool, most=limits.MAX_PAGES, of="pages")
    limits.check_heads("q", q_heads, "k_cache", kv_heads)
    requests = check_batch_tensors(call.cu_seqlens_q, call.seqused_k, call.block_table, device)
    if call.block_table is None and pool != requests:
        raise ValueError(f"with no block_table, k_cache needs one page per request: {requests}, got {pool}")
    for name in "q", "cu_seqlens_q", "seqused_k":
        check_last_axis(name, getattr(call, name))
    for name, shape, dtypes in (
        ("out", q.shape, [q.dtype]),
        ("lse", [tokens, q_heads], [torch.float32]),
        ("sinks", [q_heads], [torch.float32]),
        ("alibi_slopes", [q_heads], [torch.float32]),
        ("first_slot", [requests], INT32),
    ):
        if (tensor := getattr(call, name)) is not None:
            check_tensor(name, tensor, shape, dtypes, device)
            check_last_axis(name, tensor)
    check_no_self_overlap("out", call.out)
    if call.lse is not None and not call.lse.is_contiguous():
        raise ValueError(f"lse must be contiguous, got strides {call.lse.stride()}")
    check_scale("k_scale", call.k_scale, call.k_scales, call.k_cache)
    check_scale("v_scale", call.v_scale, call.v_scales, call.v_cache)
    check_positive("softmax_scale", call.softmax_scale)
    check_positive("softcap", call.softcap)
    limits.check_window(call.window, call.causal)
