"""Launches either run at once, or are recorded to be run again with no Python between them, as in a CUDA graph."""

import threading

import torch
from torch import Tensor

from .threads import run


class Recording:
    """Inside `with`, this thread's launches are kept and not run. What torch computes meanwhile is not recorded."""

    def __init__(self) -> None:
        self.launches = b""
        self.kept: list[object] = []  # whatever the launches point to
        self.workspace = torch.empty(0, dtype=torch.uint8, device="cpu")

    def __enter__(self) -> None:
        _current.recording = self

    def __exit__(self, *_: object) -> None:
        _current.recording = None

    def replay(self) -> None:
        run(self.launches)


class _Current(threading.local):
    recording: Recording | None = None


_current = _Current()


def submit(launches: bytes, *owners: object) -> None:
    """`owners` hold all the memory that the launches use."""
    if recording := _current.recording:
        recording.launches += launches
        recording.kept += owners
    else:
        run(launches)


def workspace(size: int) -> Tensor:
    """Bytes for one `submit`. A recording's launches run one after another, so they can all have the same."""
    recording = _current.recording
    if recording and len(recording.workspace) >= size:
        return recording.workspace
    memory = torch.empty(size, dtype=torch.uint8, device="cpu")
    if recording:
        recording.workspace = memory
    return memory
