"""On a GPU: what never waits for it, what a CUDA graph may capture, and the assertions that take a wait's place."""

import pytest
import torch
from attention_tools import assert_same_bits, packed
from cards import captured, count_waits, never_waits

from prefixattn import ops
from prefixattn.bench.batches import Format, int32, make_inputs, own
from prefixattn.ops import layers
from prefixattn.ops.checks.assertions import assert_on_device

MAXIMA = pytest.mark.parametrize("maxima", [{}, {"max_tokens": 9, "max_requests": 3}], ids=["exact", "with maxima"])


@pytest.fixture
def inputs(device):
    return make_inputs([own(20, 2), own(5, 1)], Format(4, 1, 64), device)


@pytest.mark.gpu
def test_a_call_with_no_plan_never_waits(inputs):
    with never_waits():
        out = inputs.attend()
    assert_same_bits(out, inputs.attend(plan=inputs.plan()))


@pytest.mark.gpu
@MAXIMA
@pytest.mark.parametrize("planner", ["host", "device"])
def test_a_batch_is_planned_where_it_lies_and_nothing_waits(planner, maxima, inputs):
    batch = [each.cpu() if planner == "host" else each for each in inputs.args[3:]]
    with never_waits():
        plan = ops.plan_attention(*batch, **inputs.plan_options, **maxima)
        plan.update(*batch)
        alone, compared = ops.paged_attention(*inputs.args[:3], plan=plan), inputs.attend(plan=plan)
    assert plan.planner == planner
    for out in alone, compared:
        assert_same_bits(out, inputs.attend())


@pytest.mark.gpu
def test_what_is_said_to_wait_does(inputs):
    for call in inputs.plan, lambda: inputs.plan("device", max_requests=2), lambda: inputs.attend("torch"):
        with count_waits() as waits:
            call()
        assert waits


@pytest.mark.gpu
def test_the_other_ops_never_wait(inputs, device):
    (q, k_cache, v_cache, *_), slots = inputs.args, int32([0, 1, -1], device)
    cos_sin, lse, x = torch.randn(3, 64, device=device), torch.randn(3, 4, device=device), q.flatten(1)
    qkv, starts = packed([9, 30], device)
    with never_waits():
        ops.write_kv(q[:, :1], q[:, 1:2], k_cache, v_cache, slots)
        results = [
            ops.rope_and_write_kv(q, q[:, :1], q[:, 1:2], cos_sin, k_cache, v_cache, slots),
            *ops.merge_states(q, lse, q, lse),
            layers.log_softmax(layers.matmul(layers.rms_norm(x, x[0], 1e-5), x), index=slots.abs().long()),
            layers.gated_matmul(x, x[:2]),
        ]
        leaves = [each.detach().requires_grad_() for each in qkv]
        results += torch.autograd.grad(ops.varlen_attention(*leaves, starts, max_seqlen=30).sum(), leaves)
    assert all(result.isfinite().all() for result in results)


@pytest.mark.gpu
def test_a_backward_pass_over_many_sequences_can_be_captured(device):
    qkv, starts = packed([2, *[0] * 68, 3], device, heads=(1, 1))
    leaves = [each.detach().requires_grad_() for each in qkv]

    def step():
        return torch.autograd.grad(ops.varlen_attention(*leaves, starts), leaves, qkv[0])

    expected = step()
    with captured(device) as graph:
        replayed = step()
    graph.replay()
    torch.testing.assert_close(replayed, expected)


@pytest.mark.gpu
def test_an_update_that_a_captured_graph_would_miss_is_refused(inputs, device):
    exact, fixed, wider = inputs.plan(), inputs.plan(max_tokens=3), inputs.block_table.repeat(1, 2)
    for plan in exact, fixed:
        plan.update(*inputs.args[3:5], wider)
        plan.update(int32([0, 1, 2]), inputs.seqused_k, wider)
        ops.paged_attention(inputs.q[:2], *inputs.args[1:3], plan=plan)
        with captured(device):
            ops.paged_attention(inputs.q[:2], *inputs.args[1:3], plan=plan)
    with pytest.raises(ValueError, match="only if it has max_tokens"):
        exact.update(*inputs.args[3:])
    with pytest.raises(ValueError, match="block_table: 8 columns"):
        fixed.update(*inputs.args[3:5], wider.repeat(1, 2))
    with pytest.raises(ValueError, match=r"needs Sizes\(tokens=3"):
        fixed.update(*inputs.args[3:])
    fixed.update(int32([0, 1, 2]), *inputs.args[4:])


@pytest.mark.gpu
@MAXIMA
def test_a_host_plan_is_refused_inside_a_capture(maxima, inputs, device):
    """A replay would copy the batch of the capture again, over any later one."""
    batch, plan = [each.cpu() for each in inputs.args[3:]], inputs.plan(**maxima)
    for call in lambda: plan.update(*batch), lambda: ops.plan_attention(*batch, **inputs.plan_options, **maxima):
        with captured(device), pytest.raises(ValueError, match="cannot capture the host planner"):
            call()
    assert_same_bits(inputs.attend(plan=plan), inputs.attend())


@pytest.mark.parametrize("compile", [lambda function: function, torch.compile], ids=["eager", "inductor"])
def test_an_assertion_may_have_any_text(compile, device):
    def checked(x):
        assert_on_device((x > 0).all(), 'say "no" \\ to zeros,\nsaid the café ' + "again " * 50)
        return x + 1

    checked = compile(checked)
    assert checked(torch.ones(2, device=device)).tolist() == [2, 2]
    if device.type == "cpu":
        with pytest.raises(RuntimeError, match="say 'no'"):
            checked(torch.zeros(2))
