"""Lets one call at a time into a cache or an engine. This is the one place that knows of calls that break in.

The garbage collector, a signal handler or a callback can make a call in the middle of another, on the same thread.
A flag could not tell that from a call that was interrupted and never cleared it. A generator's `gi_running` can, since
Python itself clears it, whatever happens.
"""

import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator
from types import SimpleNamespace
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Turns:
    """Another thread waits for its turn. A call that breaks in cannot wait, since the turn is its own thread's.

    `prepare` runs at the start of each turn. An owner that calls another's methods in its turns names that one's as
    `inner`. They then share a lock, so no two threads can each hold one and wait for the other.
    """

    def __init__(self, owner: str, prepare: Callable[[], object], inner: "Turns | None" = None) -> None:
        self._owner, self._prepare = owner, prepare
        self._shared: SimpleNamespace = inner._shared if inner else SimpleNamespace(lock=threading.RLock())
        self._turn: Any = None  # the generator of the last turn
        self._put_off: deque[Callable[[], object]] = deque()
        _all.add(self)

    def __reduce__(self) -> tuple:
        return Turns, (self._owner, self._prepare)

    def take(self, action: Callable[[], T], if_breaking_in: Callable[[], T] | None = None) -> T:
        """Run `action` in a turn of its own. A call that breaks in runs `if_breaking_in` instead, or is refused."""
        with self._shared.lock:
            if self._is_taken():
                if if_breaking_in is None:
                    raise RuntimeError(
                        f"{self._owner} was called in the middle of another call to it, as by a signal handler or a "
                        "finalizer. Only cancelling, releasing and stats() work from there"
                    )
                return if_breaking_in()
            self._catch_up()
            result = self._alone(action)
            self._catch_up()
            return result

    def take_or_put_off(self, action: Callable[[], object]) -> None:
        """A call that breaks in leaves `action` for the end of the turn. It must be safe to run twice."""
        self.take(action, lambda: self._put_off.append(action))

    def _is_taken(self) -> bool:
        return self._turn is not None and self._turn.gi_running

    def _alone(self, action: Callable[[], T]) -> T:
        def taking_the_turn() -> Generator[T, None, None]:
            self._turn = turn  # from inside, or a call that broke in just before would have put its own there
            self._prepare()
            yield action()

        turn = taking_the_turn()
        (result,) = turn
        return result

    def _catch_up(self) -> None:
        """An action stays listed until it has run to its end, so an interrupt loses none."""

        def run_put_off() -> None:
            while self._put_off:
                self._put_off[0]()
                self._put_off.popleft()

        while self._put_off:
            self._alone(run_put_off)


def in_turn(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """For a method of something that has `turns`."""

    @functools.wraps(method)
    def take_turn(self: Any, /, *args: P.args, **options: P.kwargs) -> T:
        return self.turns.take(lambda: method(self, *args, **options))

    return take_turn


def _unlock_in_child() -> None:
    """A thread that had a turn is gone after a fork. What it left half done is mended as after an interrupt."""
    orphaned = []
    for turns in _all:
        if turns._shared.lock.acquire(blocking=False):  # free, or the forking thread's own
            turns._shared.lock.release()
        else:
            orphaned.append(turns)
    for turns in orphaned:
        turns._shared.lock, turns._turn = threading.RLock(), None


_all: "weakref.WeakSet[Turns]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
