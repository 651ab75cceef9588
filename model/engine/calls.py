"""Sees to it that a call which ends in an exception leaves no lease open."""

import inspect
import traceback
from collections.abc import Callable
from types import FrameType

from prefixattn.cache import Lease, PrefixCache


class Calls:
    """The engine's calls that have begun and not been cleaned up after. Use it under the engine's lock.

    A call is listed before it takes a lease, so if its clean-up is interrupted too, the next call does it.
    """

    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache
        self._leases_before: dict[FrameType | None, set[Lease]] = {}  # by the call's frame

    def run(self, call: Callable[[], None]) -> None:
        self._leases_before[inspect.currentframe()] = self._cache.leases
        try:
            call()
        except BaseException:
            self._release(inspect.currentframe())
            raise
        del self._leases_before[inspect.currentframe()]

    def clean_up(self) -> None:
        """A listed call that is on the stack is still running: one of its callbacks has called the engine."""
        for frame in list(self._leases_before):
            if all(frame is not running for running, _ in traceback.walk_stack(inspect.currentframe())):
                self._release(frame)

    def _release(self, frame: FrameType | None) -> None:
        """The cache's own list is asked, since an interrupt can come before a new lease has reached its request."""
        for lease in self._cache.leases - self._leases_before[frame]:
            lease.release()
        del self._leases_before[frame]
