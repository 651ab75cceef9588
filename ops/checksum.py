"""`checksum`: tells whether tensors have changed, in one read of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from prefixattn.counts import cdiv
from prefixattn.kernels.checksum_rule import CHECKSUM_WORDS, weigh_word

from .backends import resolve


def checksum(tensors: Sequence[Tensor], backend: str = "auto") -> int:
    """Of contiguous tensors on one device, for which it waits. Every back end gives the same number.

    A change of one element always moves it. A change of several leaves it with a chance near 1e-10.
    """
    device = tensors[0].device
    if device.type == "meta":
        return 0
    words = [_as_words(tensor) for tensor in tensors]
    counts = [cdiv(len(each), CHECKSUM_WORDS) for each in words]
    sums = torch.empty(sum(counts), dtype=torch.int64, device=device)
    backend = resolve(backend, device)
    if backend == "cpu":
        from prefixattn.kernels.cpu.checksum import sum_blocks
    elif backend == "triton":
        from prefixattn.kernels.checksum import sum_blocks
    else:
        sum_blocks = _sum_blocks
    with torch.cuda.device_of(sums):
        sum_blocks(words, sums.split(counts))
    return hash(tuple(sums.tolist()))


def _as_words(tensor: Tensor) -> Tensor:
    flat = tensor.view(-1)
    return flat.view(torch.int32) if flat.nbytes % 4 == 0 else flat.view(torch.int16).int()


def _sum_blocks(tensors: Sequence[Tensor], sums: Sequence[Tensor]) -> None:
    places = torch.arange(CHECKSUM_WORDS, device=tensors[0].device)
    for words, out in zip(tensors, sums):
        for number, block in enumerate(words.split(CHECKSUM_WORDS)):
            out[number] = weigh_word(block.long(), places[: len(block)]).sum()
