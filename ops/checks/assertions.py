"""Checks of values that the host cannot see, or may not wait for."""

import torch
from torch import Tensor

MOST_BYTES = 254  # CUDA's operator raises on a longer text, even where the condition holds


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail a device-side assertion unless the one element of `condition` is true. It does not wait."""
    # Inductor pastes the text between the double quotes of a C++ string.
    text = message.encode("ascii", "replace").decode().replace('"', "'").replace("\\", "/").replace("\n", " ")
    torch._assert_async(condition, text[:MOST_BYTES])
