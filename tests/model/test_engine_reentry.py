"""A call that arrives in the middle of a step, on the same thread, is served or refused, and spoils nothing."""

import functools
import gc
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_llama
from interrupts import EVERY, first_and_last_visits, trace_lines
from test_engine_interrupts import FIRST, FOLDERS, SMALL, busy_engine, check, expected
from tiny_llama import ask, assert_idle, assert_same_bits, cold, make_engine, tokens

from prefixattn.model import Request

OTHER = tokens(3, seed=3)
REFUSED = {
    "generate": lambda engine: engine.generate([OTHER], 1, "c"),
    "score": lambda engine: engine.score([OTHER], [[1]], "c"),
    "logprobs": lambda engine: engine.logprobs([OTHER], [[1]]),
    "create_prefix": lambda engine: engine.create_prefix("more", OTHER, "c"),
    "refresh_prefix": lambda engine: engine.refresh_prefix("pinned", "a"),
    "delete_prefix": lambda engine: engine.delete_prefix("pinned", "a"),
    "list_prefixes": lambda engine: engine.list_prefixes("a"),
    "drop_tenant": lambda engine: engine.drop_tenant("a"),
    "load_weights": lambda engine: engine.load_weights({}, partial=True),
}


def break_in_everywhere(call, every):
    """Runs a request with `call(engine, other_request)` at each line. Returns what the calls gave or raised."""

    def start():
        engine = busy_engine()
        return engine, engine.submit(OTHER, 5, "c"), engine.submit(FIRST, 2, "b", return_logits=True)

    def break_in():
        try:
            outcomes.append(call(engine, other))
        except RuntimeError as error:
            outcomes.append(str(error))

    outcomes, lines = [], trace_lines(start()[2].result, FOLDERS)
    for number in first_and_last_visits(lines)[::every]:
        engine, other, request = start()
        trace_lines(request.result, FOLDERS, [number], break_in)
        assert_same_bits(request.result(), expected(tuple(FIRST)))
        assert other.done or call is not cancel
        whole = other.result().token_ids
        assert whole == other_tokens()[: len(whole)]
        engine.drop_tenant("c")
        check(engine)
    return outcomes


@functools.cache
def other_tokens():
    return ask(make_engine(**SMALL), OTHER, 5).token_ids


def cancel(engine, other):
    return other.cancel()


@EVERY
def test_cancel_works_at_any_line(every):
    assert set(break_in_everywhere(cancel, every)) == {None}


@EVERY
def test_stats_and_submit_work_at_any_line(every):
    def call(engine, _):
        return type(engine.submit(OTHER, 1, "c")), engine.stats("a").requests, engine.cache.stats(tenant="a").requests

    assert set(break_in_everywhere(call, every)) == {(Request, 2, 2)}


@EVERY
def test_waiting_for_a_result_at_any_line_works_or_is_refused(every):
    outcomes = break_in_everywhere(lambda engine, other: len(other.result().token_ids), every)
    assert any("in the middle of another call" in str(each) for each in outcomes)
    assert all(each == 5 or "in the middle of another call" in each for each in outcomes)


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_call_inside_a_step_is_refused_and_changes_nothing(name, monkeypatch):
    engine, refusals = busy_engine(), []
    run = engine.runner.run

    def run_and_break_in(chunks):
        with pytest.raises(RuntimeError, match="the engine was called in the middle of another call") as error:
            REFUSED[name](engine)
        refusals.append(error)
        return run(chunks)

    with monkeypatch.context() as patch:
        patch.setattr(engine.runner, "run", run_and_break_in)
        assert_same_bits(ask(engine, FIRST, tenant="b"), expected(tuple(FIRST)))
    assert refusals and engine.stats("c").requests == 0 and engine.list_prefixes("c") == []
    check(engine)


def test_another_engine_may_be_used_while_a_step_is_recorded(monkeypatch):
    engine, other, results = make_engine(device="cpu"), make_engine(device="cpu"), []
    run_layers = engine.model.run_layers

    def break_in(*args):
        results.append(ask(other, tokens(20 + len(results))))
        return run_layers(*args)

    monkeypatch.setattr(engine.model, "run_layers", break_in)
    assert_same_bits(ask(engine, OTHER), cold(OTHER, device="cpu"))
    assert_same_bits(results[0], cold(tokens(20), device="cpu"))


def test_the_collector_may_close_an_abandoned_stream_inside_a_step(monkeypatch):
    def stream(request):
        try:
            yield from request
        finally:
            request.cancel()

    engine = make_engine(64, page_size=8, **SMALL)
    cycle = [stream(abandoned := engine.submit(tokens(20, seed=4), 9, "a"))]
    next(cycle[0])
    cycle.append(cycle)
    run, doomed = engine.runner.run, [cycle]
    del cycle
    monkeypatch.setattr(engine.runner, "run", lambda chunks: (doomed.clear(), gc.collect(), run(chunks))[-1])
    for _ in "miss", "hit":
        assert_same_bits(ask(engine, FIRST, tenant="b"), expected(tuple(FIRST)))
    assert abandoned.result().finish_reason == "cancelled"
    assert_idle(engine)


def test_cancelling_waiting_requests_takes_work_linear_in_their_number():
    def count_lines(count):
        engine = make_engine(**SMALL)
        requests = [engine.submit([1], 1) for _ in range(count)]
        return len(trace_lines(lambda: [request.cancel() for request in requests], ["model/engine"]))

    assert count_lines(200) < 2.1 * count_lines(100)


def test_greenlets_share_an_engine_under_gevent():
    pytest.importorskip("gevent")
    script = """
from gevent import monkey
monkey.patch_all()
import gevent
from tiny_llama import *
engine = make_engine(device="cpu")
calls = [gevent.spawn(ask, engine, tokens(9, seed), 4, progress=lambda _: gevent.sleep(0)) for seed in range(3)]
for seed, call in enumerate(calls):
    assert len(call.get().token_ids) == 4
    assert_same_bits(call.get(), cold(tokens(9, seed), 4, device="cpu"))
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(tiny_llama.__file__).parent, check=True)
