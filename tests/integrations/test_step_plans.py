"""What both servers' back ends do with their plans on a GPU, in a step and in a CUDA graph. It needs no server."""

import contextlib
from collections import Counter
from dataclasses import replace

import pretend_cuda
import pytest
import torch
from attention_tools import assert_same_bits
from cards import captured, never_waits

from prefixattn import ops
from prefixattn.bench.batches import Format, RequestSpec, make_inputs, own
from prefixattn.integrations.step_plans import LayerKind, Room, StepPlans

pytestmark = pytest.mark.gpu
KINDS = LayerKind(4, 1, 64, None), LayerKind(4, 1, 64, 100)
PLANNING = Counter(read_batch=1, find_sharing=5, cut_runs=1, schedule=1, balance=1, check_batch=1)
INVALID = "planned on the device is not valid"


@contextlib.contextmanager
def planning_launches():
    """Yields a Counter that ends up with the launches of the planner's kernels."""
    before, counted = pretend_cuda.launches.copy(), Counter()
    yield counted
    counted.update({name: count for name, count in (pretend_cuda.launches - before).items() if name in PLANNING})


def times(count, launches):
    return Counter({name: count * each for name, each in launches.items()})


def subset(inputs, requests):
    """Another batch over the same cache, with new queries."""
    fresh, keys = [inputs.fresh[r] for r in requests], [inputs.keys[r] for r in requests]
    table = torch.stack([inputs.block_table[r] for r in requests])
    return replace(inputs, q=torch.randn_like(inputs.q[: sum(fresh)]), block_table=table, fresh=fresh, keys=keys)


def fresh_slots(inputs):
    spans = zip(inputs.block_table.tolist(), inputs.keys, inputs.fresh)
    slots = [row[p // 16] * 16 + p % 16 for row, keys, fresh in spans for p in range(keys - fresh, keys)]
    return torch.tensor(slots, dtype=torch.int64, device=inputs.q.device)


class Server:
    """A model with two layers of each kind, and buffers that are padded as for a CUDA graph."""

    def __init__(self, inputs):
        self.caches, self.room = inputs.args[1:3], Room(tokens=6, requests=4, columns=inputs.block_table.shape[1])
        self.plans, self.q = StepPlans(self.room, 16, inputs.q.dtype), inputs.q.new_zeros(6, 4, 64)
        self.starts, self.keys, self.table = map(inputs.seqused_k.new_zeros, (5, 4, (4, self.room.columns)))

    def load(self, batch):
        requests = len(batch.keys)
        self.q[: len(batch.q)], self.table[:requests] = batch.q, batch.block_table
        self.starts.fill_(len(batch.q))[: requests + 1] = batch.cu_seqlens_q
        self.keys.zero_()[:requests] = batch.seqused_k

    def plan(self, columns=None):
        self.plans.update(KINDS, self.starts, self.keys, self.table[:, :columns], len(self.q))

    def attend(self):
        layers = 2 * KINDS
        return [ops.paged_attention(self.q, *self.caches, plan=self.plans[k], window=k.window) for k in layers]


def assert_attends(outputs, batch):
    for out, kind in zip(outputs[-2:], KINDS):
        assert_same_bits(out[: len(batch.q)], batch.attend(window=kind.window))


@pytest.fixture
def inputs(device):
    requests = [own(9, 2), RequestSpec([("doc", 600)], 1), RequestSpec([("doc", 600)], 1)]
    return make_inputs(requests, Format(4, 1, 64), device)


@pytest.fixture
def server(inputs):
    server = Server(inputs)
    server.load(subset(inputs, [0]))
    return server


@pytest.mark.sweep
def test_a_step_never_waits_and_reads_shared_pages_once(server, inputs):
    for batch in subset(inputs, [0]), inputs:
        server.load(batch)
        with never_waits():
            server.plan()
            outputs = server.attend()
    assert_attends(outputs, inputs)
    assert server.plans[KINDS[0]].keys_read == server.plans[KINDS[0]].keys_read_unshared - 512


@pytest.mark.sweep
@pytest.mark.parametrize("holds_planning", [True, False], ids=["planned in the graph", "planned before each replay"])
def test_a_graph_of_one_batch_serves_others(holds_planning, server, inputs, device):
    server.plan(columns=1)
    server.attend()
    with captured(device) as graph:
        if holds_planning:
            server.plan()
        outputs = server.attend()
    for batch in subset(inputs, [2, 0, 1]), subset(inputs, [1]):
        server.load(batch)
        with never_waits():
            if not holds_planning:
                server.plan()
            graph.replay()
        assert_attends(outputs, batch)


@pytest.mark.sweep
@pytest.mark.pretend
def test_a_step_plans_and_checks_once_for_each_kind_of_layer(server):
    for checks_in_first_plan in 2, 0:
        with planning_launches() as launches:
            server.plan()
            server.attend()
        assert launches == times(2, PLANNING) + Counter(check_batch=checks_in_first_plan)


@pytest.mark.pretend
@pytest.mark.parametrize("replayed", [False, True], ids=["eager", "replayed"])
@pytest.mark.parametrize(("name", "value"), [("table", 10**6), ("keys", 1), ("starts", 1)])
def test_a_bad_batch_fails_an_assertion(name, value, replayed, server, device):
    def step():
        server.plan()
        server.attend()

    server.plan()
    if replayed:
        with captured(device) as graph:
            step()
    getattr(server, name).view(-1)[0] = value
    with pytest.raises(RuntimeError, match=INVALID):
        graph.replay() if replayed else step()


@pytest.mark.pretend
def test_a_request_that_overruns_a_narrow_table_fails_an_assertion(server, inputs):
    server.load(inputs)
    server.plan()
    with pytest.raises(RuntimeError, match=INVALID):
        server.plan(columns=37)
