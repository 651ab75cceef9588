"""What a case is, and what it records. Nothing here imports torch."""

import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

# In the order that they run, so that a run which is cut short has the figures that matter most.
SUITES = {
    "shape": "The shape from the command line",
    "workloads": "The workloads",
    "engines": "SmolLM2-135M in our engine and in others",
    "host": "Work on the host",
    "matmul": "Our matmul on a Llama's weights",
    "first_token": "Time to first token against hit rate",
    "training": "Forward and backward over packed sequences",
    "hits": "Mid-size hits",
    "tiny": "Tiny calls",
    "pages": "The workloads on pages of 128",
    "steps": "Steps of a coding agent",
    "heads": "Other models' heads",
    "options": "One case for each option",
}

Kind = Literal["ours", "paged", "dense"]  # a peer reads the pages in place, or is handed contiguous keys
Status = Literal["pending", "ok", "wrong", "failed", "absent", "unsupported", "skipped"]


@dataclass
class Row:
    """One implementation in one case. Only a row that is "ok" has a time."""

    name: str
    kind: Kind = "ours"
    status: Status = "pending"
    note: str = ""
    micros: float | None = None
    spread: float | None = None  # the interquartile range, as a share of the median
    speed_up: float | None = None  # of ours: the best peer's time over it
    tflops: float | None = None
    gbps: float | None = None
    floor_share: float | None = None
    error: float | None = None
    workspace_bytes: int | None = None
    hit_equals_miss: bool | None = None
    samples: Sequence[float] = ()

    @property
    def label(self) -> str:
        """For tables and charts."""
        return f"prefixattn ({self.name})" if self.kind == "ours" and self.name != "prefixattn" else self.name

    @property
    def is_our_fault(self) -> bool:
        return self.kind == "ours" and self.status in ("wrong", "failed")

    def drop(self, status: Status, reason: object) -> None:
        """Results are published, so the note keeps only the last part of any path."""
        self.status, self.note = status, re.sub(r"(?<![\w/])(/[^\s/'\"]+)+/", "", str(reason)).split("\n")[0][:200]

    def record(self, samples: Sequence[float]) -> float:
        low, median, high = statistics.quantiles(samples, method="inclusive")
        self.status, self.samples, self.micros, self.spread = "ok", samples, median, (high - low) / median
        return median


@dataclass
class CaseResult:
    suite: str
    name: str
    shape: str
    rows: list[Row]
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return f"{self.suite}/{self.name}"

    def pending(self) -> list[Row]:
        return [row for row in self.rows if row.status == "pending"]

    def drop_pending(self, status: Status, reason: object) -> None:
        for row in self.pending():
            row.drop(status, reason)

    def row(self, name: str) -> Row | None:
        return next((row for row in self.rows if row.name == name), None)

    def compare(self) -> None:
        """Fill in the speed-ups."""
        if peers := [row.micros for row in self.rows if row.kind != "ours" and row.micros]:
            for row in self.rows:
                if row.kind == "ours" and row.micros:
                    row.speed_up = min(peers) / row.micros

    def default_row(self) -> Row | None:
        """The headline: the back end which "auto" takes, and on a GPU with the plan that the servers get."""
        rows = map(self.row, ("hopper_device_plan", "triton_device_plan", "cpu", "torch"))
        return next((row for row in rows if row and row.status != "unsupported"), None)


class Case(NamedTuple):
    """`measure(result, timer)` fills in the pending rows. It runs in another process, so it must pickle."""

    result: CaseResult
    measure: Callable[[CaseResult, Any], None]
    memory_bytes: float = 0  # an estimate, made without allocating


class UnableError(Exception):
    """A peer cannot do what a case asks."""


class AbsentError(Exception):
    """A peer is not installed, or not built for a case."""


def explain(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
