"""Refuses to write through tensors that overlap, where one write would spoil another or an input."""

import functools
from types import SimpleNamespace

import numpy as np
from torch import Tensor

from .tensors import memory_span


def check_no_self_overlap(name: str, tensor: Tensor) -> None:
    """Each axis must step past all of the axes with smaller strides."""
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)) if tensor.numel() else ():
        if size > 1 and stride < extent:
            raise ValueError(f"{name} must not overlap itself, got strides {tensor.stride()} for {list(tensor.shape)}")
        extent += (size - 1) * stride


class Apart:
    """Checks that two tensors of these layouts have no byte in common. They may interleave."""

    def __init__(self, first_name: str, first: Tensor, second_name: str, second: Tensor) -> None:
        self._names, self._layouts = (first_name, second_name), (_layout(first), _layout(second))
        self._near = range(1 - memory_span(second), memory_span(first)) if first.numel() and second.numel() else ()

    def overlap(self, first: Tensor, second: Tensor) -> bool:
        offset = second.data_ptr() - first.data_ptr()
        return offset in self._near and _share_bytes(*self._layouts, offset)

    def check(self, first: Tensor, second: Tensor) -> None:
        if self.overlap(first, second):
            raise ValueError(f"{self._names[0]} and {self._names[1]} must not share memory")


def _layout(tensor: Tensor) -> tuple:
    return tuple(tensor.shape), tuple(stride * tensor.itemsize for stride in tensor.stride()), tensor.itemsize


@functools.lru_cache(maxsize=256)
def _share_bytes(first: tuple, second: tuple, offset: int) -> bool:
    """numpy decides that exactly, from addresses alone. These are made up, and never read."""

    def array_at(address: int, shape: tuple, strides: tuple, itemsize: int) -> np.ndarray:
        interface = {
            "data": (address, True),
            "shape": shape,
            "strides": strides,
            "typestr": f"|V{itemsize}",
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    return bool(np.shares_memory(array_at(1 << 56, *first), array_at((1 << 56) + offset, *second)))
