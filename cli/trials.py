"""Seeded random trials of attention over all of its options, for `prefixattn verify` and the tests."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from prefixattn.bench.batches import Format, Inputs, RequestSpec, int32, make_inputs, own
from prefixattn.counts import cdiv
from prefixattn.ops.backends import UnsupportedError

BATCHES_PER_FORMAT = 8  # neighbouring seeds share a format and options, and so a compilation
PLAIN_DIMS = 128, 64, 256  # of the first families, which have no options: all that the Hopper kernel is built for
FEATURES = (
    *("dim 64", "dim 128", "dim 256", "other dims", "bfloat16", "float16", "float32", "FP8", "pages", "dense"),
    *("causal=False", "window", "softmax_scale", "softcap", "sinks", "alibi_slopes", "first_slot"),
)


class MismatchError(AssertionError):
    pass


def check_close(inputs: Inputs, out: Tensor, lse: Tensor | None = None) -> None:
    """Against the reference. Weights and output each round once to q's dtype, and all else is float32."""
    expected, expected_lse = inputs.expected(return_lse=True)
    magnitude = replace(inputs, v_cache=inputs.v_cache.float().abs()).expected()
    float32_error = torch.finfo(torch.float32).eps * (128 + 4 * _logit_size(inputs))
    tolerance = (torch.finfo(out.dtype).eps + float32_error) * magnitude + float32_error
    if wrong := int((~((out - expected).abs() <= tolerance)).sum()):
        raise MismatchError(f"{wrong} of {out.numel()} outputs are too far from the reference")
    if lse is not None and not torch.allclose(lse.double(), expected_lse, float32_error, float32_error):
        raise MismatchError("the log-sum-exp is too far from the reference")


def _logit_size(inputs: Inputs) -> float:
    """About the largest logit, for keys of unit size. Its rounding errors grow with it."""
    scale = inputs.options.get("softmax_scale") or inputs.q.shape[2] ** -0.5
    return 4 * scale * float(inputs.q.float().nan_to_num().norm(dim=2).max()) if len(inputs.q) else 0.0


def check_equal(what: str, results: Sequence[Tensor], others: Sequence[Tensor], by_chance: bool = False) -> None:
    """The "torch" back end is equal `by_chance`: about one float32 in 10**7 rounds the other way."""
    for a, b in zip(results, others, strict=True):
        excused = by_chance and a.dtype == torch.float32 and (a != b).sum() == 1 and torch.equal(a.nextafter(b), b)
        if (count := count_differences(a, b)) and not excused:
            raise MismatchError(f"{what}: {count} of {a.numel()} elements differ")


def count_differences(a: Tensor, b: Tensor) -> int:
    """Of elements whose bytes differ. `torch.equal` would take -0 for 0."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        raise MismatchError(f"{a.dtype} {list(a.shape)} is compared with {b.dtype} {list(b.shape)}")
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.itemsize]
    return int((a.view(integer) != b.view(integer)).sum())


def expose_rounding(inputs: Inputs) -> None:
    """Change paged inputs so that a regrouped sum shows. Normal data adds up almost exactly, then rounds to 16 bits.

    So terms get many sizes, and the longest request's even channels cancel, which leaves their rounding errors alone.
    Half of the rows are so sharp that their maxima move by more than the kernels' slack.
    """
    q, page, device = inputs.q, inputs.k_cache.shape[1], inputs.q.device
    sharpness = 3 + 21 * torch.randint(2, (*q.shape[:2], 1), device=device)
    q *= 2.0 ** -torch.randint(12, q.shape, device=device) * sharpness
    k = inputs.k_cache.float()
    v = inputs.v_cache.float() * 2.0 ** torch.randint(-5, 6, k.shape, device=device)
    request = max(range(len(inputs.keys)), key=lambda r: inputs.keys[r] * bool(inputs.fresh[r]))
    keys = torch.arange(inputs.keys[request], device=device)
    slots, twins = (inputs.pages[request, keys // page], keys % page), keys & ~32
    is_paired = keys < (inputs.keys[request] - inputs.fresh[request]) // 64 * 64
    signs = torch.where(keys & 32 > 0, -1, 1) * is_paired
    k[slots] = k[slots][twins]
    v[..., ::2][slots] = v[..., ::2][slots][twins] * signs[:, None, None]
    inputs.k_cache.copy_(k)
    inputs.v_cache.copy_(v)


def spoil_unseen_slots(inputs: Inputs) -> None:
    """Put NaN in every slot that no row sees, and -1 in the unused columns of the table."""
    (pool, page), device, table = inputs.k_cache.shape[:2], inputs.q.device, inputs.block_table
    seen = torch.zeros(pool, page, dtype=torch.bool, device=device)
    shifts = inputs.options.get("first_slot", torch.zeros(len(inputs.keys), dtype=torch.int32)).tolist()
    for request, (fresh, keys, shift) in enumerate(zip(inputs.fresh, inputs.keys, shifts)):
        first = max(keys - fresh + 1 - (inputs.options.get("window") or keys + 1), 0) + shift
        slots = torch.arange(first, keys + shift if fresh else first, device=device)
        seen[request if table is None else table[request, slots // page], slots % page] = True
        if table is not None:
            table[request, cdiv(keys + shift, page) :] = -1
    for cache in inputs.k_cache, inputs.v_cache:
        cache.copy_(torch.where(seen[..., None, None], cache.float(), math.nan))


def _draw_format(rng: random.Random, usual: bool, heads: tuple[int, int, int] | None, fp8: bool) -> Format:
    """The usual ones suit the Hopper kernel."""
    kv_heads = rng.choice([1, 1, 2, 3])
    group = rng.choice([1, 2, 3, 4, 4, 5, 7, 8, 16, rng.randint(1, 64) if kv_heads == 1 else 6])
    dim = rng.choice([64, 64, 128, 128, 256]) if usual else 8 * rng.randint(1, 32)
    page = rng.choice([8, 16, 16, 24, 128, 544]) if usual else rng.choice([1, 16, rng.randint(2, 300)])
    dtype = rng.choice([torch.bfloat16, torch.float16, torch.bfloat16 if usual else torch.float32])
    return Format(*heads or (group * kv_heads, kv_heads, dim), page, dtype, rng.random() < 0.4 and fp8 and not usual)


def _draw_options(rng: random.Random, format: Format, device: torch.device) -> dict[str, Any]:
    def scale() -> Tensor | float:
        shape = rng.choice([None, (), (format.kv_heads,)])
        return rng.uniform(0.5, 1.5) if shape is None else torch.rand(shape, device=device) + 0.5

    mask: Any = rng.choice(
        [{}, {}, {"causal": False}, {"window": rng.choice([1, 5, 128])}, {"window": rng.randint(2, 900)}]
    )
    optional = {
        "softmax_scale": rng.uniform(0.3, 1.5) / math.sqrt(format.dim),
        "softcap": rng.choice([2.0, 30.0, 50.0]),
        "sinks": 3 * torch.randn(format.q_heads, device=device),
        "alibi_slopes": 2 ** (-10 * torch.rand(format.q_heads, device=device)),
    }
    scales = {"k_scale": scale(), "v_scale": scale()} if format.fp8 else {}
    return {**mask, **scales, **{name: value for name, value in optional.items() if rng.random() < 0.3}}


def _draw_requests(rng: random.Random, longest: int, most_fresh: int) -> list[RequestSpec]:
    """A miss, a long hit, an idle request, and a family with two levels of shared pages."""
    root, branch = ("root", rng.randint(longest // 4, longest // 2)), ("branch", rng.randint(0, longest // 2))
    family = [
        RequestSpec(
            [root, *[branch] * rng.randint(0, 1), ("own", rng.choice([0, rng.randint(1, 150)]))], rng.randint(1, 3)
        )
        for _ in range(rng.randint(0, 4))
    ]
    requests = [
        own(0, rng.randint(1, most_fresh)),
        own(rng.randint(1, longest), rng.randint(1, 20)),
        own(5, 0),
        *family,
    ]
    return rng.sample(requests, len(requests))


def draw_trial(
    seed: int, device: torch.device, longest: int, heads: tuple[int, int, int] | None = None, fp8: bool = True
) -> Inputs:
    """`heads` fixes the query heads, the KV heads and the dim. Requests have up to about `longest` keys."""
    torch.manual_seed(seed)
    family = seed // BATCHES_PER_FORMAT
    fixed, rng = random.Random(f"format {family}"), random.Random(seed)
    format = _draw_format(fixed, family % 2 == 0, heads, fp8)
    dense, head_major, shifted = (fixed.random() < 0.2 for _ in range(3))
    options = _draw_options(fixed, format, device)
    if family < len(PLAIN_DIMS):
        dtype = torch.float16 if family == 1 else torch.bfloat16
        format, options, dense, shifted = Format(*heads or (8, 2, PLAIN_DIMS[family]), 16, dtype), {}, False, False
    most_fresh = min(max(longest // (format.q_heads // format.kv_heads), 20), longest // 4)
    inputs = make_inputs(_draw_requests(rng, longest, most_fresh), format, device, **options)
    expose_rounding(inputs)
    if dense:
        inputs = inputs.repaged(None)
    if shifted:  # left padding, or with a window, old keys that were dropped
        cached = [keys - fresh for keys, fresh in zip(inputs.keys, inputs.fresh)]
        shifts = [rng.randint(-5000 * (count >= options.get("window", math.inf)), count) for count in cached]
        keys = [keys - shift for keys, shift in zip(inputs.keys, shifts)]
        inputs = replace(inputs, keys=keys, options={**options, "first_slot": int32(shifts, device)})
    if head_major:
        k_cache, v_cache = (c.transpose(1, 2).contiguous().transpose(1, 2) for c in (inputs.k_cache, inputs.v_cache))
        inputs = replace(inputs, k_cache=k_cache, v_cache=v_cache)
    spoil_unseen_slots(inputs)
    return inputs


def run_trial(inputs: Inputs, backend: str, seed: int) -> tuple[Tensor, Tensor] | None:
    """The output and log-sum-exp, once they have passed every check; None if the back end does not take the call."""
    rng, plan = random.Random(seed), inputs.plan()
    try:
        result = inputs.attend(backend, plan=plan, return_lse=True)
    except UnsupportedError:
        return None
    check_close(inputs, *result)

    def same(what: str, other: Inputs, rows: slice, **extra: Any) -> None:
        others = other.attend(backend, return_lse=True, **extra)
        check_equal(what, [part[rows] for part in result], others, by_chance=backend == "torch")

    same("with and without a plan", inputs, slice(None))
    if backend in ("hopper", "triton"):
        same("planned on the host and on the device", inputs, slice(None), plan=inputs.plan(planner="device"))
    if inputs.options.get("causal", True):
        request = max(range(len(inputs.fresh)), key=inputs.fresh.__getitem__)
        first = rng.randrange(inputs.fresh[request])
        hit, rows = inputs.part(request, first, rng.choice([first + 1, inputs.fresh[request]]))
        same("hit against miss", hit, rows, plan=hit.plan(max_tokens=len(hit.q) + 3, max_requests=2))
    request = max(range(len(inputs.keys)), key=lambda r: inputs.keys[r] * bool(inputs.fresh[r]))
    alone, rows = inputs.part(request, 0, inputs.fresh[request])
    page = None if inputs.block_table is None else inputs.k_cache.shape[1]
    same("alone on other pages against in its batch", alone.repaged(page), rows)
    return result


def describe_trial(inputs: Inputs) -> str:
    (_, q_heads, dim), (_, page, kv_heads, _) = inputs.q.shape, inputs.k_cache.shape
    dtypes = "/".join(dict.fromkeys(str(t.dtype).removeprefix("torch.") for t in (inputs.q, inputs.k_cache)))
    options = [
        name if isinstance(value, Tensor | float) else f"{name}={value}" for name, value in inputs.options.items()
    ]
    layout = "dense" if inputs.block_table is None else f"pages of {page}"
    return ", ".join([f"{q_heads}/{kv_heads} heads of {dim}", dtypes, layout, *options])


def trial_features(inputs: Inputs) -> set[str]:
    """Those of `FEATURES` that a trial has."""
    dim, dtype = inputs.q.shape[2], str(inputs.q.dtype).removeprefix("torch.")
    found = {f"dim {dim}" if dim in PLAIN_DIMS else "other dims", dtype, *inputs.options}
    found |= {"dense" if inputs.block_table is None else "pages", f"causal={inputs.options.get('causal', True)}"}
    return (found | {"FP8"} if inputs.k_cache.itemsize == 1 else found) & set(FEATURES)
