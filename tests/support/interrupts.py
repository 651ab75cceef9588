"""Breaks in at a chosen line of the package: with KeyboardInterrupt as Ctrl-C could, or with a call as a finalizer."""

import sys
from pathlib import Path

import pytest

import prefixattn

PACKAGE = Path(prefixattn.__file__).parent
EVERY = pytest.mark.parametrize("every", [13, pytest.param(1, marks=pytest.mark.slow)], ids=["some lines", "all lines"])


def trace_lines(action, folders, stop_at=(), break_in=None):
    """Run `action`, and return the lines that it ran in those folders. Interrupt it before those numbered `stop_at`.

    With `break_in`, that is called there instead.
    Python stops tracing when a tracer raises. A profiler switches it on again, for a second interrupt.
    """
    prefixes, lines = tuple(str(PACKAGE / folder) for folder in folders), []

    def tracer(frame, event, _):
        if not frame.f_code.co_filename.startswith(prefixes):
            return None
        if event == "line":
            lines.append((frame.f_code.co_filename, frame.f_lineno))
            if len(lines) - 1 in stop_at:
                if not break_in:
                    raise KeyboardInterrupt
                break_in()
        return tracer

    def in_a_generator():
        """Raising on an `except` line leaves an exception marked as being handled. A generator keeps that to itself."""
        yield action()

    sys.setprofile((lambda *_: sys.settrace(tracer)) if len(stop_at) > 1 else None)
    sys.settrace(tracer)
    try:
        list(in_a_generator())
    except KeyboardInterrupt:
        assert stop_at
    finally:
        sys.setprofile(None)
        sys.settrace(None)
    return lines


def first_and_last_visits(lines):
    last = {line: number for number, line in enumerate(lines)}
    first = {line: number for number, line in reversed(list(enumerate(lines)))}
    return sorted({*first.values(), *last.values()})
