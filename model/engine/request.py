"""The caller's end of a request that `Engine.submit` has put in the running batch."""

import itertools
import weakref
from collections.abc import Callable, Iterator

from .batch import RunningBatch
from .job import Job, NewToken
from .results import OnProgress, Piece, Progress, Result, pieces


class Request:
    """Iterate over it for its pieces, as they come. Whoever waits for a request runs the steps of all.

    It is cancelled once nothing refers to it.
    """

    def __init__(
        self, batch: RunningBatch, job: Job, make_result: Callable[[Job], Result], progress: OnProgress
    ) -> None:
        self._batch, self._job, self._make_result, self._progress = batch, job, make_result, progress
        self._pieces_given = 0
        reference = weakref.ref(self)
        job.is_wanted = lambda: reference() is not None

    @property
    def done(self) -> bool:
        return self._job.outcome is not None

    def __iter__(self) -> Iterator[Piece]:
        """A second loop goes on where the first one stopped."""
        for piece in itertools.islice(pieces(self._job, self._tokens()), self._pieces_given, None):
            self._pieces_given += 1
            yield piece

    def result(self) -> Result:
        """Wait for the end."""
        for _ in self._tokens():
            pass
        return self._make_result(self._job)

    def cancel(self) -> None:
        """End it and free its pages: now, or from inside a step as that ends. What it has produced is its result."""
        self._batch.cancel(self._job)

    def _tokens(self) -> Iterator[NewToken]:
        job = self._job
        for count in itertools.count():
            # The last token waits for the end, so that whoever has seen it finds the request cached and counted.
            def has_news(count: int = count) -> bool:
                return job.outcome is not None or (len(job.new) > count and not job.is_done)

            while not has_news():
                self._batch.advance(unless=has_news)
                if self._progress:
                    self._progress(Progress(0, len(job.prompt), 0, 0, 1).including(job))
            if len(job.new) > count:
                yield job.new[count]
            elif isinstance(job.outcome, BaseException):
                raise job.outcome
            else:
                return
