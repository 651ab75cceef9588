"""A tenant's running totals and recent hit rate."""

from collections import Counter, deque
from dataclasses import dataclass

from .misses import Miss, Reason
from .policy import Alert, CachePolicy
from .usage import Usage


@dataclass(frozen=True)
class Stats:
    """A snapshot of one tenant's finished requests. `lost` counts uncached prompt tokens by cause."""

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
        self._requests = 0
        self._total = Usage()
        self._lost: Counter[Reason] = Counter()
        self._recent: deque[Usage] = deque()
        self._recent_cached = self._recent_prompt = 0
        self._alerted = False

    @property
    def _recent_hit_rate(self) -> float:
        return self._recent_cached / max(self._recent_prompt, 1)

    def snapshot(self) -> Stats:
        return Stats(self._requests, self._total, dict(self._lost), self._recent_hit_rate)

    def count(self, usage: Usage, miss: Miss) -> None:
        self._requests += 1
        self._total += usage
        self._lost.update(miss.lost)

    def watch(self, usage: Usage, miss: Miss) -> None:
        """Slides the window. Only a request that itself fell short raises the alert, so that its miss is a cause."""
        policy = self._policy
        self._recent.append(usage)
        oldest = self._recent.popleft() if len(self._recent) > policy.window else Usage()
        self._recent_cached += usage.cached_tokens - oldest.cached_tokens
        self._recent_prompt += usage.prompt_tokens - oldest.prompt_tokens
        if self._recent_hit_rate >= policy.alert_below:
            self._alerted = False
        elif len(self._recent) == policy.window and usage.hit_rate < policy.alert_below and not self._alerted:
            self._alerted = True
            if policy.on_alert:
                policy.on_alert(Alert(self._tenant, self._recent_hit_rate, miss))
