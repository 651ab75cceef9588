"""`prefixattn replay`: a request log through the prefix cache, under every combination of the settings."""

import argparse
import itertools
import json
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from tqdm import tqdm

from prefixattn.replay import ROUTINGS, SHAPES, ModelShape, Setting, model_shape, read_trace, replay
from prefixattn.replay.report import label, print_tables, to_json
from prefixattn.replay.trace import TIME_UNITS

TOKENS = {"": 1, "k": 1e3, "M": 1e6, "B": 1e9}
BYTES = {"MB": 1e6, "GB": 1e9, "TB": 1e12, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
UNLIMITED = "unlimited"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path, help="a request log in JSON Lines, or gzip of one named *.gz")

    reading = parser.add_argument_group("reading the log").add_argument
    reading("--tokenizer", metavar="NAME", help="a Hugging Face name or folder, for prompts and messages")
    reading("--block-size", type=int, default=512, metavar="TOKENS", help="behind each of hash_ids (default: 512)")
    reading("--time-unit", choices=TIME_UNITS, default="ms", help="of numeric timestamps (default: ms)")

    settings = parser.add_argument_group("settings", "Each takes several values, and every combination is replayed.")
    sweep = partial(settings.add_argument, nargs="+", action="extend")
    sweep("--capacity", metavar="SIZE", help="per instance: 500k, 20M, or 40GB with --model (default: unlimited)")
    sweep("--ttl", metavar="TIME", help="time to live after the last use: 300, 5m, 1h (default: unlimited)")
    sweep("--min-tokens", type=int, metavar="N", help="minimum cacheable length (default: 0)")
    sweep("--instances", type=int, metavar="N", help="separate caches behind a router (default: 1)")
    sweep("--routing", choices=ROUTINGS, metavar="RULE", help=f"{' or '.join(ROUTINGS)} (default: {ROUTINGS[0]})")

    memory = parser.add_argument_group("memory").add_argument
    memory("--model", metavar="NAME", help=f"{', '.join(SHAPES)}, or a Hugging Face name or folder")
    memory("--kv-bytes", type=int, choices=(1, 2, 4), default=2, help="per element of a key or value (default: 2)")
    memory("--page-size", type=int, default=16, metavar="TOKENS", help="unless the log has blocks (default: 16)")

    output = parser.add_argument_group("output").add_argument
    output("--json", type=Path, metavar="FILE", help="write the results here; - prints them in place of the tables")
    output("--chart", type=Path, metavar="FILE", help="draw them as .png, .svg or .pdf")


def _quantity(option: str, text: str, units: Mapping[str, float]) -> float | None:
    if text.lower() == UNLIMITED:
        return None
    found = re.fullmatch(r"(\d+\.?\d*(?:e\d)?) ?([a-z]*)", text.lower())
    scales = {unit.lower(): scale for unit, scale in units.items()}
    if not found or found[2] not in scales:
        suffixes = ", ".join(filter(None, units))
        raise ValueError(f"{option} takes {UNLIMITED}, or a number that may end in {suffixes}; got {text!r}")
    return float(found[1]) * scales[found[2]]


def _capacity(text: str, shape: ModelShape | None, element_bytes: int) -> int | None:
    amount = _quantity("--capacity", text, TOKENS | BYTES)
    if amount is None:
        return None
    if not text.lower().endswith(tuple(map(str.lower, BYTES))):
        return round(amount)
    if shape is None:
        raise ValueError(f"--capacity {text} needs --model, to know the size of a token")
    return shape.tokens_in(amount, element_bytes)


def _settings(args: argparse.Namespace) -> list[Setting]:
    shape = model_shape(args.model) if args.model else None
    combinations = itertools.product(
        [_capacity(text, shape, args.kv_bytes) for text in args.capacity or [UNLIMITED]],
        [_quantity("--ttl", text, SECONDS) for text in args.ttl or [UNLIMITED]],
        args.min_tokens or [0],
        args.instances or [1],
        args.routing or ROUTINGS[:1],
    )
    settings = (
        Setting(capacity, ttl, least, instances, routing if instances > 1 else ROUTINGS[0], args.page_size)
        for capacity, ttl, least, instances, routing in combinations
    )
    return list(dict.fromkeys(settings))


def _check_outputs(args: argparse.Namespace) -> None:
    """A file is replaced only by one of its kind. `--json *.jsonl` would otherwise turn a log into the report."""
    for path in filter(None, (args.json, args.chart)):
        if not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
        if path.resolve() == args.trace.resolve():
            raise ValueError(f"cannot write {path}: it is the trace")
        if path.is_dir():
            raise ValueError(f"cannot write {path}: it is a folder")
    if args.json and args.json != Path("-") and args.json.is_file():
        with args.json.open("rb") as file:
            start = b"".join(file.read(64).split())
        if start and not start.startswith(b'{"trace":{"name":'):
            raise ValueError(f"cannot write {args.json}: it exists, and is no report of this command")
    if args.chart:
        from matplotlib.backend_bases import FigureCanvasBase

        if args.chart.suffix[1:].lower() not in {"", *FigureCanvasBase.get_supported_filetypes()}:
            raise ValueError(f"cannot write {args.chart}: a chart's name must end in a format such as .png or .svg")
        if args.chart == args.json:
            raise ValueError(f"cannot write {args.chart}: --json names it too")


def run(args: argparse.Namespace) -> int:
    _check_outputs(args)
    settings = _settings(args)
    bar = partial(tqdm, unit=" requests", leave=False, disable=None)
    trace = read_trace(
        args.trace,
        tokenizer=args.tokenizer,
        block_size=args.block_size,
        time_unit=args.time_unit,
        progress=partial(bar, desc="reading"),
    )
    results = [
        replay(trace, setting, progress=partial(bar, desc=f"{number}/{len(settings)} {label(setting)}"))
        for number, setting in enumerate(settings, 1)
    ]
    document = json.dumps(to_json(trace, results), indent=2)
    if args.json == Path("-"):
        print(document)
    else:
        print_tables(trace, results)
        if args.json:
            args.json.write_text(document + "\n")
    if args.chart:
        from prefixattn.replay.chart import draw  # matplotlib takes half a second to import

        draw(trace, results).savefig(args.chart)
    return 0
