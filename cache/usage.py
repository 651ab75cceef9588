"""Token counts of a request, in our terms and in those of two APIs."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Usage:
    """Cached, written and plain tokens add up to the prompt. Usages add with `+`."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    completion_tokens: int = 0

    def __post_init__(self) -> None:
        if min(self.cached_tokens, self.cache_write_tokens, self.plain_tokens, self.completion_tokens) < 0:
            raise ValueError(f"counts cannot be negative, nor cached and written tokens exceed the prompt, got {self}")

    @property
    def plain_tokens(self) -> int:
        """Prompt tokens that were neither read from the cache nor added to it."""
        return self.prompt_tokens - self.cached_tokens - self.cache_write_tokens

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / max(self.prompt_tokens, 1)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.completion_tokens + other.completion_tokens,
        )

    def to_openai(self) -> dict[str, Any]:
        """Chat Completions fields, where `prompt_tokens` includes the cached ones."""
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    def to_anthropic(self) -> dict[str, int]:
        """Messages fields, where `input_tokens` leaves out both reads and writes."""
        return {
            "input_tokens": self.plain_tokens,
            "cache_creation_input_tokens": self.cache_write_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "output_tokens": self.completion_tokens,
        }
