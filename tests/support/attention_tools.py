"""What the attention tests share."""

import contextlib
from itertools import accumulate
from unittest import mock

import torch

from prefixattn.cli.trials import check_equal
from prefixattn.ops import backends
from prefixattn.ops.dispatch import launches, library
from prefixattn.ops.planning import device


def forget_calls():
    library.forget_calls()
    launches._kernels.cache_clear()
    device.launchers.cache_clear()
    device.comparer.cache_clear()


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
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        forget_calls()
        yield
    finally:
        torch.set_num_threads(before)
        forget_calls()


def workers(count, backend):
    """`count` threads for the "cpu" back end, and as many SMs for the others."""
    return torch_threads(count) if backend == "cpu" else sms(count)


def assert_same_bits(a, b):
    check_equal("bytes", [a], [b])


def assert_rounded_once(out, expected, terms=1):
    """One rounding to the output's type, on top of some in float32 at the size of the largest element.

    A tensor core truncates as it adds, so the error of a sum of `terms` grows with their number.
    """
    roundings = 16 + terms / 16
    slack = roundings * torch.finfo(torch.float32).eps * expected.nan_to_num(neginf=0).abs().max().item()
    torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(out.dtype).eps / 2, atol=slack)


def packed(lengths, device, dtype=torch.bfloat16, heads=(4, 2), dim=64, padding=0):
    """q, k and v as views of one tensor, as a model has them, and `cu_seqlens`."""
    qkv = torch.randn(sum(lengths) + padding, heads[0] + 2 * heads[1], dim, device=device).to(dtype)
    starts = torch.tensor([*accumulate(lengths, initial=0)], dtype=torch.int32, device=device)
    return qkv.split([heads[0], heads[1], heads[1]], 1), starts


def gradients(function, inputs):
    """Of a fixed, random weighting of all outputs."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    outputs, generator = function(*leaves), torch.Generator().manual_seed(1)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    weights = [torch.randn(each.shape, generator=generator).bfloat16().to(each) for each in outputs]
    return torch.autograd.grad(outputs, leaves, weights)
