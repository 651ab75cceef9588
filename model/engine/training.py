"""The log-probabilities that the engine samples with, computed again with gradients."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from prefixattn.ops.checks.limits import MAX_REQUESTS

from ..llama import Llama
from ..prompts import Tokens


def logprobs(model: Llama, pairs: Sequence[tuple[Tokens, Tokens]], temperature: float) -> list[Tensor]:
    """For each prompt and continuation, float32 `[continuation]` on the model's device."""
    model.version.look_for_loose_weights()
    model.check_usable()
    weights = model.store.with_gradients()
    results: list[Tensor] = []
    for first in range(0, len(pairs), MAX_REQUESTS):
        batch = pairs[first : first + MAX_REQUESTS]
        sequences = [np.concatenate(pair)[:-1] for pair in batch]  # the last token predicts nothing
        ends = np.cumsum([len(sequence) for sequence in sequences])
        counts = [len(continuation) for _, continuation in batch]
        token_ids = _joined(sequences, model)
        positions = _joined([np.arange(len(sequence)) for sequence in sequences], model)
        cu_seqlens = _joined([np.zeros(1, int), ends], model).int()
        hidden = model.forward_packed(token_ids, positions, cu_seqlens, max(map(len, sequences)), weights)
        rows = _joined([np.arange(end - count, end) for end, count in zip(ends, counts)], model)
        targets = _joined([continuation for _, continuation in batch], model)
        results += model.logprobs(model.logits(hidden[rows], weights), targets, temperature).split(counts)
    return results


def _joined(parts: Sequence[np.ndarray], model: Llama) -> Tensor:
    return torch.from_numpy(np.concatenate(parts, dtype=np.int64)).to(model.device, non_blocking=True)
