"""Joins the two results that `merge_states` takes."""

import math
from typing import NamedTuple

from torch import Tensor

from .primitives.dtypes import DTYPES, read, size_of, write
from .primitives.functions import LOG2_E, exp2, log
from .primitives.memory import Record, load_float, store
from .primitives.vectors import LANES, first_lane, fma, inline, maximum, splat, where
from .rowwise import TASK_ELEMENTS
from .runtime.kernel import ALL_THREADS, Kernel, byte_strides
from .runtime.recording import submit


class MergeResults(NamedTuple):
    tokens: int
    heads: int
    dim: int
    dtype: int
    out: int
    lse: int
    a: int
    a_token_stride: int
    a_head_stride: int
    a_lse: int
    a_lse_token_stride: int
    a_lse_head_stride: int
    b: int
    b_token_stride: int
    b_head_stride: int
    b_lse: int
    b_lse_token_stride: int
    b_lse_head_stride: int


@inline
def _count_tokens(args: Record) -> int:
    return args.tokens


@inline
def _merge_token(args: Record, token: int, scratch: int) -> None:
    dim, dtype = args.dim, args.dtype
    for head in range(args.heads):
        a = args.a + token * args.a_token_stride + head * args.a_head_stride
        b = args.b + token * args.b_token_stride + head * args.b_head_stride
        a_lse = splat(load_float(args.a_lse + token * args.a_lse_token_stride + head * args.a_lse_head_stride))
        b_lse = splat(load_float(args.b_lse + token * args.b_lse_token_stride + head * args.b_lse_head_stride))
        a_lse, b_lse = where(a_lse == math.inf, -math.inf, a_lse), where(b_lse == math.inf, -math.inf, b_lse)
        larger = maximum(a_lse, b_lse)
        larger = where(larger == -math.inf, 0.0, larger)
        a_weight, b_weight = exp2((a_lse - larger) * LOG2_E), exp2((b_lse - larger) * LOG2_E)
        total, row = a_weight + b_weight, token * args.heads + head
        store(args.lse + 4 * row, first_lane(larger + log(total)))
        divisor = where(total == 0.0, 1.0, total)
        for start in range(0, dim, LANES):
            # An empty state's output may be anything.
            a_values = where(a_lse == -math.inf, 0.0, read(a, start, dim, dtype))
            b_values = where(b_lse == -math.inf, 0.0, read(b, start, dim, dtype))
            merged = fma(a_values, a_weight, b_values * b_weight) / divisor
            write(args.out + row * dim * size_of(dtype), start, dim, dtype, merged)


_MERGE = Kernel(_count_tokens, _merge_token, MergeResults)


def merge_results(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor) -> None:
    inputs = out_a, lse_a, out_b, lse_b
    launch = _MERGE.launch(
        ALL_THREADS if out.numel() > TASK_ELEMENTS else 1,
        *(*out.shape, DTYPES[out.dtype], out.data_ptr(), lse.data_ptr()),
        *(field for tensor in inputs for field in (tensor.data_ptr(), *byte_strides(tensor, 2))),
    )
    submit(launch, *inputs, out, lse)
