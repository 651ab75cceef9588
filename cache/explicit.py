"""Named prefixes, which are safe from eviction and have lifetimes of their own."""

from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from .misses import Reason
from .pool import Pages
from .tree import Node, PrefixTree


@dataclass(frozen=True)
class ExplicitPrefix:
    """`expires_at` is a reading of the cache's clock. It and `ttl` are None for a prefix that lives until deleted."""

    name: str
    tokens: int
    ttl: float | None
    expires_at: float | None = None


class Pin(NamedTuple):
    """It is replaced whole, and its pages are held for as long as it is listed. So a rebuild can trust it."""

    prefix: ExplicitPrefix
    tokens: bytes
    node: Node
    pages: Pages


class Deadline(NamedTuple):
    expires_at: float
    tenant_key: str  # None does not sort among strings
    name: str
    tenant: str | None


class Pins:
    """The explicit prefixes of all tenants, by tenant and name."""

    def __init__(self, tree: PrefixTree, clock: Callable[[], float]) -> None:
        self._tree = tree
        self._clock = clock
        self._pins: dict[str | None, dict[str, Pin]] = {}
        self._deadlines: list[Deadline] = []  # sorted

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

    def add(self, tenant: str | None, prefix: ExplicitPrefix, tokens: bytes, node: Node) -> None:
        node.users += 1
        self._keep(tenant, self._renewed(prefix, None), tokens, node)

    def refresh(self, tenant: str | None, name: str, ttl: float | None) -> ExplicitPrefix:
        pin = self.get(tenant, name)
        self._cancel_deadline(tenant, pin.prefix)
        prefix = self._renewed(pin.prefix, ttl)
        self._pins[tenant][name] = pin._replace(prefix=prefix)
        self._set_deadline(tenant, prefix)
        return prefix

    def restore(self, roots: dict[str | None, Node]) -> None:
        """Put every prefix into its tenant's new tree."""
        self._deadlines = []
        self._pins = {tenant: pins for tenant, pins in self._pins.items() if pins}
        for tenant, pins in self._pins.items():
            for pin in list(pins.values()):
                node, _ = self._tree.restore(roots[tenant], pin.tokens, pin.prefix.tokens, pin.pages)
                self._keep(tenant, pin.prefix, pin.tokens, node)

    def remove(self, tenant: str | None, name: str, reason: Reason) -> None:
        pin = self.get(tenant, name)
        self._cancel_deadline(tenant, pin.prefix)
        del self._pins[tenant][name]
        if not self._pins[tenant]:
            del self._pins[tenant]
        pin.node.users -= 1
        self._tree.pool.unhold(pin.pages)
        self._tree.prune(pin.node, reason)

    def expire(self, now: float) -> None:
        while self._deadlines and (due := self._deadlines[0]).expires_at <= now:
            self.remove(due.tenant, due.name, Reason.EXPIRED)

    def _keep(self, tenant: str | None, prefix: ExplicitPrefix, tokens: bytes, node: Node) -> None:
        pin = self._pins.setdefault(tenant, {})[prefix.name] = Pin(prefix, tokens, node, node.path_pages())
        self._tree.pool.hold(pin.pages)
        self._set_deadline(tenant, prefix)

    def _renewed(self, prefix: ExplicitPrefix, ttl: float | None) -> ExplicitPrefix:
        ttl = ttl or prefix.ttl
        return replace(prefix, ttl=ttl, expires_at=self._clock() + ttl) if ttl else prefix

    def _set_deadline(self, tenant: str | None, prefix: ExplicitPrefix) -> None:
        if prefix.expires_at is not None:
            insort(self._deadlines, Deadline(prefix.expires_at, repr(tenant), prefix.name, tenant))

    def _cancel_deadline(self, tenant: str | None, prefix: ExplicitPrefix) -> None:
        if prefix.expires_at is not None:
            del self._deadlines[bisect_left(self._deadlines, (prefix.expires_at, repr(tenant), prefix.name))]
