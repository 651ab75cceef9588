"""The device planner's loops over blocks. The blocks are shrunk, so that a small batch takes many of them."""

import contextlib
import random
from collections import Counter

import pytest
import triton
from attention_tools import assert_same_bits, patched, sms
from test_planner import audit, device_schedule, make_plan, passes_of, random_batch
from triton.runtime import interpreter

from prefixattn.bench.batches import Format, RequestSpec, make_inputs, own
from prefixattn.cli.trials import expose_rounding
from prefixattn.kernels.launch import Launcher
from prefixattn.kernels.planning import batch, sharing
from prefixattn.ops.checks import limits
from prefixattn.ops.planning import device as planner

pytestmark = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="a compiled kernel keeps its block sizes")
SMALL = Format(4, 1, 64)
SMALL_BLOCKS = {"COLUMNS": 32, "REQUESTS": 2, "OTHERS": 4, "DEPTHS_AT_ONCE": 2}
FAMILY = [RequestSpec([("root", 600), (str(r % 2), 850), ("own", 7 * r)], 1 + r % 2) for r in range(6)]


@pytest.fixture(autouse=True)
def _small_blocks():
    with contextlib.ExitStack() as patches:
        for name, size in {"SCAN": 8, "PLAN_BLOCK": 4, "CALL_BLOCK": 4}.items():
            patches.enter_context(patched(planner, name, size))
        for name, size in SMALL_BLOCKS.items():
            for module in filter(lambda module: hasattr(module, name), (batch, sharing)):
                patches.enter_context(patched(module, name, triton.language.constexpr(size)))
        yield


def check_plan(requests, device, **options):
    plan, table = make_plan(requests, (4, 2), planner="device", device=device, **options)
    for kernel in "hopper", "triton":
        audit(plan.schedule, plan.geometry, requests, table, kernel)
    return plan, make_plan(requests, (4, 2), planner="host", device=device, **options)[0]


@pytest.mark.sweep
def test_a_plan_of_many_blocks_shares_as_the_hosts_does_in_both_passes(device):
    with sms(2):
        plan, on_host = check_plan([own(3_000, 3), *FAMILY, own(5, 0), own(0, 9)], device)
    assert plan.keys_read == on_host.keys_read < plan.keys_read_unshared
    assert plan.schedule.items().resumes.any()


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(8))
def test_a_random_batch_of_many_blocks_has_every_row_covered_once(seed, device):
    rng = random.Random(seed)
    requests = []
    while len(requests) < 11:
        more, mask = random_batch(rng)
        requests += [RequestSpec(r.runs, min(r.fresh, 9)) for r in more[:6] if r.keys < 9_000]
    budget = [256 << 20, 1 << 16][seed % 2]
    with sms(rng.choice([2, 132])), patched(limits, "WORKSPACE_BYTES", budget):
        plan, on_host = check_plan(requests, device, **mask)
        schedule, geometry, table = device_schedule(requests, SMALL, device, "triton", 5, **mask)
    assert plan.keys_read == on_host.keys_read or budget < 256 << 20
    audit(schedule, geometry, requests, table, "triton", 5)


def test_a_call_of_many_blocks_covers_every_row_once_and_starts_with_the_costliest(device):
    requests = [own(cached, 1) for cached in (0, 200, 300, 0, 200, 5_000, 0, 0, 5_000)]
    with sms(132):
        schedule, geometry, table = device_schedule(requests, SMALL, device, "triton", padding=2)
    audit(schedule, geometry, requests, table, "triton", padding=2)
    ((_, items),) = passes_of(schedule, "triton")
    lengths = [item.end - item.start for item in items if item.folds]
    assert lengths == sorted(lengths, reverse=True) and len(set(lengths)) > 2 and len(lengths) < len(items)


def test_families_are_told_apart_by_a_page_in_the_middle_of_a_segment(device):
    inputs = make_inputs([RequestSpec([("doc", 1024)], 1)] * 4, Format(4, 1, 8, 4), device)
    inputs.block_table[::2, 140] = inputs.block_table[0, -1]
    assert inputs.plan("device").keys_read == 512 + 2 * 512 + 4 * 128


def test_blocks_move_no_bit(device):
    inputs = make_inputs([own(9, 2), *FAMILY], SMALL, device)
    expose_rounding(inputs)
    with sms(1):
        expected = inputs.attend("triton", plan=inputs.plan("host"))
        for plan in None, inputs.plan("device"):
            assert_same_bits(inputs.attend("triton", plan=plan), expected)


def test_a_fault_and_a_difference_are_found_in_any_block(device):
    inputs = make_inputs([own(5, 1), own(5, 1), own(600, 1)], SMALL, device)
    plan, (starts, keys, table) = inputs.plan("device"), inputs.args[3:]
    assert [int(plan._planner.check(3, slots, len(inputs.k_cache))) for slots in (601, 600)] == [1, 0]
    other = table.clone()
    other[2, 37] += 1
    same = [planner.compare((starts, keys, each), (starts, keys, table), 16) for each in (table, other)]
    assert list(map(int, same)) == [1, 0]


@pytest.fixture
def work(monkeypatch):
    """The launches of each kernel, and the elements that it loads."""
    launches, loads, running = Counter(), Counter(), []
    launch, load = Launcher.__call__, interpreter.InterpreterBuilder.create_masked_load

    def counted_launch(launcher, programs, *args):
        running[:] = [launcher.kernel.__name__]
        launches.update(running * (programs > 0))
        launch(launcher, programs, *args)

    def counted_load(builder, pointers, *args, **options):
        loads[running[0]] += pointers.data.size
        return load(builder, pointers, *args, **options)

    monkeypatch.setattr(Launcher, "__call__", counted_launch)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", counted_load)
    return launches, loads


@pytest.mark.parametrize(("requests", "expected"), [(3, {"schedule": 1}), (4, {"cut_runs": 1, "schedule": 1})])
def test_a_call_is_scheduled_in_one_launch_if_it_fits_a_block(requests, expected, work, device):
    device_schedule([own(5, 1)] * requests, SMALL, device, "triton")
    assert work[0] == expected


@pytest.mark.parametrize("planned", [False, pytest.param(True, marks=pytest.mark.sweep)], ids=["no plan", "plan"])
def test_the_work_of_scheduling_is_linear_in_the_requests(planned, work, device):
    totals, (_, loads) = [], work
    for count in 7, 15, 23:
        loads.clear()
        if planned:
            make_plan([own(5, 1)] * count, (4, 1), planner="device", device=device, max_tokens=count)
        else:
            device_schedule([own(5, 1)] * count, SMALL, device, "triton")
        totals.append(loads["cut_runs"] + loads["schedule"])
    assert totals[2] - totals[1] == totals[1] - totals[0] > 0
