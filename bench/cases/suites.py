"""Every case. With no GPU, attention is scaled down and the Llama is a small one."""

from collections.abc import Mapping
from itertools import product

import torch

from prefixattn.model import LLAMA_3_8B

from ..batches import Format, RequestSpec, own
from ..harness.records import SUITES, Case
from . import host, llama
from .attention import Attention
from .workloads import WORKLOADS

HEADS = {"64q_8kv": Format(64, 8), "28q_4kv": Format(28, 4), "32q_32kv": Format(32, 32), "9q_3kv": Format(9, 3, 64)}
HITS = [(4_000, 256), (8_000, 16), (16_000, 64), (32_000, 16), (32_000, 256)]

_MIXED = [own(16_000, 500), *[own(8_000, 1)] * 16]
OPTIONS = {
    "none": Attention(_MIXED),
    "bf16_decode": Attention(WORKLOADS["decode"]),
    "fp8_decode": Attention(WORKLOADS["decode"], Format(fp8=True)),
    "window": Attention(_MIXED, options={"window": 4096}),
    "softcap": Attention(_MIXED, options={"softcap": 2.0}),  # low, so that ignoring it gives a wrong result
    "sinks": Attention(_MIXED, options={"sinks": True}),
    "alibi": Attention(_MIXED, options={"alibi_slopes": True}),
    "non_causal": Attention(_MIXED, options={"causal": False}),
    "scale": Attention(_MIXED, options={"softmax_scale": 0.05}),
    "lse": Attention(_MIXED, options={"return_lse": True}),
    "dim_80": Attention(_MIXED, Format(dim=80)),
    "dim_256": Attention(_MIXED, Format(16, 8, 256)),
    "float16": Attention(_MIXED, Format(dtype=torch.float16)),
    "float32": Attention(_MIXED, Format(dtype=torch.float32)),
    "page_7": Attention(_MIXED, Format(page=7)),
    "dense": Attention(_MIXED, layout="dense"),
    "left_padded": Attention(_MIXED, layout="left_padded"),
    "head_major": Attention(_MIXED, layout="head_major"),
    "halves": Attention(_MIXED, layout="halves"),
}


def all_cases(on_gpu: bool, steps: Mapping[str, RequestSpec], shape: Attention | None = None) -> list[Case]:
    """`shape` is never scaled down."""
    attention = {
        "workloads": {name: Attention(requests) for name, requests in WORKLOADS.items()},
        "hits": {f"{cached}_{fresh}": Attention([own(cached, fresh)]) for cached, fresh in HITS},
        "pages": {name: Attention(requests, Format(page=128)) for name, requests in WORKLOADS.items()},
        "steps": {name: Attention([step]) for name, step in steps.items()},
        "heads": {
            f"{heads}_{name}": Attention(WORKLOADS[name], HEADS[heads])
            for heads, name in product(HEADS, ("agent_step", "shared_short", "decode"))
        },
        "options": OPTIONS,
    }
    cases = [
        (each if on_gpu else each.scaled_down()).case(suite, name, on_gpu)
        for suite, named in attention.items()
        for name, each in named.items()
    ]
    if shape:
        cases.append(shape.case("shape", "given", on_gpu))

    cases += [host.plan_case(name, requests) for name, requests in WORKLOADS.items()]
    cases += [host.call_case(WORKLOADS["small_hit"], on_gpu), host.lookup_case(120_000)]

    name, config = ("llama_3_8b", LLAMA_3_8B) if on_gpu else ("small_llama", llama.SMALL_LLAMA)
    heights = (1, 16, 64, 256, 875, 2048, 8192) if on_gpu else (1, 256)
    for (weight, size), rows in product(llama.weight_shapes(config).items(), heights):
        cases.append(llama.matmul_case(weight, rows, *size, on_gpu))
    cases += [llama.matmul_case("head", rows, config.vocab_size, config.hidden_size, on_gpu) for rows in (1, 256)]
    (step,) = WORKLOADS["agent_step"] if on_gpu else [own(2_000, 15)]
    cases.append(llama.first_token_case(name, config, step.keys - step.fresh, step.fresh))
    return sorted(cases, key=lambda case: list(SUITES).index(case.result.suite))
