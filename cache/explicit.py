"""Named prefixes, which are safe from eviction and have lifetimes of their own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from prefixattn.cache.misses import Reason
from prefixattn.cache.pool import Pages
from prefixattn.cache.tree import Node, PrefixTree


@dataclass(frozen=True)
class ExplicitPrefix:
    """`expires_at` is a reading of the cache's clock. It and `ttl` are None for a prefix that lives until deleted."""

    name: str
    tokens: int
    ttl: float | None
    expires_at: float | None = None


class Pin(NamedTuple):
    prefix: ExplicitPrefix
    node: Node
    pages: Pages


class Pins:
    """The explicit prefixes of all tenants, by tenant and name."""

    def __init__(self, tree: PrefixTree, clock: Callable[[], float]) -> None:
        self._tree = tree
        self._clock = clock
        self._pins: dict[str | None, dict[str, Pin]] = {}
        self._next_expiry = math.inf

    def of(self, tenant: str | None) -> dict[str, Pin]:
        return self._pins.get(tenant, {})

    def pages(self) -> list[Pages]:
        return [pin.pages for pins in self._pins.values() for pin in pins.values()]

    def get(self, tenant: str | None, name: str) -> Pin:
        if name not in self.of(tenant):
            raise ValueError(f"tenant {tenant!r} has no explicit prefix {name!r}; it may have expired")
        return self._pins[tenant][name]

    def check_unused(self, tenant: str | None, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"name must be a string that is not empty, got {name!r}")
        if name in self.of(tenant):
            raise ValueError(f"tenant {tenant!r} already has an explicit prefix {name!r}; refresh or delete it")

    def add(self, tenant: str | None, prefix: ExplicitPrefix, node: Node) -> None:
        self.check_unused(tenant, prefix.name)
        pin = self._pins.setdefault(tenant, {})[prefix.name] = Pin(prefix, node, node.path_pages())
        node.users += 1
        self._tree.pool.hold(pin.pages)
        self.refresh(tenant, prefix.name, None)

    def refresh(self, tenant: str | None, name: str, ttl: float | None) -> ExplicitPrefix:
        pin = self.get(tenant, name)
        if ttl := ttl or pin.prefix.ttl:
            expires_at = self._clock() + ttl
            self._next_expiry = min(self._next_expiry, expires_at)
            pin = self._pins[tenant][name] = pin._replace(prefix=replace(pin.prefix, ttl=ttl, expires_at=expires_at))
        return pin.prefix

    def remove(self, tenant: str | None, name: str, reason: Reason) -> None:
        pin = self.get(tenant, name)
        del self._pins[tenant][name]
        if not self._pins[tenant]:
            del self._pins[tenant]
        pin.node.users -= 1
        self._tree.pool.unhold(pin.pages)
        self._tree.prune(pin.node, reason)

    def expire(self, now: float) -> None:
        if now < self._next_expiry:
            return
        self._next_expiry = math.inf
        for tenant, pins in list(self._pins.items()):
            for name, pin in list(pins.items()):
                expires_at = math.inf if pin.prefix.expires_at is None else pin.prefix.expires_at
                if expires_at <= now:
                    self.remove(tenant, name, Reason.EXPIRED)
                else:
                    self._next_expiry = min(self._next_expiry, expires_at)
