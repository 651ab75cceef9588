"""Registers ops under `torch.ops.prefixattn`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from ..checks.tensors import check_device

P = ParamSpec("P")
T = TypeVar("T")
_library = torch.library.Library("prefixattn", "DEF")


def _fake(op: Any, *args: Any) -> None:
    """One meta tensor is enough to bring a call here, which would leave real outputs unwritten."""
    tensors = {about.name: arg for about, arg in zip(op._schema.arguments, args) if isinstance(arg, torch.Tensor)}
    tensors.pop("plan", None)  # always on the host
    device = next(iter(tensors.values())).device
    for name, tensor in tensors.items():
        check_device(name, tensor, device)


def define_op(schema: str, *tags: torch.Tag) -> Callable[[Callable[..., None]], Any]:
    """Register a function that returns nothing and writes the arguments that `schema` marks with `(a!)`.

    Such an op dispatches in a few microseconds, where a mutating `custom_op` takes tens. With no result, its fake
    implementation has next to nothing to do: the public function allocates.
    """

    def register(function: Callable[..., None]) -> Any:
        name = schema.partition("(")[0]
        _library.define(schema, tags=tags)
        _library.impl(name, function, "CompositeExplicitAutograd")
        op = getattr(torch.ops.prefixattn, name).default
        torch.library.register_fake(op, functools.partial(_fake, op), lib=_library)
        return op

    return register


def remember(cache: dict[tuple, T], key: tuple, value: T) -> T:
    """Add to an op's cache of checked calls. Each step of a server brings new sizes, so it is emptied when full."""
    if len(cache) >= 1024:
        cache.clear()
    cache[key] = value
    return value


def never_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.disable`, without importing the compiler, and Triton with it, until it is in use."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return wrapper
