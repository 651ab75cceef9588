"""Turns what a caller passes into checked token ids, and token ids into text."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from prefixattn.chat import check_messages, encode_text, render_chat

Tokens = NDArray[np.int32]
Prompt = str | Sequence[int] | NDArray[np.integer] | Tensor | Sequence[Mapping[str, Any]]


class Codec:
    """A checkpoint's tokenizer and chat template. With no tokenizer it takes token ids only."""

    def __init__(self, tokenizer: Any, vocab_size: int, context: int) -> None:
        self._tokenizer, self._vocab_size, self._context = tokenizer, vocab_size, context

    def encode(self, name: str, prompt: Prompt, *, opens: bool = True, closes: bool = True) -> Tokens:
        """Text that `opens` a request gets the start token; chat that `closes` one gets the generation prompt."""
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            if not opens:
                raise ValueError(f"{name} must be text or token ids, got chat messages")
            check_messages(name, prompt)
            self._require_tokenizer(name)
            text = render_chat(self._tokenizer, name, prompt, add_generation_prompt=closes)
            return self.encode(name, text, opens=False)
        ids = self._tokenize(name, prompt, opens) if isinstance(prompt, str) else prompt
        if not isinstance(ids, Sequence | np.ndarray | Tensor) or getattr(ids, "ndim", 1) != 1:
            raise ValueError(
                f"{name} must be text, a list of token ids or a list of chat messages, got {type(prompt).__name__}; "
                "a single prompt goes in a list of its own"
            )
        if len(ids) > self._context:
            raise ValueError(f"{name} has {len(ids):,} tokens, and the model's context holds {self._context:,}")
        tokens = np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids)
        if tokens.size == 0:
            if opens:
                raise ValueError(f"{name} is empty")
        elif tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise ValueError(f"{name} must hold integer token ids, got {tokens.dtype} of shape {list(tokens.shape)}")
        elif tokens.min() < 0 or tokens.max() >= self._vocab_size:
            outside = tokens.min() if tokens.min() < 0 else tokens.max()
            raise ValueError(f"{name} has token id {outside}, outside the vocabulary of {self._vocab_size:,}")
        return tokens.astype(np.int32)

    def decode(self, tokens: Tokens, *, special: bool = False) -> str | None:
        if self._tokenizer is None:
            return None
        return self._tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def _tokenize(self, name: str, text: str, add_special_tokens: bool) -> list[int]:
        self._require_tokenizer(name)
        # Tokenizing takes about a second for each megabyte, so text that cannot fit is refused by its length.
        if len(text) > self._context and len(text) > self._context * self._longest_token:
            raise ValueError(
                f"{name} has {len(text):,} characters, too many for the model's context of {self._context:,} tokens"
            )
        return encode_text(self._tokenizer, name, text, add_special_tokens=add_special_tokens)

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    def _require_tokenizer(self, name: str) -> None:
        if self._tokenizer is None:
            raise ValueError(f"{name} must be token ids, since this model has no tokenizer")
