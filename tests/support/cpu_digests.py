"""Digests of the "cpu" back end's results, on inputs that are the same on every machine. Run it to print them."""

import hashlib
import json
import math
from dataclasses import replace

import numpy as np
import torch

from prefixattn import ops
from prefixattn.bench.batches import Inputs, int32
from prefixattn.model import Engine, LlamaConfig, RopeScaling
from prefixattn.ops import layers

DTYPES = torch.bfloat16, torch.float16, torch.float32
FP8 = torch.float8_e4m3fn


def noise(label, *shape, size=1.0):
    """float32 from a hash, since the bits of torch's normal numbers depend on the CPU. Sizes span four doublings."""
    words = np.frombuffer(hashlib.shake_128(label.encode()).digest(4 * math.prod(shape)), "<i4")
    return torch.from_numpy((words / 2.0**30 / 2 ** (words & 3) * size).astype(np.float32)).view(shape)


def digest(*tensors):
    return hashlib.sha256(b"".join(t.contiguous().view(torch.uint8).numpy().tobytes() for t in tensors)).hexdigest()[
        :12
    ]


def attention_digest(dtype, dim, fp8=False, **options):
    """Two decodes and a hit that share 640 keys, and a miss."""
    k, v = noise("kv", 2, 704, 2, dim, size=2).to(dtype).split([1, 1])
    v[0, ::7] *= 2.0**-12 if dtype == torch.float16 else 2.0**-120  # so that some products are subnormal
    caches = torch.zeros(2, 44, 16, 2, dim, dtype=FP8 if fp8 else dtype)
    scales = {"k_scale": 0.013, "v_scale": torch.tensor([0.02, 1.5])} if fp8 else {}
    ops.write_kv(k[0], v[0], *caches, torch.arange(704), backend="cpu", **scales)
    table = int32([[*range(40), last] for last in (40, 41, 42)] + [[*range(43, 2, -1)]])
    fresh, q = [1, 1, 5, 20], noise("q", 27, 6, dim, size=4).to(dtype)
    inputs = Inputs(q, *caches, table, fresh, [641, 656, 650, 20], options | scales)
    out, lse = inputs.attend("cpu", return_lse=True)
    alone = replace(inputs, q=q[:1], block_table=table[:1], fresh=[1], keys=[641]).attend("cpu")
    merged = ops.merge_states(out, lse, q, lse.flip(0), backend="cpu")
    return digest(caches, out, lse, alone, *merged)


def layers_digest(dtype):
    x, weight = noise("x", 23, 602).to(dtype), noise("weight", 70, 602).to(dtype)
    weight[::5] *= 2.0**-12 if dtype == torch.float16 else 2.0**-122
    results = [
        layers.matmul(x[:rows, :inner], weight[:, :inner], residual=x[:rows, :70], backend="cpu")
        for rows in (1, 2, 7, 23)
        for inner in (576, 601)
    ]
    return digest(
        *results,
        layers.matmul(x, weight, backend="cpu"),
        layers.rms_norm(x, weight[1], 1e-5, backend="cpu"),
        layers.rope(x.unflatten(1, (7, 86)), noise("angles", 23, 86), backend="cpu"),
        layers.gated_silu(x * 32, backend="cpu"),
        layers.log_softmax(x * 8, backend="cpu"),
    )


def engine_digest(dtype):
    config = LlamaConfig(99, 48, 64, 2, 4, 2, 32, rope_theta=500000.0, rope_scaling=RopeScaling(8.0, 1.0, 4.0, 64))
    engine = Engine.from_config(config, "cpu", dtype, 256, backend="cpu")
    engine.load_weights({name: noise(name, *each.shape, size=0.5) for name, each in engine.model.weights.items()})
    results = engine.generate([list(range(40))] * 2, 6, return_logits=True, temperature=1.3, top_p=0.95, seed=[1, 2])
    return digest(*(part for each in results for part in (each.logits, each.logprobs, torch.tensor(each.token_ids))))


def all_digests():
    every_option = {"window": 300, "softcap": 5.0, "sinks": noise("sinks", 6), "alibi_slopes": noise("slopes", 6) / 64}
    found = {}
    for dtype in DTYPES:
        name = str(dtype).removeprefix("torch.")
        found[f"attention {name}"] = attention_digest(dtype, 64)
        found[f"attention {name}, options"] = attention_digest(dtype, 40, **every_option)
        found[f"attention {name}, FP8"] = attention_digest(dtype, 32, fp8=True, causal=False)
        found[f"layers {name}"] = layers_digest(dtype)
        found[f"engine {name}"] = engine_digest(dtype)
    return found


if __name__ == "__main__":
    print(json.dumps(all_digests(), indent=4))
