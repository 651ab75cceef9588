"""The one batch that all of an engine's callers share: who may touch it when, and how it outlives an interrupt."""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from prefixattn.cache import Alert, CachePolicy, PrefixCache, Stats
from prefixattn.cache.turns import Turns

from .job import Job
from .results import NotFiniteError, OnProgress, Progress
from .runner import Runner
from .scheduler import Scheduler

T = TypeVar("T")
_GIVE_WAY_SECONDS = 1e-4  # Python's locks are not fair, and a waiter needs about this long to wake


class RunningBatch:
    """Callers take turns, and a turn is at most one step. There is no thread of its own."""

    def __init__(self, runner: Runner, pages: int, policy: CachePolicy | None, max_step_tokens: int) -> None:
        self._policy = policy = policy or CachePolicy()
        # Alerts arise in the middle of a step. They are delivered after the turn, so that they may call the engine.
        self._alerts: deque[Alert] = deque()
        self.cache = PrefixCache(
            pages, runner.page_size, replace(policy, on_alert=policy.on_alert and self._alerts.append)
        )
        self.scheduler = Scheduler(runner, self.cache, max_step_tokens)
        self._turns = Turns("the engine", self.scheduler.catch_up, inner=self.cache.turns)
        self._queued: set[int] = set()  # the threads that want a turn
        self._calls: weakref.WeakSet[_Call] = weakref.WeakSet()
        _batches.add(self)

    def turn(self, action: Callable[[], T], if_breaking_in: Callable[[], T] | None = None) -> T:
        """Run `action` with the batch and the cache to itself, once they are sound. See `Turns.take`."""
        thread, has_acted = threading.get_ident(), []
        if self._queued - {thread}:
            time.sleep(_GIVE_WAY_SECONDS)

        def act() -> T:
            self._queued.discard(thread)
            has_acted.append(True)
            return action()

        self._queued.add(thread)
        try:
            result = self._turns.take(act, if_breaking_in)
        finally:
            self._queued.discard(thread)
        while has_acted and self._alerts:
            with contextlib.suppress(IndexError):  # another thread took it
                self._policy.deliver(self._alerts.popleft())
        return result

    def advance(self, unless: Callable[[], bool]) -> None:
        """Run a step, unless another thread's step has meanwhile brought what the caller waits for."""
        self.turn(lambda: None if unless() else self.scheduler.step())

    def cancel(self, job: Job) -> None:
        def cancel() -> None:
            self.scheduler.cancel([job])

        self.turn(cancel, if_breaking_in=lambda: self._turns.take_or_put_off(cancel))

    def stats(self, tenant: str | None) -> Stats:
        """The cache can answer at any time."""
        ask = functools.partial(self.cache.stats, tenant=tenant)
        return self.turn(ask, if_breaking_in=ask)

    def run(self, jobs: Sequence[Job], progress: OnProgress) -> None:
        """Wait until all have ended. Raises a job's error at once, unless its numbers were merely not finite."""
        call = _Call(self._wait(jobs, progress))
        self._calls.add(call)
        is_wanted = call.is_running  # one object, by which the scheduler knows the jobs of one call
        for job in jobs:
            job.is_wanted = is_wanted
        try:
            next(call.waiting, None)
        except BaseException:
            self.turn(lambda: None, if_breaking_in=lambda: None)  # which cancels its jobs
            raise

    def _wait(self, jobs: Sequence[Job], progress: OnProgress) -> Generator[None, None, None]:
        """A generator only so that `_Call` can ask Python whether it is running. It yields nothing."""
        tally, unended = Progress(0, sum(len(job.prompt) for job in jobs), 0, 0, len(jobs)), set(jobs)
        ended: deque[Job] = deque()
        for job in jobs:
            job.on_end = ended.append
        self.turn(lambda: self.scheduler.submit(jobs))
        while unended:
            self.advance(unless=lambda: bool(ended))
            while ended:
                if (job := ended.popleft()) in unended:
                    unended.remove(job)
                    tally = tally.including(job)
                    if isinstance(job.outcome, BaseException) and not isinstance(job.outcome, NotFiniteError):
                        raise job.outcome
            if progress:
                running = unended.intersection(self.scheduler.running.copy())
                progress(functools.reduce(Progress.including, running, tally))
        yield from ()


class _Call:
    """Tells whether a waiting call is still there, even if an interrupt or a fork kept it from saying goodbye."""

    def __init__(self, waiting: Any) -> None:
        self.waiting, self.thread, self.is_gone = waiting, threading.get_ident(), False

    def is_running(self) -> bool:
        return self.waiting.gi_running and not self.is_gone


def _forget_other_threads() -> None:
    """In a forked child, which has only the thread that forked."""
    for batch in _batches:
        batch._queued.clear()
        for call in batch._calls:
            call.is_gone = call.thread != threading.get_ident()


_batches: "weakref.WeakSet[RunningBatch]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
