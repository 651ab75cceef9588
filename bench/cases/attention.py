"""A case of attention: its inputs, its reference, and its hit and miss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from ..batches import Format, Inputs, RequestSpec, int32, make_inputs
from ..harness.measure import measure_problem
from ..harness.records import Case, CaseResult, Row
from ..harness.timer import Outputs, Run, Timer
from ..peers.implementations import IMPLEMENTATIONS, ON_CPU, ON_GPU, as_outputs
from . import workloads

SAMPLE_TOKENS = 8  # the reference holds all their scores at once
HIT_TOKENS = 32
LEFT_PADDING = 5


@dataclass(frozen=True)
class Attention:
    """In `options`, True stands for the tensors of `sinks` and `alibi_slopes`."""

    requests: Sequence[RequestSpec]
    format: Format = field(default_factory=Format)
    options: Mapping[str, Any] = field(default_factory=dict)
    layout: Literal["paged", "head_major", "halves", "dense", "left_padded"] = "paged"

    def case(self, suite: str, name: str, on_gpu: bool) -> Case:
        (q_heads, kv_heads, dim, page, dtype, fp8), window = self.format, self.options.get("window")
        scores = workloads.count_scores(self.requests, self.options.get("causal", True), window)
        key_elements, q_elements = 2 * kv_heads * dim, q_heads * dim * sum(r.fresh for r in self.requests)
        cache_bytes = workloads.count_keys(self.requests, window) * key_elements * (1 if fp8 else dtype.itemsize)
        facts = {
            "flops": 4 * q_heads * dim * scores,
            "bytes": cache_bytes + 2 * q_elements * dtype.itemsize,
            **self.format._asdict(),
            "dtype": str(dtype).removeprefix("torch."),
            "layout": self.layout,
            **self.options,
        }
        chosen = ON_GPU if on_gpu else ON_CPU
        rows = [Row(label, implementation.kind) for label, implementation in chosen.items()]

        pool = (workloads.count_keys(self.requests) + page * len(self.requests)) * key_elements * dtype.itemsize
        reference = 8 * max(r.keys for r in self.requests) * (2 * key_elements + 4 * SAMPLE_TOKENS * q_heads)
        if on_gpu:
            held = 2 * len(rows) * q_elements * dtype.itemsize
        else:  # SDPA gathers every request's keys, in two types, and a hit needs a mask
            masks = sum(r.keys * r.fresh for r in self.requests if window or r.keys > r.fresh)
            held = (
                12 * key_elements * sum(r.keys + page for r in self.requests)
                + 64 * q_elements
                + (16 + 8 * q_heads // kv_heads) * masks
            )
        result = CaseResult(suite, name, workloads.describe(self.requests), rows, facts)
        return Case(result, self.measure, 2 * pool + max(reference, held))

    def measure(self, result: CaseResult, timer: Timer) -> None:
        measure_problem(result, timer, _Problem(self.draw(timer.device), timer.miss_tokens))

    def draw(self, device: torch.device) -> Inputs:
        heads, options = self.format.q_heads, dict(self.options)
        if "sinks" in options:  # large enough to matter, and exact in the bfloat16 that FlashAttention-3 takes
            options["sinks"] = torch.linspace(4, 10, heads, device=device).bfloat16().float()
        if "alibi_slopes" in options:
            options["alibi_slopes"] = torch.logspace(-8 / heads, -8, heads, base=2, device=device)
        inputs = make_inputs(self.requests, self.format, device, **options)
        if self.layout in ("dense", "left_padded"):
            inputs = inputs.repaged(None)
        caches: Sequence[Tensor] = inputs.k_cache, inputs.v_cache
        if self.layout == "head_major":
            caches = [cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in caches]
        if self.layout == "halves":
            caches = torch.cat(list(caches), 3).chunk(2, 3)
        if self.layout == "left_padded":
            caches = [torch.cat([cache[:, :LEFT_PADDING], cache], 1) for cache in caches]
            options["first_slot"] = int32([LEFT_PADDING] * len(self.requests), device)
        return replace(inputs, k_cache=caches[0], v_cache=caches[1], options=options)


class _Problem:
    def __init__(self, inputs: Inputs, miss_tokens: int) -> None:
        self.inputs, self.dtype, self.samples = inputs, inputs.q.dtype, []
        count = len(inputs.fresh)
        chosen = max(range(count), key=inputs.fresh.__getitem__)
        for request in {0, count // 2, count - 1, chosen}:
            fresh = inputs.fresh[request]
            size = min(fresh, SAMPLE_TOKENS)
            for first in {0, (fresh - size) // 2, fresh - size}:
                part, rows = inputs.part(request, first, first + size)
                # Without a mask a token also sees the keys after its own.
                part = part if inputs.options.get("causal", True) else replace(part, keys=[inputs.keys[request]])
                self.samples.append((rows, as_outputs(part.expected())))

        fresh = inputs.fresh[chosen]
        alone, self._rows = inputs.part(chosen, 0, fresh)
        earlier = min(inputs.keys[chosen] - fresh, miss_tokens)
        q = torch.cat([alone.q.new_empty(earlier, *alone.q.shape[1:]).normal_(), alone.q])
        self._miss = replace(alone, q=q, fresh=[len(q)])
        self._hit, _ = inputs.part(chosen, max(fresh - HIT_TOKENS, 0), fresh)

    def prepare(self, name: str) -> Run:
        return IMPLEMENTATIONS[name].prepare(self.inputs)

    def pack(self, name: str, outputs: Outputs) -> Outputs:
        return IMPLEMENTATIONS[name].pack(self.inputs, outputs)

    def keeps_bits(self, name: str, out: Tensor) -> bool:
        """The request with most fresh tokens: in the batch, alone as a short hit, and alone as a miss."""
        implementation, in_batch = IMPLEMENTATIONS[IMPLEMENTATIONS[name].alone or name], out[self._rows]
        others = (
            implementation.pack(inputs, implementation.prepare(inputs)())[0] for inputs in (self._hit, self._miss)
        )
        return all(torch.equal(other[-len(in_batch) :], in_batch[-len(other) :]) for other in others)
