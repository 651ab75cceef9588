"""The project's speed targets, beside what a run measured. They are set for an H100 in bfloat16."""

from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from .harness.records import CaseResult, Row


class Figure(NamedTuple):
    case: str
    value: float | None
    complete: bool = True  # every peer that could have set it was timed


class Target(NamedTuple):
    name: str
    goal: str
    value: float | None
    unit: str
    worst_case: str | None
    cases_measured: int
    cases: int
    verdict: str


def _micros(row: Row | None) -> float | None:
    return row.micros if row else None


def _ratio(top: Row | None, bottom: Row | None) -> float | None:
    return above / below if (above := _micros(top)) and (below := _micros(bottom)) else None


def _speed_up(result: CaseResult, ours: Row | None, wanted: Callable[[Row], object]) -> Figure:
    peers = [row for row in result.rows if row.kind != "ours" and row.status != "unsupported" and wanted(row)]
    best = min(filter(_micros, peers), key=lambda row: row.micros or 0, default=None)
    return Figure(result.id, _ratio(best, ours), all(map(_micros, peers)))


def _judge(name: str, sign: str, goal: float, unit: str, figures: Iterable[Figure], mean: bool = False) -> Target:
    """Takes the worst of the figures, or their geometric mean."""
    figures, limit = list(figures), f"{sign} {goal:g} {unit}"
    values = {figure.case: figure.value for figure in figures if figure.value is not None}
    if not values:
        return Target(name, limit, None, unit, None, 0, len(figures), "not measured")
    worst = (min if sign == ">=" else max)(values, key=values.__getitem__)
    value = geometric_mean(values.values()) if mean else values[worst]
    verdict = "met" if (value >= goal if sign == ">=" else value <= goal) else "missed"
    if not all(figure.value is not None and figure.complete for figure in figures):
        verdict += " (partial)"
    return Target(name, limit, value, unit, worst, len(values), len(figures), verdict)


def summarize(results: Sequence[CaseResult]) -> list[Target]:
    """`results` holds every case, those that did not run included."""
    by_id = {result.id: result for result in results}

    def suites(*names: str) -> list[CaseResult]:
        return [result for result in results if result.suite in names]

    def speed_ups(of: list[CaseResult], wanted: Callable[[Row], object], suffix: str = "") -> list[Figure]:
        # A peer on the CPU is no peer of the kernels.
        return [_speed_up(each, each.default_row(suffix) if each.row("triton") else None, wanted) for each in of]

    def against(of: list[CaseResult], ours: str, peer: str) -> list[Figure]:
        return [Figure(each.id, _ratio(each.row(peer), each.row(ours))) for each in of]

    def times(of: list[CaseResult], name: str, unit: float = 1) -> list[Figure]:
        return [Figure(each.id, (micros := _micros(each.row(name))) and micros / unit) for each in of]

    def paged(row: Row) -> bool:
        return row.kind == "paged"

    workloads, others = suites("workloads"), suites("steps", "heads", "pages", "hits")
    exact = speed_ups(workloads, lambda row: row.hit_equals_miss or row.status != "ok")
    unplanned = speed_ups(workloads, lambda row: row.name == "fa3", "_no_plan")
    plans = [result for result in suites("host") if result.row("plan_attention")]
    few = [result for result in plans if result.facts["requests"] <= 32]
    many = [result for result in plans if result.facts["requests"] > 32]
    workspaces = []
    for result in plans + [each for each in workloads if each.row("triton")]:
        sizes = [row.workspace_bytes for row in result.rows if row.kind == "ours" and row.workspace_bytes is not None]
        workspaces.append(Figure(result.id, max(sizes) / 1e6 if sizes else None))
    llama = [result for result in suites("first_token") if result.name == "llama_3_8b"]
    first_token = [figure for each in llama for figure in times([each], each.rows[-1].name, 1e3)]
    sooner = [Figure(each.id, _ratio(each.rows[0], each.rows[-1])) for each in llama]
    bf16, fp8 = by_id["options/bf16_decode"], by_id["options/fp8_decode"]
    fp8_gain = Figure(fp8.id, _ratio(bf16.default_row(), fp8.default_row()) if fp8.row("triton") else None)
    on_cpu = [
        result
        for result in workloads + others + suites("options")
        if (peer := result.row("sdpa_float64")) and peer.status != "unsupported"
    ]
    return [
        _judge("Each workload vs best paged peer", ">=", 1, "x", speed_ups(workloads, paged)),
        _judge("Mean vs best peer of any kind", ">=", 1.2, "x", speed_ups(workloads, bool), mean=True),
        _judge("Mean vs best peer with hit = miss", ">=", 2.2, "x", exact, mean=True),
        _judge("Each other case vs best paged peer", ">=", 0.95, "x", speed_ups(others, paged)),
        _judge("Mean with no plan vs fa3", ">=", 1, "x", unplanned, mean=True),
        _judge("Mean of triton vs vllm_triton", ">=", 5, "x", against(workloads, "triton", "vllm_triton"), mean=True),
        _judge("Planning up to 32 requests", "<=", 0.3, "ms", times(few, "plan_attention", 1e3)),
        _judge("Planning up to 256 requests", "<=", 1, "ms", times(many, "plan_attention", 1e3)),
        _judge("Host time of a planned call", "<=", 30, "µs", times([by_id["host/call"]], "paged_attention")),
        _judge("Workspace", "<=", 512, "MB", workspaces),
        _judge("Llama-3-8B's first token, hit", "<=", 115, "ms", first_token),
        _judge("Llama-3-8B's miss over its hit", ">=", 70, "x", sooner),
        _judge("Mean of matmul vs cuBLAS", ">=", 0.9, "x", against(suites("matmul"), "matmul", "cublas"), mean=True),
        _judge("Lookup of 120,000 tokens", "<=", 2, "ms", times([by_id["host/lookup"]], "lookup_list", 1e3)),
        _judge("FP8 decode vs bfloat16", ">=", 1.6, "x", [fp8_gain]),
        _judge("Each CPU case vs SDPA in float64", ">=", 0.5, "x", against(on_cpu, "torch", "sdpa_float64")),
    ]
