"""Registers ops under `torch.ops.prefixattn`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.autograd.graph import increment_version

from ..checks.tensors import check_device, describe

P = ParamSpec("P")
T = TypeVar("T")
_library = torch.library.Library("prefixattn", "DEF")
_caches: list[dict] = []


def register(schema: str, function: Callable, fake: Callable, *tags: torch.Tag) -> Any:
    """Such an op dispatches in a few microseconds, where a `custom_op` takes tens."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=tags)
    _library.impl(name, function, "CompositeExplicitAutograd")
    op = getattr(torch.ops.prefixattn, name).default
    torch.library.register_fake(op, functools.partial(fake, op), lib=_library)
    return op


def _check_devices(op: Any, *args: Any) -> None:
    """One meta tensor is enough to bring a call here, which would leave real outputs unwritten."""
    tensors = {about.name: arg for about, arg in zip(op._schema.arguments, args) if isinstance(arg, torch.Tensor)}
    tensors.pop("plan", None)  # always on the host
    device = next(iter(tensors.values())).device
    for name, tensor in tensors.items():
        check_device(name, tensor, device)


def define_op(schema: str, *tags: torch.Tag) -> Callable[[Callable[..., None]], Any]:
    """Register a function that returns nothing and writes the arguments that `schema` marks with `(a!)`."""
    written = [place for place, about in enumerate(schema.partition("(")[2].split(",")) if "!)" in about]

    def define(function: Callable[..., None]) -> Any:
        def run(*args: Any) -> None:
            function(*args)
            # As torch's own ops do, so that autograd refuses a saved tensor that was overwritten.
            increment_version([args[place] for place in written if args[place] is not None])

        return register(schema, run, _check_devices, *tags)

    return define


def define_pure_op(schema: str, allocate: Callable[..., torch.Tensor], prepare: Callable[..., Callable]) -> Any:
    """Register an op that returns one new tensor, and takes tensors, then any numbers, then the name of a back end.

    `allocate(*args)` checks the others, and returns an empty output. `prepare(backend, *args, out)` returns what
    fills it, given `(*args, out)`. Both run once for all calls whose arguments have the same layouts.
    """
    prepared, tensors = new_cache(), schema.partition("->")[0].count("Tensor")

    def run(*args: Any) -> torch.Tensor:
        key = *map(describe, args[:tensors]), args[tensors:]
        inputs = args[:-1]
        if known := prepared.get(key):
            shape, dtype, fill = known
            out = args[0].new_empty(size=shape, dtype=dtype)
        else:
            out = allocate(*inputs)
            _, _, fill = remember(prepared, key, (tuple(out.shape), out.dtype, prepare(args[-1], *inputs, out)))
        fill(*inputs, out)
        return out

    return register(schema, run, lambda op, *args: allocate(*args[:-1]))


def define_gradient(op: Any, formula: Callable[..., tuple], keeps_outputs: bool = False) -> None:
    """`formula(inputs, outputs, *grads)` returns the first inputs' gradients. A grad that nothing needs is None."""

    def keep(ctx: Any, inputs: tuple, output: Any) -> None:
        ctx.others = [None if isinstance(each, torch.Tensor) else each for each in inputs]
        tensors = [each if isinstance(each, torch.Tensor) else None for each in inputs]
        ctx.save_for_backward(*tensors, *(output if keeps_outputs else ()))
        ctx.set_materialize_grads(not keeps_outputs)

    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple:
        saved, count = ctx.saved_tensors, len(ctx.others)
        inputs = [other if tensor is None else tensor for tensor, other in zip(saved, ctx.others)]
        gradients = formula(inputs, saved[count:], *grads)
        return *gradients, *[None] * (count - len(gradients))

    torch.library.register_autograd(op, backward, setup_context=keep, lib=_library)


def new_cache() -> dict[tuple, Any]:
    """For an op's checked calls, by their layouts."""
    _caches.append({})
    return _caches[-1]


def remember(cache: dict[tuple, T], key: tuple, value: T) -> T:
    """Each step of a server brings new sizes, so a cache is emptied when it is full."""
    if len(cache) >= 1024:
        cache.clear()
    cache[key] = value
    return value


def forget_calls() -> None:
    for cache in _caches:
        cache.clear()


def never_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.disable`, without importing the compiler, and Triton with it, until it is in use."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return wrapper
