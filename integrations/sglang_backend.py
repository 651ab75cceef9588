"""The SGLang back end. Importing this imports SGLang."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.runtime_context import get_exec, get_parallel
from torch import Tensor

from prefixattn.counts import cdiv, check_count
from prefixattn.ops import Plan, paged_attention, write_kv
from prefixattn.ops.backends import is_capturing
from prefixattn.ops.checks import limits
from prefixattn.ops.checks.tensors import FP8

from .sglang import NAME
from .step_plans import LayerKind, Room, StepPlans


def _refuse(lacking: dict[str, object]) -> None:
    for feature, is_wanted in lacking.items():
        if is_wanted:
            raise NotImplementedError(f"the {NAME} attention back end cannot serve {feature}: choose another")


def _kind(layer: RadixAttention) -> LayerKind:
    """SGLang's window counts the keys before a token's own."""
    window = layer.sliding_window_size + 1 if layer.sliding_window_size > -1 else None
    return LayerKind(layer.tp_q_head_num, layer.tp_k_head_num, layer.head_dim, window)


def _check_settings(runner: Any) -> None:
    router = runner.token_to_kv_pool.layer_router
    layouts = {getattr(router.view(pool.name), "kv_cache_layout", "nhd") for pool in router.sub_pools()}
    _refuse(
        {
            "MLA": runner.use_mla_backend,
            "speculative decoding": not runner.spec_algorithm.is_none(),
            "diffusion language models": get_exec().dllm.dllm_algorithm is not None,
            "prefill context parallelism": get_parallel().attn_cp_size > 1,
            "decode context parallelism": get_parallel().attn_dcp_size > 1,
            "a window that keeps the prompt in view": runner.prefill_aware_swa,
            "the unified memory pool": runner.runner_ids.is_translating,
            # On a GPU, SGLang's own RoPE kernel may write the cache, and it takes the default layout for granted.
            "the cache layout of SGLANG_USE_HND_KVCACHE=1": "hnd" in layouts,
            f"a cache in the layouts {sorted(layouts)}": layouts - {"nhd"},
            f"a cache of {runner.kv_cache_dtype}": runner.kv_cache_dtype not in (runner.dtype, FP8),
        }
    )
    check_count("--context-length", runner.model_config.context_len, most=limits.MAX_CONTEXT, of="tokens")
    check_count("--max-running-requests", runner.max_running_requests, most=limits.MAX_REQUESTS, of="requests")


def _check_layer(layer: RadixAttention) -> None:
    _refuse(
        {
            "encoders and cross-attention": layer.attn_type != AttentionType.DECODER or layer.is_cross_attention,
            "values of another width than the keys": layer.qk_head_dim != layer.v_head_dim,
            "chunked local attention": layer.use_irope,
            "a temperature on attention": layer.xai_temperature_len > 0,
        }
    )
    limits.check_dim("the model", layer.head_dim)
    limits.check_heads("the model's queries", layer.tp_q_head_num, "its keys", layer.tp_k_head_num)


class Backend(AttentionBackend):
    """Plans once a step, where the tables lie. Layers with a window may have a pool of their own, with other slots."""

    requires_eager_metadata = True  # the table is cut to the longest request, which the host knows

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.runner_ids, self.token_to_kv_pool = runner.runner_ids, runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool
        _check_settings(runner)
        self._page_size, self._dtype = runner.page_size, runner.dtype
        self._kinds: dict[bool, set[LayerKind]] = {}  # by whether their layers are in the window's pool
        for layer in runner.model.modules():
            if isinstance(layer, RadixAttention):
                _check_layer(layer)
                self._kinds.setdefault(self._in_window_pool(layer), set()).add(_kind(layer))
        self._for_graphs: dict[bool, StepPlans] = {}
        self._plans: dict[bool, StepPlans] = {}

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        columns = cdiv(self.req_to_token_pool.req_to_token.shape[1], self._page_size)
        self._for_graphs = self._make_plans(Room(max_num_tokens, max_bs, columns))

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._plan(forward_batch, in_graph=False)
        self.init_forward_metadata_in_graph(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        self._plan(forward_batch, in_graph=forward_batch.forward_mode.is_decode_or_idle())

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """Find the slots in the window's pool. Once this has run, the overlap scheduler may rewrite their mapping."""
        if True in self._kinds:
            self._window_slots = self._in_pool(forward_batch.out_cache_loc, of_window=True)

    def plan_for(self, layer: RadixAttention) -> Plan:
        return self._plans[self._in_window_pool(layer)][_kind(layer)]

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: RadixAttention,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
    ) -> Tensor:
        _refuse({"a prefill inside a CUDA graph": self._plans is not self._for_graphs and is_capturing(q.device)})
        heads, pool = (layer.tp_k_head_num, layer.head_dim), self.kv_layers.read(layer.layer_id)
        caches = pool.key().view(-1, self._page_size, *heads), pool.value().view(-1, self._page_size, *heads)
        options = {"k_scale": layer.k_scale_float, "v_scale": layer.v_scale_float} if caches[0].dtype == FP8 else {}
        if save_kv_cache and k is not None and v is not None:
            slots = forward_batch.out_cache_loc  # which SGLang may have cut to the rows that are not padding
            slots = self._window_slots[: len(slots)] if self._in_window_pool(layer) else slots
            write_kv(k.view(-1, *heads)[: len(slots)], v.view(-1, *heads)[: len(slots)], *caches, slots, **options)
        options |= {"softmax_scale": layer.scaling, "softcap": layer.logit_cap or None, "window": _kind(layer).window}
        options["sinks"] = None if sinks is None else sinks.float()
        q = q.view(-1, layer.tp_q_head_num, layer.head_dim)
        return paged_attention(q, *caches, plan=self.plan_for(layer), **options).flatten(1)

    forward_decode = forward_extend

    def _in_window_pool(self, layer: RadixAttention) -> bool:
        router = self.kv_layers
        return router.routes_to(IdSpaceKind.SLIDING_WINDOW) and router.plays(layer.layer_id, IdSpaceKind.SLIDING_WINDOW)

    def _in_pool(self, slots: Tensor, of_window: bool) -> Tensor:
        return self.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots) if of_window else slots

    def _make_plans(self, room: Room) -> dict[bool, StepPlans]:
        return {of_window: StepPlans(room, self._page_size, self._dtype) for of_window in self._kinds}

    def _plan(self, batch: Any, in_graph: bool) -> None:
        requests = batch.batch_size
        keys = batch.seq_lens[:requests].int()
        if batch.forward_mode.is_decode_or_idle():
            tokens, starts = requests, torch.arange(requests + 1, dtype=torch.int32, device=keys.device)
        else:
            fresh = batch.extend_seq_lens.cumsum(0, dtype=torch.int32)
            tokens, starts = len(batch.input_ids), torch.nn.functional.pad(fresh, (1, 0))
        longest = max([1, *batch.seq_lens_cpu[:requests].tolist()])
        if longest > self.req_to_token_pool.req_to_token.shape[1]:
            keys = torch.zeros_like(keys)  # only a dummy batch overruns its table; with no keys it is valid
        first_slots = self.req_to_token_pool.req_to_token[:, : longest : self._page_size][
            batch.req_pool_indices[:requests]
        ]
        self._plans = self._for_graphs if in_graph else self._make_plans(Room(tokens, requests, first_slots.shape[1]))
        for of_window, kinds in self._kinds.items():
            table = (self._in_pool(first_slots, of_window) // self._page_size).int()
            self._plans[of_window].update(kinds, starts, keys, table, tokens)
