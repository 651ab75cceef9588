"""The kernels of the "cpu" back end, in Numba. Importing any module here imports Numba.

Every sum has a fixed order and every function is our own polynomial, so bits depend on neither the threads nor the
instruction set. Never use `fastmath`, or the C library for anything inexact.
"""
