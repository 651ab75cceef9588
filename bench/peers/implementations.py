"""Who takes part in an attention case, and what each can do."""

import functools
import importlib
from collections.abc import Callable, Set
from functools import partial
from typing import Any, NamedTuple

import torch

from prefixattn.ops import backends

from ..batches import Inputs
from ..harness.records import AbsentError, Kind, UnableError, explain
from ..harness.timer import Outputs, Run
from . import attention as peers

OTHER_DIMS = "head dims other than 64, 128 and 256"


def as_outputs(result: Any) -> Outputs:
    return result if isinstance(result, tuple) else (result,)


def ours(inputs: Inputs, backend: str, planned: bool = True) -> Run:
    # With no plan, a server still knows its longest request.
    hints = {"max_seqlen_q": max(inputs.fresh), "max_seqlen_k": max(inputs.keys)}
    extra = {"out": torch.empty_like(inputs.q), **({"plan": inputs.plan()} if planned else hints)}
    return lambda: as_outputs(inputs.attend(backend, **extra))


@functools.cache
def _why_absent(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # a broken install can raise anything
        return explain(error)
    return None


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

    def prepare(self, inputs: Inputs) -> Run:
        if reason := _why_absent(self.module):
            raise AbsentError(reason)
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
_SDPA = _BASICS | {"alibi_slopes", "float32", OTHER_DIMS}
_flash = partial(Implementation, "paged", module="vllm.vllm_flash_attn", hopper_only=True)
_flashinfer = partial(Implementation, "paged", module="flashinfer", hopper_only=True)

ON_GPU = {
    "hopper": Implementation("ours", partial(ours, backend="hopper")),
    "hopper_no_plan": Implementation("ours", partial(ours, backend="hopper", planned=False)),
    "triton": Implementation("ours", partial(ours, backend="triton")),
    "triton_no_plan": Implementation("ours", partial(ours, backend="triton", planned=False)),
    "fa3": _flash(peers.fa3, takes=_FA3),
    "fa3_1split": _flash(partial(peers.fa3, splits=1), takes=_FA3),
    "fa3_cascade": _flash(peers.fa3_cascade, takes={OTHER_DIMS}, alone="fa3"),
    "flashinfer_fa3": _flashinfer(partial(peers.flashinfer_paged, backend="fa3"), takes=_FLASHINFER),
    "flashinfer_fa2": _flashinfer(
        partial(peers.flashinfer_paged, backend="fa2"), takes=_FLASHINFER | {"FP8"}, hopper_only=False
    ),
    "flashinfer_cascade": _flashinfer(peers.flashinfer_cascade, takes=set(), alone="flashinfer_fa3"),
    "vllm_triton": Implementation(
        "paged", peers.vllm_triton, "vllm.v1.attention.ops.triton_unified_attention", _VLLM_TRITON
    ),
    "cudnn_dense": Implementation("dense", peers.cudnn_dense, takes=set()),
}
ON_CPU = {
    "torch": Implementation("ours", partial(ours, backend="torch", planned=False)),
    "sdpa": Implementation("dense", peers.sdpa, takes=_SDPA),
    "sdpa_float64": Implementation("dense", partial(peers.sdpa, dtype=torch.float64), takes=_SDPA),
}
IMPLEMENTATIONS = ON_GPU | ON_CPU
