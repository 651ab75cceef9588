"""Measures cases in a second process, because a kernel that faults or hangs takes its CUDA context with it."""

import multiprocessing
import signal
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from .records import Case, CaseResult, explain

MAX_CRASHES = 2  # of one implementation, after which it runs no more; a hang costs so much that one is enough
SET_UP_PATIENCE = 2  # times an implementation's, for what belongs to none: inputs, a model, the rounds


def _serve(pipe: Connection, make_timer: Callable[..., Any]) -> None:
    """Sends who runs next, then a result or what ended the process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    timer = make_timer(pipe.send)
    with suppress(EOFError, BrokenPipeError):
        while case := pipe.recv():
            try:
                timer.reset()
                case.measure(case.result, timer)
            except Exception as error:
                traceback.print_exc()
                pipe.send(RuntimeError(explain(error)))
                return
            pipe.send(case.result)


class Worker:
    """`make_timer(announce)` runs in the other process. An implementation has `patience` seconds a turn."""

    def __init__(self, make_timer: Callable[..., Any], patience: float) -> None:
        self._make_timer, self._patience = make_timer, patience
        self._crashes: Counter[str] = Counter()
        self._process: Any = None

    def measure(self, case: Case) -> CaseResult:
        """After a crash the case starts again in a new process, without the implementation that was running."""
        result = case.result
        for row in result.pending():
            if self._crashes[row.name] >= MAX_CRASHES:
                row.drop("failed", "crashed or hung in earlier cases")
        while result.pending():
            answer, running = self._ask(case)
            if isinstance(answer, CaseResult):
                return answer
            self.close()
            if running and (culprit := result.row(running)):
                culprit.drop("failed", answer)
                self._crashes[running] += MAX_CRASHES if isinstance(answer, TimeoutError) else 1
            else:
                result.drop_pending("failed", answer)
        return result

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join(self._patience)
            self._pipe.close()
            self._process = None

    def _ask(self, case: Case) -> tuple[CaseResult | Exception, str | None]:
        if not self._process:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            self._pipe, far_end = context.Pipe()
            self._process = context.Process(target=_serve, args=(far_end, self._make_timer), daemon=True)
            self._process.start()
            far_end.close()
        running = None
        try:
            self._pipe.send(case)
            while self._pipe.poll(seconds := self._patience * (1 if running else SET_UP_PATIENCE)):
                message = self._pipe.recv()
                if isinstance(message, CaseResult | Exception):
                    return message, running
                running = message
        except (EOFError, OSError):
            self._process.join(self._patience)
            return RuntimeError(f"the process ended with exit code {self._process.exitcode}"), running
        return TimeoutError(f"no answer in {seconds:g} s; --patience waits longer"), running
