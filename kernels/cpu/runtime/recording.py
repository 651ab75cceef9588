"""Launches either run at once, or are recorded to be run again with no Python between them, as in a CUDA graph."""

import contextvars
from collections.abc import Callable

import torch
from torch import Tensor

from .threads import run


class Recording:
    """`function` is called at once, but its launches are kept and not run. What it computes with torch is not kept."""

    def __init__(self, function: Callable[[], Tensor]) -> None:
        self.launches = b""
        self.kept: list[object] = []  # whatever the launches point to
        self.workspace = torch.empty(0, dtype=torch.uint8, device="cpu")
        # Python leaves a context whatever happens. A flag that an interrupt left set would swallow later launches.
        context = contextvars.copy_context()
        context.run(_current.set, self)
        self._result = context.run(function)

    def replay(self) -> Tensor:
        """Returns the tensor that `function` returned, filled anew."""
        run(self.launches)
        return self._result


_current = contextvars.ContextVar[Recording | None]("recording", default=None)


def submit(launches: bytes, *owners: object) -> None:
    """`owners` hold all the memory that the launches use."""
    if recording := _current.get():
        recording.launches += launches
        recording.kept += owners
    else:
        run(launches)


def workspace(size: int) -> Tensor:
    """Bytes for one `submit`. A recording's launches run one after another, so they can all have the same."""
    recording = _current.get()
    if recording and len(recording.workspace) >= size:
        return recording.workspace
    memory = torch.empty(size, dtype=torch.uint8, device="cpu")
    if recording:
        recording.workspace = memory
    return memory
