"""The order of a device's work: what the host has waited for, and what a graph has captured."""

import math
import time
import warnings
from collections import defaultdict

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from pretend_cuda import memory

_unfinished = defaultdict(list)  # by device: what to do once the host has waited for it
sync_debug_mode = 0
capturing = None  # a Graph


def wait(index, what):
    if capturing:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")
    if sync_debug_mode == 2:
        raise RuntimeError(f"called a synchronizing CUDA operation ({what})")
    if sync_debug_mode == 1:
        warnings.warn(f"called a synchronizing CUDA operation ({what})", stacklevel=2)
    for finish in _unfinished.pop(index, ()):
        finish()


def enqueue(index, work, tensors):
    """Does `work` on a device, or in a capture records it. `tensors` are those that it uses."""
    if capturing:
        capturing.record(index, work, tensors)
    else:
        work()


def copy(target, source, non_blocking):
    """Between a device and the host."""
    index, host = (target.device.index, source) if target.is_cuda else (source.device.index, target)
    into, out_of = memory.on_host(target), memory.on_host(source)
    is_pinned = host.is_pinned() and (host.is_contiguous() or target.stride() == source.stride())  # or else staged
    if not non_blocking or (host is target and not is_pinned):
        wait(index, "a copy between host and device")
    elif capturing and not is_pinned:
        raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture unless pinned")
    elif is_pinned:
        late_copy = _copy_from_pinned if host is source else _copy_to_pinned
        enqueue(index, lambda: _unfinished[index].append(late_copy(into, out_of)), [target, source])
        return
    into.copy_(out_of)


def _copy_to_pinned(target, source):
    values, target = source.clone(), target.data
    target.fill_(math.nan if target.is_floating_point() else 111)
    return torch.inference_mode()(lambda: target.copy_(values))


def _copy_from_pinned(target, source):
    def read():
        return source.contiguous().view(-1).view(torch.uint8)

    def check():
        if not read().equal(before):
            raise RuntimeError("pinned memory was written while its copy to the device could still be under way")

    target.copy_(source)
    before = read().clone()
    return check


class Stream:
    """Every stream of a device is the same one."""

    cuda_stream = 0

    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", memory.index_of(device))

    def synchronize(self):
        wait(self.device.index, "Stream.synchronize")

    def wait_stream(self, other):
        pass


class Event:
    def __init__(self, enable_timing=False, **_):
        self._is_timed, self._has_passed = enable_timing, False

    def record(self, stream=None):
        self._index, self.seconds = memory.index_of(stream and stream.device), time.perf_counter()
        _unfinished[self._index].append(lambda: setattr(self, "_has_passed", True))

    def synchronize(self):
        wait(self._index, "Event.synchronize")

    def elapsed_time(self, end):
        if not all(each._is_timed and each._has_passed for each in (self, end)):
            raise RuntimeError("Both events must have enable_timing=True, and must be completed")
        return 1000 * (end.seconds - self.seconds)


class Graph:
    """As on a card, a capture runs nothing, and a graph keeps alive only the memory that was allocated in it."""

    def __init__(self):
        self._work, self._own, self._borrowed = [], {}, {}

    def own(self, tensor):
        storage = tensor.untyped_storage()
        self._own[storage._cdata] = storage

    def record(self, index, work, tensors):
        if index != self.index:
            raise RuntimeError(f"a capture on cuda:{self.index} would leave out this work on cuda:{index}")
        self._work.append(work)
        for storage in (tensor.untyped_storage() for tensor in tensors if tensor.is_cuda):
            if storage._cdata not in self._own and storage._cdata not in self._borrowed:
                self._borrowed[storage._cdata] = StorageWeakRef(storage)

    def replay(self):
        if any(storage.expired() for storage in self._borrowed.values()):
            raise RuntimeError("the graph uses memory that has been freed since its capture")
        with torch.inference_mode(), torch._C.DisableTorchFunction():
            for work in self._work:
                work()


class Capture:
    """`torch.cuda.graph`. Its stream's device is current inside."""

    default_capture_stream = None

    def __init__(self, cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        Capture.default_capture_stream = Capture.default_capture_stream or (None if stream else Stream())
        self._graph, self._stream = cuda_graph, stream or Capture.default_capture_stream

    def __enter__(self):
        global capturing
        wait(memory.index_of(), "the start of a capture")
        self._graph.index, capturing = self._stream.device.index, self._graph
        self._before = memory.native.exchange_device(self._graph.index)

    def __exit__(self, *_):
        global capturing
        capturing = None
        memory.native.exchange_device(self._before)
