import random

import pytest
import torch

from prefixattn.kernels.checksum_rule import CHECKSUM_WORDS
from prefixattn.ops.checksum import checksum


def draw(device):
    shapes = (2 * CHECKSUM_WORDS + 6,), (7,), (5, 12)
    return [torch.randn(shape).bfloat16().to(device) for shape in shapes]


def test_every_back_end_gives_the_same_number(device, backend):
    tensors = draw(device)
    assert checksum(tensors, backend) == checksum([each.cpu() for each in tensors], "torch")


@pytest.mark.parametrize("seed", range(30))
def test_a_flipped_bit_a_swap_and_two_flipped_signs_each_move_it(seed):
    rng, tensors = random.Random(seed), draw("cpu")
    bits, seen = rng.choice(tensors).view(-1).view(torch.int16), {checksum(tensors)}
    first, second = rng.sample(range(len(bits)), 2)
    bits[first] ^= 1 << rng.randrange(15)
    seen.add(checksum(tensors))
    bits[[first, second]] = bits[[second, first]]
    seen.add(checksum(tensors))
    bits[[first, second]] ^= -(1 << 15)
    assert len(seen | {checksum(tensors)}) == 4
