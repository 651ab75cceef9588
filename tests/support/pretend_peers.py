"""Stand-ins for the benchmark's GPU peers, under pretend_cuda. Each checks its call, and computes by the reference."""

import math
import sys
from types import SimpleNamespace

import torch
from pretend_cuda.operators import kernel

from prefixattn import reference
from prefixattn.bench.peers import implementations, paged, sdpa

LSE_ASKED = []


class MissingKernelError(RuntimeError):
    pass


@kernel
def _attend(q, k, v, starts, used, table, window_left=-1, **options):
    window = window_left + 1 or None
    out, lse = reference.paged_attention(q, k, v, starts, used, table, window=window, return_lse=True, **options)
    return out.to(q.dtype), lse.float()


def _scheduler_metadata(batch, most_q, most_k, heads, kv_heads, dim, used, dtype, *, cu_seqlens_q, **settings):
    return {"sizes": (batch, most_q, most_k, heads, kv_heads, dim, dtype), **settings}


def _flash_attention(q, k, v, most_q, starts, most_k, *, seqused_k, block_table, scheduler_metadata, **options):
    assert options["fa_version"] == 3
    LSE_ASKED.append(options["return_softmax_lse"])
    assert options["s_aux"] is None or options["s_aux"].dtype == torch.bfloat16
    assert scheduler_metadata == {
        "sizes": (len(seqused_k), most_q, most_k, q.shape[1], k.shape[2], q.shape[2], q.dtype),
        "page_size": None if block_table is None else k.shape[1],
        "has_softcap": options["softcap"] > 0,
        **{name: options[name] for name in ("causal", "window_size", "num_splits")},
    }
    same = {name: options[name] for name in ("causal", "softmax_scale", "softcap")}
    out, lse = _attend(
        q, k, v, starts, seqused_k, block_table, options["window_size"][0], sinks=options["s_aux"], **same
    )
    return (out, lse.T) if options["return_softmax_lse"] else out


def _unified_attention(q, k, v, out, starts, most_q, used, most_k, scale, causal, window, table, cap, *rest, **tensors):
    assert rest[5].shape == (128, q.shape[1], rest[4], 2 ** math.ceil(math.log2(q.shape[2])))
    options = {"softmax_scale": scale, "causal": causal, "softcap": cap, **tensors}
    out.copy_(_attend(q, k, v, starts, used, table, window[0], **options)[0])


class FlashInferWrapper:
    """Like a build that has no kernels for a dim of 256."""

    def __init__(self, workspace, layout, backend):
        assert layout == "NHD" and backend in ("fa2", "fa3")

    def plan(self, starts, page_starts, pages, last_lengths, heads, kv_heads, dim, page, **options):
        if dim == 256:
            raise MissingKernelError
        table = torch.nn.utils.rnn.pad_sequence(pages.split(page_starts.diff().tolist()), batch_first=True)
        self.batch = starts, (page_starts.diff() - 1) * page + last_lengths, table, options["window_left"]
        names = {"causal": "causal", "softmax_scale": "sm_scale", "softcap": "logits_soft_cap"}
        self.options = {ours: options[theirs] for ours, theirs in names.items()}
        self.dtypes = options["q_data_type"], options["kv_data_type"]

    def run(self, q, caches, *, out, return_lse=False, lse_base="log2"):
        LSE_ASKED.append(return_lse)
        assert self.dtypes == (q.dtype, caches[0].dtype)
        result, lse = _attend(q, *caches, *self.batch, **self.options)
        out.copy_(result)
        return (out, lse / {"ln": 1, "log2": math.log(2)}[lse_base]) if return_lse else out


def install(monkeypatch):
    @kernel
    def merge_in_place(a, a_lse, b, b_lse):
        out, lse = reference.merge_states(a, a_lse * math.log(2), b, b_lse * math.log(2))
        a.copy_(out)
        a_lse.copy_(lse / math.log(2))

    @kernel
    def merge_attn_states(out, a, a_lse, b, b_lse, output_lse):
        merged, lse = reference.merge_states(a, a_lse.T, b, b_lse.T)
        out.copy_(merged)
        if output_lse is not None:
            output_lse.copy_(lse.T)

    LSE_ASKED.clear()
    modules = {
        "vllm.vllm_flash_attn": {
            "flash_attn_varlen_func": _flash_attention,
            "get_scheduler_metadata": _scheduler_metadata,
        },
        "vllm.v1.attention.ops.triton_merge_attn_states": {"merge_attn_states": merge_attn_states},
        "vllm.v1.attention.ops.triton_unified_attention": {"unified_attention": _unified_attention},
        "flashinfer": {
            "BatchPrefillWithPagedKVCacheWrapper": FlashInferWrapper,
            "merge_state_in_place": merge_in_place,
        },
        "flashinfer.jit.core": {"MissingJITCacheError": MissingKernelError},
    }
    for name, contents in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**contents))
    monkeypatch.setattr(paged, "FLASHINFER_WORKSPACE_BYTES", 16)
    monkeypatch.setattr(sdpa, "SDPBackend", SimpleNamespace(CUDNN_ATTENTION=sdpa.SDPBackend.MATH))
    monkeypatch.setattr(implementations, "_why_absent", implementations._why_absent.__wrapped__)
