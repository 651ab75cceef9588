"""Results as tables and as JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from textwrap import fill
from typing import Any

from rich.table import Column

from prefixattn.cache import PRICES
from prefixattn.tables import plain_console, print_table

from .simulate import CAUSES, ReplayResult, Setting
from .trace import Trace


def _short(count: int) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= 0.9995 * size:
            return f"{count / size:.3g}{suffix}"
    return str(count)


def spaced(name: str) -> str:
    return name.replace("_", " ")


def label(setting: Setting) -> str:
    parts = ["unlimited" if setting.capacity is None else f"{_short(setting.capacity)} tokens"]
    if setting.ttl is not None:
        parts.append(f"TTL {setting.ttl:g} s")
    if setting.min_tokens:
        parts.append(f"minimum {setting.min_tokens}")
    if setting.instances > 1:
        parts.append(f"{setting.instances} instances, {setting.routing}")
    return ", ".join(parts)


def headline(trace: Trace, results: Sequence[ReplayResult]) -> str:
    span = "" if trace.seconds is None else f" over {trace.seconds:,.1f} s"
    return f"{trace.name}: {len(trace.requests):,} requests{span}, {results[0].usage.prompt_tokens:,} input tokens"


def causes_seen(results: Sequence[ReplayResult]) -> list[str]:
    return [cause for cause in CAUSES if any(result.lost[cause] for result in results)]


def cost_shares(result: ReplayResult) -> dict[str, float]:
    """The input's cost under each price, as a share of its cost with no cache."""
    return {name: cost / result.usage.prompt_tokens for name, cost in result.input_cost.items()}


def print_tables(trace: Trace, results: Sequence[ReplayResult]) -> None:
    console = plain_console()

    def show(title: str, headers: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
        columns = [
            Column(fill(spaced(header), 13), justify="left" if header == "cache" else "right", overflow="fold")
            for header in ("#", *headers)
        ]
        print_table(console, title, columns, ([str(number), *row] for number, row in enumerate(rows, 1)))

    console.print(headline(trace, results), soft_wrap=True)
    hits = ([label(result.setting), f"{result.hit_rate:.1%}", f"{result.usage.cached_tokens:,}"] for result in results)
    show("Hits", ["cache", "hit_rate", "cached_tokens"], hits)
    causes = causes_seen(results)
    show("Tokens lost, by cause", causes, ([_short(result.lost[cause]) for cause in causes] for result in results))
    costs = ([f"{share:.1%}" for share in cost_shares(result).values()] for result in results)
    show("Cost of the input, against no cache", results[0].input_cost, costs)
    for name, price in PRICES.items():
        if price.break_even_reuses:
            console.print(f"\nReuses at which the {spaced(name)} pays off: {price.break_even_reuses}")


def to_json(trace: Trace, results: Sequence[ReplayResult]) -> dict[str, Any]:
    return {
        "trace": {"name": trace.name, "requests": len(trace.requests), "seconds": trace.seconds},
        "prices": {
            name: asdict(price) | {"break_even_reuses": price.break_even_reuses} for name, price in PRICES.items()
        },
        "results": [{"hit_rate": result.hit_rate, **asdict(result)} for result in results],
    }
