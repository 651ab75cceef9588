"""Hands the times of each case to pytest-benchmark, whose own loop could neither shuffle nor read a device's clock."""

from dataclasses import asdict
from typing import Any

import pytest

from prefixattn.bench.harness.records import Case
from prefixattn.bench.harness.session import Session

_elapsed = [0.0]


@pytest.mark.benchmark(timer=lambda: _elapsed[0])
def test_speed(benchmark: Any, bench_session: Session, case: Case, implementation: str) -> None:
    result = bench_session.measure(case)
    row = result.row(implementation)
    assert row and not row.is_our_fault, row and row.note
    if not row.micros:
        pytest.skip(f"{row.status}: {row.note}")
    samples = list(row.samples or [row.micros])  # a resumed case has only its median

    def play_round() -> None:
        _elapsed[0] += samples.pop() / 1e6

    benchmark.group, benchmark.params = f"{result.id}: {result.shape}", None
    benchmark.extra_info |= {name: value for name, value in asdict(row).items() if name != "samples"}
    benchmark.pedantic(play_round, rounds=len(samples))
