"""One prompt on its way through the engine."""

import time
import zlib
from collections.abc import Collection
from random import Random

import numpy as np
from torch import Tensor

from prefixattn.cache import Lease, Usage

from ..prompts import Tokens
from .runner import Chunk


class Request:
    """A prompt and up to `limit` new tokens.

    Scoring is generating with the new tokens given beforehand, and warming a prefix is generating none.
    """

    lease: Lease  # from when the request starts
    usage: Usage  # from when it has finished

    def __init__(self, prompt: Tokens, tenant: str | None, limit: int) -> None:
        self.tenant, self.limit = tenant, limit
        self.tokens = np.concatenate([prompt, np.zeros(limit, np.int32)])
        self.prompt = self.tokens[: len(prompt)]
        self.known = len(prompt)  # how many of `tokens` are filled in
        self.computed = 0  # how many have their keys and values in the pool
        self.random = Random(0)  # gives one draw for each new token
        self.logprobs: list[float] = []
        self.logits: list[Tensor] = []
        self.stopped = False
        self.failed = False  # its numbers are not finite
        self.first_token_at: float | None = None

    @property
    def new_tokens(self) -> Tokens:
        """Those that have a log-probability."""
        return self.tokens[len(self.prompt) :][: len(self.logprobs)]

    @property
    def reserve(self) -> int:
        """Slots needed after the prompt. The last new token is never fed to the model."""
        return max(self.limit - 1, 0)

    @property
    def is_done(self) -> bool:
        return self.stopped or self.computed == len(self.prompt) + self.reserve

    def force(self, continuation: Tokens) -> None:
        self.tokens[len(self.prompt) :] = continuation
        self.known = len(self.tokens)

    def seed(self, seed: int | None) -> None:
        """The prompt is mixed in, so that different prompts with one seed still draw independently."""
        self.random.seed(None if seed is None else f"{seed} {zlib.crc32(self.prompt.tobytes())}")

    def next_chunk(self, budget: int) -> Chunk:
        start = self.computed
        end = min(self.known, len(self.prompt) + self.reserve, start + budget)
        logit_rows = max(end - max(start, len(self.prompt) - 1), 0) if self.limit else 0
        return Chunk(self.tokens[start:end], start, self.lease.pages, logit_rows)

    def accept(self, token: int, logprob: float, end_tokens: Collection[int]) -> None:
        at = len(self.prompt) + len(self.logprobs)
        self.tokens[at], self.known = token, max(self.known, at + 1)
        self.logprobs.append(logprob)
        self.stopped = token in end_tokens
        if self.first_token_at is None:
            self.first_token_at = time.perf_counter()
