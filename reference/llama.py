"""A Llama in float64, with no cache, no pages and no batch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .layers import gated_silu, matmul, rms_norm, rope


def llama_logits(token_ids: Sequence[int], weights: Mapping[str, Tensor], config: Mapping[str, Any]) -> Tensor:
    """The logits `[tokens, vocab]` after each token.

    `weights` and `config` are what `state_dict()` and `config.to_dict()` give for a Llama of transformers.
    """
    embedding, dim, eps = weights["model.embed_tokens.weight"], config["head_dim"], config["rms_norm_eps"]
    frequencies = [_frequency(pair, dim, config["rope_parameters"]) for pair in range(dim // 2)]
    angles = torch.outer(torch.arange(len(token_ids)).double(), torch.tensor(frequencies, dtype=torch.float64))
    cos_sin = torch.cat([angles.cos(), angles.sin()], -1).to(embedding.device)

    x = embedding[list(token_ids)].double()
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}."
        own = {name.split(".")[-2]: weight for name, weight in weights.items() if name.startswith(prefix)}
        normed = rms_norm(x, own["input_layernorm"], eps)
        q, k, v = (matmul(normed, own[name]).unflatten(1, (-1, dim)) for name in ("q_proj", "k_proj", "v_proj"))
        x = x + matmul(_attend(rope(q, cos_sin), rope(k, cos_sin), v).flatten(1), own["o_proj"])
        normed = rms_norm(x, own["post_attention_layernorm"], eps)
        gate_up = torch.cat([matmul(normed, own["gate_proj"]), matmul(normed, own["up_proj"])], -1)
        x = x + matmul(gated_silu(gate_up), own["down_proj"])
    head = embedding if config["tie_word_embeddings"] else weights["lm_head.weight"]
    return matmul(rms_norm(x, weights["model.norm.weight"], eps), head)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.shape[-1])
    future = torch.ones_like(scores[0], dtype=torch.bool).triu(1)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -math.inf).softmax(-1), v)


def _frequency(pair: int, dim: int, parameters: Mapping[str, Any]) -> float:
    """Radians per position."""
    frequency = parameters["rope_theta"] ** (-2 * pair / dim)
    if parameters["rope_type"] == "default":
        return frequency
    slowed = frequency / parameters["factor"]
    if parameters["rope_type"] == "linear":
        return slowed
    if parameters["rope_type"] != "llama3":
        raise ValueError(f"rope_type must be 'default', 'linear' or 'llama3', got {parameters['rope_type']!r}")
    turns = parameters["original_max_position_embeddings"] * frequency / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    if turns <= low:
        return slowed
    if turns >= high:
        return frequency
    return slowed + (frequency - slowed) * (turns - low) / (high - low)
