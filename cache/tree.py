"""A radix tree over token ids whose nodes begin on page boundaries, so that each node names its own pages."""

from bisect import bisect_left, insort
from collections import OrderedDict
from typing import NamedTuple
from zlib import crc32

import numpy as np

from .checks import TOKEN_BYTES
from .misses import History, Reason
from .pool import NO_PAGES, PagePool, Pages, join


class Node:
    """A tenant's root, a run of whole pages, or one partial page. A partial page has no children."""

    __slots__ = ("children", "digest", "end", "fate", "keys", "pages", "parent", "tenant", "tokens", "users")

    def __init__(self, tenant: int) -> None:
        self.tenant = tenant
        self.parent = self
        self.tokens = bytearray()
        self.pages = NO_PAGES
        self.end = 0  # the length of the prefix that ends here
        self.digest = 0  # its CRC-32
        self.children: dict[bytes, Node] = {}  # by their first page's tokens
        self.keys: list[bytes] = []  # the same, sorted: the best partial match is a neighbour in this order
        self.users = 0  # leases and explicit prefixes that end here
        self.fate = Reason.DELETED  # the reason to give if it goes when its last user does

    def path_pages(self) -> Pages:
        runs, node = [], self
        while node.end:
            runs.append(node.pages)
            node = node.parent
        return join(reversed(runs))

    def subtree(self) -> list["Node"]:
        """This node and all below it, parents first."""
        nodes = [self]
        for node in nodes:
            nodes.extend(node.children[key] for key in node.keys)
        return nodes


class Match(NamedTuple):
    node: Node  # where the match ends, perhaps midway
    length: int  # counted from the root
    pages: Pages  # of the nodes that were walked, the last one's in full
    goes_on: bool  # the tree has other tokens after these


def _common_length(a: bytes | bytearray, b: bytes) -> int:
    count = min(len(a), len(b)) // TOKEN_BYTES
    differs = np.frombuffer(a, np.uint32, count) != np.frombuffer(b, np.uint32, count)
    return int(differs.argmax()) if differs.any() else count


class PrefixTree:
    """The trees of all tenants, and one queue of their nodes by last use.

    A use marks only the node where it ends. A node lives while it has a user, a child or a place in the queue, so
    ancestors need no marks, and prefixes die from the tail.
    """

    def __init__(self, pool: PagePool, page_size: int, history: History) -> None:
        self.pool = pool
        self.page_size = page_size
        self._page_bytes = page_size * TOKEN_BYTES
        self._history = history
        self._last_used: OrderedDict[Node, float] = OrderedDict()

    def is_partial(self, node: Node) -> bool:
        return node.end % self.page_size != 0

    def match(self, node: Node, tokens: bytes) -> Match:
        """Follows `tokens` down from the end of `node`, and changes nothing."""
        runs, at, width = [], 0, self._page_bytes
        while True:
            key = tokens[at : at + width]
            child = node.children.get(key)
            if child is None or len(key) < width or not tokens.startswith(child.tokens, at):
                break
            runs.append(child.pages)
            node, at = child, at + len(child.tokens)
        if child is None and node.keys and key:
            place = bisect_left(node.keys, key)
            neighbours = node.keys[max(place - 1, 0) : place + 1]
            child = node.children[max(neighbours, key=lambda other: (_common_length(other, key), len(other)))]
        if child is None or not (common := _common_length(child.tokens, tokens[at : at + len(child.tokens)])):
            return Match(node, node.end, join(runs), bool(node.children))
        return Match(child, node.end + common, join([*runs, child.pages]), node.end + common < child.end)

    def cut(self, node: Node, length: int) -> Node:
        """The node on the way to `node` that ends after the whole pages of `length` tokens, split off if need be."""
        end = length - length % self.page_size
        while node.end > end and node.parent.end >= end:
            node = node.parent
        if node.end == end:
            return node
        # The tail keeps its identity, and with it its users and its place in the queue.
        count = (end - node.parent.end) // self.page_size
        head = Node(node.tenant)
        head.parent, head.end, head.digest = node.parent, node.parent.end, node.parent.digest
        self._append(head, node.tokens[: count * self._page_bytes], node.pages[:count])
        node.parent.children[self._key(head)] = head
        node.tokens, node.pages = node.tokens[count * self._page_bytes :], node.pages[count:].copy()
        self._attach(node, head)
        return head

    def insert(self, node: Node, tokens: bytearray, length: int, pages: Pages, automatic: bool) -> tuple[Node, Pages]:
        """Moves a user from `node` to the end of the first `length` of `tokens`, adding what is missing from `pages`.

        Returns the new node, and the whole pages on the way that the tree had already.
        """

        def can_absorb(node: Node) -> bool:
            # An explicit prefix must not take over an automatic one's tokens, since their lifetimes differ.
            return self._is_idle_leaf(node) and (automatic or node not in self._last_used)

        node.users -= 1
        if self.is_partial(node):
            partial, node = node, node.parent
            if can_absorb(partial):
                self._shrink(partial, 1, None)
        size, start = self.page_size, node.end
        match = self.match(node, bytes(tokens[start * TOKEN_BYTES : length * TOKEN_BYTES]))
        node = self.cut(match.node, match.length)
        known = match.pages[: (node.end - start) // size]
        first, last = node.end // size, length // size
        if first < last:
            run = tokens[first * self._page_bytes : last * self._page_bytes]
            if can_absorb(node):  # keeps a long conversation one node deep
                self._append(node, run, pages[first:last])
                self.pool.link(pages[first:last])
            else:
                node = self._add_child(node, run, pages[first:last])
        if rest := tokens[last * self._page_bytes : length * TOKEN_BYTES]:
            node = node.children.get(bytes(rest)) or self._add_child(node, rest, pages[last : last + 1])
        node.users += 1
        return node, known

    def touch(self, node: Node, now: float) -> None:
        if node.end:
            self._last_used[node] = now
            self._last_used.move_to_end(node)

    def prune(self, node: Node, reason: Reason) -> None:
        """Removes `node` and its ancestors, as far as nothing keeps them alive."""
        while self._is_idle_leaf(node) and node not in self._last_used:
            self._shrink(node, len(node.pages), reason)
            node = node.parent
        node.fate = reason

    def expire(self, cutoff: float) -> None:
        """Removes what was last used at or before `cutoff`."""
        while self._last_used and next(iter(self._last_used.values())) <= cutoff:
            self.prune(self._last_used.popitem(last=False)[0], Reason.EXPIRED)

    def evict(self, count: int) -> None:
        """Shrinks the least recently used prefixes until `count` pages are free. That many must be unheld."""
        while (short := self.pool.used + count - self.pool.capacity) > 0:
            node, used = next(iter(self._last_used.items()))
            if not self._is_idle_leaf(node):
                del self._last_used[node]
                continue
            self._shrink(node, int(short), Reason.EVICTED)
            if self._is_idle_leaf(node.parent) and node.parent not in self._last_used:
                self._last_used[node.parent] = used
                self._last_used.move_to_end(node.parent, last=False)

    def clear(self, root: Node, reason: Reason | None) -> None:
        for node in reversed(root.subtree()[1:]):
            self._shrink(node, len(node.pages), reason)

    def forget_uses(self) -> None:
        """For a rebuild, which gives every tenant a new root."""
        self._last_used.clear()

    def restore(self, root: Node, tokens: bytes | bytearray, length: int, pages: Pages) -> tuple[Node, Pages]:
        """Like `insert`, for a user that has no node yet."""
        root.users += 1
        return self.insert(root, bytearray(tokens), length, pages, automatic=False)

    def audit(self, nodes: list[Node]) -> None:
        assert self._last_used.keys() <= set(nodes), "a removed node is still queued"
        assert all(node in self._last_used for node in nodes if self._is_idle_leaf(node)), "a leaf cannot be evicted"
        assert all(self.pool.holds[node.path_pages()].all() for node in nodes if node.users), "a used page is not held"

    def _is_idle_leaf(self, node: Node) -> bool:
        return node.end > 0 and not node.users and not node.children

    def _key(self, node: Node) -> bytes:
        return bytes(node.tokens[: self._page_bytes])

    def _attach(self, node: Node, parent: Node) -> None:
        node.parent, key = parent, self._key(node)
        parent.children[key] = node
        insort(parent.keys, key)

    def _append(self, node: Node, tokens: bytearray, pages: Pages) -> None:
        node.tokens += tokens
        node.pages = join([node.pages, pages])
        node.end += len(tokens) // TOKEN_BYTES
        node.digest = crc32(tokens, node.digest)

    def _add_child(self, parent: Node, tokens: bytearray, pages: Pages) -> Node:
        node = Node(parent.tenant)
        node.end, node.digest = parent.end, parent.digest
        self._append(node, tokens, pages)
        self._attach(node, parent)
        self.pool.link(pages)
        return node

    def _shrink(self, node: Node, count: int, reason: Reason | None) -> None:
        """Drops up to `count` pages from the tail of a leaf, and the leaf with its last page."""
        kept = max(len(node.pages) - count, 0)
        if not kept:
            key = self._key(node)
            del node.parent.children[key], node.parent.keys[bisect_left(node.parent.keys, key)]
            self._last_used.pop(node, None)
        tokens, pages, end = bytes(node.tokens[kept * self._page_bytes :]), node.pages[kept:], node.end
        del node.tokens[kept * self._page_bytes :]
        node.pages, node.end = node.pages[:kept], node.parent.end + kept * self.page_size
        node.digest = crc32(node.tokens, node.parent.digest)
        self.pool.unlink(pages)
        if reason:
            # Without a digest where a prompt ended, that prompt would seem new once its reply had filled the page.
            prompt_ends = (at for at in self.pool.prompt_ends[pages].tolist() if node.end < at < end)
            ends = {*range(node.end + self.page_size, end, self.page_size), *prompt_ends, end}
            self._history.record(node.tenant, node.end, node.digest, tokens, sorted(ends), reason)
