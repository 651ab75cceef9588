"""The planners' records, followed as the kernels follow them but with ranges of tiles in place of numbers."""

import heapq
import random
from itertools import accumulate, pairwise
from types import SimpleNamespace

import numpy as np
import ptx_on_cpu
import pytest
import torch
from attention_tools import patched, sms

from prefixattn import ops
from prefixattn.bench.batches import Format, RequestSpec, int32, make_inputs, make_table, own
from prefixattn.bench.cases.workloads import WORKLOADS
from prefixattn.kernels.attention.records import NARROW_ROWS, Entry, Item, Merge, item_cost, tile_cost
from prefixattn.ops.checks import limits
from prefixattn.ops.dispatch import launches
from prefixattn.ops.planning.geometry import BOUNDS, SEGMENT_OF


@pytest.fixture(autouse=True)
def _an_h100():
    with sms(132):
        yield


def make_plan(requests, heads=(32, 8), page=16, **options):
    table, _ = make_table(requests, page)
    starts, keys = int32(accumulate((r.fresh for r in requests), initial=0)), int32(r.keys for r in requests)
    shape = {"num_q_heads": heads[0], "num_kv_heads": heads[1], "head_dim": 128, "page_size": page}
    return ops.plan_attention(starts, keys, table, **shape, **options), table


def rows_of(tensor, record):
    size = len(record._fields)
    return [record(*row) for row in tensor[: len(tensor) // size * size].view(-1, size).tolist()]


def passes_of(schedule, kernel="hopper"):
    """Per pass, the items of each queue."""
    ranges = schedule.records.ranges.tolist()
    if kernel == "hopper":
        items = rows_of(schedule.records.queued, Item)
        edges = [ranges[each_pass.hopper.ranges_at :][: each_pass.hopper.grid + 1] for each_pass in schedule.passes]
        edges = [
            ranges[slice(p.decodes.ranges_at, None)][:2] if p.decodes.grid else e
            for p, e in zip(schedule.passes, edges)
        ]
        return [[items[a:b] for a, b in pairwise(queues)] for queues in edges]
    items = rows_of(schedule.records.ranked, Item)

    def taken(launch, narrow):
        return [i for i in items[slice(*ranges[launch.ranges_at :][:2])] if (i.rows <= NARROW_ROWS) == narrow]

    return [[taken(each_pass.wide, False), taken(each_pass.narrow, True)] for each_pass in schedule.passes]


def check_item(item, row, geometry, table):
    """It reads the row's own pages, and masks each tile that holds a key that the row may not see."""
    tile, page = geometry.shape.tile, geometry.shape.page
    assert item.start < item.end and item.segment == SEGMENT_OF[item.start]
    first, last = max(row.oldest, item.start * tile), min(row.newest + 1, item.end * tile)
    if first < last:
        assert item.first_key <= first and last <= item.keys
        columns = slice(first // page, (last - 1) // page + 1)
        assert item.request == row.request or (table[item.request, columns] == table[row.request, columns]).all()
    clear = range(max(item.start, item.mask_until), min(item.end, item.mask_from))
    assert not clear or (row.oldest <= clear[0] * tile and clear[-1] * tile + tile - 1 <= row.newest)


def audit(schedule, geometry, requests, table, kernel, padding=0):
    """Every row's result is the fold, from the left, of whole segments that cover just its keys."""
    shape, rows, table = geometry.shape, [], table.numpy()
    for index, (keys, fresh) in enumerate([*((r.keys, r.fresh) for r in requests), (0, padding)]):
        for position in range(keys - fresh, keys):
            oldest, newest = max(position - geometry.reach + 1, 0), position if shape.causal else keys - 1
            rows.append(SimpleNamespace(request=index, position=position, oldest=oldest, newest=newest))
    entries, slots, results = rows_of(schedule.records.entries, Entry), {}, {}
    for queues in passes_of(schedule, kernel):
        stored = {}
        for item in (item for queue in queues for item in queue):
            for entry in entries[item.first_entry :][: item.rows // shape.group]:
                row = rows[entry.token]
                assert entry.position == row.position
                check_item(item, row, geometry, table)
                start, last = item.start, SEGMENT_OF[item.end - 1]
                if item.resumes:
                    _, _, start, left_at = slots.pop((entry.partial_base + item.segment, item.head))
                    assert left_at == item.start and not item.folds
                if item.whole:
                    assert item.folds and (entry.token, item.head) not in results
                    results[entry.token, item.head] = start, item.end
                    continue
                for segment in [last] if item.folds else range(item.segment, last + 1):
                    assert 0 <= entry.partial_base + segment < schedule.partials
                    assert (entry.partial_base + segment, item.head) not in stored
                    begin = start if item.folds else max(start, BOUNDS[segment])
                    state = entry.token, segment, begin, min(item.end, BOUNDS[segment + 1])
                    stored[entry.partial_base + segment, item.head] = state
        assert not slots.keys() & stored.keys()
        slots |= stored
    heads = range(0, shape.kv_heads, shape.head_group)
    for merge in rows_of(schedule.records.merges[1:], Merge)[: schedule.records.merges[0]]:
        for head in heads:
            tokens, _, starts, ends = zip(*(slots.pop((merge.first_partial + i, head)) for i in range(merge.partials)))
            assert set(tokens) == {merge.token} and (merge.token, head) not in results
            assert starts[1:] == ends[:-1] and set(starts[1:]) <= set(BOUNDS)
            results[merge.token, head] = starts[0], ends[-1]
    assert not slots and len(results) == len(rows) * len(heads)
    for (token, _), (start, end) in results.items():
        assert start * shape.tile <= rows[token].oldest and rows[token].newest < end * shape.tile


def random_batch(rng):
    scale = rng.choice([300, 3_000, 30_000])
    lengths = [rng.randint(1, scale) for _ in range(3)]
    requests = []
    for _ in range(rng.choice([1, 2, 5, 20, 50])):
        runs = [(str(rng.randint(0, level + 1) // 2), lengths[level]) for level in range(rng.randint(0, 3))]
        tail = rng.choice([0, 0, rng.randint(0, 200), rng.randint(0, scale)])
        requests.append(RequestSpec([*runs, ("own", tail)], rng.choice([0, 1, 1, 1, 1, 3, 8, rng.randint(1, 140)])))
    return requests, rng.choice([{}, {}, {"causal": False}, {"window": rng.randint(1, 2 * scale)}])


@pytest.mark.parametrize("seed", range(120))
def test_a_plan_covers_every_row_once(seed):
    rng = random.Random(seed)
    requests, mask = random_batch(rng)
    heads, page = rng.choice([(32, 8), (9, 3), (28, 4), (64, 1), (8, 8)]), rng.choice([1, 16, 16, 24, 544])
    tokens, padding = sum(r.fresh for r in requests), rng.choice([0, 0, 1, 40])
    maxima = {"max_tokens": tokens + padding, "max_requests": len(requests) + 1} if padding else {}
    budget, dtype = rng.choice([256 << 20, 256 << 20, 1 << 20, 0]), rng.choice([torch.bfloat16, torch.float32])
    with sms(rng.choice([1, 6, 108, 132, 132])), patched(limits, "WORKSPACE_BYTES", budget):
        plan, table = make_plan(requests, heads, page, dtype=dtype, **mask, **maxima)
    assert 4 * plan.schedule.partials * plan.geometry.shape.partial_size <= budget
    audit(plan.schedule, plan.geometry, requests, table, rng.choice(["hopper", "triton"]), padding)


@pytest.mark.parametrize("seed", range(24))
def test_a_device_plan_covers_every_row_once_and_shares_as_the_hosts_does(seed, device):
    rng = random.Random(seed)
    requests, mask = random_batch(rng)
    requests, heads, page = requests[:10], rng.choice([(32, 8), (9, 3), (64, 1)]), rng.choice([1, 16, 16, 24, 544])
    tokens, padding = sum(r.fresh for r in requests), rng.choice([0, 1, 40])
    options = {**mask, "device": device, "max_tokens": tokens + padding, "max_requests": len(requests) + padding}
    budget = rng.choice([256 << 20, 256 << 20, 1 << 20, 0])
    with sms(rng.choice([1, 6, 132])), patched(limits, "WORKSPACE_BYTES", budget):
        plan, table = make_plan(requests, heads, page, planner="device", **options)
        on_host, _ = make_plan(requests, heads, page, planner="host", **options)
    for kernel in "hopper", "triton":
        audit(plan.schedule, plan.geometry, requests, table, kernel, padding)
    assert plan.keys_read <= plan.keys_read_unshared == on_host.keys_read_unshared
    assert plan.keys_read == on_host.keys_read or budget < 256 << 20


def modelled_time(plan):
    """Each program starts when an SM comes free, and costs a tile to start."""
    total = 0
    for queues in passes_of(plan.schedule):
        loads = [0] * plan.geometry.queues
        for queue in filter(None, queues if len(queues) > 1 else [[item] for item in queues[0]]):
            cost = sum(item_cost(item.end - item.start, tile_cost(item.rows)) for item in queue)
            heapq.heapreplace(loads, loads[0] + 10 + cost)
        total += max(loads)
    return total


MIXES = {
    "shared_groups": [RequestSpec([(f"doc{r % 4}", 9_000 + 7_000 * (r % 4)), ("own", 50 * r)], 1) for r in range(16)],
    "shared_deep": [RequestSpec([("system", 1_500), (f"doc{r % 2}", 98_000)], 1 + r % 3) for r in range(40)],
}
QUICK = "agent_step", "decode_long", "shared_groups"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.sweep) for name in WORKLOADS | MIXES]
)
def test_a_device_plan_is_about_as_good_as_the_hosts(name, device):
    with sms(132):
        plans = [make_plan((WORKLOADS | MIXES)[name], planner=each, device=device)[0] for each in ("host", "device")]
    assert modelled_time(plans[1]) <= (1.15 if "shared" in name else 1.05) * modelled_time(plans[0])
    assert plans[1].keys_read == plans[0].keys_read


@pytest.mark.parametrize("planner", ["host", "device"])
def test_keys_read_counts_a_shared_tile_once(planner, device):
    plan, _ = make_plan([RequestSpec([("doc", 2048)], 1)] * 3, planner=planner, device=device, max_tokens=9)
    assert (plan.keys_read, plan.keys_read_unshared) == (2048 + 3 * 128, 3 * (2048 + 128))


def test_families_that_differ_in_one_page_are_told_apart(device):
    inputs = make_inputs([RequestSpec([("doc", 2048)], 1)] * 6, Format(4, 1, 8), device)
    inputs.block_table[::2, 37] = inputs.block_table[0, -1]
    assert inputs.plan(planner="device").keys_read == 512 + 2 * 1536 + 6 * 128


def test_equal_hashes_never_decide(device, monkeypatch):
    inputs = make_inputs([RequestSpec([("doc", 2048)], 1)] * 2, Format(4, 1, 8), device)
    inputs.block_table[0, 70] = inputs.block_table[0, -1]
    plan = inputs.plan(planner="device", max_tokens=2)
    share = plan._planner._launch.share
    monkeypatch.setattr(plan._planner._launch, "share", lambda *args: (plan._planner._hashes.fill_(1), share(*args)))
    plan.update(*inputs.args[3:])
    assert plan.keys_read == 1024 + 2 * (1024 + 128)


def device_schedule(requests, format, device, backend, padding=0, **options):
    """What a call with no plan would hand to the attention kernel."""
    table, _ = make_table(requests, format.page)
    q = torch.empty(sum(r.fresh for r in requests) + padding, format.q_heads, format.dim, dtype=format.dtype)
    cache = torch.empty(1, format.page, format.kv_heads, format.dim, dtype=format.dtype, device=device)
    starts, keys = accumulate((r.fresh for r in requests), initial=0), (r.keys for r in requests)
    found = []

    def run(self, stream, call, planned):
        found.extend(
            [launches.schedule_call(stream, call, self.geometry, self.hopper, self.kernels.schedule), self.geometry]
        )

    with patched(launches.Launches, "run", run):
        batch = int32(starts, device), int32(keys, device), torch.zeros_like(table, device=device)
        ops.paged_attention(q.to(device), cache, cache, *batch, backend=backend, **options)
    return *found, table


@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
@pytest.mark.parametrize("seed", range(6))
def test_a_call_with_no_plan_covers_every_row_once(seed, device, backend):
    rng = random.Random(seed)
    requests, mask = random_batch(rng)
    requests, padding = [*requests[:8], own(20_000, 2)], rng.choice([0, 5])
    hints = rng.choice([{}, {}, {"max_seqlen_q": 1, "max_seqlen_k": rng.choice([1, 3_000])}])  # wrong ones
    with patched(limits, "WORKSPACE_BYTES", rng.choice([256 << 20, 1 << 18])):
        format = Format(*rng.choice([(32, 8), (9, 3), (64, 1)]), 64)
        schedule, geometry, table = device_schedule(requests, format, device, backend, padding, **mask, **hints)
    audit(schedule, geometry, requests, table, backend, padding)


@pytest.mark.sweep
@pytest.mark.compiler
@pytest.mark.skipif(torch.cuda.is_available(), reason="the card runs this code")
def test_the_compiled_kernels_cover_a_batch_of_two_blocks():
    families = [RequestSpec([(str(r % 3), 1_400), ("own", 40 * r)], 1 + r % 2) for r in range(129)]
    requests = [*families, own(60_000, 1)]
    with ptx_on_cpu.target(90) as launched, sms(132):
        schedule, geometry, table = device_schedule(requests, Format(4, 1, 64), "cpu", "hopper")
        assert launched == ["cut_runs", "schedule"]
        plan, _ = make_plan(requests, (4, 1), planner="device", max_tokens=sum(r.fresh for r in requests))
    audit(schedule, geometry, requests, table, "hopper")
    audit(plan.schedule, plan.geometry, requests, table, "hopper")
    assert plan.keys_read < plan.keys_read_unshared and schedule.records.merges[0] > 0


def tiles_read(schedule):
    return sum(item.end - item.start for queues in passes_of(schedule) for queue in queues for item in queue)


def longest_queue(schedule):
    return sum(max(sum(item.end - item.start for item in queue) for queue in queues) for queues in passes_of(schedule))


def test_segment_boundaries_are_those_of_the_contract():
    assert BOUNDS[:20].tolist() == [0, 4, 8, 12, 16, *range(24, 129, 8), 144]
    assert BOUNDS[SEGMENT_OF[8191] : SEGMENT_OF[8191] + 2].tolist() == [7680, 8192]


@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
def test_a_long_row_is_split_over_the_sms_with_a_plan_or_without(device, backend):
    requests = [own(limits.MAX_CONTEXT - 1, 1)]
    plan, _ = make_plan(requests)
    unplanned, geometry, table = device_schedule(requests, Format(), device, backend)
    audit(unplanned, geometry, requests, table, backend)
    assert longest_queue(plan.schedule) <= 8192 // 12
    assert longest_queue(unplanned) <= 8192 // 8


def test_many_decodes_stay_whole_and_long_items_get_a_program_each():
    (decodes,) = (plan := make_plan([own(8_000, 1)] * 32)[0]).schedule.passes
    assert (decodes.hopper.grid, decodes.decodes.grid, plan.schedule.partials) == (0, 32 * 2, 0)
    assert not make_plan([own(119_000, 1), *[own(100, 1)] * 31])[0].schedule.passes[0].decodes.grid
    (queues,) = passes_of(make_plan([own(119_000, 875)])[0].schedule)
    assert len(queues) > 33 and {len(queue) for queue in queues} == {1}
    assert len(passes_of(make_plan([own(0, 512)] * 32)[0].schedule)[0]) == 33


@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
def test_a_long_hint_launches_no_more_programs_than_short_decodes_can_use(device, backend):
    schedule, geometry, _ = device_schedule([own(600, 1)] * 8, Format(), device, backend, max_seqlen_k=131_072)
    assert schedule.passes[0].hopper.grid <= 8 * 2 * geometry.head_groups  # each has two segments


def test_shared_pages_are_read_once_at_every_depth():
    names = [(f"{r % 2}", f"{r % 4}", f"{r % 8}") for r in range(32)]
    requests = [RequestSpec([("root", 2048), *((name, 2048) for name in path)], 1) for path in names]
    plan, _ = make_plan(requests, heads=(4, 1))
    assert tiles_read(plan.schedule) == (1 + 2 + 4 + 8) * 16 + 32


def test_sharing_goes_on_into_a_segment_with_a_second_pass():
    plan, _ = make_plan([RequestSpec([("doc", 125 * 128)], 1)] * 256)
    assert len(plan.schedule.passes) == 2
    assert tiles_read(plan.schedule) == (8 * 125 + 256) * plan.geometry.head_groups


def test_equal_later_pages_are_not_shared():
    inputs = make_inputs([RequestSpec([("doc", 2048)], 1)] * 2, Format(4, 1, 8), "cpu")
    assert inputs.plan().shares
    inputs.block_table[1, 0] = inputs.block_table[1, -1]
    assert not inputs.plan().shares


def test_tiles_behind_the_window_are_not_read():
    plan, _ = make_plan([own(119_000, 1)], heads=(4, 1), window=512)
    assert tiles_read(plan.schedule) <= 512 // 128 + 1


def test_the_largest_batch_shares_what_the_workspace_allows():
    requests = [RequestSpec([("system", 2048), ("own", 30_000)], 1)] * limits.MAX_REQUESTS
    plan, _ = make_plan(requests, page=256)
    assert plan.shares and limits.WORKSPACE_BYTES // 2 < plan.workspace_bytes < 512e6


def test_a_deep_tree_of_prefixes_is_planned():
    """Every turn of one conversation at once, which forks at each of 1,500 tiles."""
    keys = int32(range(129, 129 + 1500 * 128, 128))
    table = torch.arange(1501, dtype=torch.int32).repeat(1500, 1)
    shape = {"num_q_heads": 1, "num_kv_heads": 1, "head_dim": 8, "page_size": 128}
    plan = ops.plan_attention(int32(range(1501)), keys, table, **shape)
    assert tiles_read(plan.schedule) < np.sum(keys.numpy() // 128) / 10
