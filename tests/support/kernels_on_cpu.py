"""Run Triton and Hopper Gluon kernels on the CPU. Import this before anything imports triton.

It turns on Triton's interpreter and mends it where it would mislead a bitwise test: numpy's float32
matmul rounds a row differently at different row positions, bfloat16 is multiplied as raw bits, and fma
rounds twice.

It also stands in for Gluon, which has no interpreter. Warp partitions take turns, and everything
asynchronous is as unkind as the hardware may be: shared memory starts as NaN, a TMA load spoils its
destination at once and delivers at the wait, and a wgmma reads its operands until it is waited for.
Deadlocks, early releases and missing proxy fences raise. Layouts, registers and speed are not
modelled: compile_report.py covers the first two. Only the calls below exist; add what you need.
"""

import functools
import math
import os
import random
import sys
import threading
from types import ModuleType, SimpleNamespace

if "triton" in sys.modules:
    raise ImportError("import kernels_on_cpu before triton")
os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton
import triton.experimental
import triton.language as tl
from triton.runtime import interpreter

_NARROW = {tl.bfloat16: (torch.bfloat16, np.uint16), tl.float8e4nv: (torch.float8_e4m3fn, np.uint8)}


def _widen(data, dtype):
    if dtype in _NARROW:
        return torch.from_numpy(np.array(data)).view(_NARROW[dtype][0]).float().numpy()
    return data


def _cast(_, source, to):
    data, to = _widen(source.data, source.dtype.scalar), to.scalar
    if to not in _NARROW:
        return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(to)), to)
    narrow = torch.from_numpy(data.astype(np.float32)).to(_NARROW[to][0])
    return interpreter.TensorHandle(narrow.view(torch.uint8).numpy().view(_NARROW[to][1]), to)


def _dot(_, a, b, acc, *__):
    """It rounds after every 32 products, the narrowest strip. So, as on a tensor core, a dot may be cut into strips."""
    a, b = (_widen(x.data, x.dtype.scalar).astype(np.float64) for x in (a, b))
    total = acc.data
    for i in range(0, a.shape[1], 32):
        total = (a[:, i : i + 32] @ b[i : i + 32] + total).astype(acc.data.dtype)
    return interpreter.TensorHandle(total, acc.dtype.scalar)


def _fma(_, x, y, z):
    return interpreter.TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


_patch_lang, _builder = interpreter._patch_lang, interpreter.InterpreterBuilder
_builder.cast_impl, _builder.create_dot, _builder.create_fma = _cast, _dot, _fma
_builder.create_fp_to_fp = lambda self, source, to, rounding: _cast(self, source, to)
_builder.get_bf16 = lambda self, x: _cast(self, interpreter.TensorHandle(np.float32([x]), tl.float32), tl.bfloat16)


_convert_argument, _binary_op = interpreter._implicit_cvt, _builder.binary_op


def _argument(value):
    """A float reaches a real kernel as float32."""
    if isinstance(value, float):
        return tl.tensor(interpreter.TensorHandle(np.float32([value]), tl.float32), tl.float32)
    return _convert_argument(value)


def _binary(self, lhs, rhs, op):
    """A comparison's result would keep its operands' type, and lose its own when it is broadcast."""
    result = _binary_op(self, lhs, rhs, op)
    if result.data.dtype == np.bool_:
        result.dtype = tl.int1
    return result


def _reduced(self, result, dtype):
    """numpy widens a sum of integers, and Triton 3.6 then refuses one that a GPU would wrap."""
    return _to_tensor(self, np.asarray(result).astype(interpreter._get_np_dtype(dtype))[()], dtype)


_to_tensor = interpreter.ReduceOps.to_tensor
interpreter._implicit_cvt, _builder.binary_op, interpreter.ReduceOps.to_tensor = _argument, _binary, _reduced


@functools.cache
def _patches():
    """What the interpreter replaces in the language, for the time of a launch."""
    scope = _patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))  # Triton 3.6 with numpy 2.4
    patches = {(owner, name): getattr(owner, name) for owner, name, _ in scope._changes}
    scope.restore()
    return patches


def _patch_for_a_launch(_):
    scope = interpreter._LangPatchScope()
    for (owner, name), patch in _patches().items():
        scope.set_attr(owner, name, patch)
    return scope


# Most of the interpreter's time would go to finding those patches in each function, and to checks for overflow that it
# drops outside Triton's debug mode.
interpreter._patch_lang = _patch_for_a_launch
interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)


def _int(x):
    return int(x.handle.data.item()) if isinstance(x, tl.tensor) else int(getattr(x, "value", x))


def _tensor(data, dtype):
    return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


class Layout:
    def __init__(self, *args, **kwargs):
        self.strip_bytes = 0


class SwizzledTile(Layout):
    def __init__(self, swizzle_byte_width, *args, **kwargs):
        self.strip_bytes = swizzle_byte_width


class Shared:
    """A view of shared memory: the bytes, and where each element of the view lies in them."""

    def __init__(self, memory, dtype, places, layout):
        self.memory, self.dtype, self.places, self.layout = memory, dtype, places, layout
        self.values, self.shape = memory.view(interpreter._get_np_dtype(dtype)), list(places.shape)

    @staticmethod
    def over(memory, dtype, shape, layout, first_byte=0):
        shape, size = [_int(n) for n in shape], dtype.primitive_bitwidth // 8
        places = np.arange(math.prod(shape)) + first_byte // size
        if strip := layout.strip_bytes // size:
            places = places.reshape(*shape[:-2], shape[-1] // strip, shape[-2], strip).swapaxes(-3, -2)
        return Shared(memory, dtype, places.reshape(shape), layout)

    def _view(self, places):
        return Shared(self.memory, self.dtype, places, self.layout)

    def index(self, index):
        if not 0 <= _int(index) < self.shape[0]:
            raise IndexError(f"shared memory index {_int(index)} outside {self.shape}")
        return self._view(self.places[_int(index)])

    def slice(self, start, length, dim=0):
        return self._view(self.places.take(range(_int(start), _int(start) + _int(length)), _int(dim)))

    def permute(self, order):
        return self._view(self.places.transpose(order))

    def reinterpret(self, dtype, shape, layout):
        return Shared.over(self.memory, dtype, shape, layout, self.places.min() * self.values.itemsize)

    def load(self, layout=None):
        return _tensor(self.values[self.places], self.dtype)

    def store(self, value):
        if value.dtype != self.dtype:
            raise TypeError(f"storing {value.dtype} into {self.dtype}")
        self.values[self.places] = value.handle.data
        _partition.unfenced.add(id(self.memory))


def allocate_shared_memory(dtype, shape, layout):
    size = math.prod(map(_int, shape)) * dtype.primitive_bitwidth // 8
    return Shared.over(np.full(size, 0xFF, np.uint8), dtype, shape, layout)


class _Partition(threading.local):
    def __init__(self):
        self.in_flight, self.unfenced, self.pause = [], set(), None


_partition, _barriers, _order = _Partition(), {}, random.Random(0)


def _pause(until=lambda: True):
    if _partition.pause:
        _partition.pause(until)
    elif not until():
        raise RuntimeError("deadlock: a wait that nothing can satisfy")


def warp_specialize(functions_and_args, worker_num_warps, worker_num_regs):
    paused, waiting, errors, results = threading.Semaphore(0), {}, [], {}

    def run(index, function, args):
        turn = threading.Semaphore(0)

        def pause(until):
            waiting[index] = until, turn
            paused.release()
            turn.acquire()

        _partition.pause = pause
        try:
            _pause()
            results[index] = function(*args)
        except Exception as error:
            errors.append(error)
        paused.release()

    for index, (function, args) in enumerate(functions_and_args):
        threading.Thread(target=run, args=(index, function, args), daemon=True).start()
        paused.acquire()
    while waiting and not errors:
        ready = [index for index, (until, _) in waiting.items() if until()]
        if not ready:
            raise RuntimeError(f"deadlock: partitions {sorted(waiting)} wait for ever")
        # Mostly the last partition, where producers sit, so that a released buffer is spoiled at once.
        waiting.pop(max(ready) if _order.random() < 0.7 else _order.choice(ready))[1].release()
        paused.acquire()
    if errors:
        raise errors[0]
    return results[0]


class Barrier:
    def __init__(self, count):
        self.count, self.pending, self.bytes, self.phase, self.copies = count, count, 0, 0, []

    def update(self, arrivals=0, expected=0):
        self.pending, self.bytes = self.pending - arrivals, self.bytes + expected
        if self.pending < 0:
            raise RuntimeError("more arrivals than the barrier counts")
        if self.pending == self.bytes == 0:
            self.pending, self.phase = self.count, self.phase ^ 1

    def passed(self, phase):
        while self.copies and self.phase == phase:
            target, data = self.copies.pop()
            target.values[target.places] = data
            self.update(expected=-data.nbytes)
        return self.phase != phase


def _address(bar):
    return id(bar.memory), int(bar.places.item())


def _init(bar, count):
    _barriers[_address(bar)] = Barrier(_int(count))


def _arrive(bar, *, count=1, pred=True):
    if _int(pred):
        _barriers[_address(bar)].update(arrivals=_int(count))
        _pause()


def _expect(bar, size, pred=True):
    if _int(pred):
        _barriers[_address(bar)].update(arrivals=1, expected=_int(size))


def _wait(bar, phase, pred=True, deps=()):
    if _int(pred):
        barrier, phase = _barriers[_address(bar)], _int(phase)
        _pause(lambda: barrier.passed(phase))


class TensorDescriptor:
    def __init__(self, base, shape, strides, block_shape, layout):
        if base.data_ptr() % 16 or strides[-1] != 1 or any(s * base.element_size() % 16 for s in strides[:-1]):
            raise ValueError("TMA needs a 16-byte aligned base and strides, and a contiguous last dimension")
        self.bits = base.as_strided(shape, strides).view(
            {1: torch.uint8, 2: torch.int16, 4: torch.int32}[base.element_size()]
        )
        self.block_shape, self.layout = block_shape, layout
        self.block_type = SimpleNamespace(shape=block_shape)

    @staticmethod
    def from_tensor(tensor, block_shape, layout):
        return TensorDescriptor(tensor, tensor.shape, tensor.stride(), block_shape, layout)


def _tma_load(desc, coord, bar, target, pred=True):
    if not _int(pred):
        return
    source = desc.bits.numpy()
    at = np.ix_(*(_int(start) + np.arange(size) for start, size in zip(coord, desc.block_shape)))
    inside = math.prod((i >= 0) & (i < n) for i, n in zip(at, source.shape))
    box = np.where(inside, source[tuple(i.clip(0, n - 1) for i, n in zip(at, source.shape))], 0).astype(source.dtype)
    target.values.view(source.dtype)[target.places] = ~source.dtype.type(0)
    _barriers[_address(bar)].copies.append((target, box.view(target.values.dtype).reshape(target.shape)))


def warpgroup_mma(a, b, acc, *, use_acc=True, is_async=False):
    if any(isinstance(x, Shared) and id(x.memory) in _partition.unfenced for x in (a, b)):
        raise RuntimeError("wgmma reads shared memory that was stored without fence_async_shared")

    def read():
        return [(x.load() if isinstance(x, Shared) else x).handle for x in (a, b)]

    operands, start = read(), getattr(acc, "result", acc).handle
    if not _int(use_acc):
        start = interpreter.TensorHandle(np.zeros_like(start.data), start.dtype)
    pending = SimpleNamespace(
        result=_tensor(_dot(None, *operands, start).data, start.dtype), read=read, operands=operands
    )
    if not is_async:
        return pending.result
    _partition.in_flight.append(pending)
    return pending


def warpgroup_mma_wait(num_outstanding=0, deps=None):
    _pause()
    while len(_partition.in_flight) > _int(num_outstanding):
        done = _partition.in_flight.pop(0)
        if any(now.data.tobytes() != then.data.tobytes() for now, then in zip(done.read(), done.operands)):
            raise RuntimeError("shared memory changed under a wgmma in flight")
    if any(dep is pending for dep in deps for pending in _partition.in_flight):
        raise RuntimeError("the result of a wgmma still in flight is used")
    results = tuple(getattr(dep, "result", dep) for dep in deps)
    return results[0] if len(results) == 1 else results


def _pair(low, high, dtype):
    halves = np.stack([x.to(dtype).handle.data for x in (low, high)], -1)
    return _tensor(halves.view(np.int32)[..., 0], tl.int32)


def inline_asm_elementwise(asm, constraints, args, dtype, is_pure, pack):
    """PTX cannot run here, so its first line says what it computes."""
    meanings = {
        "// means: x * y": lambda x, y: x * y,
        "// means: two bfloat16": lambda low, high: _pair(low, high, tl.bfloat16),
        "// means: two float16": lambda low, high: _pair(low, high, tl.float16),
    }
    return meanings[getattr(asm, "value", asm).splitlines()[0]](*args)


def _module(name, **members):
    module = sys.modules[f"triton.experimental.gluon{name}"] = ModuleType(f"triton.experimental.gluon{name}")
    vars(module).update(members, __path__=[])
    return module


def _from_triton(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Layout if name.endswith("Layout") else getattr(tl, name)


tl.block_type.layout = None
triton.runtime.jit.type_canonicalisation_dict["gl.constexpr"] = "constexpr"
triton.runtime.jit.mangle_type(0)  # looks up real Gluon types on its first call
_module(".nvidia")
_module(".nvidia.hopper", TensorDescriptor=TensorDescriptor)
_module(".language.nvidia")
_module(
    ".language.nvidia.hopper",
    fence_async_shared=lambda: _partition.unfenced.clear(),
    mbarrier=SimpleNamespace(MBarrierLayout=Layout, init=_init, arrive=_arrive, expect=_expect, wait=_wait),
    tma=SimpleNamespace(async_load=_tma_load),
    warpgroup_mma=warpgroup_mma,
    warpgroup_mma_wait=warpgroup_mma_wait,
)
_language = _module(
    ".language",
    __getattr__=_from_triton,
    NVMMASharedLayout=SwizzledTile,
    shared_memory_descriptor=Shared,
    allocate_shared_memory=allocate_shared_memory,
    warp_specialize=warp_specialize,
    inline_asm_elementwise=inline_asm_elementwise,
    arange=lambda start, end, layout=None: tl.arange(_int(start), _int(end)),
    full=lambda shape, value, dtype, layout=None: tl.full(shape, value, dtype),
    zeros=lambda shape, dtype, layout=None: tl.full(shape, 0, dtype),
    convert_layout=lambda value, layout, assert_trivial=False: value,
)
triton.experimental.gluon = _module("", jit=triton.jit, language=_language, constexpr_function=lambda f: f)
