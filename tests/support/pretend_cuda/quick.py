"""Whole models on a pretend device, at the speed of the "cpu" back end.

Each op runs as on a card up to its launches, which are checked and skipped. The "cpu" back end then computes the result
in their place, in a graph too. So this tests what is around the kernels, and says nothing about them.
"""

import contextlib
import functools

import torch

from prefixattn.ops import backends
from pretend_cuda import kernels, memory, operators, stream

_AS_THEY_ARE = "plan", "cos_sin", "varlen_attention", "varlen_attention_backward"  # no kernel of theirs computes rows


def _run(op, *args):
    given = dict(zip((about.name for about in op._schema.arguments), args))
    device, on_gpu = args[0].device, functools.partial(op._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)
    if backends.resolve(given["backend"], device) != "triton":
        return on_gpu(*args)
    kernels.skipping.is_on = True
    try:
        result = on_gpu(*args)
    finally:
        kernels.skipping.is_on = False

    changes = {"backend": "cpu", "plan": None}  # a plan moves no bit
    host_args = [changes.get(name, operators.map_tensors(memory.on_host, value)) for name, value in given.items()]
    target = None if result is None else memory.on_host(result)

    def compute():
        computed = op(*host_args)
        if target is not None:
            target.copy_(computed)

    stream.enqueue(device.index, compute, operators.list_tensors(args))
    return result


@contextlib.contextmanager
def on_cpu_kernels():
    with torch.library._scoped_library("prefixattn", "IMPL") as library:
        for name in torch._C._dispatch_get_all_op_names():
            space, _, name = name.partition("::")
            if space == "prefixattn" and name not in _AS_THEY_ARE:
                library.impl(name, functools.partial(_run, getattr(torch.ops.prefixattn, name).default), "CUDA")
        yield
