"""Moves tensors between the host and a pretend device by changing their label. `device.cpp` does the work."""

import ctypes
import hashlib
import os
import subprocess
from ctypes import c_bool, c_int, c_int64, c_void_p
from pathlib import Path

import torch

CAPACITY = 24 << 30  # of each device


def _build():
    source, home = Path(__file__).with_name("device.cpp"), Path(torch.__file__).parent
    name = hashlib.sha256(source.read_bytes() + f"{home} {torch.__version__}".encode()).hexdigest()[:16]
    library = source.parents[3] / "build" / "pretend_cuda" / f"{name}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        draft = f"{library}.{os.getpid()}"  # another process may be building it too
        linked = [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", "-std=c++20", "-shared", "-fPIC", source, "-o", draft, *linked], check=True)
        os.replace(draft, library)
    return ctypes.PyDLL(str(library))


native = _build()
native.adopt.argtypes, native.point_at.argtypes = (c_void_p, c_int), (c_void_p, c_void_p)
native.allocated_bytes.restype = native.peak_bytes.restype = c_int64
native.is_device_generator.argtypes, native.is_device_generator.restype = (c_void_p,), c_bool


def index_of(device=None):
    """Of a device as `torch.cuda` takes it."""
    if not isinstance(device, int | None):
        device = torch.device(device).index
    return native.current_device() if device is None else device


def on_host(tensor):
    """The same elements as a host tensor, which does not keep them alive."""
    if not tensor.is_cuda:
        return tensor
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    native.point_at(host._cdata, tensor._cdata)
    return host


def adopt(tensor, index):
    """Makes a host tensor that nothing else refers to a device's."""
    native.adopt(tensor._cdata, index)
    if native.allocated_bytes(index) > CAPACITY:
        raise torch.OutOfMemoryError(f"CUDA out of memory on cuda:{index}")
    return tensor


def spoil(host):
    """Fills new memory with NaN, or -1. What is too large to touch stays as it is."""
    storage = host.untyped_storage()
    if storage.nbytes() <= 1 << 26:
        ctypes.memset(storage.data_ptr(), 0xFF, storage.nbytes())
    return host
