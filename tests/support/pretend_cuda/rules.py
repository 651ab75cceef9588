"""What torch's CUDA operators refuse, or wait for, where its CPU ones do not. `read.py` names the sources.

Where torch's releases differ, a rule is that of the stricter. An index out of range needs no rule: it fails a
device-side assertion on a card, and raises in the CPU's kernel. None of the operators in `read.py` refuses torch's
deterministic mode.
"""

import functools
import sys

import torch

import pretend_cuda
from pretend_cuda import flash, memory, read, stream

_INDEXING = {"index", "_index_put_impl"}

# These hand a host tensor of no dimensions to their kernel, as a number.
_ARITHMETIC = {"add", "sub", "mul", "div", "floor_divide", "remainder", "pow", "maximum", "minimum"}
_LOGIC = {"bitwise_and", "bitwise_or", "eq", "ne", "ge", "gt", "le", "lt"}
# These take one as the named arguments alone.
_HOST_NUMBERS = {
    "_index_put_impl": {"values"},
    "fill": {"value"},
    "index_fill": {"value"},
    "masked_fill": {"value"},
    "where": {"condition", "self", "other"},
}

# FP8 can be moved and tested for equality, and nothing else.
_TAKE_FP8 = {"_index_put_impl", "_local_scalar_dense", "cat", "fill", "gather", "index", "index_select", "where"}
_TAKE_FP8 |= {"eq", "equal", "ne", "zero"}
_WIDE_UNSIGNED = {torch.uint16, torch.uint32, torch.uint64}
_INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_MISSING_DTYPES = {
    **dict.fromkeys(["addmm", "baddbmm", "bmm", "mm"], _INTEGERS),
    **dict.fromkeys(["_assert_async", "all", "any", "bitwise_and", "bitwise_or", "index", "mul"], _WIDE_UNSIGNED),
}


def named(op, args, options):
    """Each argument that was given, after its entry in the schema."""
    entries = op._schema.arguments
    return [*zip(entries, args), *((about, options[about.name]) for about in entries if about.name in options)]


def check(op, index, args, options):
    """Raises, or waits for device `index`, where the operator would on a card."""
    name, arguments = _name(op), named(op, args, options)
    given = {about.name: value for about, value in arguments}
    if name not in read.OPERATORS and (module := _calling_module()).partition(".")[0] == "prefixattn":
        raise RuntimeError(
            f"{module} calls {op} on a GPU, and pretend_cuda does not know its rules. "
            "Read the operator's CUDA source, and add it to tests/support/pretend_cuda/read.py"
        )
    if index >= pretend_cuda.DEVICES:
        raise RuntimeError("CUDA error: invalid device ordinal")
    for about, value in arguments:
        for tensor in value if isinstance(value, list | tuple) else [value]:
            if isinstance(tensor, torch.Tensor):
                _check_device(name, index, about, tensor, given)
                _check_dtype(name, tensor.dtype)
    _check_values(name, given)
    if op is flash.OPERATOR:
        flash.check(*args, **options)
    if reason := _reason_to_wait(op, name, given):
        stream.wait(index, reason)


@functools.cache
def _name(op):
    """As `read.py` spells it."""
    name = op._schema.name.removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


def _calling_module():
    """The nearest one that is neither torch's nor the stand-in's. Autograd's own thread has none."""
    frame = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "pretend_cuda"):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "") if frame else ""


def _check_device(name, index, about, tensor, given):
    if tensor.is_cuda:
        is_allowed = tensor.device.index == index
    elif name in _INDEXING and (about.name == "indices" or (about.name == "values" and _fills_a_mask(name, given))):
        is_allowed = True
    else:
        is_allowed = tensor.ndim == 0 and not about.is_write and _takes_host_number(name, about.name)
    if not is_allowed:
        raise RuntimeError(
            f"Expected all tensors to be on the same device: {name} runs on cuda:{index}, "
            f"and its {about.name} is on {tensor.device}"
        )


def _takes_host_number(name, argument):
    """An operator that nobody has read gets the benefit of the doubt."""
    takes_any = name in _ARITHMETIC or name in _LOGIC or name not in read.OPERATORS
    return takes_any or argument in _HOST_NUMBERS.get(name, ())


def _check_dtype(name, dtype):
    is_fp8 = dtype.is_floating_point and dtype.itemsize == 1
    if dtype in _MISSING_DTYPES.get(name, ()) or (is_fp8 and name in read.OPERATORS and name not in _TAKE_FP8):
        raise NotImplementedError(f"CUDA's {name} is not implemented for {dtype}")


def _check_values(name, given):
    """The arguments that are no tensors, and the limits of size."""
    if given.get("pin_memory"):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    if (generator := given.get("generator")) and not memory.native.is_device_generator(generator._cdata):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name == "_assert_async" and len(given.get("assert_msg", "").encode()) >= 255:
        raise RuntimeError("Message length must be smaller than 255")
    if name == "sort" and given["self"].ndim and given["self"].shape[given.get("dim", -1)] >= 1 << 31:
        raise RuntimeError("The dimension being sorted can not have more than INT_MAX elements")
    if name == "nonzero_static" and given["size"] and not given["self"].numel():
        raise RuntimeError("CUDA's nonzero_static divides by zero as it sizes the grid for an empty tensor")


def _reason_to_wait(op, name, given):
    """None if the operator only adds work to the stream."""
    if name in _INDEXING:
        return _reason_for_indexing_to_wait(name, given)
    if name == "where" and any(_is_on_host(value) for value in given.values()):
        return "where copies a host tensor to the device"
    if name in ("index_fill", "masked_fill") and getattr(given["value"], "is_cuda", False):
        return f"{name} reads its value on the host"
    if name == "equal" and (given["self"].shape != given["other"].shape or not given["self"].numel()):
        return None
    if name == "repeat_interleave" and given.get("output_size") is not None:
        return None
    return f"the host needs values for {name}" if _depends_on_values(op) else None


def _reason_for_indexing_to_wait(name, given):
    if _fills_a_mask(name, given):
        return None
    indices = [each for each in given["indices"] if each is not None]
    if any(map(_is_on_host, [*indices, given.get("values")])):
        return "indexing copies a host tensor to the device"
    return "indexing counts the elements of a mask" if any(map(_is_mask, indices)) else None


def _fills_a_mask(name, given):
    """`x[mask] = number`, which torch turns into `masked_fill_`."""
    if name != "_index_put_impl" or given.get("accumulate"):
        return False
    indices, values = [each for each in given["indices"] if each is not None], given["values"]
    has_one_mask = len(indices) == 1 and _is_mask(indices[0]) and indices[0].is_cuda
    return has_one_mask and _is_on_host(values) and values.numel() == 1


@functools.cache
def _depends_on_values(op):
    """Whether they decide a Python result, as in `item`, or a result's shape, as in `nonzero` and `unique`."""
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _is_mask(index):
    return index.dtype in (torch.bool, torch.uint8)


def _is_on_host(value):
    return isinstance(value, torch.Tensor) and value.is_cpu
