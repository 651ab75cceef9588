"""Each paged peer as `peer(inputs) -> run`: planned ahead, and called through its fastest public path.

The calls are those of vLLM 0.36 and FlashInfer 0.7.8.
"""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from prefixattn.counts import cdiv

from ..batches import Inputs, int32
from ..harness.records import AbsentError, UnableError
from ..harness.timer import Run

FLASHINFER_WORKSPACE_BYTES = 2 << 30


def _window(inputs: Inputs) -> tuple[int, int]:
    """Keys to the left and to the right of a token's own."""
    window = inputs.options.get("window")
    return (window - 1, 0) if window else (-1, -1)


def _common_pages(inputs: Inputs) -> int:
    table, cached = inputs.pages, min(keys - fresh for keys, fresh in zip(inputs.keys, inputs.fresh))
    pages = min(int((table == table[0]).all(0).int().cumprod(0).sum()), cached // inputs.k_cache.shape[1])
    if len(table) == 1 or not pages:
        raise UnableError("needs a prefix that the batch shares")
    return pages


def _split(inputs: Inputs) -> tuple[Inputs, Inputs]:
    """A cascade's two calls: all tokens over the common prefix, and each request over the rest."""
    pages, table, tensors = _common_pages(inputs), inputs.pages, (inputs.q, inputs.k_cache, inputs.v_cache)
    common = pages * inputs.k_cache.shape[1]
    head = Inputs(*tensors, table[:1], [len(inputs.q)], [common], {"causal": False})
    return head, Inputs(*tensors, table[:, pages:], inputs.fresh, [keys - common for keys in inputs.keys])


def _fa3(inputs: Inputs, splits: int) -> Callable[[], tuple[Tensor, Tensor]]:
    """The run gives the output, and the log-sum-exp as [heads, tokens]."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    (q, k, v, starts, used, table), option = inputs.args, inputs.options.get
    most_fresh, most_keys, sinks = max(inputs.fresh), max(inputs.keys), option("sinks")
    both = {"causal": option("causal", True), "window_size": _window(inputs), "num_splits": splits}
    schedule = get_scheduler_metadata(
        *(len(used), most_fresh, most_keys, q.shape[1], k.shape[2], q.shape[2], used, q.dtype),
        cu_seqlens_q=starts,
        page_size=None if table is None else k.shape[1],
        has_softcap=bool(option("softcap")),
        **both,
    )
    s_aux = None if sinks is None else sinks.bfloat16()
    return lambda: flash_attn_varlen_func(
        *(q, k, v, most_fresh, starts, most_keys),
        seqused_k=used,
        block_table=table,
        softmax_scale=option("softmax_scale"),
        softcap=option("softcap", 0.0),
        s_aux=s_aux,
        return_softmax_lse=True,
        scheduler_metadata=schedule,
        fa_version=3,
        **both,
    )


def fa3(inputs: Inputs, splits: int = 0) -> Run:
    """FlashAttention-3 as vLLM ships it. One split is the setting of vLLM's batch-invariant mode."""
    attend = _fa3(inputs, splits)

    def run() -> tuple[Tensor, ...]:
        out, lse = attend()
        return (out, lse.T) if inputs.options.get("return_lse") else (out,)

    return run


def fa3_cascade(inputs: Inputs) -> Run:
    from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states

    head, tail = (_fa3(part, 0) for part in _split(inputs))
    out = torch.empty_like(inputs.q)
    return lambda: (out, merge_attn_states(out, *head(), *tail()))[:1]


def _flashinfer(inputs: Inputs, backend: str) -> Callable[[], tuple[Tensor, Tensor]]:
    """The run gives the output and the log-sum-exp, in base 2 as `merge_state` takes it unless the case asks for it."""
    import flashinfer
    from flashinfer.jit.core import MissingJITCacheError

    q, k, v, option = inputs.q, inputs.k_cache, inputs.v_cache, inputs.options.get
    page, device = k.shape[1], q.device
    pages = [row[: cdiv(keys, page)] for row, keys in zip(inputs.pages, inputs.keys)]
    workspace = torch.empty(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=backend)
    try:
        wrapper.plan(
            inputs.cu_seqlens_q,
            int32(accumulate(map(len, pages), initial=0), device),
            torch.cat(pages),
            int32(((keys - 1) % page + 1 for keys in inputs.keys), device),
            *(q.shape[1], k.shape[2], q.shape[2], page),
            causal=option("causal", True),
            sm_scale=option("softmax_scale"),
            window_left=_window(inputs)[0],
            logits_soft_cap=option("softcap"),
            q_data_type=q.dtype,
            kv_data_type=k.dtype,
        )
    except MissingJITCacheError as error:
        raise AbsentError("has no kernel built for this case; --build-peers compiles it") from error
    out = torch.empty_like(q)  # given none, it would fill a new one with zeros in every call
    base = {"lse_base": "ln"} if option("return_lse") else {}
    return lambda: wrapper.run(q, (k, v), out=out, return_lse=True, **base)


def flashinfer_paged(inputs: Inputs, backend: str) -> Run:
    attend = _flashinfer(inputs, backend)
    return attend if inputs.options.get("return_lse") else lambda: attend()[:1]


def flashinfer_cascade(inputs: Inputs) -> Run:
    """Two levels, each on the back end that suits it."""
    import flashinfer

    shared, rest = _split(inputs)
    head, tail = _flashinfer(shared, "fa3"), _flashinfer(rest, "fa3" if max(inputs.fresh) >= 128 else "fa2")
    return lambda: flashinfer.merge_state(*head(), *tail())[:1]


def vllm_triton(inputs: Inputs) -> Run:
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    (q, k, v, starts, used, _), table, option = inputs.args, inputs.pages, inputs.options.get
    (_, heads, dim), out = q.shape, torch.empty_like(q)
    width = 1 << (dim - 1).bit_length()
    scratch = [torch.empty(128, heads, 16, *tail, device=q.device) for tail in ([width], [], [])]
    arguments = (
        *(q, k, v, out, starts, max(inputs.fresh), used, max(inputs.keys), option("softmax_scale", dim**-0.5)),
        *(option("causal", True), _window(inputs), table, option("softcap", 0.0)),
        *(None, None, None, 128 // k.shape[2], 16, *scratch),  # no scales; splits a small decode in 16
    )
    return lambda: (out, unified_attention(*arguments, alibi_slopes=option("alibi_slopes"), sinks=option("sinks")))[:1]
