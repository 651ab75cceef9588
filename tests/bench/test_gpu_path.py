"""The benchmark's GPU path, under pretend_cuda and with stand-ins for the peers."""

import math
import re
from functools import partial
from itertools import count

import pytest
import torch
from bench_tools import OPTIONS, SHARED, SMALL, fail, measure, small, spoiled, timed

from prefixattn.bench.batches import Format, RequestSpec, make_inputs, own
from prefixattn.bench.cases import host, llama
from prefixattn.bench.cases.attention import Attention
from prefixattn.bench.cases.training import training_case
from prefixattn.bench.cases.workloads import count_keys
from prefixattn.bench.harness.records import Row
from prefixattn.bench.harness.timer import GpuTimer, Peaks
from prefixattn.bench.peers import cascade, implementations
from prefixattn.model import LlamaConfig
from prefixattn.ops import backends

pytestmark = pytest.mark.pretend

OURS = [name for name, implementation in implementations.ON_GPU.items() if implementation.kind == "ours"]


@pytest.fixture
def gpu(monkeypatch):
    """A timer at small sizes. Its events are logged, and each comes 250 µs after the one before."""
    log, ticks, synchronize = [], count(), torch.cuda.synchronize

    class Event(torch.cuda.Event):
        def record(self):
            super().record()
            log.append("event")
            self.seconds = next(ticks) / 4000

    monkeypatch.setattr("gc.collect", lambda: 0)  # slow in a process that has imported every test
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: log.append("synchronize") or synchronize())
    monkeypatch.setattr(implementations, "SERVER_REQUESTS", 4)
    timer = GpuTimer(3, lambda name: None)
    timer.flush_bytes, timer.peak_side, timer.miss_tokens, timer.log = 4000, 50, 8, log
    timer.reset()
    return timer


@pytest.fixture
def installed_peers(monkeypatch):
    """Gives a list that gains, for each call of a peer, whether it asked for the log-sum-exp."""
    import pretend_peers

    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("most peers need sm_90")
    pretend_peers.install(monkeypatch)
    return pretend_peers.LSE_ASKED


FA3, FLASHINFER, VLLM = {"fa3", "fa3_1split"}, {"flashinfer_fa3", "flashinfer_fa2"}, {"vllm_triton"}
ABLE = {
    "fp8_decode": {"flashinfer_fa2"} | VLLM,
    "sinks": FA3 | VLLM,
    "alibi": VLLM,
    "lse": FA3 | FLASHINFER,
    "dim_80": FA3 | VLLM,
    "dim_256": FA3 | VLLM,
    "float32": set(),
    "left_padded": set(),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_peer_gets_each_option_or_says_why_it_is_not_timed(name, gpu, installed_peers):
    rows = measure(small(OPTIONS[name]).case("options", name, True), gpu, OURS)
    assert timed(rows) == ABLE.get(name, FA3 | FLASHINFER | VLLM)
    assert set(installed_peers) <= {name == "lse"}
    for row in rows.values():
        assert row.hit_equals_miss if row.micros else row.status in ("skipped", "unsupported", "absent"), row
    assert ("--build-peers" in rows["flashinfer_fa2"].note) == (name == "dim_256")


def test_cascades_need_a_shared_prefix_and_cudnn_a_miss(gpu, installed_peers):
    shared, miss = (
        measure(Attention(each, SMALL).case("shape", "", True), gpu, OURS) for each in (SHARED, [own(0, 37)])
    )
    assert timed(shared) - timed(miss) == {"fa3_cascade", "flashinfer_cascade"}
    assert timed(miss) - timed(shared) == {"cudnn_dense"}
    assert shared["fa3_cascade"].hit_equals_miss is False
    assert miss["cudnn_dense"].hit_equals_miss is None


def test_a_cascade_has_every_level_of_the_tree_and_reads_each_page_once(gpu, installed_peers):
    tree = [RequestSpec([("system", 32), (f"repo{r % 2}", 48 + 16 * (r % 2)), ("own", 20 + r)], 2) for r in range(6)]
    calls = cascade.levels(make_inputs(tree, SMALL, "cpu"))
    assert [len(call.keys) for call in calls] == [1, 2, 6]
    assert sum(sum(call.keys) for call in calls) == count_keys(tree)
    for requests in tree, [*tree, own(70, 3)]:
        rows = measure(Attention(requests, SMALL).case("shape", "", True), gpu, OURS)
        assert timed(rows) >= {"fa3_cascade", "flashinfer_cascade"}


def test_our_kernels_are_timed_with_no_peer_installed_and_the_servers_path_is_the_headline(gpu, monkeypatch):
    monkeypatch.setattr(implementations, "_why_absent", lambda module: None if module == "torch" else "not here")
    monkeypatch.setattr(gpu, "count_rounds", lambda seconds: 2)
    case = Attention([own(9, 2)], Format(1, 1, 64)).case("shape", "", True)
    rows, kernels = measure(case, gpu), ("hopper", "triton") if backends.capability(gpu.device) == 90 else ("triton",)
    assert timed(rows) == {name for name in OURS if name.startswith(kernels)}
    assert case.result.default_row().name == f"{kernels[0]}_device_plan"
    assert {rows[name].status for name in FA3 | FLASHINFER | VLLM} == {"absent"}
    for row in map(rows.get, timed(rows)):
        assert row.hit_equals_miss and row.micros == pytest.approx(250) and row.workspace_bytes > 0
        assert row.tflops == pytest.approx(4 * 64 * (10 + 11) / 250e6)
        assert row.gbps == pytest.approx((2 * 11 + 2 * 2) * 64 * 2 / 250e3)
        assert row.floor_share == pytest.approx(max(row.tflops / 0.001, row.gbps / 0.128))


def test_a_round_empties_the_l2_cache_before_each_replay(gpu, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "sum", lambda tensor: gpu.log.append(tensor.nbytes))
    gpu.time_rounds({"a": partial(gpu.log.append, "a")}, 2)
    assert gpu.log == [gpu.flush_bytes, "event", "a", "event"] * 2 + ["synchronize"]


def test_a_round_puts_each_replay_between_two_events_in_shuffled_order(gpu):
    times = gpu.time_rounds({name: partial(gpu.log.append, name) for name in "abc"}, 6)
    assert times == {name: pytest.approx([250] * 6) for name in "abc"}
    assert set(gpu.log[0:-1:3] + gpu.log[2::3]) == {"event"}
    orders = {tuple(gpu.log[at + 1 : at + 9 : 3]) for at in range(0, 54, 9)}
    assert len(orders) > 1 and all(sorted(order) == list("abc") for order in orders)
    assert gpu.peaks(torch.bfloat16) == pytest.approx(Peaks(2 * 50**3 / 250e6, 2 * 16_000 / 250e3))


_stale = {}
FAULTS = {
    "its error is": spoiled(lambda out, inputs, call: out * 1.1),
    "not finite": spoiled(lambda out, inputs, call: torch.cat([out[:10], out[10:11] * math.nan, out[11:]])),
    "hit differs": spoiled(lambda out, inputs, call: out * (1.004 if len(out) < 50 else 1)),
    "output is not finite": spoiled(lambda out, inputs, call: _stale.setdefault(len(out), out)),  # in a graph only
    "RuntimeError: cannot open kernel.so$": fail,
}


@pytest.mark.parametrize("note", FAULTS)
def test_a_fault_of_ours_is_never_timed_and_spares_the_others(note, gpu, installed_peers, monkeypatch):
    monkeypatch.setitem(implementations.IMPLEMENTATIONS, "hopper", implementations.Implementation("ours", FAULTS[note]))
    rows = measure(Attention([own(5, 60)], SMALL).case("shape", "", True), gpu, {*OURS, *FLASHINFER} - {"hopper"})
    assert rows["hopper"].is_our_fault and re.search(note, rows["hopper"].note)
    assert timed(rows) == FA3 | VLLM


def test_an_error_that_sticks_to_the_device_is_not_swallowed(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", partial(fail, None))
    with pytest.raises(RuntimeError), gpu.attempt(Row("hopper")):
        pass


def test_the_other_kinds_of_case_run(gpu):
    assert host.ON_DEVICE in timed(measure(host.plan_case("", SHARED, on_gpu=True), gpu))
    assert timed(measure(host.call_case([own(3, 1)], True), gpu)) == {"paged_attention"}
    assert timed(measure(llama.matmul_case("", 70, 24, 32, True), gpu)) == {"matmul", "cublas"}
    assert timed(measure(training_case("", [70, 9, 9], 20, Format(2, 1, 16)), gpu)) == {"varlen_attention", "sdpa"}
    rows = measure(llama.first_token_case("", LlamaConfig(50, 16, 16, 1, 2, 1, 8), 19, 1), gpu)
    assert all(row.micros and row.hit_equals_miss for row in rows.values())
