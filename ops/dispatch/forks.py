"""Lets a forked child use torch's threads, which the "cpu" back end runs on.

A child inherits GNU OpenMP's record of its parent's threads, but not the threads, and would wait for them for ever.
So they are ended before a fork. Each process starts its own again when it next needs them.
"""

import ctypes
import os
import sys

import torch

_SOFT_PAUSE = 1


def _end_threads() -> None:
    libraries = ctypes.CDLL(torch._C.__file__)  # and all that it is linked to
    if hasattr(libraries, "omp_pause_resource"):
        libraries.omp_pause_resource(_SOFT_PAUSE, libraries.omp_get_initial_device())


def make_forks_safe() -> None:
    if sys.platform == "linux":  # the OpenMP of other systems sees to this itself
        os.register_at_fork(before=_end_threads)
