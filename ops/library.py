"""Registers ops under `torch.ops.prefixattn`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")
_library = torch.library.Library("prefixattn", "DEF")


def define_op(schema: str) -> Callable[[Callable[..., None]], Any]:
    """Register a function that returns nothing and writes the arguments that `schema` marks with `(a!)`.

    Such an op dispatches in a few microseconds, where a mutating `custom_op` takes tens. With no result, its fake
    implementation has nothing to do: the public function checks and allocates.
    """

    def register(function: Callable[..., None]) -> Any:
        name = schema.partition("(")[0]
        _library.define(schema)
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"prefixattn::{name}", lambda *args, **kwargs: None, lib=_library)
        return getattr(torch.ops.prefixattn, name).default

    return register


def remember(cache: dict[tuple, T], key: tuple, value: T) -> T:
    """Add to an op's cache of checked calls. Each step of a server brings new sizes, so it is emptied when full."""
    if len(cache) >= 1024:
        cache.clear()
    cache[key] = value
    return value
