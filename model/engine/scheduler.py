"""Takes jobs through the cache and the model, step by step. Only `submit` may be called outside a turn."""

import contextvars
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from prefixattn.cache import Lease, PoolBusyError, PrefixCache, Usage

from .job import Job
from .predictions import accept_tokens
from .results import NotFiniteError
from .runner import MAX_REQUESTS, Chunk, Runner

WORTH_A_WAIT = 32  # tokens that a job must be able to reuse from a running one before it gives up a step for them


class Scheduler:
    """Only `_jobs` is trusted after an interrupt. The queues are marked while they change, and rebuilt from it."""

    def __init__(self, runner: Runner, cache: PrefixCache, max_step_tokens: int) -> None:
        self._runner, self._cache, self.max_step_tokens = runner, cache, max_step_tokens
        self._arrivals: deque[Sequence[Job]] = deque()
        self._jobs: dict[Job, None] = {}  # those that have not ended, oldest first
        self._waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._pool_is_busy = False  # until a running job ends
        self._others_leases: set[Lease] | None = None  # the mark: those of the cache's leases that are not ours
        self._version = runner.model.version.current  # of the weights that made the cached keys
        self._has_unchecked_steps = False  # since the last look at the weights

    def submit(self, jobs: Sequence[Job]) -> None:
        self._arrivals.append(jobs)

    def catch_up(self) -> None:
        """Each turn starts with this."""
        version, was_interrupted = self._runner.model.version, self._others_leases is not None
        # After a change that was seen, the next one that is not must be measured from the new weights.
        if self._arrivals or was_interrupted or (self._jobs and version.current != self._version):
            self._look_at_weights()
        if was_interrupted:
            self._rebuild()
        if self._arrivals:
            self._change(self._admit)
        if version.current != self._version:
            self.forget_weights()
        self._drop_unwanted()

    def _drop_unwanted(self) -> None:
        """A waiting job holds nothing, so it is asked only at the head of the queue."""
        if unwanted := [job for job in self.running if not job.is_wanted()]:
            self.cancel(unwanted)
        while self._waiting and ((job := self._waiting[0]).outcome is not None or not job.is_wanted()):
            self.cancel([job])
            self._waiting.popleft()

    def forget_weights(self) -> None:
        """Empty the cache, and fail the jobs that have started."""
        version, started = self._runner.model.version.current, [job for job in self._jobs if job.lease]
        self.cancel(started, RuntimeError("the weights changed while the request was running"))
        self._cache.clear()
        self._version = version

    def cancel(self, jobs: Iterable[Job], error: Exception | None = None) -> None:
        """A job that met a change of the weights fails instead."""
        jobs = [job for job in jobs if job.outcome is None]
        if not error and any(job.lease for job in jobs) and self._find_changed_weights():
            self.forget_weights()

        def abandon_all() -> None:
            for job in jobs:
                if job.outcome is None:
                    self._abandon(job, error)

        self._change(abandon_all)

    def jobs_of(self, tenant: str | None) -> list[Job]:
        return [job for job in self._jobs if job.tenant == tenant]

    def step(self) -> None:
        self._runner.model.check_usable()
        self._change(self._step)

    def _look_at_weights(self) -> None:
        self._runner.model.version.look_for_unseen_changes()
        self._has_unchecked_steps = False

    def _find_changed_weights(self) -> bool:
        """Before a job ends: whether its steps may have had other weights than the cached keys."""
        if self._has_unchecked_steps:
            self._look_at_weights()
        return self._runner.model.version.current != self._version

    def _change(self, action: Callable[[], object]) -> None:
        self._others_leases = self._cache.leases - {job.lease for job in self.running}
        action()
        self._others_leases = None

    def _admit(self) -> None:
        while self._arrivals:
            for job in self._arrivals[0]:
                if job.outcome is None and job not in self._jobs:
                    self._jobs[job] = None
                    self._waiting.append(job)
            self._arrivals.popleft()

    def _rebuild(self) -> None:
        """Jobs start again, and compute again what they had not published. That gives the same bits."""
        for job in list(self._jobs):
            if job.outcome is not None:
                self._end(job, job.outcome)
            elif job.lease and job.is_done and not self._find_changed_weights():
                self._finish(job)
            elif not job.is_wanted():
                self._abandon(job)
        # The cache's own list is asked, since an interrupt can come before a new lease has reached its job.
        for lease in self._cache.leases - (self._others_leases or set()):
            lease.release()
        self._waiting, self.running, self._pool_is_busy = deque(self._jobs), [], False
        self._others_leases = None

    def _step(self) -> None:
        if not (chunks := self._schedule()):
            return
        self._has_unchecked_steps = True
        context = contextvars.Context()  # this may break into another engine's recording, which would keep our launches
        hidden = context.run(self._runner.run, list(chunks.values()))
        if self._runner.model.version.current != self._version:
            return self.forget_weights()
        failed = context.run(accept_tokens, self._runner.model, chunks, hidden)
        for job, chunk in chunks.items():
            job.computed += len(chunk.tokens) * (job not in failed)
        if (failed or any(job.is_done for job in chunks)) and self._find_changed_weights():
            return self.forget_weights()
        for job, chunk in chunks.items():
            if job in failed:
                cause = f"the weights are not, or the model overflows {self._runner.model.dtype}"
                self._abandon(job, NotFiniteError(f"the logits are not finite: {cause}"))
            elif job.is_done:
                self._finish(job)
            elif chunk.start < len(job.prompt):
                job.lease.publish(min(job.computed, len(job.prompt)))

    def _schedule(self) -> dict[Job, Chunk]:
        """Every running job gets a token. What is left goes to prompts, but a long one leaves a share for newcomers."""
        chunks, budget = {}, self.max_step_tokens - len(self.running)
        openings = [opening for job in self.running if (opening := self._opening(job))]
        share = self._share_for_newcomers(openings, budget // 2)
        budget -= share
        for job in self.running:
            chunks[job] = job.next_chunk(1 + budget)
            budget -= len(chunks[job].tokens) - 1
        budget += share

        # A job starts only when it can run at once, so that it hits on all that earlier steps have published.
        put_off: list[Job] = []
        while self._waiting and budget and not self._pool_is_busy and len(chunks) + len(put_off) < MAX_REQUESTS:
            job = self._waiting.popleft()
            if job.outcome is None and not job.is_wanted():
                self._abandon(job)
            if job.outcome is None and not _follows(job, openings) and self._start(job):
                chunks[job] = job.next_chunk(budget)
                budget -= len(chunks[job].tokens)
                if opening := self._opening(job):
                    openings.append(opening)
            elif job.outcome is None:
                put_off.append(job)
        self._waiting.extendleft(reversed(put_off))
        return chunks

    def _share_for_newcomers(self, openings: list[tuple[str | None, bytes]], most: int) -> int:
        """Only for another caller's job. Within one call, the order makes no difference to anyone."""
        job = self._waiting[0] if self._waiting and not self._pool_is_busy else None
        if job is None or _follows(job, openings) or any(each.is_wanted is job.is_wanted for each in self.running):
            return 0
        return min(len(job.prompt), most)

    def _opening(self, job: Job) -> tuple[str | None, bytes] | None:
        """The tenant and first tokens of any job that does better to wait for this one's prompt."""
        policy = self._cache.policy
        length = max(job.computed + WORTH_A_WAIT, policy.min_tokens)
        if length > len(job.prompt) or not policy.keeps(len(job.prompt)):
            return None
        return job.tenant, job.prompt[:length].tobytes()

    def _start(self, job: Job) -> bool:
        try:
            job.start()
        except (PoolBusyError, ValueError) as error:
            if isinstance(error, PoolBusyError) and self.running:
                self._pool_is_busy = True
            else:
                self._end(job, error)
            return False
        self.running.append(job)
        return True

    def _finish(self, job: Job) -> None:
        """After an interrupt in here, some of this may have been done."""
        lease = job.lease
        if lease in self._cache.leases:
            lease.extend(job.tokens[lease.length : len(job.prompt) + len(job.new)])
            lease.publish(job.computed)
            lease.finish(len(job.new))
        self._end(job, _usage(job))

    def _abandon(self, job: Job, error: BaseException | None = None) -> None:
        if job.lease:
            job.lease.cancel(len(job.new))
        job.is_cancelled = error is None
        self._end(job, error or _usage(job))

    def _end(self, job: Job, outcome: Usage | BaseException) -> None:
        job.outcome = outcome
        job.on_end(job)
        if job in self.running:
            self.running.remove(job)
        self._pool_is_busy = False
        self._jobs.pop(job, None)


def _follows(job: Job, openings: list[tuple[str | None, bytes]]) -> bool:
    packed = job.prompt.tobytes()
    return any(tenant == job.tenant and packed.startswith(tokens) for tenant, tokens in openings)


def _usage(job: Job) -> Usage:
    """As far as it got."""
    return job.lease.usage_so_far(job.computed, len(job.new)) if job.lease else Usage(0, 0)
