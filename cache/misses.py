"""Why a hit ended, and the digests that remember what the cache has lost."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum
from itertools import accumulate
from zlib import crc32

from .checks import TOKEN_BYTES


class Reason(str, Enum):
    COMPLETE = "complete"
    NEW = "new"
    DIVERGED = "diverged"
    EXPIRED = "expired"
    EVICTED = "evicted"
    BELOW_MINIMUM = "below_minimum"
    DELETED = "deleted"
    CLEARED = "cleared"

    def __str__(self) -> str:
        return self.value


_SENTENCES = {
    Reason.COMPLETE: "fully cached, and computed from token {} for its logits",
    Reason.NEW: "new text from token {}",
    Reason.DIVERGED: "diverged at token {}",
    Reason.EXPIRED: "expired from token {}",
    Reason.EVICTED: "evicted from token {}",
    Reason.BELOW_MINIMUM: "below the minimum cacheable length",
    Reason.DELETED: "deleted with its explicit prefix, from token {}",
    Reason.CLEARED: "cleared with the whole cache, from token {}",
}


@dataclass(frozen=True)
class Miss:
    """
    reason: why the hit ended.
    position: the index of the first token that the cache could not supply.
    lost: the prompt's uncached tokens by cause, in the prompt's order.
    text: the request's own text around `position`, for whoever has a tokenizer to fill in.
    """

    reason: Reason
    position: int
    lost: dict[Reason, int]
    text: str = ""

    def shortened(self, tokens: int) -> "Miss":
        """With only the first `tokens` of those that were lost."""
        before = accumulate(self.lost.values(), initial=0)
        lost = {
            reason: min(count, tokens - at) for (reason, count), at in zip(self.lost.items(), before) if at < tokens
        }
        return replace(self, lost=lost)

    def __str__(self) -> str:
        return _SENTENCES[self.reason].format(self.position) + (f": {self.text!r}" if self.text else "")


class History:
    """Maps (tenant, length, CRC-32) of lost prefixes to their fate. A collision can spoil a reason, never a hit."""

    def __init__(self, page_size: int, limit: int | None) -> None:
        self._page_size = page_size
        self._limit = limit
        self._fates: OrderedDict[tuple[int, int, int], Reason] = OrderedDict()
        self._keys_of: dict[int, set[tuple[int, int, int]]] = {}  # by tenant

    def record(self, tenant: int, start: int, digest: int, tokens: bytes, ends: Iterable[int], reason: Reason) -> None:
        """Remembers the prefixes of the rising lengths `ends`. `tokens` lie from `start` on, after `digest`."""
        keys, at = [], 0
        for end in ends:
            stop = (end - start) * TOKEN_BYTES
            digest, at = crc32(tokens[at:stop], digest), stop
            keys.append((tenant, end, digest))
        self._keys_of.setdefault(tenant, set()).update(keys)
        for key in reversed(keys):  # a head is recalled first, so it is forgotten last
            self._fates[key] = reason
            self._fates.move_to_end(key)
        while self._limit is not None and len(self._fates) > self._limit:
            oldest, _ = self._fates.popitem(last=False)
            self._keys_of[oldest[0]].discard(oldest)

    def recall(self, tenant: int, tokens: bytes, matched: int) -> dict[Reason, int]:
        """Counts the tokens past `matched` that the cache once had, by fate, the nearest first."""
        lost: dict[Reason, int] = {}
        if not self._fates:
            return lost
        size, length = self._page_size, len(tokens) // TOKEN_BYTES
        first = matched // size * size
        digest = crc32(memoryview(tokens)[: first * TOKEN_BYTES])
        for start in range(first, length, size):
            for end in range(min(start + size, length), matched, -1):
                longer = crc32(tokens[start * TOKEN_BYTES : end * TOKEN_BYTES], digest)
                if fate := self._fates.get((tenant, end, longer)):
                    lost[fate] = lost.get(fate, 0) + end - matched
                    digest, matched = longer, end
                    break
            if matched < start + size:
                break
        return lost

    def forget(self, tenant: int) -> None:
        for key in self._keys_of.get(tenant, ()):
            self._fates.pop(key, None)
        self._keys_of.pop(tenant, None)
