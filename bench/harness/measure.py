"""Checks each implementation on one problem, and times those that are right."""

import math
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from .records import CaseResult, Row
from .timer import Outputs, Run, Timer


class Problem(Protocol):
    dtype: torch.dtype
    samples: list[tuple[slice, Outputs]]  # rows of the outputs, and their values in float64

    def prepare(self, name: str) -> Run: ...

    def pack(self, name: str, outputs: Outputs) -> Outputs:
        """A run's outputs, laid out like the samples."""

    def keeps_bits(self, name: str, out: Tensor) -> bool:
        """Whether rows of `out` come out the same from calls of other sizes."""


def measure_problem(result: CaseResult, timer: Timer, problem: Problem) -> None:
    """`result.facts` has the problem's flops and bytes."""
    flops, moved, floor = result.facts["flops"], result.facts["bytes"], None
    if peaks := timer.peaks(problem.dtype):
        floor = max(flops / peaks.tflops / 1e6, moved / peaks.gbps / 1e3)
        result.facts |= {"floor_micros": floor, "peaks": peaks._asdict()}

    runs, replays, seconds = {}, {}, 0.0
    for row in result.pending():
        with timer.attempt(row):
            runs[row.name], outputs, row.workspace_bytes = timer.first_run(partial(problem.prepare, row.name))
            outputs = problem.pack(row.name, outputs)
            _check_values(row, outputs, problem)
        if row.status == "pending":
            _check_bits(row, outputs[0], problem, timer)
        if row.status == "pending":
            # Not an attempt: a failed capture spoils the stream and the generators, so it has to end the process.
            replays[row.name], outputs, once = timer.capture(runs[row.name])
            seconds += once
            _check_values(row, problem.pack(row.name, outputs), problem)

    if timed := result.pending():
        times = timer.time_rounds({row.name: replays[row.name] for row in timed}, timer.count_rounds(seconds))
        for row in timed:
            micros = row.record(times[row.name])
            row.tflops, row.gbps, row.floor_share = flops / micros / 1e6, moved / micros / 1e3, floor and floor / micros


def _check_values(row: Row, outputs: Outputs, problem: Problem) -> None:
    # Rounding the weights and the output costs a third of an epsilon. In float32 the long sums cost more than that.
    tolerance = max(2 * torch.finfo(problem.dtype).eps, 256 * torch.finfo(torch.float32).eps)
    error = max(
        ((output[rows] - exact).norm() / exact.norm()).item()
        for rows, expected in problem.samples
        for output, exact in zip(outputs, expected, strict=True)
    )
    if not all(output.isfinite().all() for output in outputs) or not math.isfinite(error):
        row.drop("wrong", "its output is not finite")
        return
    row.error = error
    if error > tolerance:
        row.drop("wrong", f"its error is {error:.1e}, and {tolerance:.1e} is allowed")


def _check_bits(row: Row, out: Tensor, problem: Problem, timer: Timer) -> None:
    """A peer that cannot make the other calls is still timed."""
    with timer.attempt(row if row.kind == "ours" else replace(row)):
        row.hit_equals_miss = problem.keeps_bits(row.name, out)
    by_chance = row.name == "torch" and out.dtype == torch.float32  # float64 noise can survive that rounding
    if row.kind == "ours" and row.hit_equals_miss is False and not by_chance:
        row.drop("wrong", "its hit differs from its miss")
