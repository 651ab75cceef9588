"""Gives torch's operators a CUDA kernel: check the rules, then run the CPU kernel on the same memory."""

import functools
import warnings

import torch
from torch._C._dynamo import eval_frame

from pretend_cuda import flash, memory, rules, stream

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
# These only describe memory, and their CPU kernels work on any device's.
_DESCRIBING = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "resize_"}
_DESCRIBING |= {"is_set_to"}


def _softmax(op, x, dim, half_to_float):
    return op(x.float() if half_to_float else x, dim, False)


# What the CPU has no kernel for, or one that lacks an option.
_ONLY_ON_CUDA = {op: functools.partial(_softmax, op) for op in (aten._softmax.default, aten._log_softmax.default)}
_ONLY_ON_CUDA[flash.OPERATOR] = flash.backward


def map_tensors(function, value):
    """Applies it to each tensor, however deep."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map_tensors(function, each) for each in value)
    return {name: map_tensors(function, each) for name, each in value.items()} if isinstance(value, dict) else value


def list_tensors(value):
    found = []
    map_tensors(found.append, value)
    return found


def _copy(target, source, non_blocking=False):
    if target.is_cuda and source.is_cuda:
        into, out_of = memory.on_host(target), memory.on_host(source)
        stream.enqueue(source.device.index, lambda: into.copy_(out_of), [target, source])
    elif target.numel():
        stream.copy(target, source, non_blocking)
    return target


def _allocate(op, index, *args, **options):
    tensor = memory.adopt(memory.spoil(op(*args, **options | {"device": "cpu"})), index)
    if stream.capturing:
        stream.capturing.own(tensor)
    return tensor


def _overload(op, args):
    """A number that torch has wrapped in a tensor arrives as a number, which only another overload may take."""
    has_number = any(
        isinstance(each, int | float) and about.type.kind() == "TensorType"
        for about, each in zip(op._schema.arguments, args)
    )
    return op.overloadpacket if has_number else op


def _shapes(op, args, options):
    """The outputs as meta tensors, where nothing may run."""
    args, options = map_tensors(lambda tensor: tensor.to("meta") if tensor.is_cuda else tensor, (args, options))
    return _overload(op, args)(*args, **options | {"device": "meta"} if "device" in options else options)


def _for_kernel(tensor):
    """A host's tensor can only be a number here, which a graph keeps by value. An empty one may be resized."""
    if not tensor.is_cuda:
        return tensor.clone()
    return memory.on_host(tensor) if tensor.numel() else torch.empty_like(tensor, device="cpu")


def _compute(op, index, args, options):
    """Returns the arguments that the operator writes and returns, or else new tensors on the device."""
    given, outs = list_tensors((args, options)), [about.name for about in op._schema.arguments if about.is_out]
    if stream.capturing and not all(tensor.numel() for name in outs for tensor in list_tensors(options[name])):
        for name, shaped in zip(outs, list_tensors(_shapes(op, args, options))):
            options[name].resize_(shaped.shape)
    host_args, host_options = map_tensors(_for_kernel, (args, options))
    host_options |= {"device": "cpu"} if "device" in options else {}
    run = functools.partial(_ONLY_ON_CUDA.get(op) or _overload(op, args), *host_args, **host_options)

    if all(about.alias_info for about in op._schema.returns):
        stream.enqueue(index, run, given)
        for tensor, result in ((options[name], host_options[name]) for name in outs):
            if isinstance(tensor, torch.Tensor) and tensor.shape != result.shape:
                memory.on_host(tensor.resize_(result.shape)).copy_(result)
        written = [value for about, value in rules.named(op, args, options) if about.is_write]
        return None if not op._schema.returns else written[0] if len(op._schema.returns) == 1 else tuple(written)
    if not stream.capturing:
        return map_tensors(lambda tensor: memory.adopt(_own(tensor), index), run())

    return _enqueue_with_outputs(index, run, given, _shapes(op, args, options))


def _enqueue_with_outputs(index, run, given, shapes):
    def allocate_like(shaped):
        return _allocate(torch.empty_strided, index, shaped.shape, shaped.stride(), dtype=shaped.dtype)

    outputs = map_tensors(allocate_like, shapes)
    targets = list_tensors(map_tensors(memory.on_host, outputs))
    stream.enqueue(index, lambda: [target.copy_(new) for target, new in zip(targets, list_tensors(run()))], given)
    return outputs


def kernel(function):
    """Makes a function of host tensors stand for another library's kernel. It may read values, and never waits."""

    def launch(*args, **options):
        given, (host_args, host_options) = list_tensors((args, options)), map_tensors(memory.on_host, (args, options))
        copies, copied_options = map_tensors(torch.clone, (host_args, host_options))
        run = functools.partial(function, *host_args, **host_options)
        return _enqueue_with_outputs(given[0].device.index, run, given, function(*copies, **copied_options))

    return launch


def _own(tensor):
    """A CPU kernel may hand back memory of its arguments."""
    return tensor if tensor.untyped_storage().resizable() else tensor.clone()


def _kernel(name, overload, /, *args, **options):
    op = getattr(getattr(aten, name), overload)
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        if name == "copy_":
            return _copy(*args, **options)
        devices = [tensor.device for tensor in list_tensors((args, options)) if tensor.is_cuda]
        index = memory.index_of(options.get("device") or devices[0])
        if name in _DESCRIBING:
            with torch.cuda.device(index):
                return op._op_dk(torch._C.DispatchKey.CPU, *args, **options)
        rules.check(op, index, args, options)
        if name in ("empty", "empty_strided"):
            return _allocate(op, index, *args, **options)
        return _compute(op, index, args, options)


def install():
    skip = eval_frame._FrameAction.SKIP  # torch.compile must not look inside an operator
    eval_frame.set_code_exec_strategy(_kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    names = [name[6:] for name in names if has_kernel(name, "CPU") or has_kernel(name, "CUDA")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a CUDA build of torch has kernels to override
        for full_name in {*names, "copy_", "_flash_attention_backward"}:
            name, _, overload = full_name.partition(".")
            _library.impl(full_name, functools.partial(_kernel, name, overload or "default"), "CUDA")
