"""The checksum's sums on a GPU."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from . import checksum_rule

WORDS = tl.constexpr(checksum_rule.CHECKSUM_WORDS)
AT_ONCE = tl.constexpr(4096)  # two 16-byte loads for each thread of 16 warps
weigh_word = triton.jit(checksum_rule.weigh_word)


@triton.jit
def _sum_block(words: tl.tensor, sums: tl.tensor, count: tl.tensor) -> None:
    first = tl.program_id(0).to(tl.int64) * WORDS
    size, total = tl.minimum(count - first, WORDS).to(tl.int32), tl.zeros([AT_ONCE], tl.int64)
    for start in range(0, size, AT_ONCE):
        places = start + tl.arange(0, AT_ONCE)
        total += weigh_word(tl.load(words + first + places, places < size, 0).to(tl.int64), places.to(tl.int64))
    tl.store(sums + tl.program_id(0), tl.sum(total, 0))


def sum_blocks(tensors: Sequence[Tensor], sums: Sequence[Tensor]) -> None:
    for words, out in zip(tensors, sums):
        _sum_block[(len(out),)](words, out, len(words), num_warps=16, enable_fp_fusion=False)
