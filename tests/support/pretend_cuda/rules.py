"""What torch's CUDA operators refuse, or wait for, where its CPU ones do not."""

import torch

from pretend_cuda import flash, stream


def named(op, args, options):
    """Each argument that was given, after its entry in the schema."""
    entries = op._schema.arguments
    return [*zip(entries, args), *((about, options[about.name]) for about in entries if about.name in options)]


INDEXING = {"index", "_index_put_impl_"}
WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select"}


def check(op, index, args, options):
    name = op._schema.name[6:]
    if index >= 2:
        raise RuntimeError("CUDA error: invalid device ordinal")
    for about, value in named(op, args, options):
        for tensor in value if isinstance(value, list | tuple) else [value]:
            if isinstance(tensor, torch.Tensor) and tensor.device != torch.device("cuda", index):
                if name in INDEXING and about.name == "indices" and tensor.is_cpu:
                    stream.wait(index, "host index")
                elif tensor.is_cuda or tensor.ndim or about.is_write:
                    raise RuntimeError(f"Expected all tensors to be on the same device: {about.name} of {name}")
    if name in INDEXING and any(i is not None and i.dtype == torch.bool for i in args[1]):
        stream.wait(index, "mask")
    if name in WAITING:
        stream.wait(index, name)
    if name == "_assert_async" and len(args) > 1 and len(args[1].encode()) >= 255:
        raise RuntimeError("Message length must be smaller than 255")
    if op is flash.OPERATOR:
        flash.check(*args, **options)
