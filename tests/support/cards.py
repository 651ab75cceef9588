"""For tests that need a GPU. Each of these works on a real one, and under pretend_cuda."""

import contextlib
import warnings

import torch


@contextlib.contextmanager
def count_waits():
    """Yields a list that ends up with an entry for each time that the host waited for a device."""
    waits = []
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield waits
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits += [str(each.message) for each in caught if "called a synchronizing" in str(each.message)]


@contextlib.contextmanager
def never_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def captured(device):
    """Yields a CUDA graph of what runs inside, on a device that need not be the current one."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        yield graph
