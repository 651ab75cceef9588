"""The arguments of all of FlashAttention's releases and forks, under one name each."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from prefixattn.ops import Plan
from prefixattn.ops.backends import host_sees
from prefixattn.ops.checks.assertions import assert_on_device
from prefixattn.ops.checks.batch import INT32
from prefixattn.ops.checks.tensors import FLOATS, FP8, check_tensor

CACHE_DTYPES = (*FLOATS, FP8)
_SYNONYMS = {"k_cache": "keys", "v_cache": "values", "page_table": "block_table", "s_aux": "sinks"}
# These change only speed, or matter only beside an argument that is refused.
_IGNORED = {
    *("deterministic", "fa_version", "ver", "num_splits", "pack_gqa", "sm_margin", "scheduler_metadata"),
    *("return_attn_probs", "rotary_interleaved", "rotary_seqlens", "rel_bias_prep_cache", "rel_bias_presheared"),
}
# The one value that each of these may have, besides None.
_REFUSED: dict[str, object] = {
    **dict.fromkeys(["qv", "q_v", "rotary_cos", "rotary_sin", "seqused_q", "output_scale", "cp_tot_seqused_k"]),
    **dict.fromkeys(["mask_mod", "score_mod", "aux_tensors", "aux_tensor_leading_dims", "block_sparse_tensors"]),
    **dict.fromkeys(["dynamic_causal", "gather_kv_indices", "gather_kv_valid_length", "sfq", "sfk", "sfv", "rel_bias"]),
    **dict.fromkeys(["dropout_p", "attention_chunk", "only_qv", "cp_rank"], 0),
    "cp_world_size": 1,
}


@dataclass
class Arguments:
    q: Any = None
    k: Any = None
    v: Any = None
    keys: Any = None  # the caches of `flash_attn_with_kvcache`
    values: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k: Tensor | None = None
    cu_seqlens_k_new: Tensor | None = None
    seqused_k: Tensor | None = None
    cache_seqlens: int | Tensor | None = None
    cache_batch_idx: Tensor | None = None
    cache_leftpad: Tensor | None = None
    block_table: Tensor | None = None
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    softmax_scale: float | None = None
    causal: bool = False
    window_size: Any = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    out: Tensor | None = None
    return_softmax_lse: bool = False
    plan: Plan | None = None

    def widened(self, rows: Tensor) -> Tensor:
        """FP8 as the type of the output, which is exact."""
        if not isinstance(rows, Tensor) or rows.dtype != FP8:
            return rows
        return rows.to(self.q.dtype if self.q.dtype != FP8 else torch.bfloat16 if self.out is None else self.out.dtype)

    def descales(self, cache: Tensor) -> dict[str, Any]:
        """Only FP8 tensors are descaled, whatever the caller passes for others."""
        if cache.dtype != FP8:
            return {}
        return {"k_scale": _per_head("k_descale", self.k_descale), "v_scale": _per_head("v_descale", self.v_descale)}

    def options(self, cache: Tensor) -> dict[str, Any]:
        """For `paged_attention`."""
        scales = self.descales(cache)
        if self.q.dtype == FP8 and self.q_descale is not None:
            if not scales:
                raise ValueError(f"FP8 queries with q_descale need FP8 keys, got {cache.dtype}")
            q_scale = _per_head("q_descale", self.q_descale)
            scales["k_scale"] = q_scale if scales["k_scale"] is None else q_scale * scales["k_scale"]
        return {
            **scales,
            **self._mask(),
            "softmax_scale": self.softmax_scale,
            "softcap": self.softcap or None,
            "sinks": None if self.sinks is None else self.sinks.float(),
            "alibi_slopes": _per_head("alibi_slopes", self.alibi_slopes),
        }

    def _mask(self) -> dict[str, Any]:
        """`window_size` counts the keys on either side of a token's own. None or a negative side has no limit."""
        sides = (None, None) if self.window_size is None else self.window_size
        left, right = (-1 if side is None else int(side) for side in sides)
        causal = bool(self.causal) or right == 0
        if not causal and max(left, right) >= 0:
            raise NotImplementedError(f"window_size={left, right} shows later keys: it needs causal=True or (left, 0)")
        return {"causal": causal, "window": left + 1 if left >= 0 else None}


_FIELDS = {field.name for field in fields(Arguments)}


def gather(given: dict[str, Any], **implied: Any) -> Arguments:
    """`given` is the `locals()` of a public call. `implied` is what its arguments mean beside their names."""
    given = dict(given)
    given |= given.pop("others")
    taken = {name: value for name, value in implied.items() if value}
    for name, value in given.items():
        if (known := _SYNONYMS.get(name, name)) in _FIELDS:
            if taken.get(known) is None:
                taken[known] = value
        elif name in _REFUSED:
            if value is not None and (_REFUSED[name] is None or value != _REFUSED[name]):
                raise NotImplementedError(f"prefixattn cannot honour {name}: leave it at its default")
        elif name not in _IGNORED:
            raise TypeError(f"no FlashAttention that prefixattn knows has an argument {name!r}")
    return Arguments(**taken)


def require(condition: Tensor, error: Exception) -> None:
    """Where the host cannot see the condition, this is a device-side assertion."""
    if torch.compiler.is_compiling() or not host_sees(condition.device):
        assert_on_device(condition, str(error))
    elif not condition:
        raise error


def _per_head(name: str, values: Any) -> Any:
    """FlashAttention takes a row for each request, and we take one for all."""
    if values is None or values.ndim != 2:
        return values
    if len(values) > 1 and values.stride(0):
        require((values == values[0]).all(), NotImplementedError(f"{name} cannot differ between requests"))
    return values[0] if len(values) else None


def check_range(name: str, values: Tensor, low: Tensor | int, high: Tensor | int, meaning: str) -> None:
    if host_sees(values.device) and ((values < low) | (values > high)).any():
        raise ValueError(f"{name} must {meaning}, got {values}")


def check_starts(name: str, starts: Tensor, rows: Tensor, requests: int | None = None) -> None:
    check_tensor(name, starts, ["requests + 1" if requests is None else requests + 1], INT32, rows.device)
    check_range(name, starts[:1], 0, 0, "start at 0")
    check_range(name, starts[1:], starts[:-1], len(rows), f"never decrease, and end within the {len(rows)} tokens")
