"""The checksum's sums on a CPU."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .. import checksum_rule
from ..checksum_rule import CHECKSUM_WORDS
from .primitives.memory import Record, int32s_at, store
from .primitives.vectors import cdiv, inline, jit
from .runtime.kernel import ALL_THREADS, Kernel
from .runtime.threads import run

_weigh_word = inline(checksum_rule.weigh_word)


class Summing(NamedTuple):
    words: int
    word_count: int
    sums: int


@inline
def _count_blocks(args: Record) -> int:
    return cdiv(args.word_count, CHECKSUM_WORDS)


@jit
def _sum_block(args: Record, block: int, _: int) -> None:
    first, total = block * CHECKSUM_WORDS, 0
    words = int32s_at(args.words + 4 * first)
    for place in range(min(args.word_count - first, CHECKSUM_WORDS)):
        total += _weigh_word(np.int64(words[place]), place)
    store(args.sums + 8 * block, total)


_SUM = Kernel(_count_blocks, _sum_block, Summing)


def sum_blocks(tensors: Sequence[Tensor], sums: Sequence[Tensor]) -> None:
    each = (Summing(words.data_ptr(), len(words), out.data_ptr()) for words, out in zip(tensors, sums))
    run(b"".join(_SUM.launch(ALL_THREADS, *summing) for summing in each))
