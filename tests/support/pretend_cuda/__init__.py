"""A machine with two pretend NVIDIA GPUs. From the project's root, put it and a capability before any command:

    python tests/support/pretend_cuda 90 pytest tests/ops
    python tests/support/pretend_cuda 86 prefixattn verify --device cuda:1

It holds for every Python process that the command starts. It needs g++.

A "cuda" tensor is a plain tensor in the host's memory, which torch's dispatcher takes for a GPU's. So parameters,
autograd and torch's composite operators take the paths that they take on a card. An operator then runs its CPU
kernel, and a Triton kernel runs under the interpreter. For whole models, `quick.py` takes the kernels' place.

It is as unkind as a card may be. New memory holds NaN, and so does a copy to the host until the host has waited.
These raise:

- tensors of two devices in one operator, and what else `rules.py` lists for torch's CUDA operators;
- a launch with a host tensor, or while another device is current;
- in a capture: a wait, a copy from pageable memory, and work on another device;
- a replay that uses freed memory, and pinned memory that changes before its copy is known to have ended;
- more memory than the card has.

`torch.cuda.set_sync_debug_mode` reports waits, as on a card. `launches` counts kernels by name. For tests,
`cards.py` has what counts waits and captures a graph, and the markers `gpu` and `pretend` say what a test needs.

Not modelled: a card's bits and speed, streams that run side by side, the reuse of a graph's memory, and Inductor's
own GPU code. A failed device-side assertion raises at once, and leaves the device usable.
"""

import os
import sys
from collections import Counter

DEVICES = 2
launches: Counter[str] = Counter()


def capability():
    """90 for an H100. 0 where this process has no pretend GPUs."""
    return int(os.environ.get("PRETEND_CUDA", 0)) if os.environ.get("CUDA_VISIBLE_DEVICES") != "" else 0


def install():
    """Once torch is imported, and before Triton is."""
    from pretend_cuda import api, operators

    api.install()
    operators.install()
    if sys.modules.get("triton", True):  # a test may have hidden it
        from pretend_cuda import kernels

        kernels.install()
