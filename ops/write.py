"""`write_kv` and `rope_and_write_kv`: put fresh keys and values into the cache."""

import functools
from typing import Any

import torch
from torch import Tensor

from . import backends, layers
from .checks.caches import Scale, check_caches, check_scale, check_scale_values, split_scale
from .checks.overlap import Apart, check_no_self_overlap
from .checks.tensors import FLOATS, check_last_axis, check_tensor, describe, refuse_gradients
from .dispatch.library import define_op, new_cache, remember
from .dispatch.writers import BOTH, Write, make_writer

_SCHEMA = (
    "{}(Tensor k, Tensor v, {} k_cache, {} v_cache, Tensor? k_scales, Tensor? v_scales, Tensor slot_mapping, "
    "Tensor? q, Tensor? cos_sin, Tensor(c!)? q_out, float? k_scale, float? v_scale, str backend) -> ()"
)
_TENSORS = Write._fields.index("k_scale")
_ROWS, _CACHES = ([Write._fields.index(name) for name in names] for names in (("k", "v", "q"), ("k_cache", "v_cache")))


def _check(call: Write) -> None:
    k, device = call.k, call.k.device
    check_tensor("k", k, ["tokens", "kv_heads", "dim"], FLOATS)
    check_caches(call.k_cache, call.v_cache, "k", k)
    for name, (rows, cache, scales, scale) in zip("kv", call.sides):
        check_tensor(name, rows, [len(k), *call.k_cache.shape[2:]], [k.dtype], device)
        check_last_axis(name, rows)
        check_no_self_overlap(f"{name}_cache", cache)
        check_scale(f"{name}_scale", scale, scales, cache)
    check_tensor("slot_mapping", call.slot_mapping, [len(k)], [torch.int32, torch.int64], device)
    if call.q is not None:
        shapes: dict[str, Any] = {"q": [len(k), "q_heads", k.shape[2]], "cos_sin": [len(k), k.shape[2]]}
        for name, shape in {**shapes, "q_out": call.q.shape}.items():
            check_tensor(name, getattr(call, name), shape, [torch.float32 if name == "cos_sin" else k.dtype], device)
            check_last_axis(name, getattr(call, name))


def _check_values(call: Write) -> None:
    slots = call.k_cache.shape[0] * call.k_cache.shape[1]
    for slot in map(int, call.slot_mapping.aminmax()):
        if not -1 <= slot < slots:
            raise ValueError(f"slot_mapping holds {slot}; a slot is -1 or one of the {slots} in k_cache")
    check_scale_values("k_scale", call.k_scales)
    check_scale_values("v_scale", call.v_scales)


class _Prepared:
    """What follows from a call's sizes, strides and settings."""

    def __init__(self, call: Write, writes: tuple[bool, bool]) -> None:
        _check(call)
        backend = backends.resolve(call.backend, call.k.device)
        self.host_sees = backends.host_sees(call.k.device, backend) and len(call.k) > 0
        self.writer = make_writer(call, backend, writes)
        self.caches = Apart("k_cache", call.k_cache, "v_cache", call.v_cache)
        args: tuple = call
        self.rows_and_caches = [
            (rows, cache, Apart("rows", args[rows], "cache", args[cache]))
            for rows in _ROWS
            for cache in _CACHES
            if args[rows] is not None
        ]


def _run(writes: tuple[bool, bool], *args: Any) -> None:
    call, key = Write(*args), (*map(describe, args[:_TENSORS]), *args[_TENSORS:], writes)
    prepared = _prepared.get(key) or remember(_prepared, key, _Prepared(call, writes))
    prepared.caches.check(call.k_cache, call.v_cache)
    for rows, cache, apart in prepared.rows_and_caches:
        if apart.overlap(args[rows], args[cache]):  # a kernel could overwrite a row before it has read it
            return _run(writes, *args[:rows], args[rows].clone(), *args[rows + 1 :])
    if prepared.host_sees:
        _check_values(call)
    prepared.writer(call)


def _define(name: str, writes: tuple[bool, bool]) -> Any:
    types = [f"Tensor({alias}!)" if is_written else "Tensor" for alias, is_written in zip("ab", writes)]
    return define_op(_SCHEMA.format(name, *types))(functools.partial(_run, writes))


_prepared = new_cache()
_write_both = _define("write_kv", BOTH)
_write_keys = _define("write_keys", (True, False))
_write_values = _define("write_values", (False, True))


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
    args = k, v, k_cache, v_cache, k_heads, v_heads, slot_mapping, None, None, None, k_value, v_value, backend
    if torch.compiler.is_compiling():
        # If one op wrote two views of one buffer, Inductor would copy one of them in every call.
        _write_keys(*args)
        _write_values(*args)
    else:
        _write_both(*args)


def rope_and_write_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
    backend: str = "auto",
) -> Tensor:
    """Turn q and k by `layers.rope`, `write_kv` the turned k and v, and return the turned q.

    It gives the bytes of those ops. On a GPU it is one kernel.
    """
    if torch.compiler.is_compiling():
        q, k = layers.rope(q, cos_sin, backend=backend), layers.rope(k, cos_sin, backend=backend)
        write_kv(k, v, k_cache, v_cache, slot_mapping, k_scale=k_scale, v_scale=v_scale, backend=backend)
        return q
    refuse_gradients(q=q, k=k, v=v, cos_sin=cos_sin, k_cache=k_cache, v_cache=v_cache, k_scale=k_scale, v_scale=v_scale)
    (k_value, k_heads), (v_value, v_heads) = split_scale(k_scale), split_scale(v_scale)
    out = torch.empty_like(q, memory_format=torch.contiguous_format)
    _write_both(k, v, k_cache, v_cache, k_heads, v_heads, slot_mapping, q, cos_sin, out, k_value, v_value, backend)
    return out
