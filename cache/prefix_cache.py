"""The cache as its users see it: leases, explicit prefixes, tenants and statistics."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from prefixattn.counts import cdiv, check_count

from .checks import TOKEN_BYTES, TokenIds, check_tenant, check_ttl, pack_tokens
from .explicit import ExplicitPrefix, Pins
from .guard import Guard
from .lease import Lease, Placement, Tenant
from .misses import History, Miss, Reason
from .policy import CachePolicy
from .pool import NO_PAGES, NOBODY, PagePool, Pages, join
from .stats import Meter, Stats
from .tree import Match, Node, PrefixTree
from .turns import Turns, in_turn
from .usage import Usage


class PoolFullError(ValueError):
    """The request would not fit even if it ran alone: the pool is too small, or explicit prefixes pin it."""


class PoolBusyError(RuntimeError):
    """The request will fit once running requests have released their pages."""


class _Room(NamedTuple):
    """What a lease will take from the pool."""

    shared: Pages  # the whole pages of its hit
    own: int  # how many more it needs
    spare: float  # how many could still be had after that


class PrefixCache:
    """Hands out pages `0` to `pages - 1`, of `page_size` tokens each. With `pages=None` the pool is unlimited."""

    def __init__(self, pages: int | None = None, page_size: int = 16, policy: CachePolicy | None = None) -> None:
        if pages is not None:
            check_count("pages", pages, 1)
        check_count("page_size", page_size, 1)
        self.pages = pages
        self.page_size = page_size
        self.policy = policy or CachePolicy()
        self._pool = PagePool(pages or math.inf)
        self._history = History(page_size, self.policy.history)
        self._tree = PrefixTree(self._pool, page_size, self._history)
        self._pins = Pins(self._tree, self.policy.clock)
        self._tenants: dict[str | None, Tenant] = {}
        self._tenant_numbers = itertools.count(NOBODY + 1)
        self._leases: dict[Lease, str | None] = {}  # those that are open, with their tenants
        self._guard = Guard(self._rebuild)
        self.turns = Turns("the cache", self._guard.check)

    @property
    @in_turn
    def used_pages(self) -> int:
        """Pages that are cached or leased, over all tenants."""
        return self._pool.used

    @property
    @in_turn
    def held_pages(self) -> int:
        """Pages that leases and explicit prefixes keep from eviction, over all tenants."""
        return self._pool.held

    @property
    def leases(self) -> set[Lease]:
        """Those that are neither finished nor released, over all tenants."""
        return set(self._leases)

    @in_turn
    def lookup(self, tokens: TokenIds, *, tenant: str | None = None) -> int:
        """How many leading tokens are cached, the last one included. It renews and counts nothing."""
        return self._tree.match(self._tenant(tenant).root, pack_tokens(tokens)).length

    @in_turn
    def explain(self, tokens: TokenIds, *, tenant: str | None = None) -> Miss:
        """The `miss` that `acquire` would give now. It renews and counts nothing."""
        owner, packed = self._tenant(tenant), pack_tokens(tokens)
        return self._explain(owner, packed, self._tree.match(owner.root, packed))

    @in_turn
    def acquire(self, tokens: TokenIds, *, tenant: str | None = None, reserve: int = 0) -> Lease:
        """Leases pages for a prompt and for `reserve` tokens after it, evicting if it must.

        The hit leaves at least the last token to compute. After `PoolBusyError` or `PoolFullError` nothing has changed.
        """
        check_count("reserve", reserve)
        return self._lease(self._tenant(tenant), pack_tokens(tokens), reserve, None)

    @in_turn
    def acquire_prefix(
        self, name: str, tokens: TokenIds, *, tenant: str | None = None, ttl: float | None = None
    ) -> Lease:
        """Like `acquire`, but `finish` makes the tokens an explicit prefix, for `ttl` seconds or until deleted."""
        owner, packed = self._tenant(tenant), pack_tokens(tokens)
        check_ttl(ttl)
        self._pins.check_unused(tenant, name)
        prefix = ExplicitPrefix(name, len(packed) // TOKEN_BYTES, ttl)
        if prefix.tokens < self.policy.min_tokens:
            raise ValueError(f"the prefix has {prefix.tokens} tokens, and min_tokens is {self.policy.min_tokens}")
        return self._lease(owner, packed, 0, prefix)

    @in_turn
    def refresh_prefix(self, name: str, *, tenant: str | None = None, ttl: float | None = None) -> ExplicitPrefix:
        """Starts the lifetime again: `ttl` seconds, or as long as before."""
        check_ttl(ttl)
        self._pins.get(self._tenant(tenant).name, name)
        with self._guard:
            return self._pins.refresh(tenant, name, ttl)

    @in_turn
    def delete_prefix(self, name: str, *, tenant: str | None = None) -> None:
        """Removes the prefix, except for tokens that a request or another prefix keeps cached."""
        self._pins.get(self._tenant(tenant).name, name)
        with self._guard:
            self._pins.remove(tenant, name, Reason.DELETED)

    @in_turn
    def list_prefixes(self, *, tenant: str | None = None) -> list[ExplicitPrefix]:
        """The tenant's explicit prefixes, oldest first."""
        return [pin.prefix for pin in self._pins.of(self._tenant(tenant).name).values()]

    def stats(self, *, tenant: str | None = None) -> Stats:
        check_tenant(tenant)

        def snapshot() -> Stats:
            owner = self._tenants.get(tenant)
            return (owner.meter if owner else Meter(tenant, self.policy)).snapshot()

        return self.turns.take(lambda: self._tenant(tenant).meter.snapshot(), if_breaking_in=snapshot)

    @in_turn
    def expire(self) -> None:
        """Removes what has outlived its time. Each call that names a tenant does this first."""
        self._expire()

    @in_turn
    def drop_tenant(self, tenant: str | None, zero: Callable[[Pages], object] | None = None) -> Pages:
        """Forgets all about a tenant. Returns the pages to zero: each one that it wrote last, cached or long free.

        `zero` is called with them before the tenant is forgotten, so a call that was interrupted can be made again.
        """
        owner = self._tenant(tenant)
        self._empty([owner], None)
        self._history.forget(owner.root.tenant)
        pages = self._pool.written_by(owner.root.tenant)
        if zero:
            zero(pages)
        self._pool.disown(pages, owner.root.tenant)
        self._tenants.pop(tenant, None)
        return pages

    @in_turn
    def clear(self) -> None:
        """Removes every prefix of every tenant, explicit ones too, as new weights require. Statistics stay."""
        self._expire()
        self._empty(list(self._tenants.values()), Reason.CLEARED)

    @in_turn
    def audit(self) -> None:
        """Recounts every page, and raises AssertionError if one has leaked or is miscounted."""
        nodes = [node for owner in self._tenants.values() for node in owner.root.subtree()]
        leased = [pages for lease in self._leases for pages in lease.held_pages]
        self._pool.audit(join(node.pages for node in nodes), join(leased + self._pins.pages()))
        self._tree.audit(nodes)

    def _expire(self) -> None:
        now = self.policy.clock()
        with self._guard:
            self._pins.expire(now)
            if self.policy.ttl is not None:
                self._tree.expire(now - self.policy.ttl)

    def _tenant(self, name: str | None) -> Tenant:
        """The tenant's state, up to date. A new one is kept only once it has a lease."""
        check_tenant(name)
        self._expire()
        return self._tenants.get(name) or Tenant(
            name,
            Node(next(self._tenant_numbers)),
            Meter(name, self.policy),
            self._tree,
            self._pins,
            self.policy,
            self._guard,
            self.turns,
            self._leases,
        )

    def _empty(self, owners: list[Tenant], reason: Reason | None) -> None:
        if not set(self._leases.values()).isdisjoint(owner.name for owner in owners):
            raise ValueError("requests are still running; finish or release them first")
        with self._guard:
            for owner in owners:
                for name in list(self._pins.of(owner.name)):
                    self._pins.remove(owner.name, name, Reason.CLEARED)
                self._tree.clear(owner.root, reason)

    def _rebuild(self) -> None:
        """After a change that was cut short, the trees and the counts of pages may be anything.

        Explicit prefixes and open leases know their own tokens and pages, so all is made again from those. What was
        only cached automatically is lost. If this is cut short too, the next call starts it afresh.
        """
        self._pool.forget_needs()
        self._tree.forget_uses()
        for owner in self._tenants.values():
            owner.root = Node(owner.root.tenant)
            owner.meter.recount_window()
        self._pins.restore({name: owner.root for name, owner in self._tenants.items()})
        for lease in self._leases:
            lease.restore()
        self._pool.collect_all()

    def _lease(self, owner: Tenant, tokens: bytes, reserve: int, prefix: ExplicitPrefix | None) -> Lease:
        length = len(tokens) // TOKEN_BYTES
        match = self._tree.match(owner.root, tokens)
        miss, usable = self._explain(owner, tokens, match), self._usable(match)
        cached = min(usable, length - 1)
        room = self._find_room(match, cached, length + reserve)
        written = length - usable if prefix or self.policy.keeps(length) else 0
        with self._guard:
            self._tenants[owner.name] = owner
            placement = self._place(owner, match, cached, room)
            self._pool.prompt_ends[placement.pages[(length - 1) // self.page_size]] = length
            return Lease(owner, tokens, placement, Usage(length, cached, written), miss, prefix)

    def _usable(self, match: Match) -> int:
        return match.length if match.length >= self.policy.min_tokens else 0

    def _explain(self, owner: Tenant, tokens: bytes, match: Match) -> Miss:
        length = len(tokens) // TOKEN_BYTES
        if not length:
            raise ValueError("tokens is empty; a prompt needs at least one token")
        cached = min(self._usable(match), length - 1)
        if length < self.policy.min_tokens:
            return Miss(Reason.BELOW_MINIMUM, 0, {Reason.BELOW_MINIMUM: length})
        lost = self._history.recall(owner.root.tenant, tokens, match.length)
        if unseen := length - match.length - sum(lost.values()):
            lost[Reason.DIVERGED if match.goes_on and not lost else Reason.NEW] = unseen
        reason, position = (next(iter(lost)), match.length) if lost else (Reason.COMPLETE, cached)
        if unserved := match.length - cached:
            lost = {Reason.BELOW_MINIMUM if match.length < self.policy.min_tokens else Reason.COMPLETE: unserved} | lost
        return Miss(reason, position, lost)

    def _find_room(self, match: Match, cached: int, slots: int) -> _Room:
        """Changes nothing, and raises if the lease would not fit."""
        shared = match.pages[: cached // self.page_size]
        count = cdiv(slots, self.page_size) - len(shared)
        spare = self._pool.capacity - self._pool.held - self._pool.count_unheld(shared) - count
        if spare < 0:
            raise self._no_room(slots, count, shared)
        return _Room(shared=shared, own=count, spare=spare)

    def _place(self, owner: Tenant, match: Match, cached: int, room: _Room) -> Placement:
        """Holds the hit's pages, and only then evicts to make room for the lease's own."""
        pool, tree, shared = self._pool, self._tree, room.shared
        source = match.pages[len(shared) : cdiv(cached, self.page_size)]
        # With no page to spare for the source, it is evicted like all else and becomes the lease's own page.
        in_place = not room.spare and pool.count_unheld(source) == 1
        node = tree.cut(match.node, cached)
        if cached == match.node.end and not in_place:
            node = match.node  # a partial page that is matched in full gives way to ours when we publish
        node.users += 1
        pool.hold(shared if in_place else join([shared, source]))
        tree.evict(room.own)
        own, stale = pool.take(room.own, owner.root.tenant)
        if in_place:
            own, source = join([source, own[own != source]]), NO_PAGES
        return Placement(node, join([shared, own]), stale, source.copy())

    def _no_room(self, slots: int, count: int, shared: Pages) -> Exception:
        capacity = self._pool.capacity
        needs = f"the request needs room for {slots:,} tokens, and the cache holds {capacity * self.page_size:,}"
        if count + len(shared) > capacity:
            return PoolFullError(f"{needs}; shorten the request or enlarge the cache")
        if count + len(np.unique(join([shared, *self._pins.pages()]))) > capacity:
            return PoolFullError(f"{needs}, of which explicit prefixes pin too many; delete one or enlarge the cache")
        return PoolBusyError(f"{needs}, of which running requests use too many; wait for one to finish")
