"""Races tilings of the plain attention kernel and of the matmul on this card, and prints its row of the table.

    python tests/support/tune_tilings.py --out FOLDER

Each tiling in the card's row meets its neighbours, which differ from it in one choice. One that does not compile, does
not fit or gives other bits is discarded. Each race is saved as it ends, so a run that is stopped goes on from there.
It works offline, from a checkout with nothing installed. With no card it is a rehearsal under the interpreter.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import checkout
import torch

if __name__ == "__main__":
    sys.path.insert(0, checkout.link_package())
    if not torch.cuda.is_available():
        import kernels_on_cpu  # noqa: F401

import triton
from attention_tools import forget_calls

from prefixattn.bench.batches import Format, make_inputs, own
from prefixattn.bench.harness import records
from prefixattn.bench.harness.timer import GpuTimer, Timer
from prefixattn.cli.trials import count_differences, expose_rounding
from prefixattn.kernels.attention.records import Tiling
from prefixattn.kernels.layers.matmul import choose_tile
from prefixattn.kernels.layers.tiles import Tile
from prefixattn.ops import backends, layers
from prefixattn.ops.dispatch import tilings

ROUNDS = 15
MARGIN = 0.02  # by which a neighbour must be faster, since what ran just before moves a time by about as much
BATCHES = {"wide": [own(8_192, 512)] * 4 + [own(0, 2_048)] * 2, "narrow": [own(4_096, 1)] * 16}
QUICK_BATCHES = {"wide": [own(130, 9)], "narrow": [own(130, 1)]}
WEIGHTS = (6_144, 4_096), (4_096, 4_096), (28_672, 4_096), (4_096, 14_336)  # Llama-3-8B's
MATMUL_ROWS = 1, 16, 32, 64, 128, 256, 512, 1_024, 4_096


class Race(NamedTuple):
    candidates: list  # the first is the one in the table
    make_call: Callable  # allocates the inputs, and gives a function that returns the outputs
    alone: Callable  # (row, candidate): a row under which the call takes that candidate
    enter: Callable  # (row, winner): the row with the winner in its place


def neighbours(first, changes):
    return list(dict.fromkeys([first, *(first._replace(**change) for change in changes)]))


def attention_candidates(first, kind, width, fewest_rows):
    shapes = [(128, 8), (64, 4), (128, 4), (64, 8), (32, 4)] if kind == "wide" else [(16, 4), (16, 8), (64, 4)]
    changes = [
        *({"stages": stages} for stages in (first.stages - 1, first.stages + 1) if stages),
        *({"strip": strip} for strip in (32, 64, 128, 256) if strip <= width),
        *({"rows": rows, "warps": warps} for rows, warps in shapes if rows >= fewest_rows),
        {"chained": not first.chained, "strip": width},
        {"registers": None if first.registers else 128},  # may let an SM hold another program
    ]
    return neighbours(first, changes)


def matmul_candidates(first):
    """They keep the tile's shape, by which a matmul chooses it."""
    changes = [
        *({"stages": first.stages + step} for step in (-1, 1, -2, 2) if first.stages + step > 1),
        *({"warps": warps} for warps in (4, 8)),
        *({"dots": dots} for dots in (first.dots // 2, first.dots * 2) if dots),
    ]
    return neighbours(first, changes)


def attention_call(width, bits, kind, device, quick):
    kv_heads = 1 if quick else 1_024 // width
    format = Format(4 * kv_heads, kv_heads, width, fp8=bits == 8)
    inputs = make_inputs((QUICK_BATCHES if quick else BATCHES)[kind], format, device)
    expose_rounding(inputs)
    plan = inputs.plan()
    return lambda: (inputs.attend("triton", plan=plan),)


def matmul_call(shapes, device):
    random = partial(torch.randn, dtype=torch.bfloat16, device=device)
    operands = [(random(rows, inner), random(columns, inner)) for rows, columns, inner in shapes]
    return lambda: tuple(layers.matmul(x, weight, backend="triton") for x, weight in operands)


def with_tiling(key, kind, row, tiling):
    wide, narrow = row.attention[key]
    return row._replace(attention=row.attention | {key: (tiling, narrow) if kind == "wide" else (wide, tiling)})


def with_only_tile(row, tile):
    return row._replace(matmul=(tile,))


def with_tile(row, tile):
    return row._replace(matmul=tuple(tile if each[:2] == tile[:2] else each for each in row.matmul))


def attention_races(keys, device, quick):
    capability = backends.capability(device)
    for width, bits in keys:
        for kind, first in zip(BATCHES, tilings.row_for(capability).attention[width, bits]):
            candidates = attention_candidates(first, kind, width, tilings.fewest_rows(capability, bits // 8))
            call, enter = (
                partial(attention_call, width, bits, kind, device, quick),
                partial(with_tiling, (width, bits), kind),
            )
            yield f"attention, {kind}, dim {width}, {bits} bits", Race(candidates, call, enter, enter)


def matmul_races(device, quick):
    """A tile runs the first and the last of the products that choose it. If none does, it stays as it is."""
    tiles, sms = tilings.matmul_tiles(backends.capability(device)), backends.sm_count(device) or 1
    products = [(3, 40, 128)] if quick else [(rows, *weight) for rows in MATMUL_ROWS for weight in WEIGHTS]
    for tile in tiles:
        if shapes := [shape for shape in products if choose_tile(*shape[:2], 2, sms, tiles) == tile]:
            call = partial(matmul_call, sorted({shapes[0], shapes[-1]}), device)
            yield (
                f"matmul, {tile.rows} x {tile.columns}",
                Race(matmul_candidates(tile), call, with_only_tile, with_tile),
            )


def list_races(device, quick):
    """By name, those that matter most first."""
    usual, others = [(128, 16), (64, 16)], [(256, 16), *[(128, 8), (64, 8), (256, 8)] * backends.has_fp8(device)]
    if quick:
        races = [*attention_races(usual[1:], device, quick), *matmul_races(device, quick)]
        return {name: race._replace(candidates=race.candidates[:2]) for name, race in races}
    return dict(
        [*attention_races(usual, device, quick), *matmul_races(device, quick), *attention_races(others, device, quick)]
    )


class Progress:
    """The races that have ended, and the candidates that were running when a process did."""

    def __init__(self, path, setting):
        saved = json.loads(path.read_text()) if path.exists() else {}
        saved = saved if saved.get("setting") == setting else {}
        self.path, self.setting = path, setting
        self.races, self.cut_short = saved.get("races", {}), saved.get("cut_short", [])

    def save(self):
        draft = self.path.with_suffix(".tmp")
        draft.write_text(
            json.dumps({"setting": self.setting, "races": self.races, "cut_short": self.cut_short}, indent=1)
        )
        draft.replace(self.path)


def call_under(name, row, call):
    """Only a change of row makes the ops prepare again, which must not happen in a capture."""
    if tilings.TABLE.get(name) != row:
        tilings.TABLE[name] = row
        forget_calls()
    try:
        return call()
    except triton.OutOfResources as error:
        raise records.UnableError(
            f"it needs {error.required} of {error.name}, and the card has {error.limit}"
        ) from None


def check_bits(entry, outputs, expected):
    if count := sum(map(count_differences, outputs, expected)):
        entry.drop("wrong", f"{count} elements have other bits")


def run_race(name, race, row, timer, progress):
    """For each candidate its median in microseconds, or why it was discarded."""
    timer.reset()
    call, place = race.make_call(), tilings.row_name(backends.capability(timer.device))
    entries = [records.Row(spell(candidate)) for candidate in race.candidates]
    runs = [partial(call_under, place, race.alone(row, candidate), call) for candidate in race.candidates]
    expected, replays = runs[0](), {}
    for entry, run in zip(entries, runs):
        label = f"{name}: {entry.name}"
        if progress.cut_short.count(label) >= 2:  # once may be the time limit
            entry.drop("failed", "the process ended twice while it ran")
            continue
        progress.cut_short.append(label)
        progress.save()
        with timer.attempt(entry):
            check_bits(entry, run(), expected)
        if entry.status == "pending":
            replay, outputs, _ = timer.capture(run)
            check_bits(entry, outputs, expected)
        if entry.status == "pending":
            replays[entry.name] = replay
        progress.cut_short = [each for each in progress.cut_short if each != label]
    if entries[0].name not in replays:
        raise RuntimeError(f"{name}: the table's own {entries[0].name} was discarded: {entries[0].note}")
    times = timer.time_rounds(replays, timer.rounds)
    return {each.name: statistics.median(times[each.name]) if each.name in times else each.note for each in entries}


def pick_winner(candidates, results):
    micros = {each: results[spell(each)] for each in candidates if not isinstance(results[spell(each)], str)}
    fastest = min(micros, key=micros.get)
    return fastest if micros[fastest] < (1 - MARGIN) * micros[candidates[0]] else candidates[0]


def spell(tiling):
    """As the table would write it."""
    bare, defaults = {Tiling: 4, Tile: 2}[type(tiling)], tiling._field_defaults
    named = [f"{name}={value}" for name, value in tiling._asdict().items() if (name, value) not in defaults.items()]
    return f"{type(tiling).__name__}({', '.join([*map(str, tiling[:bare]), *named[bare:]])})"


def spell_row(name, row):
    attention = [f"        {key}: ({spell(wide)}, {spell(narrow)})," for key, (wide, narrow) in row.attention.items()]
    matmul = [f"        {spell(tile)}," for tile in row.matmul]
    lines = [f'"{name}": Row(', "    attention={", *attention, "    },", "    matmul=(", *matmul, "    ),", "),"]
    return "".join(f"    {line}\n" for line in lines)


def tune(folder, timer, quick):
    """The text of the card's row."""
    device, capability = timer.device, backends.capability(timer.device)
    place, first = tilings.row_name(capability), tilings.row_for(capability)
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "the interpreter"
    setting = {"card": card, "triton": triton.__version__, "quick": quick, "row": spell_row(place, first)}
    progress, best = Progress(folder / "tilings.json", setting), first
    for name, race in list_races(device, quick).items():
        if set(progress.races.get(name, ())) != set(map(spell, race.candidates)):
            try:
                with mock.patch.dict(tilings.TABLE):
                    progress.races[name] = run_race(name, race, first, timer, progress)
            finally:
                forget_calls()
            progress.save()
        winner = pick_winner(race.candidates, progress.races[name])
        best = race.enter(best, winner)
        print(name)
        for candidate, result in progress.races[name].items():
            outcome = f"discarded: {result}" if isinstance(result, str) else f"{result:,.1f} us"
            print(f"  {'*' if candidate == spell(winner) else ' '} {candidate:<52} {outcome}", flush=True)
    origin = "A rehearsal, which says nothing of speed," if quick else "Tuned"
    return f"    # {origin} on {card} with Triton {triton.__version__}.\n{spell_row(place, best)}"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="for tilings.json and tilings.txt")
    parser.add_argument("--quick", action="store_true", help="rehearse, with tiny sizes and two candidates to a race")
    args = parser.parse_args(argv)
    on_gpu = torch.cuda.is_available()
    quick = args.quick or not on_gpu
    timer = (GpuTimer if on_gpu else Timer)(1 if quick else ROUNDS, announce=lambda name: None)
    if reason := backends.why_not("triton", timer.device):
        print(f"There is nothing to tune, since the Triton back end cannot run: {reason}.")
        return
    args.out.mkdir(parents=True, exist_ok=True)
    row = tune(args.out, timer, quick)
    (args.out / "tilings.txt").write_text(row)
    print(f"\nThe row for TABLE in ops/dispatch/tilings.py:\n\n{row}", end="")


if __name__ == "__main__":
    main()
