"""Puts the emulator behind Triton's own launcher, in the place of libcuda."""

import contextlib
import ctypes
import functools
import inspect
import os
import random
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from ctypes import POINTER, c_int, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver as nvidia

from ptx_on_cpu import arithmetic, mma, sync, transfers  # noqa: F401 (they register their instructions)
from ptx_on_cpu.machine import Launch
from ptx_on_cpu.memory import Global
from ptx_on_cpu.ptx import Kernel, Line
from ptx_on_cpu.tma import TensorMap

_ON_LAUNCH = ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(c_uint32), POINTER(c_void_p))
_ON_ENCODE = ctypes.CFUNCTYPE(
    c_int, c_void_p, c_int, c_int, c_uint64, POINTER(c_uint64), POINTER(c_uint64), POINTER(c_uint32), c_int, c_int
)
_ptx: dict[int, str] = {}  # by function handle
_parse = functools.lru_cache(maxsize=32)(Kernel)


@functools.cache
def _libcuda() -> tuple[ctypes.CDLL, tempfile.TemporaryDirectory]:
    """Once it is loaded, whatever asks for libcuda.so.1 gets it."""
    folder = tempfile.TemporaryDirectory()
    source, library = Path(__file__).with_name("libcuda.c"), f"{folder.name}/libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{path}" for path in nvidia.include_dirs)]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
    return ctypes.CDLL(library), folder


def count_launches() -> int:
    """How many kernels this process has launched, whether or not they ran."""
    return ctypes.c_int64.in_dll(_libcuda()[0], "launches").value


def _load(module: int, function: int, name: str, files: dict[str, str], _: str) -> None:
    _ptx[function] = Path(files[f"{name}.ptx"]).read_text()


def _spans(value: Any) -> Iterator[tuple[int, int]]:
    """The bytes from the first element to the last, of each tensor in an argument."""
    if isinstance(value, tuple):
        for member in value:
            yield from _spans(member)
    elif hasattr(value, "block_shape"):
        yield from _spans(value.base)
    elif isinstance(value, torch.Tensor) and value.numel():
        last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride()))
        yield value.data_ptr(), value.data_ptr() + (last + 1) * value.itemsize


def _lines(function: Callable) -> list[Line]:
    text, first = inspect.getsourcelines(function)
    return [(Path(inspect.getfile(function)).name, first + i) for i in range(len(text))]


class _Driver(nvidia.CudaDriver):
    def __init__(self, capability: int, seed: int, racy: set[Line]) -> None:
        super().__init__()
        self.get_current_device = lambda: capability  # keeps each target's compilations apart
        self.get_device_capability = lambda device: divmod(device, 10)
        self.get_current_stream = lambda device=None: 0
        self.order, self.racy = random.Random(seed), racy
        self.launched: list[str] = []
        self.arguments: tuple = ()
        self.error: BaseException | None = None
        self.callbacks = {
            "on_launch": _ON_LAUNCH(self._catching(self._launch)),
            "on_encode": _ON_ENCODE(self._catching(self._encode)),
        }

    def _catching(self, function: Callable[..., None]) -> Callable[..., int]:
        """An exception cannot pass through C, so it waits in `error`."""

        def callback(*args: Any) -> int:
            try:
                function(*args)
            except BaseException as error:
                self.error = error
            return self.error is not None

        return callback

    def call(self, launcher: Callable[..., None], *args: Any) -> None:
        self.arguments = args
        try:
            launcher(*args)
        finally:
            error, self.error, self.arguments = self.error, None, ()
            if error:
                raise error from None

    def _encode(self, out: int, kind: int, rank: int, base: int, *facts: Any) -> None:
        dims, strides, box, swizzle, plain = facts
        if not plain:
            raise NotImplementedError("a tensor map with interleave, element strides or NaN fill")
        encoded = TensorMap.checked(kind, base, dims[:rank], strides[: rank - 1], box[:rank], swizzle).encode()
        ctypes.memmove(out, encoded, len(encoded))

    def _launch(self, function: int, sizes: Any, pointers: Any) -> None:
        kernel, (x, y, z, threads, shared) = _parse(_ptx[function]), sizes[:5]
        params = b"".join(ctypes.string_at(pointers[i], size) for i, size in enumerate(kernel.param_sizes))
        self.launched.append(kernel.name)
        Launch(kernel, (x, y, z), threads, shared, params, Global(_spans(self.arguments)), self.racy).run(self.order)


@contextlib.contextmanager
def gpu(
    capability: int, seed: int = 0, racy: Iterable[triton.JITFunction] = (), run: bool = True
) -> Iterator[list[str]]:
    """Any Triton launch inside is emulated. Yields a list that gains the name of each kernel that runs.

    Loads of shared memory in a `racy` function may race with other warps' stores. They get NaN where they do.
    Without `run`, a launch ends in the driver and Python is not called back, so what is left is the host's own time.
    """
    (library, folder), launch = _libcuda(), nvidia.CudaLauncher.__call__
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(nvidia, "library_dirs", lambda: [folder.name]))
        driver = _Driver(capability, seed, {line for function in racy for line in _lines(function.fn)})
        for name, callback in driver.callbacks.items():
            c_void_p.in_dll(library, name).value = ctypes.cast(callback, c_void_p).value if run else None
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        if run:
            stack.enter_context(mock.patch.object(nvidia.CudaLauncher, "__call__", lambda *a: driver.call(launch, *a)))
        triton.knobs.runtime.kernel_load_end_hook.add(_load)
        stack.callback(triton.knobs.runtime.kernel_load_end_hook.remove, _load)
        yield driver.launched


@contextlib.contextmanager
def target(capability: int = 90, seed: int = 0, run: bool = True) -> Iterator[list[str]]:
    """`gpu`, with prefixattn's ops taking CPU tensors for that GPU's."""
    from attention_tools import patched, sms

    from prefixattn.kernels.attention import hopper
    from prefixattn.ops import backends

    with (
        gpu(capability, seed, racy=[hopper._zero_garbage], run=run) as launched,
        patched(backends, "capability", lambda device: capability),
        sms(132),
    ):
        yield launched
