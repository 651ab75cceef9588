"""Attention against the reference and against itself, on every back end."""

import contextlib
import copy
import math
import pickle
from dataclasses import replace
from unittest import mock

import pretend_cuda
import pytest
import torch
from attention_tools import assert_same_bits, sms, workers
from cards import captured

from prefixattn import ops
from prefixattn.bench.batches import Format, Inputs, RequestSpec, int32, make_inputs, own
from prefixattn.cli.trials import (
    BATCHES_PER_FORMAT,
    check_close,
    check_equal,
    draw_trial,
    expose_rounding,
    run_trial,
    spoil_unseen_slots,
)
from prefixattn.ops import backends
from prefixattn.ops.checks import limits

SMALL = Format(4, 1, 64)
HOPPER_FAMILIES = {0, 1, 2, 4, 6, 8, 10, 12, 14, 16}  # those of the first 20 that the Hopper kernel takes


@pytest.fixture(autouse=True)
def _few_sms(request, device):
    """The interpreter takes its time over each program, busy or not. A CPU plans for its threads, as for users."""
    interpreted = "backend" in request.fixturenames and request.getfixturevalue("backend") in ("hopper", "triton")
    with sms(6) if interpreted and device.type == "cpu" else contextlib.nullcontext():
        yield


def serve(inputs, backend, **extra):
    """With a plan. A back end that cannot take the call must say so, and hands it to the Triton kernel."""
    try:
        return inputs.attend(backend, plan=inputs.plan(), **extra)
    except backends.UnsupportedError:
        assert backend == "hopper"
        assert backends.why_not_hopper(
            inputs.q.device, inputs.k_cache.dtype, inputs.q.shape[2], inputs.k_cache.shape[1]
        )
        pytest.skip("the Triton kernel's")


def draw_family(family, device):
    return draw_trial(family * BATCHES_PER_FORMAT, device, 1_100, fp8=backends.has_fp8(device))


@pytest.mark.parametrize("family", range(20))
@pytest.mark.parametrize("backend", ["cpu", "torch"], indirect=True)
def test_all_options_together_match_the_reference_and_keep_their_bits(backend, family, device):
    assert run_trial(draw_family(family, device), backend, family)


@pytest.mark.parametrize(
    "family", [f if f in (1, 3, 6) else pytest.param(f, marks=pytest.mark.slow) for f in range(20)]
)
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_all_options_together_do_so_on_both_gpu_kernels(backend, family, device):
    inputs = draw_family(family, device)
    plain, hopper = run_trial(inputs, backend, family), run_trial(inputs, "hopper", family)
    assert plain
    assert bool(hopper) == (backends.capability(device) == 90 and family in HOPPER_FAMILIES)
    if hopper:
        check_equal("kernels", hopper, plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_hit_of_any_length_has_the_bits_of_the_miss(dtype, device, backend):
    miss = make_inputs([own(0, 1_100)], Format(1, 1, 64, 16, dtype), device)
    miss.q *= 4
    out = serve(miss, backend)
    check_close(miss, out)
    for first, last in (1, 130), (127, 129), (512, 513), (1_000, 1_030), (1_099, 1_100):
        hit, rows = miss.part(0, first, last)
        assert_same_bits(serve(hit, backend), out[rows])


def test_splitting_moves_no_bit(device, backend):
    inputs = make_inputs([own(2_300, 20)], SMALL, device)
    inputs.q *= 4
    with workers(1, backend):
        plan = inputs.plan()
        assert plan.schedule.partials == 0
        whole = inputs.attend(backend, plan=plan)
    for count in 2, 16:
        with workers(count, backend):
            assert inputs.plan().schedule.partials > 0
            assert_same_bits(serve(inputs, backend), whole)
            assert_same_bits(inputs.attend(backend), whole)


@pytest.mark.parametrize("dim", [128, 256])
def test_the_strips_of_wide_and_narrow_items_move_no_bit(dim, device, backend):
    miss = make_inputs([own(0, 128)], Format(1, 1, dim), device)
    expose_rounding(miss)
    hit, rows = miss.part(0, 112, 128)
    whole = miss.attend(backend, return_lse=True)
    check_equal(
        "hit against miss", [part[rows] for part in whole], hit.attend(backend, return_lse=True), backend == "torch"
    )


@pytest.mark.parametrize("options", [{}, {"window": 1_150}, {"causal": False}], ids=str)
def test_sharing_moves_no_bit(options, device, backend):
    requests = [RequestSpec([("root", 600), (str(r % 2), 850), ("own", 7 * r)], 1 + r % 2) for r in range(6)]
    inputs = make_inputs(requests, SMALL, device, **options)
    inputs.q *= 4
    spoil_unseen_slots(inputs)
    with workers(1, backend):
        plan = inputs.plan()
        assert plan.shares and len(plan.schedule.passes) == 2
        assert_same_bits(inputs.attend(backend, plan=plan), serve(inputs.repaged(16), backend))


@pytest.mark.parametrize("suffix", [16, 17, 129])
def test_a_neighbour_moves_no_bit(suffix, device, backend):
    inputs = make_inputs([own(128, 1), own(3, suffix)], SMALL._replace(q_heads=1), device)
    alone, rows = inputs.part(0, 0, 1)
    assert_same_bits(inputs.attend(backend)[rows], alone.attend(backend))


def test_splitting_heads_over_ranks_moves_no_bit(device, backend):
    inputs = make_inputs([own(600, 3)], Format(8, 2, 64), device)
    rank = replace(inputs, q=inputs.q[:, 6:], k_cache=inputs.k_cache[:, :, 1:], v_cache=inputs.v_cache[:, :, 1:])
    assert_same_bits(serve(rank, backend), serve(inputs, backend)[:, 6:])


@pytest.mark.parametrize("page", [1, 8, 24, 192, 256, 544, None])
def test_the_page_size_moves_no_bit(page, device, backend):
    size = page or 100
    inputs = make_inputs([own(keys - 1, 1) for keys in (size, size + 1, 2 * size + 1)], SMALL, device)
    spoil_unseen_slots(inputs)
    assert_same_bits(serve(inputs.repaged(page), backend), serve(inputs, backend))


def test_strided_tensors_are_read_in_place(device, backend):
    inputs = make_inputs([own(200, 3), own(17, 2)], Format(4, 2, 64), device)
    expected = serve(inputs, backend)
    k, v, table = inputs.k_cache, inputs.v_cache, inputs.block_table
    fused_q = torch.cat([inputs.q, inputs.q], 1)[:, 4:]
    for k_view, v_view in (
        torch.stack([k, v], 1).unbind(1),
        torch.stack([k, v], 3).unbind(3),
        [cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in (k, v)],
        torch.cat([k, v], 3).transpose(1, 2).contiguous().transpose(1, 2).split(64, -1),  # vLLM's
    ):
        views = replace(
            inputs, q=fused_q, k_cache=k_view, v_cache=v_view, block_table=table.repeat(1, 2)[:, table.shape[1] :]
        )
        out = torch.empty(4, 5, 64, dtype=k.dtype, device=device).transpose(0, 1)
        assert serve(views, backend, out=out) is out
        assert_same_bits(out, expected)


def test_a_cache_is_never_copied(device, backend):
    """Each of these would take a terabyte."""
    inputs = make_inputs([own(9, 1)], SMALL, device)
    k_cache, v_cache = (cache.expand(2**29, -1, -1, -1) for cache in (inputs.k_cache, inputs.v_cache))
    huge = replace(inputs, k_cache=k_cache, v_cache=v_cache)
    backend = "triton" if backend == "hopper" else backend  # TMA takes no stride of 0
    assert_same_bits(huge.attend(backend), inputs.attend(backend))


def test_offsets_past_32_bits(device, backend):
    k_cache, v_cache = torch.empty(131_073, 2, 8, 8, 128, dtype=torch.bfloat16, device=device).unbind(1)
    sevens = torch.full((1, 8, 128), 7.0, dtype=torch.bfloat16, device=device)
    ops.write_kv(sevens, sevens, k_cache, v_cache, int32([131_072 * 8], device), backend=backend)
    inputs = Inputs(torch.zeros_like(sevens), k_cache, v_cache, int32([[131_072]], device), [1], [1])
    assert_same_bits(serve(inputs, backend), sevens)


@pytest.mark.parametrize("keys", [1, 15, 17])
def test_garbage_in_unused_slots_is_not_seen(keys, device, backend):
    inputs = make_inputs([own(keys - 1, 1), own(300, 0)], SMALL, device)
    inputs.q.zero_()
    inputs.v_cache.fill_(2)
    spoil_unseen_slots(inputs)
    assert inputs.v_cache.isnan().any() and (inputs.block_table == -1).any()
    assert (serve(inputs, backend) == 2).all() and (inputs.attend(backend) == 2).all()


def test_an_idle_request_leaves_its_neighbours_unchanged(device, backend):
    inputs = make_inputs([own(20, 1), own(30, 0), own(40, 1)], SMALL, device)
    busy = replace(inputs, block_table=inputs.block_table[::2], fresh=[1, 1], keys=[21, 41])
    assert_same_bits(serve(inputs, backend), serve(busy, backend))


@pytest.mark.parametrize("requests", [[], [own(5, 0)]])
def test_a_batch_with_no_tokens_gives_an_empty_tensor(requests, device, backend):
    inputs = make_inputs(requests, SMALL, device)
    for plan in None, inputs.plan(), inputs.plan(max_tokens=4, max_requests=2):
        out, lse = inputs.attend(backend, plan=plan, return_lse=True)
        assert out.shape == (0, 4, 64) and lse.shape == (0, 4)


@pytest.mark.parametrize("causal", [True, False])
def test_rows_with_no_keys_and_padding_rows_give_zero(causal, device, backend):
    inputs = make_inputs([own(5, 2), own(5, 1)], SMALL, device, causal=causal)
    inputs = replace(inputs, q=inputs.q.repeat(2, 1, 1), keys=[0, 6])
    spoil_unseen_slots(inputs)
    for plan in None, inputs.plan(max_tokens=9):
        out, lse = inputs.attend(backend, plan=plan, return_lse=True, out=torch.full_like(inputs.q, math.nan))
        check_close(inputs, out, lse)
        assert (out[[0, 1, 3, 4, 5]] == 0).all() and (lse[[0, 1, 3, 4, 5]] == -math.inf).all()


def test_non_causal_attention_takes_more_queries_than_keys(device, backend):
    inputs = replace(make_inputs([own(0, 40)], SMALL, device, causal=False), keys=[7])
    check_close(inputs, *serve(inputs, backend, return_lse=True))


def test_one_requests_nan_stays_its_own(device, backend):
    inputs = make_inputs([RequestSpec([("doc", 1_024), ("own", 20)], 1)] * 2, SMALL, device)
    assert inputs.plan().shares
    clean = serve(inputs, backend)
    inputs.q[0] = inputs.k_cache[inputs.block_table[0, 64:]] = inputs.v_cache[inputs.block_table[0, 64:]] = math.nan
    out = serve(inputs, backend)
    assert out[0].isnan().all()
    assert_same_bits(out[1], clean[1])


def test_equal_later_pages_give_no_false_sharing(device, backend):
    inputs = make_inputs([RequestSpec([("doc", 1_024), ("own", 16)], 1)] * 2, SMALL, device)
    inputs.block_table[1, 0] = inputs.block_table[1, 64]
    assert_same_bits(serve(inputs, backend), inputs.attend(backend))


@pytest.mark.parametrize("heads", [(6, 2), (10, 2), (14, 2), (32, 1), (63, 1), (64, 1), (3, 3)])
def test_each_group_reads_its_own_kv_head(heads, device, backend):
    inputs = make_inputs([own(20, 3)], Format(*heads, 64), device)
    constants = torch.arange(1.0, heads[1] + 1, device=device)
    inputs.q.zero_()
    inputs.v_cache[:] = constants[:, None]
    assert (serve(inputs, backend) == constants.repeat_interleave(heads[0] // heads[1])[:, None]).all()


@pytest.mark.parametrize("dim", [8, 64, 72, 80, 96, 128, 136, 256])
def test_the_last_channel_counts_and_the_scale_is_the_true_dims(dim, device, backend):
    inputs = make_inputs([own(600, 2)], Format(2, 1, dim), device)
    inputs.q *= 16
    inputs.q[..., :-1] = 0
    with workers(1, backend):
        check_close(inputs, *serve(inputs, backend, return_lse=True))


def test_a_window_may_hide_a_whole_tile(device, backend):
    inputs = make_inputs([own(256, 128)], Format(1, 1, 64, dtype=torch.float16), device, window=4)
    inputs.q.zero_()
    inputs.v_cache[inputs.block_table[0]] = torch.arange(384, device=device).half().view(-1, 16, 1, 1)
    assert (serve(inputs, backend) == torch.arange(256, 384, device=device)[:, None, None] - 1.5).all()


def test_pages_behind_the_window_may_be_reused_or_gone(device, backend):
    inputs = make_inputs([own(39, 1)], SMALL, device, window=8)
    inputs.q.zero_()
    inputs.v_cache.fill_(1)
    spoil_unseen_slots(inputs)
    assert inputs.v_cache[inputs.block_table[0, :2]].isnan().all()
    inputs.block_table[0, 0] = -1
    assert (serve(inputs, backend) == 1).all() and (inputs.attend(backend) == 1).all()


def test_padded_and_dropped_slots_move_no_bit(device, backend):
    inputs = make_inputs([own(700, 2)], SMALL, device, window=300).repaged(None)
    expected = serve(inputs, backend)
    for shift in 37, -401:
        k_cache, v_cache = (
            torch.nn.functional.pad(c, (0, 0, 0, 0, shift, 0), value=math.nan) for c in inputs.args[1:3]
        )
        moved = replace(inputs, k_cache=k_cache, v_cache=v_cache)
        assert_same_bits(serve(moved, backend, first_slot=int32([shift], device)), expected)


def test_requests_packed_into_one_dense_page_keep_their_bits(device, backend):
    inputs = make_inputs([own(140, 2), own(3, 1)], SMALL, device).repaged(None)
    k_cache, v_cache = (torch.cat([c[0, :142], c[1, :4]]).expand(2, -1, -1, -1) for c in inputs.args[1:3])
    packed = replace(inputs, k_cache=k_cache, v_cache=v_cache)
    assert_same_bits(packed.attend(backend, first_slot=int32([0, 142], device)), inputs.attend(backend))


@pytest.mark.parametrize("backend", ["triton", "cpu"], indirect=True)
def test_equal_pages_at_other_positions_are_not_shared(device, backend):
    inputs = make_inputs([RequestSpec([("doc", 1_100)], 1)] * 2, SMALL, device, first_slot=int32([0, 5], device))
    inputs = replace(inputs, keys=[1_101, 1_096])
    assert inputs.plan().shares
    check_close(inputs, serve(inputs, backend))


@pytest.mark.parametrize("per_head", [False, True])
def test_fp8_values_are_read_back_scaled_and_quantized(per_head, device, backend):
    if not backends.has_fp8(device):
        pytest.skip("needs sm_89")
    scales = {"k_scale": 0.5, "v_scale": torch.tensor([4.0], device=device) if per_head else 4.0}
    inputs = make_inputs([own(0, 1), own(0, 1)], SMALL._replace(fp8=True), device, **scales)
    v = torch.tensor([1024.0, 1040.0], device=device).bfloat16().view(2, 1, 1).repeat(1, 1, 64)
    ops.write_kv(v, v, inputs.k_cache, inputs.v_cache, inputs.block_table[:, 0] * 16, backend=backend, **scales)
    inputs.q.zero_()
    assert (serve(inputs, backend) == 1024).all()


def test_the_longest_context_is_served(device, backend):
    """Through a window, so that the interpreter has few tiles to read."""
    inputs = make_inputs([own(255, 1)], SMALL, device, window=200, alibi_slopes=torch.rand(4, device=device))
    table = inputs.block_table.repeat(1, limits.MAX_CONTEXT // 256)
    longest = replace(inputs, block_table=table, keys=[limits.MAX_CONTEXT])
    check_close(longest, *serve(longest, backend, return_lse=True))
    check_close(longest, longest.attend(backend))


def test_the_largest_batch_is_served(device):
    if pretend_cuda.capability():
        pytest.skip("takes the interpreter too long")
    inputs = make_inputs([own(3, 1)] * limits.MAX_REQUESTS, Format(1, 1, 8), device)
    inputs.q.zero_()
    expected = inputs.v_cache[inputs.block_table[:, 0], :4].double().mean(1)
    torch.testing.assert_close(inputs.attend(), expected.bfloat16())


def test_one_plan_serves_changing_batches_in_place(device, backend):
    family = [RequestSpec([("doc", 1_200), ("own", r)], 1) for r in range(4)]
    inputs = make_inputs([*family, own(0, 9), own(1_500, 1)], SMALL, device)
    expected = serve(inputs, backend)
    plan = inputs.plan(max_tokens=16, max_requests=8)
    batch, schedule = (plan.cu_seqlens_q, plan.seqused_k, plan.block_table), plan.schedule
    q, out = (inputs.q.new_zeros(16, 4, 64) for _ in "qo")

    def step():
        ops.paged_attention(q, inputs.k_cache, inputs.v_cache, *batch, plan=plan, out=out, backend=backend)

    step()
    if device.type == "cuda" and backend != "torch":
        with captured(device) as graph:
            step()
        step = graph.replay
    for first, last in (5, 6), (0, 4), (2, 2), (3, 6):
        rows = slice(inputs.starts[first], inputs.starts[last])
        starts = int32(start - rows.start for start in inputs.starts[first : last + 1])
        plan.update(starts, int32(inputs.keys[first:last]), inputs.block_table[first:last].cpu())
        count = rows.stop - rows.start
        q[:count] = inputs.q[rows]
        step()
        assert plan.schedule is schedule and (out[count:] == 0).all()
        assert_same_bits(out[:count], expected[rows])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
def test_a_call_with_no_plan_can_be_captured(device, backend):
    inputs = make_inputs([own(3_000, 2), own(100, 30)], Format(8, 2), device)
    inputs.attend(backend)
    with captured(device) as graph:
        out = inputs.attend(backend)
    inputs.seqused_k -= 50
    graph.replay()
    assert_same_bits(out, serve(inputs, backend))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
@pytest.mark.parametrize(
    "fault",
    [
        {"cu_seqlens_q": [0, 9, 2]},
        {"cu_seqlens_q": [-3, 2, 4]},
        {"cu_seqlens_q": [0, 2, 2**31 - 1]},
        {"seqused_k": [-5, 1]},
        {"seqused_k": [700, 700]},
        {"block_table": [[-1, 3], [2**31 - 1, -(2**31)]]},
        {"first_slot": [2**31 - 1, -(2**31)]},
    ],
    ids=str,
)
def test_values_that_the_host_cannot_see_never_lead_outside_a_tensor(fault, device, backend):
    """Every tensor lies between moats of NaN, or of page numbers that would crash."""

    def moated(tensor, filler):
        whole = torch.full((3 * len(tensor) + 2000, *tensor.shape[1:]), filler, dtype=tensor.dtype, device=device)
        return whole, whole[1000 + len(tensor) : 1000 + 2 * len(tensor)].copy_(tensor)

    inputs = make_inputs([own(20, 2), own(10, 2)], SMALL, device)
    inputs = inputs.repaged(None) if "first_slot" in fault else inputs
    names = "q", "k_cache", "v_cache", "cu_seqlens_q", "seqused_k", "block_table"
    call = {**dict(zip(names, inputs.args)), **{name: int32(values, device) for name, values in fault.items()}}
    call = {n: t if t is None else moated(t, math.nan if t.is_floating_point() else 2**30)[1] for n, t in call.items()}
    around, out = moated(torch.zeros_like(inputs.q), math.nan)
    ops.paged_attention(**call, out=out, backend=backend)
    assert out.isfinite().all() and around.isfinite().sum() == out.numel()


@pytest.mark.parametrize("options", [{}, {"window": 5}, {"softcap": 20.0}], ids=str)
@pytest.mark.parametrize(("side", "bad"), [(1, math.inf), (1, math.nan), (0, -math.inf)])
def test_a_token_that_is_not_finite_spoils_only_the_rows_that_see_it(side, bad, options, device, backend):
    inputs = make_inputs([own(0, 40)], Format(4, 2, 64, dtype=torch.float16), device, **options)
    clean = serve(inputs, backend)
    fresh = torch.ones(2, 1, 2, 64, dtype=torch.float16, device=device)
    fresh[:, 0, 0] = torch.stack([cache[inputs.block_table[0, 1], 14, 0] for cache in inputs.args[1:3]])
    fresh[side, 0, 1, 63] = bad
    ops.write_kv(*fresh, inputs.k_cache, inputs.v_cache, inputs.block_table[0, 1:2] * 16 + 14, backend=backend)
    clean[30 : 30 + options.get("window", 10), 2:] = math.nan
    torch.testing.assert_close(serve(inputs, backend), clean, rtol=0, atol=0, equal_nan=True)


def test_a_plan_refuses_to_be_copied(device):
    plan = make_inputs([own(5, 1)], SMALL, device).plan()
    for duplicate in copy.copy, copy.deepcopy, pickle.dumps:
        with pytest.raises(TypeError, match="make another with plan_attention"):
            duplicate(plan)


def test_a_plan_needs_no_batch_beside_it(device, backend):
    inputs = make_inputs([own(600, 2), own(9, 1)], SMALL, device)
    for each in inputs, inputs.repaged(None):
        assert_same_bits(ops.paged_attention(*each.args[:3], plan=each.plan(), backend=backend), each.attend(backend))
    with pytest.raises(ValueError, match="leave out all three and pass a plan"):
        ops.paged_attention(*inputs.args[:4], plan=inputs.plan())


@pytest.mark.parametrize("name", ["cu_seqlens_q", "seqused_k", "block_table"])
def test_a_change_to_the_plans_own_tensors_is_refused(name, device, backend):
    inputs = make_inputs([own(600, 2), own(9, 1)], SMALL, device)
    with torch.inference_mode():
        plan = inputs.plan()
        ops.paged_attention(*inputs.args[:3], plan=plan, backend=backend)
        getattr(plan, name)[1] -= 1
    with pytest.raises(ValueError, match="was changed"):
        ops.paged_attention(*inputs.args[:3], plan=plan, backend=backend)


@pytest.mark.pretend
@pytest.mark.parametrize("maxima", [{}, {"max_tokens": 9, "max_requests": 4}], ids=["exact", "with maxima"])
@pytest.mark.parametrize("name", ["cu_seqlens_q", "seqused_k", "block_table"])
def test_a_stale_plan_is_caught_where_the_host_cannot_see(name, maxima, device):
    inputs = make_inputs([own(40, 2), own(9, 1)], SMALL, device)
    plan = inputs.plan(**maxima)
    inputs.block_table[1, 2] = -1  # which no row needs
    check_close(inputs, inputs.attend("triton", plan=plan))
    getattr(inputs, name).view(-1)[1] -= 1
    with pytest.raises(RuntimeError, match="plan was made for other"):
        inputs.attend("triton", plan=plan)
    with mock.patch.object(torch, "_assert_async", side_effect=AssertionError):
        ops.paged_attention(*inputs.args[:3], plan=plan, backend="triton")


def test_the_output_may_replace_the_queries(device, backend):
    inputs = make_inputs([own(2_300, 3), own(0, 40)], SMALL, device)
    assert_same_bits(serve(inputs, backend), serve(inputs, backend, out=inputs.q))


def test_a_huge_cap_is_all_but_none(device, backend):
    inputs = make_inputs([own(200, 3)], SMALL._replace(dtype=torch.float16), device, softcap=1e6)
    check_close(inputs, serve(inputs, backend))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_row_with_vast_logits_is_right_or_not_finite(dtype, device, backend):
    inputs = make_inputs([own(200, 8)], SMALL._replace(dtype=dtype), device)
    inputs.q *= 10 ** torch.linspace(1, 4, 8, device=device)[:, None, None]
    inputs.k_cache *= 1e4
    out, expected = serve(inputs, backend), inputs.expected()
    is_finite = out.isfinite().all(2)
    assert is_finite[:3].all() and (is_finite.all() or backend in ("hopper", "triton"))
    torch.testing.assert_close(out[is_finite].double(), expected[is_finite], rtol=0.02, atol=0.02)


def test_a_zero_has_one_sign_however_its_row_is_split(device, backend):
    """The sink takes all the weight, which leaves 0 times a negative sum."""
    inputs = make_inputs([own(1_100, 1)], SMALL, device, sinks=torch.full((4,), 1e4, device=device))
    inputs.v_cache.fill_(-1)
    for count in 1, 8:
        with workers(count, backend):
            assert_same_bits(serve(inputs, backend), torch.zeros_like(inputs.q))


@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize("name", ["q", "k_cache", "v_cache"])
@pytest.mark.parametrize("pad", [(1, 7), (0, 4)], ids=["address", "stride"])
def test_the_hopper_kernel_refuses_what_tma_cannot_read(pad, name, device, backend):
    inputs = make_inputs([own(20, 2)], Format(4, 2, 64), device)
    moved = torch.nn.functional.pad(getattr(inputs, name), pad)[..., pad[0] : pad[0] + 64]
    with pytest.raises(ValueError, match=f"strides of {name} to be nonzero multiples of 16 bytes"):
        replace(inputs, **{name: moved}).attend(backend)
