"""The cosines and sines of RoPE's angles."""

import math

import numpy as np
import torch
from torch import Tensor

from .backends import resolve
from .dispatch.library import register

# The series of cos(x) and of sin(x) / x in powers of x², highest first. Up to x = π they are good to 2e-12.
_SERIES = np.array([[[(-1) ** n / math.factorial(2 * n + odd)] for odd in (0, 1)] for n in reversed(range(12))])


def cos_sin(positions: Tensor, frequencies: Tensor, magnitude: float = 1.0, backend: str = "auto") -> Tensor:
    """float32 `[tokens, 2 * len(frequencies)]`, as `rope` takes it.

    The frequencies are float64: in float32 a late position is off by 0.01 radians.
    """
    return (_as_op if torch.compiler.is_compiling() else _compute)(positions, frequencies, magnitude, backend)


def _compute(positions: Tensor, frequencies: Tensor, magnitude: float, backend: str) -> Tensor:
    angles = positions[:, None] * frequencies
    if resolve(backend, angles.device) != "cpu":
        return (torch.cat([angles.cos(), angles.sin()], 1) * magnitude).float()
    # The last bits of torch's own functions depend on the CPU. Those of single products and sums do not.
    turns = angles.numpy()[:, None] / math.tau
    x = (turns - np.rint(turns)) * math.tau
    square, total = x * x, _SERIES[0]
    for coefficients in _SERIES[1:]:
        total = total * square + coefficients
    total[:, 1:] *= x
    return torch.from_numpy(total * magnitude).flatten(1).float()


# A compiler would compute it in its own way, with other last bits.
_as_op = register(
    "cos_sin(Tensor positions, Tensor frequencies, float magnitude, str backend) -> Tensor",
    _compute,
    lambda op, positions, frequencies, *_: positions.new_empty(
        positions.shape[0], 2 * frequencies.shape[0], dtype=torch.float32
    ),
)
