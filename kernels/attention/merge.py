"""Joins softmax states: the partial states of split rows, and the two results that `merge_states` takes."""

import triton
import triton.language as tl

from .addressing import MERGE_SIZE, Buffers, Rows, load_state, row_starts, state_pointers
from .arithmetic import Options, fold
from .records import Merge
from .triton import empty_state, store_output


@triton.jit(do_not_specialize=["tokens"])
def merge_partials(
    buffers: Buffers,
    opts: Options,
    merges: tl.tensor,
    tokens: tl.int32,
    SHAPE: tl.constexpr,
    HEADS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The list of merges starts with its length. Any number of programs on axis 0 covers it."""
    heads, dims = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, SHAPE.width)
    everywhere = tl.full([HEADS], True, tl.int1)
    for index in range(tl.program_id(0), tl.load(merges), tl.num_programs(0)):
        record = merges + 1 + index * MERGE_SIZE
        merge = Merge(tl.load(record), tl.load(record + 1), tl.load(record + 2))
        total = empty_state(HEADS, SHAPE.width)
        for partial in tl.range(merge.first_partial, merge.first_partial + merge.partials, num_stages=STAGES):
            where = state_pointers(buffers.partials, tl.cast(partial, tl.int32), heads, dims, everywhere, SHAPE)
            total = fold(total, load_state(where))
        store_output(buffers, opts, total, merge.token, heads, everywhere & (merge.token < tokens), SHAPE)


@triton.jit
def _load_result(
    out: Rows, lse: Rows, rows: tl.tensor, live: tl.tensor, dims: tl.tuple, HEADS: tl.constexpr
) -> tl.tuple:
    columns, inside = dims
    logs = tl.load(row_starts(lse, rows // HEADS, rows % HEADS), live, float("-inf"))
    logs = tl.where(logs == float("inf"), float("-inf"), logs)
    # An empty state's output may be anything.
    values = tl.load(
        row_starts(out, rows // HEADS, rows % HEADS)[:, None] + columns, inside & (logs != float("-inf"))[:, None], 0.0
    )
    return values.to(tl.float32), logs


# A log-sum-exp is often the transpose of [heads, tokens], so its strides change with the batch.
@triton.jit(do_not_specialize=["a_token_stride", "a_head_stride", "b_token_stride", "b_head_stride", "count"])
def merge_results(
    out_a: Rows,
    out_b: Rows,
    lse_a: tl.tensor,
    lse_b: tl.tensor,
    a_token_stride: tl.int64,
    a_head_stride: tl.int64,
    b_token_stride: tl.int64,
    b_head_stride: tl.int64,
    out: tl.tensor,
    lse: tl.tensor,
    count: tl.int64,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    live, dims = rows < count, (columns, columns < DIM)
    a, logs_a = _load_result(out_a, Rows(lse_a, a_token_stride, a_head_stride), rows, live, dims, HEADS)
    b, logs_b = _load_result(out_b, Rows(lse_b, b_token_stride, b_head_stride), rows, live, dims, HEADS)
    larger = tl.maximum(logs_a, logs_b)
    empty = larger == float("-inf")
    larger = tl.where(empty, 0.0, larger)
    weight_a, weight_b = tl.exp(logs_a - larger), tl.exp(logs_b - larger)
    total = weight_a + weight_b
    merged = (a * weight_a[:, None] + b * weight_b[:, None]) / tl.where(empty, 1.0, total)[:, None]
    tl.store(out + rows[:, None] * DIM + columns, merged.to(out.dtype.element_ty), live[:, None] & (columns < DIM))
    tl.store(lse + rows, larger + tl.log(total), live)
