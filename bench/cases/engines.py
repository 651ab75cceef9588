"""A real model on the CPU, in our engine and in others."""

from functools import partial
from importlib.resources import files

import torch

from prefixattn.model import Engine

from ..harness.records import AbsentError, Case, CaseResult, Row
from ..harness.timer import Timer, shuffled
from ..peers.engines import ENGINES, Server, Turn
from ..peers.implementations import require

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 2048
HIT_TOKENS = 16
MOST_ROUNDS = 7
TOLERANCE = 0.15  # of the logits' spread; bfloat16 activations in 30 layers are off by about 0.02


def engine_cases() -> list[Case]:
    cached = PROMPT_TOKENS - HIT_TOKENS
    shapes = {
        "miss": (f"0 + {PROMPT_TOKENS:,}", 0, 0),
        "hit": (f"{cached:,} + {HIT_TOKENS}", cached, 0),
        "decode": (f"{PROMPT_TOKENS:,} + 1", PROMPT_TOKENS, 1),
        "decode_8": (f"8 x ({PROMPT_TOKENS:,} shared + 1)", PROMPT_TOKENS, 8),
    }
    return [
        Case(
            CaseResult(
                "engines", name, shape, [Row(name, each.kind) for name, each in ENGINES.items()], {"model": MODEL}
            ),
            partial(_measure, cached, samples),
            5e9,
        )
        for name, (shape, cached, samples) in shapes.items()
    ]


def _load_reference(model: str) -> Engine:
    require("transformers")
    try:
        return Engine.from_pretrained(model, "cpu", torch.float32)
    except OSError as error:
        raise AbsentError(error) from error


def _measure(cached: int, samples: int, result: CaseResult, timer: Timer) -> None:
    """With no `samples`, the time to the first token."""
    try:
        reference = _load_reference(result.facts["model"])
    except AbsentError as error:
        result.drop_pending("absent", error)
        return
    text = files("prefixattn.cli").joinpath("handbook.txt").read_text("utf-8")
    prompt = reference.encode(text * 2)[:PROMPT_TOKENS]

    def take_turn(server: Server, number: int) -> Turn:
        if samples:
            return server.decode(prompt, samples)
        return server.prefill([*prompt[:cached], prompt[cached] + 1 + number, *prompt[cached + 1 :]], cached)

    servers = {}
    for row in result.pending():
        with timer.attempt(row):
            require(*ENGINES[row.name].modules)
            servers[row.name] = ENGINES[row.name].load(result.facts["model"])
            if cached:
                servers[row.name].prefill(prompt, 0)
            _check(row, take_turn(servers[row.name], 0), reference)

    times: dict[str, list[float]] = {row.name: [] for row in result.pending()}
    for name in shuffled(list(times), min(timer.rounds, MOST_ROUNDS if cached else 3)):
        timer.announce(name)
        times[name].append(1e6 * take_turn(servers[name], 1 + len(times[name])).seconds)
    for row in result.pending():
        row.record(times[row.name])


def _check(row: Row, turn: Turn, reference: Engine) -> None:
    (expected,) = reference.generate([turn.tokens], 1, return_logits=True)
    assert expected.logits is not None
    row.error = float((turn.logits - expected.logits[0]).std() / expected.logits[0].std())
    if not row.error <= TOLERANCE:
        row.drop("wrong", f"its logits are off by {row.error:.1e} of their spread, and {TOLERANCE} is allowed")
