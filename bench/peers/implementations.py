"""Who takes part in an attention case, and what each can do."""

import functools
import importlib
from collections.abc import Callable, Set
from functools import partial
from typing import Any, NamedTuple

import torch

from prefixattn.counts import cdiv
from prefixattn.ops import Plan, backends, paged_attention
from prefixattn.ops.attention import forget_own_plans

from ..batches import Inputs
from ..harness.records import AbsentError, Kind, UnableError, explain
from ..harness.timer import Outputs, Run
from . import cascade, paged, sdpa

OTHER_DIMS = "head dims other than 64, 128 and 256"
MAX_MODEL_LEN = 131_072
SERVER_TOKENS, SERVER_REQUESTS = 8192, 256  # of one step


def as_outputs(result: Any) -> Outputs:
    return result if isinstance(result, tuple) else (result,)


def _plan_as_a_server(inputs: Inputs) -> Plan:
    """On the device, in a plan that has room for the largest step."""
    tokens, requests = len(inputs.q), len(inputs.keys)
    plan = inputs.plan("device", max_tokens=max(tokens, SERVER_TOKENS), max_requests=max(requests, SERVER_REQUESTS))
    plan.update(*inputs.args[3:], padded_to=tokens)
    return plan


def ours(inputs: Inputs, backend: str, planner: str | None = "host") -> Run:
    # With no plan, a server still knows its longest request.
    hints = {"max_seqlen_q": max(inputs.fresh), "max_seqlen_k": max(inputs.keys)}
    plan = _plan_as_a_server(inputs) if planner == "device" else planner and inputs.plan(planner)
    extra: dict[str, Any] = {"out": torch.empty_like(inputs.q), **({"plan": plan} if plan else hints)}
    args = inputs.args[:3] if planner else inputs.args  # a plan has its own copy of the batch
    options = {**inputs.options, **extra, "backend": backend}
    return lambda: as_outputs(paged_attention(*args, **options))


def ours_with_vllms_hints(inputs: Inputs) -> Run:
    """With no plan, as in a graph of vLLM's: the table and `max_seqlen_k` are those of the model's longest request."""
    longest, table = max(MAX_MODEL_LEN, *inputs.keys), inputs.block_table
    if table is not None:
        table = torch.nn.functional.pad(table, (0, cdiv(longest, inputs.k_cache.shape[1]) - table.shape[1]))
    hints = {"max_seqlen_q": max(inputs.fresh), "max_seqlen_k": longest}
    options = {**inputs.options, **hints, "out": torch.empty_like(inputs.q), "backend": "hopper"}
    args: Any = (*inputs.args[:5], table)
    return lambda: as_outputs(paged_attention(*args, **options))


def ours_planning_each_call(inputs: Inputs) -> Run:
    """As in a step's first layer. In the others, a call with no plan on the CPU takes the plan that this one made."""
    run = ours(inputs, "cpu", planner=None)

    def plan_and_run() -> Outputs:
        forget_own_plans()
        return run()

    return plan_and_run


@functools.cache
def _why_absent(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # a broken install can raise anything
        return explain(error)
    return None


def require(*modules: str) -> None:
    for module in modules:
        if reason := _why_absent(module):
            raise AbsentError(reason)


def _features(inputs: Inputs) -> set[str]:
    dtype = inputs.k_cache.dtype
    found = {"FP8": dtype.itemsize == 1, "float32": dtype == torch.float32}
    found[OTHER_DIMS] = inputs.q.shape[2] not in (64, 128, 256)
    return {*inputs.options, *(name for name, present in found.items() if present)}


class Implementation(NamedTuple):
    kind: Kind
    make_run: Callable[[Inputs], Run]
    module: str = "torch"
    takes: Set[str] | None = None  # options and formats; None for all
    hopper_only: bool = False
    alone: str | None = None  # for a cascade, who serves a request that shares nothing
    pack: Callable[[Inputs, Outputs], Outputs] = lambda inputs, outputs: outputs  # untimed, into the layout of ours

    def prepare(self, inputs: Inputs) -> Run:
        require(self.module)
        if self.hopper_only and backends.capability(inputs.q.device) != 90:
            raise UnableError("needs an sm_90 GPU")
        features = _features(inputs)
        if "FP8" in features and not backends.has_fp8(inputs.q.device):
            raise UnableError("needs a GPU with FP8")
        if self.takes is not None and (lacking := features - self.takes):
            raise UnableError(f"cannot do {', '.join(sorted(lacking))}")
        return self.make_run(inputs)


_BASICS = {"causal", "softmax_scale", "window"}
_FA3 = _BASICS | {"softcap", "sinks", "return_lse", OTHER_DIMS}  # its FP8 would round the queries too
_FLASHINFER = _BASICS | {"softcap", "return_lse"}
_VLLM_TRITON = _BASICS | {"softcap", "sinks", "alibi_slopes", "FP8", OTHER_DIMS}  # its float32 is TF32
_SDPA = _BASICS | {"alibi_slopes", "float32", "FP8", OTHER_DIMS}
_flash = partial(Implementation, "paged", module="vllm.vllm_flash_attn", hopper_only=True)
_flashinfer = partial(Implementation, "paged", module="flashinfer", hopper_only=True)

ON_GPU = {
    "hopper_device_plan": Implementation("ours", partial(ours, backend="hopper", planner="device")),
    "hopper": Implementation("ours", partial(ours, backend="hopper")),
    "hopper_no_plan": Implementation("ours", partial(ours, backend="hopper", planner=None)),
    "hopper_vllm_hints": Implementation("ours", ours_with_vllms_hints),
    "triton_device_plan": Implementation("ours", partial(ours, backend="triton", planner="device")),
    "triton": Implementation("ours", partial(ours, backend="triton")),
    "triton_no_plan": Implementation("ours", partial(ours, backend="triton", planner=None)),
    "fa3": _flash(paged.fa3, takes=_FA3),
    "fa3_1split": _flash(partial(paged.fa3, splits=1), takes=_FA3),
    "fa3_cascade": _flash(paged.fa3_cascade, takes={OTHER_DIMS}, alone="fa3", pack=cascade.restore_order),
    "flashinfer_fa3": _flashinfer(partial(paged.flashinfer_paged, backend="fa3"), takes=_FLASHINFER),
    "flashinfer_fa2": _flashinfer(
        partial(paged.flashinfer_paged, backend="fa2"), takes=_FLASHINFER | {"FP8"}, hopper_only=False
    ),
    "flashinfer_cascade": _flashinfer(
        paged.flashinfer_cascade, takes=set(), alone="flashinfer_fa3", pack=cascade.restore_order
    ),
    "vllm_triton": Implementation(
        "paged", paged.vllm_triton, "vllm.v1.attention.ops.triton_unified_attention", _VLLM_TRITON
    ),
    "cudnn_dense": Implementation("dense", sdpa.cudnn_dense, takes=set(), pack=sdpa.pack_outputs),
}
_sdpa = partial(Implementation, "dense", takes=_SDPA, pack=sdpa.pack_outputs)
ON_CPU = {
    "cpu": Implementation("ours", partial(ours, backend="cpu")),
    "cpu_no_plan": Implementation("ours", ours_planning_each_call),
    "torch": Implementation("ours", partial(ours, backend="torch", planner=None)),
    "sdpa": _sdpa(sdpa.sdpa),
    "sdpa_float32": _sdpa(partial(sdpa.sdpa, dtype=torch.float32)),
}
IMPLEMENTATIONS = ON_GPU | ON_CPU
