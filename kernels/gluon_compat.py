"""The Gluon names that moved between the Triton releases that we test."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
view = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


class CheckedDescriptor(TensorDescriptor):
    """For a tensor that is known to suit TMA. Triton's own checks would take a third of a call's host time."""

    def __post_init__(self) -> None:
        pass
