"""`paged_attention`: checks a call, picks its back end and runs it."""

import ctypes
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import backends
from .checks.batch import Batch, check_pages, check_pool, read_batch
from .checks.caches import Scale, check_scale_values, split_scale
from .checks.overlap import Apart
from .checks.tensors import describe, memory_span, refuse_gradients
from .dispatch import torch_attention
from .dispatch.call import SCHEMA, SETTINGS, TENSORS, VALUES, Call, check_call
from .dispatch.library import define_op, new_cache, remember
from .planning.buffers import schedule_once
from .planning.geometry import Schedule, make_geometry
from .planning.plan import Plan, Sizes


def _choose_backend(call: Call) -> str:
    q, k_cache = call.q, call.k_cache
    if (backend := backends.resolve(call.backend, q.device)) != "triton":
        return backend
    if call.backend == "triton":
        return "triton"
    reason = backends.why_not_hopper(q.device, k_cache.dtype, q.shape[2], call.page)
    if call.page and call.first_slot is not None:  # a TMA box would straddle pages
        reason = reason or "it takes first_slot only with a dense cache"
    for name in "q", "out", "k_cache", "v_cache":
        tensor = getattr(call, name)[: 1 if call.packed and name.endswith("cache") else None]
        strides = [stride for size, stride in zip(tensor.shape[:-1], tensor.stride()) if size > 1]
        if tensor.data_ptr() % 16 or any(stride % 8 or not stride for stride in strides):
            reason = reason or f"it needs the address and strides of {name} to be nonzero multiples of 16 bytes"
    if reason and call.backend == "hopper":
        raise backends.UnsupportedError("hopper", reason)
    return "triton" if reason else "hopper"


def _check_values(plan: Plan, call: Call, on_host: Batch | None) -> None:
    table = call.block_table if call.first_slot is None else None
    plan.check_values(call.cu_seqlens_q, call.seqused_k, table, on_host)


class _Prepared:
    """What follows from a call's sizes, strides and settings, worked out once for all the layers that repeat them."""

    def __init__(self, call: Call) -> None:
        check_call(call)
        (tokens, q_heads, dim), (pool, _, kv_heads, _) = call.q.shape, call.k_cache.shape
        self.device, self.sizes = call.q.device, Sizes(tokens, len(call.seqused_k), call.slots, pool)
        self.geometry = make_geometry(
            (q_heads, kv_heads), dim, call.q.dtype, call.page, call.causal, call.window, self.device
        )
        self.out_and_q, self.out_and_k, self.out_and_v = (
            Apart("out", call.out, name, getattr(call, name)) for name in ("q", "k_cache", "v_cache")
        )
        self.may_be_in_place = call.out.stride() == call.q.stride()
        backend = _choose_backend(call)
        self.host_sees = backends.host_sees(self.device, backend)
        self.idle = not all(self.sizes)
        self.on_threads = backend == "cpu" and not self.idle
        self.launches = None
        if self.on_threads:
            self.value_spans = [
                (name, memory_span(each)) for name in VALUES if (each := getattr(call, name)) is not None
            ]
        elif backend in ("hopper", "triton") and not self.idle:
            from .dispatch.kernel_args import on_device
            from .dispatch.launches import Launches

            self.launches = on_device(self.device, Launches(call, backend, self.geometry).run)

    def run(self, call: Call) -> None:
        if not (self.may_be_in_place and call.out.data_ptr() == call.q.data_ptr()):
            self.out_and_q.check(call.out, call.q)
        self.out_and_k.check(call.out, call.k_cache)
        self.out_and_v.check(call.out, call.v_cache)
        if self.on_threads:
            self._cpu_launches(call)(call)
            return
        plan = None if call.plan is None else Plan.of(call.plan)
        schedule = self._planned_schedule(call, plan)
        batch = self._read_batch(call) if self.host_sees else None
        if plan:
            _check_values(plan, call, batch)
        if self.launches:
            self.launches(call, schedule)
        elif batch and not self.idle:
            torch_attention.attend(call, batch)
        else:
            torch_attention.fill_empty(call)

    def _planned_schedule(self, call: Call, plan: Plan | None) -> Schedule | None:
        """Checks that the plan suits the call. None if the call must be planned on its own."""
        if plan is None:
            return None
        shifted = call.first_slot is not None
        schedule = plan.schedule_for(self.geometry, self.device, self.sizes, shifted)
        # Equal pages hold the same positions only if nothing shifts them.
        return None if shifted and plan.shares else schedule

    def _cpu_launches(self, call: Call) -> Callable[[Call], None]:
        """A model's layers bring the same values, so those are checked and planned once, and then only compared."""
        plan = None if call.plan is None else Plan.of(call.plan)
        values = [ctypes.string_at(getattr(call, name).data_ptr(), size) for name, size in self.value_spans]
        key = self, plan and plan.version, values
        recent = _recent_batches[plan is not None]
        for recent_key, launches in tuple(recent):  # a copy, since other threads may add to it
            if recent_key == key:
                return launches

        from .dispatch.cpu_attention import CpuLaunches

        schedule = self._planned_schedule(call, plan)
        batch = self._read_batch(call)
        if plan:
            _check_values(plan, call, batch)
        geometry = plan.geometry if plan and schedule else self.geometry
        schedule = schedule or schedule_once(batch.padded(self.sizes.tokens), geometry, share=call.first_slot is None)
        launches = CpuLaunches(call, geometry, schedule)
        recent.appendleft((key, launches))
        return launches

    def _read_batch(self, call: Call) -> Batch:
        batch = read_batch(call.cu_seqlens_q, call.seqused_k, call.block_table, call.causal)
        if batch.starts[-1] > self.sizes.tokens:
            raise ValueError(f"cu_seqlens_q ends at {batch.starts[-1]}, and q has {self.sizes.tokens} tokens")
        first_slot = None if call.first_slot is None else call.first_slot.cpu().numpy()
        check_pool(check_pages(batch, call.k_cache.shape[1], self.geometry.window, first_slot), self.sizes.pages)
        check_scale_values("k_scale", call.k_scales)
        check_scale_values("v_scale", call.v_scales)
        return batch


_prepared: dict[tuple, _Prepared] = new_cache()
# With a plan and without. A few are kept, since a model's layers may differ in their windows.
_recent_batches: dict[bool, deque[tuple[tuple, Callable[[Call], None]]]] = {
    planned: deque(maxlen=4) for planned in (True, False)
}


def forget_own_plans() -> None:
    """Make the next call with no plan on the "cpu" back end check and plan its batch afresh."""
    _recent_batches[False].clear()


# Inductor's CUDA graphs would take no notice of a new plan, which comes as a host tensor.
@define_op(SCHEMA, torch.Tag.cudagraph_unsafe)
def _paged_attention(*args: Any) -> None:
    call, key = Call(*args), (*map(describe, args[TENSORS]), *args[SETTINGS])
    (_prepared.get(key) or remember(_prepared, key, _Prepared(call))).run(call)


def _batch_tensors(starts: Tensor | None, keys: Tensor | None, table: Tensor | None, plan: Plan | None) -> tuple:
    if starts is not None and keys is not None:
        return starts, keys, table
    if plan is None or starts is not None or keys is not None or table is not None:
        raise ValueError("pass cu_seqlens_q, seqused_k and block_table, or leave out all three and pass a plan")
    return plan.cu_seqlens_q, plan.seqused_k, plan.block_table


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    *,
    plan: Plan | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    softmax_scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    first_slot: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    backend: str = "auto",
) -> Any:
    """Attention of each request's fresh tokens over its keys. A row's bits depend on no hit length, batch or plan.

    q, out: [tokens, q_heads, dim], packed. Rows past `cu_seqlens_q[-1]` are padding, and give 0.
    k_cache, v_cache: [pages, page_size, kv_heads, dim], with the fresh tokens already written.
    cu_seqlens_q: int32 [requests + 1]. seqused_k: int32 [requests], cached plus fresh.
    block_table: int32 [requests, max_pages], or None for a dense cache of one page per request.
    With a `plan`, those three may be left out.
    max_seqlen_q, max_seqlen_k: upper bounds that speed up a call with no plan.
    window: keys visible to a token, its own included.
    sinks, alibi_slopes: float32 [q_heads].
    k_scale, v_scale: of FP8 caches; floats, or float32 [] or [kv_heads].
    first_slot: int32 [requests], the slot of position 0 among a request's slots.

    Returns `out`, or with `return_lse` also the natural log-sum-exp, float32 [tokens, q_heads].
    """
    refuse_gradients(q=q, k_cache=k_cache, v_cache=v_cache, out=out)
    refuse_gradients(sinks=sinks, alibi_slopes=alibi_slopes, k_scale=k_scale, v_scale=v_scale)
    if out is None:
        out = torch.empty_like(q, memory_format=torch.contiguous_format)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
    (k_value, k_heads), (v_value, v_heads) = split_scale(k_scale), split_scale(v_scale)
    _paged_attention(
        *(q, k_cache, v_cache, out, lse, sinks, alibi_slopes, k_heads, v_heads),
        *(*_batch_tensors(cu_seqlens_q, seqused_k, block_table, plan), first_slot),
        *(k_value, v_value, softmax_scale, softcap, causal, window, backend),
        *(None if plan is None else plan.handle, max_seqlen_q, max_seqlen_k),
    )
    return (out, lse) if return_lse else out
