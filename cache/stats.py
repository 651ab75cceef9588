"""A tenant's running totals and recent hit rate."""

from collections import deque
from dataclasses import dataclass, replace

from .misses import Miss, Reason
from .policy import Alert, CachePolicy
from .usage import Usage


@dataclass(frozen=True)
class Stats:
    """A snapshot of one tenant's finished and cancelled requests. `lost` counts uncached prompt tokens by cause."""

    requests: int
    usage: Usage
    lost: dict[Reason, int]
    recent_hit_rate: float

    @property
    def hit_rate(self) -> float:
        return self.usage.hit_rate


class Meter:
    def __init__(self, tenant: str | None, policy: CachePolicy) -> None:
        self._tenant = tenant
        self._policy = policy
        self._totals = Stats(0, Usage(), {}, 0.0)  # replaced whole, so a request is never half counted
        self._recent: deque[Usage] = deque()
        self._recent_tokens = 0, 0  # cached, and of the prompts; replaced whole too
        self._alerted = False

    @property
    def _recent_hit_rate(self) -> float:
        cached, prompts = self._recent_tokens
        return cached / max(prompts, 1)

    def snapshot(self) -> Stats:
        return replace(self._totals, lost=dict(self._totals.lost), recent_hit_rate=self._recent_hit_rate)

    def count(self, usage: Usage, miss: Miss) -> None:
        old = self._totals
        lost = old.lost | {reason: old.lost.get(reason, 0) + tokens for reason, tokens in miss.lost.items()}
        self._totals = Stats(old.requests + 1, old.usage + usage, lost, 0.0)

    def recount_window(self) -> None:
        self._recent = deque(list(self._recent)[-self._policy.window :])
        total = sum(self._recent, Usage())
        self._recent_tokens = total.cached_tokens, total.prompt_tokens

    def watch(self, usage: Usage, miss: Miss) -> Alert | None:
        """Slides the window. Only a request that itself fell short raises the alert, so that its miss is a cause."""
        policy = self._policy
        self._recent.append(usage)
        oldest = self._recent.popleft() if len(self._recent) > policy.window else Usage()
        cached, prompts = self._recent_tokens
        self._recent_tokens = (
            cached + usage.cached_tokens - oldest.cached_tokens,
            prompts + usage.prompt_tokens - oldest.prompt_tokens,
        )
        if self._recent_hit_rate >= policy.alert_below:
            self._alerted = False
        elif len(self._recent) == policy.window and usage.hit_rate < policy.alert_below and not self._alerted:
            self._alerted = True
            return Alert(self._tenant, self._recent_hit_rate, miss)
        return None
