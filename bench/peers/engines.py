"""Whole engines on one checkpoint, on the CPU: ours, transformers and llama.cpp.

The peers only compute logits, and are handed their next tokens. Ours also samples, scores and runs its prefix cache.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from prefixattn.model import Engine

from ..harness.records import Kind
from .llama_cpp import LlamaCpp

DECODE_STEPS = 16  # in one round


class Turn(NamedTuple):
    """One round of one engine."""

    seconds: float
    tokens: list[int]  # of its last sequence,
    logits: Tensor  # and what follows them


class Server(Protocol):
    def prefill(self, prompt: list[int], cached: int) -> Turn:
        """The time to the logits. The first `cached` tokens are those of the last prompt, and the others are new."""

    def decode(self, prompt: list[int], samples: int) -> Turn:
        """The mean time of a step, for samples that continue the last prompt."""


class Ours:
    def __init__(self, model: str) -> None:
        self._engine, self._seeds = Engine.from_pretrained(model, "cpu"), 0

    def prefill(self, prompt: list[int], cached: int) -> Turn:
        if not cached:
            self._engine.drop_tenant(None)
        start = time.perf_counter()
        (result,) = self._engine.generate([prompt], 1, return_logits=True)
        seconds = time.perf_counter() - start
        if result.usage.cached_tokens != cached:
            raise ValueError(f"{result.usage.cached_tokens:,} tokens were cached, and {cached:,} should be")
        assert result.logits is not None
        return Turn(seconds, prompt, result.logits[0])

    def decode(self, prompt: list[int], samples: int) -> Turn:
        ticks: list[float] = []
        self._seeds += samples
        *_, result = self._engine.generate(
            [prompt] * samples,
            DECODE_STEPS + 1,
            return_logits=True,
            temperature=1.0,
            seed=range(self._seeds - samples, self._seeds),
            end_tokens=(),
            progress=lambda _: ticks.append(time.perf_counter()),
        )
        assert result.logits is not None
        return Turn((ticks[-1] - ticks[0]) / DECODE_STEPS, prompt + result.token_ids[:-1], result.logits[-1])


class Model(Protocol):
    """A peer's model, with a KV cache for one sequence or several."""

    def keep(self, tokens: int, copies: int) -> None:
        """Leave in the cache some copies of the start of its first sequence."""

    def extend(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        """Add tokens to each sequence, and return the logits that follow the last sequence's last."""


class Peer:
    def __init__(self, model: Model) -> None:
        self._model = model

    def prefill(self, prompt: list[int], cached: int) -> Turn:
        self._model.keep(cached, 1)
        start = time.perf_counter()
        logits = self._model.extend([prompt[cached:]])
        return Turn(time.perf_counter() - start, prompt, logits)

    def decode(self, prompt: list[int], samples: int) -> Turn:
        self._model.keep(len(prompt), samples)
        start = time.perf_counter()
        for token in prompt[:DECODE_STEPS]:
            logits = self._model.extend([[token]] * samples)
        return Turn((time.perf_counter() - start) / DECODE_STEPS, prompt + prompt[:DECODE_STEPS], logits)


class Transformers:
    def __init__(self, model: str, dtype: torch.dtype) -> None:
        from transformers import AutoModelForCausalLM, DynamicCache

        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="sdpa")
        self._new_cache = DynamicCache
        self._cache: Any = self._new_cache()

    def keep(self, tokens: int, copies: int) -> None:
        old, self._cache = self._cache, self._new_cache()
        for index, layer in enumerate(old.layers if tokens else []):
            k, v = (part[:1, :, :tokens].repeat(copies, 1, 1, 1) for part in (layer.keys, layer.values))
            self._cache.update(k, v, index)

    @torch.no_grad()
    def extend(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        return self._model(torch.tensor(tokens), cache=self._cache, logits_to_keep=1).logits[-1, -1]


class EngineImplementation(NamedTuple):
    kind: Kind
    load: Callable[[str], Server]
    modules: tuple[str, ...] = ("transformers",)


def _peer(make: Callable[..., Model], *modules: str, **settings: object) -> EngineImplementation:
    return EngineImplementation("dense", lambda model: Peer(make(model, **settings)), ("transformers", *modules))


_llama_cpp = partial(_peer, LlamaCpp, "llama_cpp", "gguf")
ENGINES = {
    "prefixattn": EngineImplementation("ours", Ours),
    "transformers_float32": _peer(Transformers, dtype=torch.float32),
    "transformers_bfloat16": _peer(Transformers, dtype=torch.bfloat16),
    "llama_cpp_f16": _llama_cpp(dtype=torch.float16, flash=False),
    "llama_cpp_f16_flash": _llama_cpp(dtype=torch.float16, flash=True),
    "llama_cpp_bf16": _llama_cpp(dtype=torch.bfloat16, flash=False),
    "llama_cpp_bf16_flash": _llama_cpp(dtype=torch.bfloat16, flash=True),
}
