"""Page numbers, and who needs each."""

from array import array
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

Pages: TypeAlias = npt.NDArray[np.int32]
NO_PAGES: Pages = np.empty(0, np.int32)
NOBODY = 0
SEVERAL = -1  # the writer of a page that has changed hands, until its new holder has zeroed it


def join(runs: Iterable[Pages]) -> Pages:
    return np.concatenate([NO_PAGES, *runs])


class PagePool:
    """A page is free when no node of the tree links it and no lease or explicit prefix holds it.

    Eviction can free every page that is not held. No call may name a page twice.
    """

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self.held = 0
        # These grow on demand, so that a vast or unlimited pool costs only what it uses.
        self.holds = self._links = self._writers = NO_PAGES
        self.prompt_ends = NO_PAGES  # the length of the prompt that ends inside a page, or 0
        self._free: list[int] = []
        # By writer: at least the pages that it still has, so that no drop has to scan the pool.
        self._given_to: dict[int, array] = {}
        self._listed_after_sweep: dict[int, int] = {}

    @property
    def used(self) -> int:
        return len(self.holds) - len(self._free)

    def take(self, count: int, tenant: int) -> tuple[Pages, Pages]:
        """Holds `count` free pages. Returns them, and those among them that another tenant wrote last."""
        if count > len(self._free):
            size = len(self.holds)
            more = int(min(max(size, count), self.capacity - size))
            self.holds, self._links, self._writers, self.prompt_ends = (
                np.pad(column, (0, more)) for column in (self.holds, self._links, self._writers, self.prompt_ends)
            )
            self._free[:0] = range(size + more - 1, size - 1, -1)
        pages = np.array(self._free[: -count - 1 : -1], np.int32)
        del self._free[len(self._free) - count :]
        writers = self._writers[pages]
        is_stale = (writers != NOBODY) & (writers != tenant)
        self.set_writer(pages[is_stale], SEVERAL)
        self.set_writer(pages[writers == NOBODY], tenant)
        self.prompt_ends[pages] = 0
        self.hold(pages)
        return pages, pages[is_stale]

    def count_unheld(self, pages: Pages) -> int:
        return len(pages) - int(np.count_nonzero(self.holds[pages]))

    def hold(self, pages: Pages) -> None:
        self.held += self.count_unheld(pages)
        self.holds[pages] += 1

    def unhold(self, pages: Pages) -> None:
        self.holds[pages] -= 1
        self.held -= self.count_unheld(pages)
        self._collect(pages)

    def link(self, pages: Pages) -> None:
        self._links[pages] += 1

    def unlink(self, pages: Pages) -> None:
        self._links[pages] -= 1
        self._collect(pages)

    def _collect(self, pages: Pages) -> None:
        self._free += pages[(self.holds[pages] | self._links[pages]) == 0].tolist()

    def written_by(self, tenant: int) -> Pages:
        """Every page that may have `tenant`'s keys, but for those that a running request is about to zero."""
        unclaimed = self._pages_of(SEVERAL)
        return np.sort(join([self._pages_of(tenant), unclaimed[self.holds[unclaimed] == 0]]))

    def set_writer(self, pages: Pages, writer: int) -> None:
        if len(pages):
            given = self._given_to.setdefault(writer, array("i"))
            given.frombytes(pages.tobytes())
            self._writers[pages] = writer
            if len(given) > 2 * self._listed_after_sweep.get(writer, 32):
                self._pages_of(writer)

    def disown(self, pages: Pages, tenant: int) -> None:
        """They have been zeroed, and the tenant is gone."""
        self._writers[pages] = NOBODY
        self._given_to.pop(tenant, None)
        self._listed_after_sweep.pop(tenant, None)

    def _pages_of(self, writer: int) -> Pages:
        """Also sweeps from the writer's list the pages that have passed to others."""
        listed = np.unique(np.array(self._given_to.get(writer, ()), np.int32))
        pages = listed[self._writers[listed] == writer]
        self._given_to[writer] = array("i", pages.tobytes())
        self._listed_after_sweep[writer] = len(pages) + 32
        return pages

    def forget_needs(self) -> None:
        """The first step of a rebuild. Once all links and holds are made again, `collect_all` is the last."""
        self.holds[:] = self._links[:] = self.held = 0

    def collect_all(self) -> None:
        self._free = np.flatnonzero((self.holds | self._links) == 0)[::-1].tolist()

    def audit(self, linked: Pages, held: Pages) -> None:
        links, holds = (np.bincount(pages, minlength=len(self.holds)) for pages in (linked, held))
        assert np.array_equal(links, self._links), "a page's links differ from the nodes that name it"
        assert np.array_equal(holds, self.holds), "a page's holds differ from the leases and prefixes that name it"
        assert self.held == np.count_nonzero(holds), "the count of held pages is wrong"
        assert sorted(self._free) == np.flatnonzero(links + holds == 0).tolist(), "a page leaked or was freed twice"
