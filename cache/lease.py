"""One request's hold on its pages."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prefixattn.counts import check_count

from .checks import TOKEN_BYTES, TokenIds, pack_tokens
from .explicit import ExplicitPrefix, Pins
from .guard import Guard
from .misses import Miss
from .policy import Alert, CachePolicy
from .pool import NO_PAGES, Pages
from .stats import Meter
from .tree import Node, PrefixTree
from .turns import Turns, in_turn
from .usage import Usage


class PageCopy(NamedTuple):
    source: int
    target: int


@dataclass
class Tenant:
    """What belongs to one tenant, and the shared parts of the cache that its leases work on."""

    name: str | None
    root: Node
    meter: Meter
    tree: PrefixTree
    pins: Pins
    policy: CachePolicy
    guard: Guard
    turns: Turns
    leases: dict["Lease", str | None]  # the open ones of all tenants


class Placement(NamedTuple):
    """The pages that were held for a new lease."""

    node: Node
    pages: Pages
    stale_pages: Pages
    source: Pages  # the one page to copy from, or none


class Lease:
    """Made by `PrefixCache.acquire`. As a context manager it releases itself.

    cached: how many of the prompt's tokens are in `pages` already, once `copy` is done.
    written: how many tokens are known to be there: `cached` at first, then whatever was published.
    pages: int32, the request's row of the block table, reserve included. It never changes.
    stale_pages: those of `pages` that another tenant wrote last. Zero them first, so that dropping it leaves nothing.
    copy: a page to copy whole before anything is written, or None. The source is safe until the first `publish`.
    usage: the prompt's part of what `finish` returns.
    miss: why the hit ended. Replace it with one that has `text`, and an alert carries that.
    """

    def __init__(
        self,
        tenant: Tenant,
        tokens: bytes,
        placement: Placement,
        usage: Usage,
        miss: Miss,
        prefix: ExplicitPrefix | None,
    ) -> None:
        # The partial page is the copy's source at first, and later the last page of our node in the tree.
        self._node, self.pages, self.stale_pages, self._partial_page = placement
        self.pages.flags.writeable = False
        self.cached = self.written = usage.cached_tokens
        self.usage = usage
        self.miss = miss
        self.copy: PageCopy | None = None
        if len(placement.source):
            self.copy = PageCopy(int(placement.source[0]), int(self.pages[self.cached // tenant.tree.page_size]))
        self._tenant, self.turns = tenant, tenant.turns
        self._tokens = bytearray(tokens)
        self._prefix = prefix
        self._automatic = not prefix and tenant.policy.keeps(usage.prompt_tokens)
        self._twins: list[Pages] = []  # pages that another request published first, on the way to our node
        self._published = 0  # how many tokens it has in the tree
        tenant.leases[self] = tenant.name

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @property
    def length(self) -> int:
        """The prompt's tokens, and those that `extend` has added."""
        return len(self._tokens) // TOKEN_BYTES

    @property
    def held_pages(self) -> list[Pages]:
        return [self.pages, self._partial_page, *self._twins]

    @in_turn
    def extend(self, tokens: TokenIds) -> None:
        """Appends generated tokens to the request. They need not be written yet, or ever."""
        self._check_open()
        self._tokens += pack_tokens(tokens)

    @in_turn
    def publish(self, length: int) -> None:
        """Declares that the first `length` tokens are written in every layer, which lets other requests hit them."""
        self._check_open()
        check_count("length", length, self.written)
        tree = self._tenant.tree
        most = min(self.length, len(self.pages) * tree.page_size)
        if length > most:
            raise ValueError(f"length is {length}, but the lease has tokens and room for {most}; extend or reserve")
        with self._tenant.guard:
            tree.pool.set_writer(self.stale_pages, self._tenant.root.tenant)
            if length > self.written and (self._automatic or self._prefix):
                previous = self._partial_page
                self._move_to(*tree.insert(self._node, self._tokens, length, self.pages, self._automatic))
                self._published = length
                if len(previous):
                    tree.pool.unhold(previous)
            self.written = length

    def finish(self, completion_tokens: int = 0) -> Usage:
        """Releases the lease and counts the request, whose prompt must be published. `on_alert` is called last."""
        check_count("completion_tokens", completion_tokens)
        usage = self.usage + Usage(completion_tokens=completion_tokens)
        if alert := self._finish(usage):
            self._tenant.policy.deliver(alert)
        return usage

    def cancel(self, completion_tokens: int = 0) -> None:
        """Like `release`, but if any work was published, it counts the request as far as that goes."""
        check_count("completion_tokens", completion_tokens)
        self.turns.take_or_put_off(lambda: self._cancel(completion_tokens))

    def release(self) -> None:
        """Gives the pages back and counts nothing. What was published stays cached. A second call does nothing."""
        self.turns.take_or_put_off(self._release)

    def usage_so_far(self, computed: int, completion_tokens: int) -> Usage:
        """Of a request that stops once `computed` of its tokens have their keys."""
        done = min(max(computed, self.cached), self.usage.prompt_tokens)
        written = max(self.usage.cache_write_tokens - (self.usage.prompt_tokens - done), 0)
        return Usage(done, self.cached, written, completion_tokens)

    def restore(self) -> None:
        """For the cache's rebuild: hold the pages again, and put what was published into the tenant's new tree."""
        tree, self._twins = self._tenant.tree, []
        tree.pool.hold(self.pages)
        node, twins = tree.restore(self._tenant.root, self._tokens, self._published, self.pages)
        if self._published:
            self._move_to(node, twins)
        else:
            self._node, self._partial_page = node, np.array([self.copy.source], np.int32) if self.copy else NO_PAGES
            tree.pool.hold(self._partial_page)

    @in_turn
    def _finish(self, usage: Usage) -> Alert | None:
        self._check_open()
        if self.written < usage.prompt_tokens:
            raise ValueError(f"only {self.written} of the prompt's {usage.prompt_tokens} tokens are published")
        tenant = self._tenant
        if self._prefix:
            tenant.pins.check_unused(tenant.name, self._prefix.name)
        with tenant.guard:
            if self._prefix:
                tenant.pins.add(tenant.name, self._prefix, bytes(self._tokens), self._node)
            self._give_back()
            tenant.meter.count(usage, self.miss)
            return None if self._prefix else tenant.meter.watch(usage, self.miss)  # warming a prefix is meant to miss

    def _cancel(self, completion_tokens: int) -> None:
        if self not in self._tenant.leases or self.written == self.cached:
            return self._release()
        usage = self.usage_so_far(self.written, completion_tokens)
        with self._tenant.guard:
            self._give_back()
            self._tenant.meter.count(usage, self.miss.shortened(usage.prompt_tokens - self.cached))

    def _release(self) -> None:
        if self in self._tenant.leases:
            with self._tenant.guard:
                self._give_back()

    def _move_to(self, node: Node, twins: Pages) -> None:
        tree, self._node = self._tenant.tree, node
        if len(twins):
            tree.pool.hold(twins)
            self._twins.append(twins)
        self._partial_page = NO_PAGES
        if tree.is_partial(node):
            self._partial_page = node.pages
            tree.pool.hold(node.pages)

    def _give_back(self) -> None:
        tenant, node = self._tenant, self._node
        del tenant.leases[self]
        node.users -= 1
        for pages in filter(len, self.held_pages):
            tenant.tree.pool.unhold(pages)
        if self._automatic:
            tenant.tree.touch(node, tenant.policy.clock())
        else:
            tenant.tree.prune(node, node.fate)
        self._tokens.clear()

    def _check_open(self) -> None:
        if self not in self._tenant.leases:
            raise ValueError("the lease has been released")
