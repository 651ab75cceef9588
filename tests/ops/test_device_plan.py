"""Plans that kernels make: their bits and their checks. test_planner.py audits their records."""

from dataclasses import replace

import pytest
import torch
from attention_tools import assert_same_bits, sms
from cards import captured

from prefixattn import ops
from prefixattn.bench.batches import Format, RequestSpec, int32, make_inputs, own
from prefixattn.cli.trials import expose_rounding, spoil_unseen_slots
from prefixattn.ops.plan import choose_planner

SMALL = Format(4, 1, 64)
FAMILY = [RequestSpec([("root", 600), (str(r % 2), 850), ("own", 7 * r)], 1 + r % 2) for r in range(6)]


@pytest.fixture(autouse=True)
def _one_sm():
    with sms(1):
        yield


@pytest.mark.parametrize("options", [{}, {"window": 1_150}], ids=str)
def test_sharing_moves_no_bit(options, device, backend):
    inputs = make_inputs(FAMILY, SMALL, device, **options)
    expose_rounding(inputs)
    spoil_unseen_slots(inputs)
    plan = inputs.plan("device")
    assert_same_bits(inputs.attend(backend, plan=plan), inputs.attend(backend, plan=inputs.plan()))
    assert plan.keys_read < plan.keys_read_unshared / 2 and plan.schedule.items().resumes.any()


def test_auto_plans_where_the_tensors_lie(monkeypatch):
    cpu, gpu = torch.device("cpu"), torch.device("cuda", 0)
    monkeypatch.setattr("prefixattn.ops.backends.capability", lambda device: 90 * (device.type == "cuda"))
    chosen = [choose_planner(*each).planner for each in [("auto", gpu, gpu), ("auto", cpu, gpu), ("host", gpu, gpu)]]
    assert chosen == ["device", "host", "host"]
    with pytest.raises(ValueError, match="planner='device' cannot run: it needs tensors on an NVIDIA GPU"):
        choose_planner("device", cpu, cpu)
    with pytest.raises(ValueError, match="planner must be"):
        choose_planner("gpu", gpu, gpu)


@pytest.mark.gpu
def test_one_graph_plans_and_attends_for_changing_batches(device):
    inputs = make_inputs([RequestSpec([("doc", 600)], 1), own(9, 2), RequestSpec([("doc", 600)], 1)], SMALL, device)
    plan, q = inputs.plan("device", max_tokens=40, max_requests=5), inputs.q.repeat(2, 1, 1)

    def step():
        plan.update(*inputs.args[3:], padded_to=len(q))
        return ops.paged_attention(q, *inputs.args[1:3], plan=plan, backend="triton")

    step()
    with captured(device) as graph:
        out = step()
    shared = plan.keys_read
    inputs.block_table[2] = inputs.block_table[0].flip(0)
    inputs.cu_seqlens_q.copy_(int32([0, 3, 3, 5]))
    graph.replay()
    assert_same_bits(out, ops.paged_attention(q, *inputs.args[1:], backend="triton"))
    assert shared == 512 + 3 * 128 and plan.keys_read == plan.keys_read_unshared == 2 * 640


@pytest.mark.parametrize("planner", ["host", "device"])
def test_padding_that_q_lacks_is_not_planned(planner, device):
    inputs = make_inputs([own(20, 2)], SMALL, device)
    plan = inputs.plan(planner, max_tokens=640)
    assert len(plan.schedule.items().rows) == 21
    plan.update(*inputs.args[3:], padded_to=4)
    assert len(plan.schedule.items().rows) == 2
    with pytest.raises(ValueError, match=r"up to 4\b"):
        replace(inputs, q=inputs.q.repeat(3, 1, 1)).attend(plan=plan)
    with pytest.raises(ValueError, match="padded_to: 641 tokens"):
        plan.update(*inputs.args[3:], padded_to=641)


FAULTS = [
    (3, [1, 2, 3]),
    (3, [0, 3, 2]),
    (3, [0, 2, 9]),
    (4, [1, 6]),
    (4, [22, -1]),
    (4, [33, 6]),
    (4, [2**31 - 1, 2**31 - 1]),
    (5, [[0, 1], [-1, 0]]),
    (5, [[0, 3], [1, 0]]),
]


@pytest.mark.pretend
@pytest.mark.parametrize(("place", "values"), FAULTS, ids=str)
def test_what_the_host_would_refuse_fails_an_assertion_and_is_safe_without_one(place, values, device):
    inputs = make_inputs([own(20, 2), own(5, 1)], SMALL, device)
    plan, args = inputs.plan("device", max_tokens=4), list(inputs.args)
    args[place] = int32(values, device)
    with pytest.raises(RuntimeError, match="planned on the device is not valid"):
        plan.update(*args[3:])
        ops.paged_attention(*args[:3], plan=plan, backend="triton")
    if values != [2**31 - 1] * 2:  # which is safe too, but reads a million keys
        plan.checks_values = False
        plan.update(*args[3:])
        assert ops.paged_attention(*args[:3], plan=plan, backend="triton").isfinite().all()


def test_a_stale_device_plan_is_refused(device):
    inputs = make_inputs([own(20, 2), own(5, 1)], SMALL, device)
    plan = inputs.plan("device")
    inputs.seqused_k[1] -= 1
    with pytest.raises(ValueError, match=r"call plan\.update"):
        inputs.attend("torch", plan=plan)


@pytest.mark.parametrize("requests", [[], [own(5, 0)], [own(5, 2)]], ids=len)
def test_small_and_dense_batches_are_planned(requests, device):
    inputs = make_inputs(requests, SMALL, device)
    for each in inputs, *[inputs.repaged(None)] * bool(requests):
        assert_same_bits(each.attend("triton", plan=each.plan("device")), each.attend("triton"))
