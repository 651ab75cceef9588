"""`write_kv`: puts fresh keys and values into the cache."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prefixattn.counts import cdiv
from prefixattn.kernels.attention.records import power_of_two

from . import backends
from .checks.caches import Scale, check_caches, check_scale, check_scale_values, scale_per_head, split_scale
from .checks.overlap import Apart, check_no_self_overlap
from .checks.tensors import FLOATS, FP8, check_last_axis, check_tensor, describe, refuse_gradients
from .dispatch.library import define_op, remember


class _Side(NamedTuple):
    """K or V."""

    rows: Tensor
    cache: Tensor
    scales: Tensor | None
    scale: float | None


_Writer = Callable[[_Side, _Side, Tensor], None]
_writers: dict[tuple, tuple[_Writer, Apart]] = {}


def _write_with_torch(k: _Side, v: _Side, slot_mapping: Tensor) -> None:
    written, page_size = slot_mapping >= 0, k.cache.shape[1]
    slots = slot_mapping[written]
    is_sound = (k.rows.isfinite() & v.rows.isfinite()).all(2, keepdim=True)
    for (rows, cache, scales, scale), if_unsound in (k, math.nan), (v, 0):
        rows = torch.where(is_sound, rows, if_unsound)
        if cache.dtype == FP8:
            limit = torch.finfo(FP8).max
            rows = (rows.float() / scale_per_head(scale, scales, cache)[:, None]).clamp_(-limit, limit).to(FP8)
            rows, cache = rows.view(torch.uint8), cache.view(torch.uint8)
        cache[slots // page_size, slots % page_size] = rows if len(slots) == len(rows) else rows[written]


def _cpu_writer(k: _Side, v: _Side, slot_mapping: Tensor) -> _Writer:
    from prefixattn.kernels.cpu.runtime.recording import submit
    from prefixattn.kernels.cpu.write import Writer

    writer = Writer(k, v, slot_mapping)

    def write(k: _Side, v: _Side, slot_mapping: Tensor) -> None:
        submit(writer.launch(k, v, slot_mapping), k, v, slot_mapping)

    return write


def _triton_writer(k: _Side, v: _Side) -> _Writer:
    from prefixattn.kernels.attention.addressing import Cache, Rows
    from prefixattn.kernels.launch import Launcher
    from prefixattn.kernels.write import write

    from .dispatch import kernel_args

    (tokens, heads, dim), (pool, page_size, _, _) = k.rows.shape, k.cache.shape
    width = power_of_two(dim)
    block = min(power_of_two(heads), 1024 // width)  # 16 bytes to a thread
    launcher, device = Launcher(write, heads, block, dim, width), k.rows.device
    strides = [(side.rows.stride()[:2], kernel_args.byte_strides(side.cache)) for side in (k, v)]

    def launch(stream: int, sides: tuple[_Side, _Side], slot_mapping: Tensor) -> None:
        arguments: list[object] = []
        for (rows, cache, scales, scale), (row_strides, cache_strides) in zip(sides, strides):
            arguments += Rows(rows, *row_strides), Cache(cache, *cache_strides)
            arguments += kernel_args.scale(scale, scales, cache.dtype)
        launcher(tokens, cdiv(heads, block), stream, *arguments, slot_mapping, slot_mapping.stride(0), page_size, pool)

    return lambda k, v, slot_mapping: kernel_args.on_device(device, launch, (k, v), slot_mapping)


def _prepare(k: _Side, v: _Side, slot_mapping: Tensor, backend: str) -> _Writer:
    device = k.rows.device
    check_tensor("k", k.rows, ["tokens", "kv_heads", "dim"], FLOATS)
    check_caches(k.cache, v.cache, "k", k.rows)
    for name, side in ("k", k), ("v", v):
        check_tensor(name, side.rows, [len(k.rows), *k.cache.shape[2:]], [k.rows.dtype], device)
        check_last_axis(name, side.rows)
        check_no_self_overlap(f"{name}_cache", side.cache)
        check_scale(f"{name}_scale", side.scale, side.scales, side.cache)
    check_tensor("slot_mapping", slot_mapping, [len(k.rows)], [torch.int32, torch.int64], device)
    backend = backends.resolve(backend, device)
    if backend == "torch" or not k.cache.numel():
        return _write_with_torch
    return _cpu_writer(k, v, slot_mapping) if backend == "cpu" else _triton_writer(k, v)


def _check_values(k: _Side, v: _Side, slot_mapping: Tensor) -> None:
    slots = k.cache.shape[0] * k.cache.shape[1]
    for slot in map(int, slot_mapping.aminmax()):
        if not -1 <= slot < slots:
            raise ValueError(f"slot_mapping holds {slot}; a slot is -1 or one of the {slots} in k_cache")
    check_scale_values("k_scale", k.scales)
    check_scale_values("v_scale", v.scales)


@define_op(
    "write_kv(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k_scales, Tensor? v_scales, "
    "Tensor slot_mapping, float? k_scale, float? v_scale, str backend) -> ()"
)
def _write_kv(*args: Any) -> None:
    k_rows, v_rows, k_cache, v_cache, k_scales, v_scales, slot_mapping, k_scale, v_scale, backend = args
    k, v = _Side(k_rows, k_cache, k_scales, k_scale), _Side(v_rows, v_cache, v_scales, v_scale)
    key = *map(describe, args[:-3]), k_scale, v_scale, backend
    writer, caches = _writers.get(key) or remember(
        _writers, key, (_prepare(k, v, slot_mapping, backend), Apart("k_cache", k_cache, "v_cache", v_cache))
    )
    caches.check(k_cache, v_cache)
    if (slot_mapping.is_cpu or writer is _write_with_torch) and len(slot_mapping):
        _check_values(k, v, slot_mapping)
    writer(k, v, slot_mapping)


def write_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
    backend: str = "auto",
) -> None:
    """Write k and v, [tokens, kv_heads, dim], into caches of [pages, page_size, kv_heads, dim].

    slot_mapping: int32 or int64 [tokens], `page * page_size + offset`; -1 writes nothing.
    k_scale, v_scale: an FP8 cache stores value / scale, saturated. Floats, or float32 [] or [kv_heads].

    A head whose key or value is not finite is stored as a key of NaN and a value of 0. Rows that see it then give NaN,
    and those that do not keep their bits, where 0 times an infinite value would have spoiled them.
    """
    refuse_gradients(k=k, v=v, k_cache=k_cache, v_cache=v_cache, k_scale=k_scale, v_scale=v_scale)
    (k_value, k_heads), (v_value, v_heads) = split_scale(k_scale), split_scale(v_scale)
    _write_kv(k, v, k_cache, v_cache, k_heads, v_heads, slot_mapping, k_value, v_value, backend)
