"""What makes two Numba functions a kernel that `threads.run` can launch."""

import struct
from collections.abc import Callable

import numpy as np
from numba import types
from torch import Tensor

from ..primitives.compiling import compile_for_c, load_shared_functions
from ..primitives.memory import layout_of, record_at, take_next
from .threads import Header

ALL_THREADS = 1 << 20


def _struct_format(layout: np.dtype) -> str:
    if layout.names:
        return "".join(_struct_format(layout[name]) for name in layout.names)
    return "d" if layout.kind == "f" else "q"


class Kernel:
    """`count_tasks(args)` says how many tasks there are, and `run_task(args, task, scratch)` does one.

    `args` has the fields of all of `records`, which are named tuples of integers and floats.
    """

    def __init__(self, count_tasks: Callable, run_task: Callable, *records: type) -> None:
        self._count_tasks, self._run_task, self._layout = count_tasks, run_task, layout_of(*records)
        self._address = 0
        self._packer = struct.Struct(_struct_format(layout_of(Header, *records)))

    def launch(self, most_threads: int, *fields: float) -> bytes:
        return self._packer.pack(self.address, self._packer.size, most_threads, *fields)

    def launch_start(self, most_threads: int, *fields: float) -> bytes:
        """A launch that lacks its last fields, for the caller to append."""
        missing = self._layout.itemsize // 8 - len(fields)
        return self.launch(most_threads, *fields, *[0] * missing)[: -8 * missing]

    @property
    def address(self) -> int:
        """The first use compiles the kernel, or loads it. `cached_property` has a lock that a fork could leave held."""
        self._address = self._address or self._load()
        return self._address

    def _load(self) -> int:
        count_tasks, run_task, layout = self._count_tasks, self._run_task, self._layout

        def entry(arguments: int, counter: int, scratch: int) -> int:
            args = record_at(arguments, layout)
            count = count_tasks(args)
            task = take_next(counter) if counter else count
            while task < count:
                run_task(args, task, scratch)
                task = take_next(counter)
            return count

        load_shared_functions()
        return compile_for_c(run_task.__name__, entry, types.int64(*[types.int64] * 3)).address


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def byte_strides(tensor: Tensor | None, axes: int) -> list[int]:
    """Of the first axes. They are 0 for a tensor that is absent or has no axes."""
    if tensor is None or not tensor.ndim:
        return [0] * axes
    return [stride * tensor.itemsize for stride in tensor.stride()[:axes]]
