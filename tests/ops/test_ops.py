"""write_kv, merge_states, and all the ops as torch sees them."""

import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from attention_tools import assert_same_bits, sms
from torch.utils._python_dispatch import TorchDispatchMode

from prefixattn import ops, reference
from prefixattn.bench.batches import Format, int32, make_inputs, own
from prefixattn.ops import backends
from prefixattn.ops.checks.overlap import Apart

FP8 = torch.float8_e4m3fn
SMALL = Format(4, 2, 64)


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


@pytest.mark.parametrize("slot_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("dtype", "heads", "dim", "page"),
    [(torch.bfloat16, 8, 128, 16), (torch.float16, 3, 72, 5), (torch.float32, 9, 256, 1)],
)
def test_write_kv_writes_its_slots_and_no_other(dtype, heads, dim, page, slot_dtype, device, backend):
    _, k, v = torch.randn(6, 3, heads, dim, dtype=dtype, device=device).unbind(1)
    pool = torch.randn(9, heads, page, 2 * dim, dtype=dtype, device=device)
    expected, slots = pool.clone(), torch.tensor([5, -1, -1, 9 * page - 1, 0, -1], dtype=slot_dtype, device=device)
    ops.write_kv(k, v, *pool.transpose(1, 2).split(dim, -1), slots, backend=backend)
    reference.write_kv(k, v, *expected.transpose(1, 2).split(dim, -1), slots)
    assert_same_bits(pool, expected)


@pytest.mark.parametrize("shape", [None, (), (3,)])
def test_write_kv_rounds_and_saturates_fp8(shape, device, backend):
    if not backends.has_fp8(device):
        pytest.skip("needs sm_89")
    k, v = (torch.randn(8, 3, 64, device=device).mul(size).bfloat16() for size in (0.02, 400))
    v[0, 0, :2] = torch.tensor([math.inf, -math.inf])
    scale = 0.7 if shape is None else torch.rand(shape, device=device) + 0.5
    ours, expected = (torch.zeros(2, 1, 8, 3, 64, device=device).to(FP8) for _ in range(2))
    slots = torch.randperm(8, device=device)
    ops.write_kv(k, v, *ours, slots, k_scale=scale, v_scale=scale, backend=backend)
    reference.write_kv(k, v, *expected, slots, k_scale=scale, v_scale=scale)
    assert_same_bits(bits(ours) & ~(ours.float().isnan() * 0x80).byte(), bits(expected))  # a NaN has either sign
    assert ours[1].float().abs().max() == 448 and ours[0].float().isnan().sum() == 64


@pytest.mark.parametrize("cache_dtype", [torch.float16, FP8], ids=str)
def test_the_fused_write_has_the_bytes_of_its_parts(cache_dtype, device, backend):
    if cache_dtype == FP8 and not backends.has_fp8(device):
        pytest.skip("needs sm_89")
    q, k, v = torch.randn(5, 43, 72, device=device).half().split([37, 3, 3], 1)
    cos_sin, slots = torch.randn(5, 72, device=device), int32([14, -1, 7, 3, 0], device)
    k[2, 1, 0], cos_sin[2, 0] = 6e4, 2  # overflows only once it is turned
    fused, parts = torch.zeros(2, 2, 3, 5, 3, 72, device=device).to(cache_dtype)
    options = {"backend": backend, **({"k_scale": 0.3} if cache_dtype == FP8 else {})}
    turned = ops.rope_and_write_kv(q, k, v, cos_sin, *fused, slots, **options)
    assert_same_bits(turned, ops.layers.rope(q, cos_sin, backend=backend))
    ops.write_kv(ops.layers.rope(k, cos_sin, backend=backend), v, *parts, slots, **options)
    assert_same_bits(fused, parts)
    assert fused[0, 1, 2, 1].float().isnan().all()


@pytest.mark.gpu
def test_a_slot_that_the_host_cannot_see_writes_nothing_outside_the_pool(device):
    memory, k = torch.zeros(12, 4, 1, 8, device=device), torch.ones(3, 1, 8, device=device)
    ops.write_kv(k, k, memory[2:4], memory[8:10], int32([8, -2, 2**31 - 1], device))
    assert not memory.any()


@pytest.mark.parametrize("crossed", [False, True], ids=["own cache", "the other's"])
def test_write_kv_reads_rows_of_a_cache_before_it_overwrites_them(crossed, device, backend):
    pool = torch.randn(2, 1, 9, 2, 8, device=device).bfloat16()
    expected, rows = pool.clone(), [pool[side, 0, :8] for side in ((1, 0) if crossed else (0, 1))]
    expected[:, 0, 1:] = torch.stack(rows)
    ops.write_kv(*rows, *pool, torch.arange(1, 9, device=device), backend=backend)
    assert_same_bits(pool, expected)


def test_writing_no_tokens_changes_nothing(device, backend):
    cache = torch.ones(2, 4, 1, 8, device=device)
    ops.write_kv(cache[0, :0], cache[0, :0], cache, cache.clone(), int32([], device), backend=backend)
    assert cache.all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_merged_halves_are_attention_over_all_keys(dtype, device, backend):
    inputs = make_inputs([own(96, 5)], Format(3, 1, 72, dtype=dtype), device)
    head = replace(inputs, keys=[64], options={"causal": False})
    tail = replace(inputs, keys=[37], block_table=inputs.block_table[:, 4:])
    (out_a, lse_a), (out_b, lse_b) = (half.attend("torch", return_lse=True) for half in (head, tail))
    out, lse = ops.merge_states(out_a, lse_a.T.contiguous().T, out_b, lse_b, backend=backend)
    eps = torch.finfo(dtype).eps
    for expected, expected_lse in reference.merge_states(out_a, lse_a, out_b, lse_b), inputs.expected(return_lse=True):
        torch.testing.assert_close(out.double(), expected, rtol=4 * eps, atol=4 * eps)
        torch.testing.assert_close(lse, expected_lse.float())


@pytest.mark.parametrize("mark", [-math.inf, math.inf])
def test_an_empty_state_merges_as_nothing(mark, device, backend):
    out, lse = torch.randn(2, 3, 8, device=device), torch.randn(2, 3, device=device)
    empty = torch.full_like(out, math.nan), torch.full_like(lse, mark)
    for merge in lambda *states: ops.merge_states(*states, backend=backend), reference.merge_states:
        for a, b in zip(merge(*empty, out, lse), (out, lse)):
            assert_same_bits(a.float(), b)
        nothing, no_lse = merge(*empty, *empty)
        assert (nothing == 0).all() and (no_lse == -math.inf).all()
    assert ops.merge_states(out[:0], lse[:0], out[:0], lse[:0], backend=backend)[0].shape == (0, 3, 8)


def step(inputs, backend, plan=None):
    """Write, attend and merge. The fresh tokens take the first slots of the first request."""
    q, k_cache, v_cache, *batch = inputs
    k, v = q[:, :2] * 2, q[:, 2:] + 1
    ops.write_kv(k, v, k_cache, v_cache, batch[2][0, 0] * 16 + torch.arange(len(q), device=q.device), backend=backend)
    out, lse = ops.paged_attention(q, k_cache, v_cache, *batch, plan=plan, return_lse=True, backend=backend)
    return ops.merge_states(out, lse, q, lse, backend=backend)[0]


@pytest.mark.parametrize("planned", [False, True])
def test_every_op_passes_opcheck(planned, device, backend):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "prefixattn":
                calls.append((op, args))
            return op(*args, **kwargs or {})

    with sms(2):
        inputs = make_inputs([own(20, 2)], SMALL, device)
        plan = inputs.plan() if planned else None
        with Record():
            step(inputs.args, backend, plan)
        assert [op.name() for op, _ in calls] == [
            f"prefixattn::{n}" for n in ("write_kv", "paged_attention", "merge_states")
        ]
        for op, args in calls[1:2] if planned else calls:
            assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("planned", [False, True])
def test_compiled_steps_equal_eager_ones_and_stop_recompiling(planned, device, backend):
    torch.compiler.reset()
    compiler = "inductor" if planned and backend == "torch" else "aot_eager"
    compiled = torch.compile(step, fullgraph=True, backend=compiler)
    for turn, (cached, requests) in enumerate([(20, 2), (40, 3), (600, 4), (70, 2)]):
        with sms(2), torch.compiler.set_stance("fail_on_recompile" if turn > 1 else "default"):
            inputs = make_inputs([own(cached, 2)] * requests, SMALL, device)
            twin, plan = [tensor.clone() for tensor in inputs.args], inputs.plan() if planned else None
            assert_same_bits(compiled(inputs.args, backend, plan), step(twin, backend, plan))
            assert_same_bits(inputs.k_cache, twin[1])


@pytest.mark.parametrize("axis", [0, 1], ids=["halves", "interleaved"])
def test_compiled_code_copies_no_cache_that_is_a_view_of_one_buffer(axis, device, monkeypatch):
    def two_layers(q, caches, cos_sin, slots, batch):
        ops.write_kv(q[:, :2], q[:, 2:], *caches[0], slots)
        q = ops.paged_attention(q, *caches[0], *batch)
        q = ops.rope_and_write_kv(q, q[:, :2], q[:, 2:], cos_sin, *caches[1], slots)
        return ops.paged_attention(q, *caches[1], *batch)

    inputs, addresses, check = make_inputs([own(20, 2)], SMALL, device), set(), Apart.check
    pool, twin = (torch.stack([torch.stack(inputs.args[1:3], axis)] * 2) for _ in range(2))
    others = torch.randn(2, 64, device=device), inputs.block_table[0, :2] * 16, inputs.args[3:]
    expected = two_layers(inputs.q, [layer.unbind(axis) for layer in twin], *others)
    caches = [layer.unbind(axis) for layer in pool]
    monkeypatch.setattr(Apart, "check", lambda *args: addresses.add(args[2].data_ptr()) or check(*args))
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        assert_same_bits(torch.compile(two_layers, fullgraph=True)(inputs.q, caches, *others), expected)
    assert_same_bits(pool, twin)
    assert len(addresses - {cache.data_ptr() for layer in caches for cache in layer}) <= 2  # those of q


def test_compiled_code_may_make_its_own_plan(device):
    inputs = make_inputs([own(600, 2)], SMALL, device)
    compiled = torch.compile(lambda: inputs.attend(plan=inputs.plan()), backend="eager")
    assert_same_bits(compiled(), inputs.attend())


def test_a_plan_made_in_inference_mode_can_be_updated_outside_it(device):
    inputs = make_inputs([own(20, 2)], SMALL, device)
    with torch.inference_mode():
        plan = inputs.plan(max_tokens=4)
    plan.update(*inputs.args[3:])
    assert_same_bits(inputs.attend(plan=plan), inputs.attend())


def test_the_torch_back_end_needs_no_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch
from prefixattn.bench.batches import Format, make_inputs, own
from prefixattn.cli.trials import check_close
inputs = make_inputs([own(600, 3)], Format(4, 2, 64), "cpu")
check_close(inputs, inputs.attend(plan=inputs.plan()))
inputs.attend("triton")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.strip().endswith("backend 'triton' cannot serve this call: Triton is not installed")


def test_the_torch_back_end_joins_blocks_of_keys_and_pages_of_any_size(device, monkeypatch):
    monkeypatch.setattr("prefixattn.ops.dispatch.torch_attention.KEY_ELEMENTS", 0)
    for options in {}, {"window": 150}, {"causal": False}:
        inputs = make_inputs([own(500, 200)], Format(2, 1, 8), device, **options)
        for page in 7, 200:
            assert_same_bits(inputs.repaged(page).attend("torch"), inputs.expected().bfloat16())


def test_inductor_keeps_attention_out_of_its_cuda_graphs():
    assert torch.Tag.cudagraph_unsafe in torch.ops.prefixattn.paged_attention.default.tags


def test_the_torch_back_end_uses_no_op_that_vllms_batch_invariant_mode_replaces():
    inputs, x = make_inputs([own(20, 2), own(5, 1)], SMALL, "cpu"), torch.ones(2, 8)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as run:
        inputs.attend("torch")
        ops.layers.log_softmax(ops.layers.matmul(x, x, backend="torch"), backend="torch")
    used = {event.name.removeprefix("aten::") for event in run.events() if "baddbmm" not in str(event.cpu_parent)}
    assert "baddbmm" in used and not used & {"mm", "bmm", "addmm", "matmul", "_softmax", "_log_softmax", "mean"}
