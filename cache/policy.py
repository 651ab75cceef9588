"""The cache's settings."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from prefixattn.counts import check_count

from .checks import check_ttl
from .misses import Miss


@dataclass(frozen=True)
class Alert:
    """A tenant's recent hit rate fell below the threshold. `miss` explains the request that took it there."""

    tenant: str | None
    hit_rate: float
    miss: Miss


@dataclass(frozen=True, kw_only=True)
class CachePolicy:
    """
    ttl: seconds that an automatic prefix lives after its last use; None for no limit.
    min_tokens: shorter prompts are not kept, and shorter matches are not served.
    explicit_only: keep named prefixes and nothing else.
    clock: gives seconds, and never runs backwards.
    window: how many of a tenant's latest requests make its recent hit rate.
    on_alert: called when that rate, over a full window, falls below `alert_below`; not again until it has recovered.
    history: how many digests of lost pages are kept to explain misses; None for no limit.
    """

    ttl: float | None = None
    min_tokens: int = 0
    explicit_only: bool = False
    clock: Callable[[], float] = time.monotonic
    window: int = 16
    alert_below: float = 0.5
    on_alert: Callable[[Alert], object] | None = None
    history: int | None = 100_000

    def __post_init__(self) -> None:
        check_ttl(self.ttl)
        check_count("min_tokens", self.min_tokens)
        check_count("window", self.window, 1)
        if self.history is not None:
            check_count("history", self.history)
        if not 0 <= self.alert_below <= 1:
            raise ValueError(f"alert_below must be a hit rate from 0 to 1, got {self.alert_below!r}")
        if not callable(self.clock) or not (self.on_alert is None or callable(self.on_alert)):
            raise ValueError(f"clock and on_alert must be functions, got {self.clock!r} and {self.on_alert!r}")

    def deliver(self, alert: Alert) -> None:
        """Calls `on_alert`, if there is one. A broken alarm must not cost a request its result."""
        try:
            if self.on_alert:
                self.on_alert(alert)
        except Exception:
            logging.getLogger("prefixattn").exception("on_alert failed")

    def keeps(self, prompt_tokens: int) -> bool:
        """Whether a prompt of this length is cached without being asked."""
        return not self.explicit_only and prompt_tokens >= self.min_tokens
