"""Dividing and checking whole numbers."""

from numbers import Integral
from typing import Any


def cdiv(count: Any, size: Any) -> Any:
    """How many parts of `size` it takes to hold `count`, for integers or arrays of them."""
    return (count + (size - 1)) // size


def check_count(name: str, value: object, least: int = 0, *, most: int | None = None, of: str = "items") -> None:
    """Refuse what is no integer from `least` to `most`. `of` says what a count with such a limit counts."""
    if isinstance(value, (int, Integral)) and least <= int(value) and (most is None or int(value) <= most):
        return
    if most is None:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    raise ValueError(f"{name}: {value} {of} lie outside the limit of {least} to {most}")
