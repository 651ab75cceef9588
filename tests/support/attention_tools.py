"""What the attention tests share."""

import contextlib
from unittest import mock

import torch

from prefixattn.ops import attention, backends, write
from prefixattn.ops.dispatch import launches


def forget_calls():
    attention._prepared.clear()
    write._writers.clear()
    launches._kernels.cache_clear()


@contextlib.contextmanager
def patched(target, name, value):
    """Patch something that the ops' caches of checked calls depend on."""
    forget_calls()
    try:
        with mock.patch.object(target, name, value):
            yield
    finally:
        forget_calls()


def sms(count):
    """Plan for a GPU of `count` SMs. Few make the kernels fold, and many make them split."""
    return patched(backends, "sm_count", lambda device: count)


@contextlib.contextmanager
def torch_threads(count):
    """Run on `count` threads, and plan for them as a process with no interpreter does."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with patched(backends, "capability", lambda device: 0):
            yield
    finally:
        torch.set_num_threads(before)


def unchecked():
    """Treat CPU tensors as a GPU's, whose values the host cannot see."""
    return mock.patch.object(attention._Prepared, "_read_batch", lambda *_: None)


def assert_same_bits(a, b):
    assert a.dtype == b.dtype and torch.equal(a, b), f"{(a != b).sum()} of {a.numel()} elements differ"
