"""What `make_exact` runs in place of each module's own `forward`.

All arithmetic is in our ops, the residuals' included. Inductor would fuse torch's own, and round it elsewhere.
"""

from typing import Any

import torch
from torch import Tensor, nn

from prefixattn.ops import angles, layers

from .attention import attend


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def linear(module: nn.Linear, x: Tensor, residual: Tensor | None = None) -> Tensor:
    rows, added = _rows(x), None if residual is None else _rows(residual)
    if module.bias is not None:
        added = module.bias.expand(len(rows), -1) if added is None else added + module.bias
    return layers.matmul(rows, module.weight, residual=added).view(*x.shape[:-1], module.out_features)


def rms_norm(module: Any, x: Tensor) -> Tensor:
    return layers.rms_norm(_rows(x), module.weight, module.variance_epsilon).view(x.shape)


def mlp(module: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
    gated = layers.gated_silu(_rows(torch.cat([module.gate_proj(x), module.up_proj(x)], -1)))
    return module.down_proj(gated.unflatten(0, x.shape[:-1]), residual=residual)


def rotations(module: Any, x: Tensor, position_ids: Tensor) -> Tensor:
    """float32 `[requests * tokens, dim]`, as `layers.rope` takes it."""
    positions, frequencies = position_ids.expand(len(x), -1).flatten(), module.frequency_bits.view(torch.float64)
    return angles.cos_sin(positions, frequencies.to(x.device), module.attention_scaling)


def attention(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: Tensor,
    attention_mask: object,
    cache: Any = None,
    past_key_values: Any = None,
    residual: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """`past_key_values` is the older name of `cache`."""
    shape, cache = (*hidden_states.shape[:2], -1, module.head_dim), past_key_values if cache is None else cache
    q, k, v = (project(hidden_states).view(shape) for project in (module.q_proj, module.k_proj, module.v_proj))
    if hasattr(module, "q_norm"):
        q, k = module.q_norm(q), module.k_norm(k)
    q, k = (layers.rope(each.flatten(0, 1), position_embeddings).view(shape) for each in (q, k))
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    if cache is not None:
        k, v = cache.update(k, v, module.layer_idx)
    attended, _ = attend(module, q, k, v, attention_mask, scaling=module.scaling, **kwargs)
    return module.o_proj(attended.flatten(2), residual=residual), None


def decoder_layer(module: Any, hidden_states: Tensor, attention_mask: object = None, **kwargs: Any) -> Tensor:
    normed = module.input_layernorm(hidden_states)
    x, _ = module.self_attn(hidden_states=normed, attention_mask=attention_mask, residual=hidden_states, **kwargs)
    return module.mlp(module.post_attention_layernorm(x), residual=x)
