"""Triton's launches on a pretend device."""

import copy
import threading

import kernels_on_cpu
import torch
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime import driver, interpreter

import pretend_cuda
from pretend_cuda import memory, stream

_interpret = interpreter.GridExecutor.__call__
skipping = threading.local()  # while `is_on`, launches are checked and counted, and do not run


def _on_host(value, tensors):
    """An argument as the interpreter takes it. `tensors` gains those that it holds."""
    if isinstance(value, tuple):
        members = [_on_host(member, tensors) for member in value]
        return value._make(members) if hasattr(value, "_fields") else tuple(members)
    if isinstance(value, kernels_on_cpu.TensorDescriptor):
        value = copy.copy(value)
        value.bits = _on_host(value.bits, tensors)
    elif isinstance(value, torch.Tensor):
        tensors.append(value)
        return memory.on_host(value)
    return value


def _launch(executor, *args, **options):
    tensors, index = [], memory.index_of()
    args = _on_host(args, tensors)
    for tensor in tensors:
        if not tensor.is_cuda:
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        if tensor.device.index != index:
            raise RuntimeError(f"{executor.fn.__name__} is launched on cuda:{index}, with a tensor on {tensor.device}")
    sizes = (*executor.grid, 1, 1)[:3]
    if max(sizes[1:]) > 65535:
        raise RuntimeError(f"Triton Error [CUDA]: invalid argument (a grid of {sizes})")
    pretend_cuda.launches[executor.fn.__name__] += all(sizes)
    if all(sizes) and not getattr(skipping, "is_on", False):
        stream.enqueue(index, lambda: _interpret(executor, *args, **options), tensors)


class _Driver(CudaDriver):
    """Inductor asks it what to generate code for."""

    def __init__(self):
        self.get_current_target = lambda: GPUTarget("cuda", pretend_cuda.capability(), 32)
        self.get_current_device = memory.index_of


def install():
    interpreter.GridExecutor.__call__ = _launch
    driver.set_active(_Driver())
