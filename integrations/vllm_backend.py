"""The classes of the vLLM back end. Importing this imports vLLM.

A step is planned on the device and in place, when its first layer runs. So a CUDA graph holds the planning too, and
replays any batch with no launch from the host.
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
from prefixattn.ops import Plan, paged_attention, write_kv
from prefixattn.ops.backends import is_capturing
from prefixattn.ops.checks import limits
from prefixattn.ops.checks.tensors import FLOATS, FP8

from .step_plans import LayerKind, Room, StepPlans
from .vllm import NAME

_FP8_NAMES = ("fp8", "fp8_e4m3")
_BATCH_NAMES = "cu_seqlens_q", "seqused_k", "block_table"
_YES: Any = classmethod(lambda cls: True)


@dataclass(eq=False)
class Metadata:
    """The tensors are vLLM's own buffers, which it refills in place before each replay."""

    builder: "Builder"
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    tokens: int  # with the padding of a graph
    longest_query: int
    causal: bool

    @property
    def batch(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query_start_loc, self.seq_lens, self.block_table


class Builder(AttentionMetadataBuilder[Metadata]):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        check_count("max_num_seqs", vllm_config.scheduler_config.max_num_seqs, most=limits.MAX_REQUESTS, of="requests")
        check_count("max_model_len", vllm_config.model_config.max_model_len, most=limits.MAX_CONTEXT, of="tokens")
        self._layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        self._kinds = {layer.impl.kind for layer in self._layers}
        self._plans: StepPlans | None = None
        self._planned: tuple[Metadata, bool] | None = None  # whose batch the plans hold, and whether in a capture
        self._served: set[Impl] = set()  # the layers that have run since

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Metadata:
        batch = common_attn_metadata
        if isinstance(batch.causal, Tensor):
            raise NotImplementedError(f"{NAME} takes one value of causal for the whole batch, and got one per request")
        if not batch.causal and any(kind.window for kind in self._kinds):
            raise NotImplementedError(f"{NAME} cannot serve non-causal attention in a layer with a sliding window")
        tensors = batch.query_start_loc, batch.seq_lens, batch.block_table_tensor
        return Metadata(self, *tensors, batch.num_actual_tokens, batch.max_query_len, batch.causal)

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """A draft model has refilled the buffers for its next step."""
        self._planned = None

    def plan_for(self, metadata: Metadata, layer: "Impl") -> Plan | None:
        """The step's plan. None for a batch that is larger than vLLM's settings foretold: each call plans that."""
        step = metadata, is_capturing(self.device)
        if step != self._planned or layer in self._served:  # vLLM may run, or capture, one metadata's step again
            self._plan(metadata)
            self._planned, self._served = step, set()
        self._served.add(layer)
        kind = layer.kind._replace(causal=metadata.causal)
        return self._plans[kind] if self._plans and self._fits(metadata) else None

    def _fits(self, metadata: Metadata) -> bool:
        if metadata.longest_query > self.vllm_config.model_config.max_model_len:
            return False  # a dummy batch whose requests overrun the table, which a plan would refuse
        needs = metadata.tokens, *metadata.block_table.shape
        return self._plans is not None and all(need <= room for need, room in zip(needs, self._plans.room))

    def _plan(self, metadata: Metadata) -> None:
        if self._plans is None:
            scheduler, layer = self.vllm_config.scheduler_config, self._layers[0]
            room = Room(scheduler.max_num_batched_tokens, scheduler.max_num_seqs, metadata.block_table.shape[1])
            page_size = layer.kv_cache.shape[2] if layer.kv_cache.ndim == 4 else self.kv_cache_spec.block_size
            self._plans = StepPlans(room, page_size, layer.dtype)
        if self._fits(metadata):
            kinds = [kind._replace(causal=metadata.causal) for kind in self._kinds]
            self._plans.update(kinds, *metadata.batch, metadata.tokens)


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
        self.kind = LayerKind(num_heads, self.num_kv_heads, head_size, sliding_window)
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
        plan, tokens = attn_metadata.builder.plan_for(attn_metadata, self), attn_metadata.tokens
        paged_attention(
            query[:tokens],
            **({"plan": plan} if plan else dict(zip(_BATCH_NAMES, attn_metadata.batch))),
            softmax_scale=self.scale,
            causal=attn_metadata.causal,
            window=self.window,
            softcap=self.softcap,
            sinks=None if self.sinks is None else self.sinks.float(),  # a weight: loaded after __init__, maybe again
            alibi_slopes=self.alibi_slopes,
            out=output[:tokens],
            **self._caches(layer, kv_cache),
        )
        return output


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
