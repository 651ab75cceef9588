"""A Llama, built from ops whose rows keep their bits. Qwen 2, Qwen 3 and Mistral are the same with a few additions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from prefixattn.ops import Plan, angles, paged_attention, rope_and_write_kv, varlen_attention
from prefixattn.ops.checks.tensors import FLOATS
from prefixattn.ops.layers import gated_matmul, log_softmax, matmul, rms_norm, rope, warm_up_matmul

from .config import LlamaConfig
from .versions import WeightVersion
from .weights import Fused, Store

Caches = Sequence[tuple[Tensor, Tensor]]  # K and V of each layer
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # takes a layer's number, and its q, k and v before RoPE


class Llama:
    def __init__(self, config: LlamaConfig, device: torch.device, dtype: torch.dtype, backend: str) -> None:
        if dtype not in FLOATS:
            raise ValueError(f"dtype must be {' or '.join(map(str, FLOATS))}, got {dtype!r}")
        self.config, self.device, self.dtype, self.backend = config, device, dtype, backend
        self.store = Store(config, device, dtype)
        self.version = WeightVersion(self.store, backend)
        self.half_loaded: set[str] = set()  # the weights of loads that were cut short
        self._frequencies = config.rope_frequencies().to(device)

    def __getstate__(self) -> dict[str, Any]:
        """A copy that goes to another process may share the weights' memory, so both count as handed out."""
        self.version.watch()
        return {name: value for name, value in vars(self).items() if name != "version"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.version = WeightVersion(self.store, self.backend)
        self.version.watch()

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """By their names in a checkpoint. They are the memory that the model runs on."""
        self.version.watch()
        return self.store.weights

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        """Likewise, for an optimizer."""
        self.version.watch()
        return self.store.parameters

    def forward(self, token_ids: Tensor, positions: Tensor, slot_mapping: Tensor, caches: Caches, plan: Plan) -> Tensor:
        """Write the fresh tokens' keys and values, and return their last hidden states `[tokens, hidden]`.

        A cache is `[pages, page_size, kv_heads, dim]`, and the other tensors are `[tokens]`.
        """
        return self.run_layers(*self.embed(token_ids, positions), slot_mapping, caches, plan)

    def embed(self, token_ids: Tensor, positions: Tensor, weights: Fused | None = None) -> tuple[Tensor, Tensor]:
        """The first hidden states, and the rotations for `rope`."""
        table = (weights or self.store.fused).embedding
        if table.requires_grad and table.is_cpu:  # there torch would sum a token's gradients in the table's dtype
            used, token_ids = token_ids.unique(return_inverse=True)
            table = table[used].float()
        x = torch.nn.functional.embedding(token_ids, table).to(self.dtype)
        return x, angles.cos_sin(positions, self._frequencies, self.config.rope_magnitude, self.backend)

    def run_layers(self, x: Tensor, cos_sin: Tensor, slot_mapping: Tensor, caches: Caches, plan: Plan) -> Tensor:
        """The rest of `forward`. Only our ops compute here, so the "cpu" back end can record it."""

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            k_cache, v_cache = caches[layer]
            q = rope_and_write_kv(q, k, v, cos_sin, k_cache, v_cache, slot_mapping, backend=self.backend)
            return paged_attention(
                q, k_cache, v_cache, plan=plan, window=self.config.sliding_window, backend=self.backend
            )

        return self._layers(x, self.store.fused, attend)

    def forward_packed(
        self, token_ids: Tensor, positions: Tensor, cu_seqlens: Tensor, longest: int, weights: Fused
    ) -> Tensor:
        """The bits of `forward` for whole sequences, with no cache and with gradients for `weights`."""
        (x, cos_sin), backend = self.embed(token_ids, positions, weights), self.backend

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k = rope(q, cos_sin, backend=backend), rope(k, cos_sin, backend=backend)
            return varlen_attention(
                q, k, v, cu_seqlens, window=self.config.sliding_window, max_seqlen=longest, backend=backend
            )

        return self._layers(x, weights, attend)

    def _layers(self, x: Tensor, weights: Fused, attend: Attend) -> Tensor:
        config, backend = self.config, self.backend
        heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        tokens, eps = x.shape[0], config.rms_norm_eps
        for number, layer in enumerate(weights.layers):
            bias = None if layer.qkv_bias is None else layer.qkv_bias.expand(tokens, -1)
            qkv = matmul(
                rms_norm(x, layer.attention_norm, eps, backend=backend), layer.qkv, residual=bias, backend=backend
            )
            qkv = qkv.view(tokens, sum(heads), config.head_dim)
            q, k, v = qkv.split_with_sizes(heads, 1)
            if layer.q_norm is not None and layer.k_norm is not None:
                q, k = rms_norm(q, layer.q_norm, eps, backend=backend), rms_norm(k, layer.k_norm, eps, backend=backend)
            x = matmul(attend(number, q, k, v).flatten(1), layer.attention_out, residual=x, backend=backend)
            gated = gated_matmul(rms_norm(x, layer.mlp_norm, eps, backend=backend), layer.gate_up, backend=backend)
            x = matmul(gated, layer.down, residual=x, backend=backend)
        return x

    def logits(self, hidden: Tensor, weights: Fused | None = None) -> Tensor:
        """`[rows, vocab]`, for rows of what `forward` returned."""
        weights = weights or self.store.fused
        normed = rms_norm(hidden, weights.norm, self.config.rms_norm_eps, backend=self.backend)
        return matmul(normed, weights.head, backend=self.backend)

    def logprobs(self, logits: Tensor, token_ids: Tensor, temperature: float = 1.0) -> Tensor:
        """float32 `[rows]`: each row's log-probability of its token."""
        tempered = logits if temperature == 1 else logits.float() * (1 / temperature)
        return log_softmax(tempered, index=token_ids, backend=self.backend)

    def warm_up(self, max_tokens: int, max_logit_rows: int) -> None:
        """Compile the matmuls, the only layers whose kernel depends on the row count."""
        layer = self.store.fused.layers[0]
        warm_up_matmul(layer.qkv, max_tokens, with_residual=layer.qkv_bias is not None, backend=self.backend)
        warm_up_matmul(layer.gate_up, max_tokens, gated=True, backend=self.backend)
        for weight in (layer.attention_out, layer.down):
            warm_up_matmul(weight, max_tokens, with_residual=True, backend=self.backend)
        warm_up_matmul(self.store.fused.head, max_logit_rows, backend=self.backend)

    def check_usable(self) -> None:
        if self.version.loose:
            self.version.look_for_loose_weights()  # it may have been put back
        if name := self.version.loose:
            raise RuntimeError(
                f"{name} no longer lies in the memory that the engine runs on, as after `parameter.data = tensor`. "
                "Write with `parameter.data.copy_(tensor)`, or pass `named_parameters()` to `load_weights` now"
            )
        if self.half_loaded:
            raise RuntimeError("load_weights was interrupted, and the weights are half new: call it again")

    @torch.inference_mode()
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Copy in weights that the store has accepted."""
        self.half_loaded |= weights.keys()
        self.version.advance()
        for name, weight in weights.items():
            self.store.named[name].copy_(weight)
        self.store.reattach(weights)
        self.half_loaded -= weights.keys()

    def randomize(self, seed: int) -> None:
        """Weights that keep activations near unit size at any width."""
        generator = torch.Generator(self.device).manual_seed(seed)
        for weight in self.store.named.values():
            mean, deviation = (1.0, 0.1) if weight.dim() == 1 else (0.0, weight.shape[1] ** -0.5)
            weight.normal_(mean, deviation, generator=generator)
