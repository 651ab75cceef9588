"""Cases on a Llama's shape with random weights: its matmuls, and its time to first token."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from prefixattn.counts import cdiv
from prefixattn.model import LLAMA_3_8B, Engine, LlamaConfig
from prefixattn.ops import layers
from prefixattn.reference import layers as reference

from ..harness.measure import measure_problem
from ..harness.records import Case, CaseResult, Row
from ..harness.timer import Outputs, Run, Timer

SMOLLM2_135M = LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    head_dim=64,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
)
LLAMA_3_2_1B = replace(LLAMA_3_8B, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, head_dim=64)
HIT_RATES = (0, 0.5, 0.75, 0.9)  # beside the case's own


def weight_shapes(config: LlamaConfig) -> dict[str, tuple[int, int]]:
    """[out, in] of a layer's four matmuls."""
    hidden, inner = config.hidden_size, config.intermediate_size
    q, kv = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    return {"qkv": (q + 2 * kv, hidden), "out": (hidden, q), "gate_up": (2 * inner, hidden), "down": (hidden, inner)}


def matmul_cases(prefix: str, config: LlamaConfig, heights: Sequence[int], on_gpu: bool) -> list[Case]:
    """A layer's weights at each of the heights, and the head at two."""
    layer = [(name, rows, *shape) for name, shape in weight_shapes(config).items() for rows in heights]
    head = [("head", rows, config.vocab_size, config.hidden_size) for rows in (1, 256 if on_gpu else 8)]
    return [matmul_case(prefix + name, rows, columns, inner, on_gpu) for name, rows, columns, inner in layer + head]


def matmul_case(name: str, rows: int, columns: int, inner: int, on_gpu: bool) -> Case:
    facts = {"flops": 2 * rows * columns * inner, "bytes": 2 * (rows * inner + columns * inner + rows * columns)}
    peers = ["cublas"] if on_gpu else ["torch_bfloat16", "torch_float32"]
    results = [Row("matmul"), *(Row(peer, "dense") for peer in peers)]
    result = CaseResult("matmul", f"{name}_{rows}", f"{rows} x {inner} x {columns}", results, facts)
    return Case(result, partial(_matmul, rows, columns, inner), 8 * facts["bytes"])


def _matmul(rows: int, columns: int, inner: int, result: CaseResult, timer: Timer) -> None:
    x, weight = (torch.randn(size, inner, dtype=torch.bfloat16, device=timer.device) for size in (rows, columns))
    measure_problem(result, timer, _Matmul(x, weight))


class _Matmul:
    def __init__(self, x: Tensor, weight: Tensor) -> None:
        self.x, self.weight, self.dtype = x, weight, x.dtype
        rows = slice(None, None, cdiv(len(x), 50))
        self.samples: list[tuple[slice, tuple[Tensor, ...]]] = [(rows, (reference.matmul(x[rows], weight),))]

    def prepare(self, name: str) -> Run:
        return self._prepare(name, self.x)

    def pack(self, name: str, outputs: Outputs) -> Outputs:
        return outputs

    def keeps_bits(self, name: str, out: Tensor) -> bool:
        """The last row, alone and among twice as many."""
        others = (self._prepare(name, x)()[0] for x in (self.x[-1:].clone(), self.x.repeat(2, 1)))
        return all(other[-1].equal(out[-1]) for other in others)

    def _prepare(self, name: str, x: Tensor) -> Run:
        multiply = layers.matmul if name == "matmul" else torch.nn.functional.linear
        x, weight = (x.float(), self.weight.float()) if name == "torch_float32" else (x, self.weight)
        return lambda: (multiply(x, weight),)


def first_token_case(name: str, config: LlamaConfig, cached: int, fresh: int) -> Case:
    tokens = cached + fresh
    hits = [*(round(rate * tokens) for rate in HIT_RATES), cached]
    rows = [Row(f"{hit:,} cached") for hit in hits]
    result = CaseResult("first_token", name, f"{tokens:,} tokens", rows, {"tokens": tokens, "cached": hits})
    layer = sum(columns * inner for columns, inner in weight_shapes(config).values())
    kv = 2 * tokens * config.num_key_value_heads * config.head_dim
    elements = config.num_hidden_layers * (layer + kv) + 2 * config.vocab_size * config.hidden_size
    return Case(result, partial(_first_token, config), 2.25 * elements)


def _first_token(config: LlamaConfig, result: CaseResult, timer: Timer) -> None:
    """Two prompts that part after the cached tokens take turns. The pool holds one, so each evicts the other's end."""
    tokens = result.facts["tokens"]
    engine = Engine.from_config(config, timer.device, cache_tokens=tokens, cuda_graphs=False)
    prompt = torch.randint(config.vocab_size, [tokens]).tolist()
    _, miss_logits = _generate(engine, prompt, 0)
    for row, cached in zip(result.rows, result.facts["cached"]):
        if row.status == "pending":
            other = prompt[:cached] + [(token + 1) % config.vocab_size for token in prompt[cached:]]
            with timer.attempt(row):
                _take_turns(row, timer, partial(_generate, engine, cached=cached), other, prompt, miss_logits)


def _generate(engine: Engine, prompt: list[int], cached: int) -> tuple[float, Tensor]:
    """Microseconds to the first token, and its logits."""
    (result,) = engine.generate([prompt], 1, return_logits=True)
    if result.usage.cached_tokens != cached:
        raise ValueError(f"{result.usage.cached_tokens:,} tokens were cached, and {cached:,} should be")
    assert result.seconds_to_first_token is not None and result.logits is not None
    return 1e6 * result.seconds_to_first_token, result.logits


def _take_turns(
    row: Row, timer: Timer, generate: Callable, other: list[int], prompt: list[int], miss_logits: Tensor
) -> None:
    samples: list[float] = []
    while len(samples) < timer.rounds and sum(samples) < 1e6 * timer.case_seconds / 4:
        (first, _), (second, logits) = generate(other), generate(prompt)
        samples += first, second
        row.hit_equals_miss = torch.equal(logits, miss_logits)
        if not row.hit_equals_miss:
            row.drop("wrong", "its logits differ from those of the miss")
            return
    row.record(samples)
