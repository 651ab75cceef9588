"""Launches a kernel without Triton working out again, at each call, which compilation its arguments need."""

from collections.abc import Callable
from typing import Any

import triton

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
TESTED = (3, 6) <= RELEASE <= (3, 9)  # releases whose Gluon and whose launcher we have tested

Launch = Callable[..., None]  # a launcher with its grid: it takes a stream and the leading arguments


class Launcher:
    """A kernel with its trailing arguments, which are the same in every call.

    Every call must bring arguments that Triton would specialize alike, so callers keep one launcher for each
    combination of device, dtypes, strides, alignments and absent arguments.
    """

    def __init__(self, kernel: Any, *constants: Any, **options: int | str | None) -> None:
        self.kernel, self.constants, self.options = kernel, constants, options
        self.used = False
        self.compiled: Any = None

    def __call__(self, x: int, y: int, stream: int, *args: Any) -> None:
        """The first call compiles even for an empty grid, so that no later batch has to."""
        if not x and self.used:
            return
        if kernel := self.compiled:
            kernel.run(
                x, y, 1, stream, kernel.function, kernel.packed_metadata, None, None, None, *args, *self.constants
            )
        else:
            kernel = self.kernel[x, y](*args, *self.constants, enable_fp_fusion=False, **self.options)
            self.used, self.compiled = True, kernel if TESTED else None
