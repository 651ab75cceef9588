"""Results as tables."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from ..harness.records import SUITES, CaseResult
from ..peers.implementations import ON_GPU
from ..targets import Target


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


# A row's field: its header, and its format.
COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "micros": ("µs", "{:,.1f}".format),
    "spread": ("spread", "{:.0%}".format),
    "tflops": ("TFLOP/s", rounded),
    "gbps": ("GB/s", rounded),
    "floor_share": ("floor", "{:.0%}".format),
    "error": ("error", "{:.1e}".format),
    "workspace_bytes": ("work MB", lambda size: f"{size / 1e6:,.1f}"),
    "hit_equals_miss": ("hit=miss", lambda same: "yes" if same else "no"),
}


def _console() -> Console:
    return Console(markup=False, emoji=False, highlight=False, width=max(shutil.get_terminal_size().columns, 120))


def _print_table(title: str, left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    columns = [*(Column(name, overflow="fold") for name in left), *(Column(name, justify="right") for name in right)]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*row)
    console = _console()
    console.print(f"\n{title}", style="bold")
    if table.rows:
        console.print(table)


def hardware_name(machine: Mapping[str, Any]) -> str:
    hardware = machine["hardware"]
    return hardware["gpu"] or f"{hardware['cpu']}, threads: {hardware['threads']}"


def print_machine(machine: Mapping[str, Any]) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items() if version)
    _console().print(f"{hardware_name(machine)}; commit {machine['commit'] or 'unknown'}\n{versions}")
    if not machine["hardware"]["gpu"]:
        peers = ", ".join(name for name, implementation in ON_GPU.items() if implementation.kind != "ours")
        _console().print(f"No GPU: the suites' attention is scaled down and their Llama is small.\nAbsent: {peers}")


def print_suite(results: Sequence[CaseResult]) -> None:
    """The rows that were timed, and then why the others were not."""
    timed = {result.name: [row for row in result.rows if row.status == "ok"] for result in results}
    fields = [name for name in COLUMNS if any(getattr(row, name) is not None for of in timed.values() for row in of)]
    lines = [
        [
            f"{result.name}\n{result.shape}",
            "\n".join(row.name for row in rows),
            *("\n".join(_cell(name, getattr(row, name)) for row in rows) for name in fields),
        ]
        for result in results
        if (rows := timed[result.name])
    ]
    _print_table(SUITES[results[0].suite], ["case", "implementation"], [COLUMNS[name][0] for name in fields], lines)

    untimed = defaultdict(list)
    for result in results:
        for row in result.rows:
            if row.status != "ok":
                untimed[row.name, row.status, row.note].append(result.name)
    for (name, status, note), cases in untimed.items():
        where = "every case" if len(cases) == len(results) else ", ".join(cases)
        style = "bold red" if status in ("wrong", "failed") else "dim"
        _console().print(f"{name}: {status} in {where}: {note}", style=style)


def _cell(field: str, value: object) -> str:
    return "-" if value is None else COLUMNS[field][1](value)


def print_targets(targets: Sequence[Target]) -> None:
    lines = [
        [target.name, target.goal, "-", target.verdict, "", ""]
        if target.value is None
        else [
            *(target.name, target.goal, f"{rounded(target.value)} {target.unit}", target.verdict),
            *(str(target.worst_case), f"{target.cases_measured} of {target.cases}"),
        ]
        for target in targets
    ]
    title = "Targets, set for an H100. A ratio is our speed over the other's, and a mean is geometric"
    _print_table(title, ["target", "goal", "measured", "verdict", "worst case"], ["cases"], lines)
