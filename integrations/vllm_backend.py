"""The classes of the vLLM back end. Importing this imports vLLM.

Calls have no plan and read their lengths on the device, so a CUDA graph of one batch replays any other.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)

from prefixattn.counts import check_count
from prefixattn.ops import paged_attention, write_kv
from prefixattn.ops.checks import limits
from prefixattn.ops.checks.tensors import FLOATS, FP8

from .vllm import NAME

_FP8_NAMES = ("fp8", "fp8_e4m3")
_YES: Any = classmethod(lambda cls: True)


@dataclass
class Metadata:
    """The tensors are vLLM's own buffers, which it refills in place before each replay."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    max_query_len: int
    max_seq_len: int
    causal: bool


class Builder(AttentionMetadataBuilder[Metadata]):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        check_count("max_num_seqs", vllm_config.scheduler_config.max_num_seqs, most=limits.MAX_REQUESTS, of="requests")
        check_count("max_model_len", vllm_config.model_config.max_model_len, most=limits.MAX_CONTEXT, of="tokens")

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Metadata:
        batch = common_attn_metadata
        if isinstance(batch.causal, Tensor):
            raise NotImplementedError(f"{NAME} takes one value of causal for the whole batch, and got one per request")
        tensors = batch.query_start_loc, batch.seq_lens, batch.block_table_tensor
        return Metadata(*tensors, batch.max_query_len, batch.max_seq_len, batch.causal)

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """Nothing is derived from the buffers, and a stale maximum changes speed only."""


class Impl(AttentionImpl[Metadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if attn_type != AttentionType.DECODER:
            raise NotImplementedError(f"{NAME} serves decoder attention, and got attn_type={attn_type}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        limits.check_heads("num_heads", num_heads, "num_kv_heads", self.num_kv_heads)
        self.scale, self.window, self.softcap = float(scale), sliding_window, logits_soft_cap or None
        self.kv_cache_dtype, self.sinks = kv_cache_dtype, sinks
        # vLLM builds its layers with their device as the default.
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)

    def _caches(self, layer: AttentionLayer, kv_cache: Tensor) -> dict[str, Any]:
        """Views of [pages, kv_heads, page_size, 2 * dim], with their scales. vLLM holds FP8 as bytes."""
        scales = {}
        if self.kv_cache_dtype in _FP8_NAMES:
            kv_cache, heads = kv_cache.view(FP8), self.num_kv_heads
            scales = {"k_scale": layer._k_scale.expand(heads), "v_scale": layer._v_scale.expand(heads)}
        k_cache, v_cache = kv_cache.transpose(1, 2).split(self.head_size, -1)
        return {"k_cache": k_cache, "v_cache": v_cache, **scales}

    def do_kv_cache_update(
        self, layer: AttentionLayer, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        tokens = len(slot_mapping)  # key and value may be padded further
        write_kv(key[:tokens], value[:tokens], slot_mapping=slot_mapping, **self._caches(layer, kv_cache))

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError(f"{NAME} does not quantize its output: it takes no output_scale of either kind")
        if attn_metadata is None:
            # vLLM is measuring peak memory, and will give all the rest to the cache.
            output.new_empty(limits.WORKSPACE_BYTES, dtype=torch.uint8)
            return output.zero_()
        return paged_attention(
            query,
            cu_seqlens_q=attn_metadata.query_start_loc,
            seqused_k=attn_metadata.seq_lens,
            block_table=attn_metadata.block_table,
            max_seqlen_q=attn_metadata.max_query_len,
            max_seqlen_k=attn_metadata.max_seq_len,
            softmax_scale=self.scale,
            causal=attn_metadata.causal,
            window=self.window,
            softcap=self.softcap,
            sinks=None if self.sinks is None else self.sinks.float(),  # a weight: loaded after __init__, maybe again
            alibi_slopes=self.alibi_slopes,
            out=output,
            **self._caches(layer, kv_cache),
        )


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = list(FLOATS)
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *_FP8_NAMES]
    forward_includes_kv_cache_update = False
    supports_batch_invariance = supports_sink = supports_sliding_window = _YES
    supports_non_causal = supports_per_head_quant_scales = _YES

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        """Any size works, but vLLM may pick the smallest, and small pages are slow."""
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(8, limits.MAX_DIM + 1, 8))

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return capability.major >= 8

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: DeviceCapability,
    ) -> str | None:
        if kv_cache_dtype in _FP8_NAMES and device_capability.to_int() < 89:
            return "an FP8 cache needs a GPU of sm_89 or later"
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return f"a {kv_cache_dtype} cache needs a model of that dtype, got {dtype}"
        return None
