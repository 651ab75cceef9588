"""The code that Triton really compiles, run on the CPU through Triton's real launcher."""

import contextlib
import math
from dataclasses import replace

import ptx_on_cpu
import pytest
import torch
from attention_tools import assert_rounded_once, assert_same_bits, sms

from prefixattn import ops, reference
from prefixattn.bench.batches import Format, RequestSpec, int32, make_inputs, own
from prefixattn.cli.trials import (
    BATCHES_PER_FORMAT,
    check_close,
    check_equal,
    draw_trial,
    expose_rounding,
    run_trial,
    spoil_unseen_slots,
)
from prefixattn.kernels.attention.records import tile_size
from prefixattn.ops import layers
from prefixattn.ops.checksum import checksum

pytestmark = [pytest.mark.compiler, pytest.mark.skipif(torch.cuda.is_available(), reason="the card runs this code")]

FP8 = torch.float8_e4m3fn
EVERY_OPTION = {"window": 700, "softcap": 30.0, "sinks": torch.arange(6.0), "alibi_slopes": 0.3 ** torch.arange(6.0)}
SCALES = {"k_scale": 1.37, "v_scale": torch.tensor([0.61, 1.13])}


@contextlib.contextmanager
def card(capability, seed=0):
    """Uninitialized tensors hold NaN here. A test that launches nothing has failed."""
    torch.use_deterministic_algorithms(True)
    try:
        with ptx_on_cpu.target(capability, seed) as launched:
            yield launched
    finally:
        torch.use_deterministic_algorithms(False)
    assert launched


def draw(format, dense, options):
    """A long hit for both warpgroups, a miss, an idle request, and three that share pages into a segment."""
    tile, group = tile_size(format.dim, format.dtype.itemsize), format.q_heads // format.kv_heads
    family = [RequestSpec([("root", 7 * tile + 16), ("own", 9 * i)], 1 + i) for i in range(1 if dense else 3)]
    inputs = make_inputs([own(8 * tile - 7, 100 // group), own(0, 3), own(5, 0), *family], format, "cpu", **options)
    expose_rounding(inputs)
    if dense:
        shifts = [37, 0, 2, 131]
        keys = [keys - shift for keys, shift in zip(inputs.keys, shifts)]
        inputs = replace(inputs.repaged(None), keys=keys, options={**options, "first_slot": int32(shifts)})
    spoil_unseen_slots(inputs)
    return inputs


def case(name, capability, format, options=None, dense=False, marks=()):
    return pytest.param(capability, format, dense, options or {}, id=f"sm_{capability}, {name}", marks=marks)


@pytest.mark.parametrize(
    ("capability", "format", "dense", "options"),
    [
        case("dim 128", 90, Format(4, 1, 128, 16)),
        case("every option", 90, Format(6, 2, 64, 8, torch.float16), EVERY_OPTION, marks=pytest.mark.slow),
        case("dim 256", 90, Format(4, 1, 256, 128), marks=pytest.mark.slow),
        case("FP8", 90, Format(8, 2, 64, fp8=True), SCALES, marks=pytest.mark.slow),
        case("FP8, not causal", 89, Format(8, 2, 64, fp8=True), {"causal": False, **SCALES}),
        case("dim 40", 80, Format(3, 1, 40, 5)),
        case("dense", 90, Format(4, 2, 64), {"window": 600}, dense=True, marks=pytest.mark.sweep),
        case("dim 128", 80, Format(4, 1, 128, 16), marks=pytest.mark.sweep),
        case("every option", 80, Format(6, 2, 40, 5, torch.float16), EVERY_OPTION, marks=pytest.mark.sweep),
        case("float32", 80, Format(4, 1, 16, dtype=torch.float32), {"softcap": 30.0}, marks=pytest.mark.sweep),
    ],
)
def test_attention_matches_the_reference_and_keeps_its_bits(capability, format, dense, options):
    """Few SMs make the kernels fold and resume, and many make them split."""
    inputs, results = draw(format, dense, options), []
    with card(capability):
        for backend in ["hopper", "triton"] if capability == 90 and not format.fp8 else ["triton"]:
            with sms(format.kv_heads):
                results.append(result := inputs.attend(backend, plan=inputs.plan(), return_lse=True))
            check_close(inputs, *result)
            with sms(8 * format.kv_heads):
                alone, rows = inputs.part(0, 0, inputs.fresh[0])
                check_equal("with no plan", [part[rows] for part in result], alone.attend(backend, return_lse=True))
                if options.get("causal", True):
                    hit, rows = inputs.part(0, 4, 6)
                    as_hit = hit.attend(backend, plan=hit.plan(), return_lse=True)
                    check_equal("hit against miss", [part[rows] for part in result], as_hit)
    check_equal("one kernel against the other", results[0], results[-1])


@pytest.mark.sweep
@pytest.mark.parametrize("capability", [80, 89, 90])
@pytest.mark.parametrize("family", range(3, 13))
def test_random_trials_of_every_option(family, capability):
    seed = family * BATCHES_PER_FORMAT
    inputs = draw_trial(seed, torch.device("cpu"), 700, fp8=capability > 80)
    with card(capability, seed), sms(6):
        results = [run_trial(inputs, backend, seed) for backend in ("hopper", "triton")]
    check_equal("one kernel against the other", results[0] or results[1], results[1])


@pytest.mark.parametrize("capability", [90, pytest.param(80, marks=pytest.mark.sweep)])
def test_the_device_planner_shares_in_eleven_launches_and_moves_no_bit(capability):
    """The family forks twice, and shares into a segment."""
    tree = [RequestSpec([("root", 600), (str(r % 2), 850), ("own", 7 * r)], 1 + r % 2) for r in range(6)]
    inputs = make_inputs([*tree, own(5, 0), own(0, 3)], Format(4, 1, 128, 16), "cpu")
    backend = "hopper" if capability == 90 else "triton"
    with card(capability) as launched, sms(1):
        plan, on_host = inputs.plan("device", max_tokens=14, max_requests=9), inputs.plan()
        assert len(launched) + 1 == 11 and plan.keys_read == on_host.keys_read  # the assertion is one more
        assert plan.schedule.items().resumes.any()
        assert_same_bits(inputs.attend(backend, plan=plan), inputs.attend(backend, plan=on_host))


def test_the_hopper_back_end_gives_many_decodes_to_the_16_row_kernel():
    inputs = make_inputs([own(130 + r, 1) for r in range(4)], Format(4, 1, 128, 16), "cpu")
    with card(90), sms(2):
        assert inputs.plan().schedule.passes[0].decodes.grid == 4
        assert_same_bits(*(inputs.attend("hopper", plan=plan, return_lse=True)[0] for plan in (inputs.plan(), None)))


@pytest.mark.parametrize(("capability", "dtype"), [(90, torch.bfloat16), (90, FP8), (89, FP8)], ids=str)
def test_write_kv_stores_the_bytes_of_the_reference(capability, dtype):
    k, v = (torch.randn(2, 7, 2, 72) * 10 ** torch.linspace(-3, 3, 72)).bfloat16()
    k[0, 0, 0] = -0.62109375  # just past a tie at the scale 1.37
    ours, expected = torch.zeros(2, 2, 3, 5, 2, 72).to(dtype)
    slots, scales = int32([14, 0, -1, 7, 8, 3, 10]), SCALES if dtype == FP8 else {}
    with card(capability):
        for part in slice(3), slice(3, 6), slice(6, 7):
            ops.write_kv(k[part], v[part], *ours, slots[part].clone(), backend="triton", **scales)
    reference.write_kv(k, v, *expected, slots, **scales)
    assert_same_bits(ours, expected)


@pytest.mark.parametrize(("capability", "dtype"), [(90, torch.bfloat16), (89, FP8)], ids=str)
def test_the_fused_write_has_the_bytes_of_its_parts(capability, dtype):
    (q, k, v), cos_sin = torch.randn(4, 11, 72).bfloat16().split([7, 2, 2], 1), torch.randn(4, 72)
    fused, parts = torch.zeros(2, 2, 3, 5, 2, 72).to(dtype)
    slots, options = int32([14, -1, 7, 3]), {"backend": "triton", **(SCALES if dtype == FP8 else {})}
    with card(capability) as launched:
        turned = ops.rope_and_write_kv(q, k, v, cos_sin, *fused, slots, **options)
        assert launched == ["write"]
        assert_same_bits(turned, layers.rope(q, cos_sin, backend="triton"))
        ops.write_kv(layers.rope(k, cos_sin, backend="triton"), v, *parts, slots, **options)
    assert_same_bits(fused, parts)


def test_merge_states_matches_the_reference():
    (a, b), (lse_a, lse_b) = torch.randn(2, 9, 3, 72).bfloat16(), torch.randn(2, 3, 9).mT
    a[0], lse_a[0] = math.nan, -math.inf
    with card(90):
        merged = ops.merge_states(a, lse_a, b, lse_b, backend="triton")
    for result, expected in zip(merged, reference.merge_states(a, lse_a, b, lse_b)):
        assert_rounded_once(result, expected)


@pytest.mark.parametrize("name", ["rms_norm", "gated_silu", "log_softmax", "rope"])
def test_a_rowwise_layer_matches_the_reference_and_keeps_its_bits(name):
    x = torch.randn(5, 3, 72).bfloat16() if name == "rope" else torch.randn(5, 1200).bfloat16()
    per_row, shared = [x, torch.randn(5, 72)][: 1 + (name == "rope")], [x[0], 1e-5] * (name == "rms_norm")
    with card(90):
        whole, again, last = (
            getattr(layers, name)(*[each[rows] for each in per_row], *shared, backend="triton")
            for rows in (slice(5), slice(5), slice(4, 5))  # the second takes the cached launcher
        )
    assert_rounded_once(whole, getattr(reference.layers, name)(*per_row, *shared))
    check_equal("rows", [again, last], [whole, whole[4:]])


def test_a_chosen_log_probability_has_the_bits_of_its_row():
    x, index = torch.randn(5, 1200).bfloat16(), torch.tensor([0, 1199, 5, 5, 77])
    with card(90):
        chosen = layers.log_softmax(x, index=index, backend="triton")
        assert_same_bits(chosen, layers.log_softmax(x, backend="triton")[range(5), index])


@pytest.mark.parametrize("capability", [80, 90])
def test_matmuls_match_the_reference_and_keep_their_bits(capability):
    """Each count of rows takes another tile."""
    x, weight, residual = (torch.randn(shape).bfloat16() for shape in ((130, 328), (144, 328), (130, 144)))
    with card(capability), sms(2):
        whole = layers.matmul(x, weight, residual=residual, backend="triton")
        assert_rounded_once(whole, reference.layers.matmul(x, weight, residual=residual), terms=328)
        gated = layers.gated_silu(layers.matmul(x, weight, backend="triton"), backend="triton")
        for rows in slice(127, 130), slice(80, 130):
            assert_same_bits(layers.matmul(x[rows], weight, residual=residual[rows], backend="triton"), whole[rows])
        for rows in slice(127, 130), slice(130):
            assert_same_bits(layers.gated_matmul(x[rows], weight, backend="triton"), gated[rows])


def test_the_checksum_is_that_of_the_other_back_ends():
    tensors = [torch.randn(size).bfloat16() for size in (70_002, 7)]
    with card(80):
        compiled = checksum(tensors, "triton")
    assert compiled == checksum(tensors, "torch")
