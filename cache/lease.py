"""One request's hold on its pages."""

from dataclasses import dataclass, field
from typing import NamedTuple

from prefixattn.counts import check_count

from .checks import TOKEN_BYTES, TokenIds, pack_tokens
from .explicit import ExplicitPrefix, Pins
from .misses import Miss
from .policy import CachePolicy
from .pool import NO_PAGES, Pages
from .stats import Meter
from .tree import Node, PrefixTree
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
    leases: set["Lease"] = field(default_factory=set)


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
        self._tenant = tenant
        self._tokens = bytearray(tokens)
        self._prefix = prefix
        self._automatic = not prefix and tenant.policy.keeps(usage.prompt_tokens)
        self._twins: list[Pages] = []  # pages that another request published first, on the way to our node
        tenant.leases.add(self)

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @property
    def held_pages(self) -> list[Pages]:
        return [self.pages, self._partial_page, *self._twins]

    def extend(self, tokens: TokenIds) -> None:
        """Appends generated tokens to the request. They need not be written yet, or ever."""
        self._check_open()
        self._tokens += pack_tokens(tokens)

    def publish(self, length: int) -> None:
        """Declares that the first `length` tokens are written in every layer, which lets other requests hit them."""
        self._check_open()
        check_count("length", length, self.written)
        tree = self._tenant.tree
        most = min(len(self._tokens) // TOKEN_BYTES, len(self.pages) * tree.page_size)
        if length > most:
            raise ValueError(f"length is {length}, but the lease has tokens and room for {most}; extend or reserve")
        if length > self.written and (self._automatic or self._prefix):
            self._node, twins = tree.insert(self._node, self._tokens, length, self.pages, self._automatic)
            if len(twins):
                tree.pool.hold(twins)
                self._twins.append(twins)
            previous, self._partial_page = self._partial_page, NO_PAGES
            if tree.is_partial(self._node):
                self._partial_page = self._node.pages
                tree.pool.hold(self._partial_page)
            if len(previous):
                tree.pool.unhold(previous)
        self.written = length

    def finish(self, completion_tokens: int = 0) -> Usage:
        """Releases the lease and counts the request, whose prompt must be published. An alert is raised last."""
        self._check_open()
        check_count("completion_tokens", completion_tokens)
        if self.written < self.usage.prompt_tokens:
            raise ValueError(f"only {self.written} of the prompt's {self.usage.prompt_tokens} tokens are published")
        tenant, usage = self._tenant, self.usage + Usage(completion_tokens=completion_tokens)
        if self._prefix:
            tenant.pins.add(tenant.name, self._prefix, self._node)
        self.release()
        tenant.meter.count(usage, self.miss)
        if not self._prefix:  # warming a prefix is meant to miss
            tenant.meter.watch(usage, self.miss)
        return usage

    def release(self) -> None:
        """Gives the pages back and counts nothing. What was published stays cached. A second call does nothing."""
        tenant, node = self._tenant, self._node
        if self not in tenant.leases:
            return
        now = tenant.policy.clock()
        tenant.leases.remove(self)
        node.users -= 1
        for pages in filter(len, self.held_pages):
            tenant.tree.pool.unhold(pages)
        if self._automatic:
            tenant.tree.touch(node, now)
        else:
            tenant.tree.prune(node, node.fate)
        self._tokens.clear()

    def _check_open(self) -> None:
        if self not in self._tenant.leases:
            raise ValueError("the lease has been released")
