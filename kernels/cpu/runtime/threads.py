"""Runs kernels on torch's own threads, so that two pools never compete for the cores.

A launch is a header and a kernel's arguments, as bytes. Launches that are joined run in order, in one call.
A kernel is a C function `(arguments, counter, scratch) -> tasks`. With no counter it only counts its tasks. With one,
each thread takes the next task until none is left.
"""

import ctypes
import functools
import platform
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..primitives.compiling import compile_for_c
from ..primitives.memory import layout_of, record_at, stack_space, store
from ..primitives.target import IS_ARM, IS_X86
from ..primitives.vectors import VECTOR_BYTES

SCRATCH_BYTES = 1 << 20  # for each thread
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class Header(NamedTuple):
    kernel: int
    size: int  # of the launch, this header included
    most_threads: int


class _Team(NamedTuple):
    """What the threads of one launch are given."""

    launch: int
    counter: int
    scratch: int


_HEADER, _TEAM = layout_of(Header), layout_of(_Team)
HEADER_BYTES = _HEADER.itemsize


@intrinsic
def _call(_: Any, function: Any, arguments: Any) -> tuple:
    """Call the C function at an address with some int64."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        words = cgutils.unpack_tuple(builder, values[1])
        return builder.call(
            builder.inttoptr(values[0], ir.FunctionType(_INT64, [_INT64] * len(words)).as_pointer()), words
        )

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), lower


# Round to the nearest, trap nothing, and take subnormal floats for 0. `vdpbf16ps` knows no other mode.
_FLOAT_MODE = 0x9FC0 if IS_X86 else 1 << 24


def _emit_mode_swap(builder: ir.IRBuilder, mode: ir.Value) -> ir.Value:
    if IS_ARM:
        old = builder.asm(ir.FunctionType(_INT64, []), "mrs $0, fpcr", "=r", [], side_effect=True)
        builder.asm(ir.FunctionType(ir.VoidType(), [_INT64]), "msr fpcr, $0", "r", [mode], side_effect=True)
        return old
    old, new = cgutils.alloca_once(builder, _INT32), cgutils.alloca_once_value(builder, builder.trunc(mode, _INT32))
    signature = ir.FunctionType(ir.VoidType(), [old.type, new.type])
    builder.asm(signature, "stmxcsr ($0); ldmxcsr ($1)", "r,r,~{memory}", [old, new], side_effect=True)
    return builder.zext(builder.load(old), _INT64)


@intrinsic
def _swap_float_mode(_: Any, mode: Any) -> tuple:
    """Returns the old one. A mode belongs to a thread, so left as it is, bits would depend on who takes a task."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return _emit_mode_swap(builder, values[0]) if IS_X86 or IS_ARM else values[0]

    return types.int64(types.int64), lower


def _work(thread: int, _end: int, team_address: int) -> int:
    team = record_at(team_address, _TEAM)
    callers_mode = _swap_float_mode(_FLOAT_MODE)
    scratch = team.scratch + thread * SCRATCH_BYTES
    _call(record_at(team.launch, _HEADER).kernel, (team.launch + HEADER_BYTES, team.counter, scratch))
    _swap_float_mode(callers_mode)
    return 0


def _run_launches(first: int, size: int, threads: int, scratch: int, parallel_for: int, work: int) -> None:
    team_address, counter = stack_space(), stack_space()
    team = record_at(team_address, _TEAM)
    team.launch, team.counter, team.scratch = first, counter, scratch
    while team.launch < first + size:
        header = record_at(team.launch, _HEADER)
        count = min(threads, header.most_threads, _call(header.kernel, (team.launch + HEADER_BYTES, 0, 0)))
        store(counter, 0)
        if count > 1:
            _call(parallel_for, (0, count, 1, work, team_address))
        elif count == 1:
            _call(work, (0, 1, team_address))
        team.launch += header.size


@functools.cache
def _runner() -> tuple[Any, int, int]:
    """`_run_launches`, which runs without the GIL, and the two functions that it calls."""
    name = {"Windows": "torch_cpu.dll", "Darwin": "libtorch_cpu.dylib"}.get(platform.system(), "libtorch_cpu.so")
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name))
    parallel_for = ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value  # of torch's stable C interface
    work = compile_for_c("work", _work, types.int64(*[types.int64] * 3))
    run = compile_for_c("run", _run_launches, types.void(*[types.int64] * 6))
    assert parallel_for
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * 5)(run.address), parallel_for, work.address


class _Scratch(threading.local):
    """The scratch memory of one Python thread's launches."""

    threads = 0

    def grow(self, threads: int) -> None:
        memory = np.empty(threads * SCRATCH_BYTES + VECTOR_BYTES, np.uint8)
        self.memory, self.address, self.threads = memory, (memory.ctypes.data + VECTOR_BYTES) & -VECTOR_BYTES, threads


_scratch = _Scratch()


def run(launches: bytes) -> None:
    threads = torch.get_num_threads()
    if threads > _scratch.threads:
        _scratch.grow(threads)
    run_launches, parallel_for, work = _runner()
    run_launches(launches, len(launches), threads, _scratch.address, parallel_for, work)
