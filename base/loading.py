"""Keeps a fork from cutting through an import or a compilation, whose locks the child would wait on for ever."""

import os
import threading

loading = threading.RLock()  # hold it while loading the CPU's kernels

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=loading.acquire, after_in_parent=loading.release, after_in_child=loading.release)
