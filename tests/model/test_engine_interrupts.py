"""After Ctrl-C at any line, the engine gives cold logits, holds no page, and can drop a tenant."""

import functools
import random
import signal

import pytest
import torch
from interrupts import EVERY, first_and_last_visits, trace_lines
from tiny_llama import ask, assert_idle, assert_same_bits, cold, make_engine, tokens

FOLDERS = ["cache", "model", "kernels/cpu/runtime/recording.py"]
SMALL = {"config": {"num_hidden_layers": 1}, "device": "cpu"}
PINNED, FIRST, SECOND = tokens(10), tokens(22, seed=1), tokens(30, seed=2)


@functools.cache
def expected(prompt, seed=0):
    return cold(prompt, seed=seed, **SMALL)


def busy_engine():
    """Its pool is full, so one tenant's next request takes the other's pages."""
    engine = make_engine(64, page_size=8, max_step_tokens=16, **SMALL)
    engine.runner.kv.zero_()
    engine.create_prefix("pinned", PINNED, "a")
    ask(engine, SECOND, 1, "a")
    return engine


def work(engine):
    engine.generate([FIRST, FIRST[:13]], 2, "b")
    engine.drop_tenant("b")


def check(engine):
    for tenant in "b", "a":
        assert_same_bits(ask(engine, SECOND, tenant=tenant), expected(tuple(SECOND)))
    assert ask(engine, [*PINNED, 1], tenant="a").usage.cached_tokens == len(PINNED)
    assert engine.stats("a").requests >= 4
    for tenant in "a", "b":
        engine.drop_tenant(tenant)
    assert_idle(engine)
    assert not engine.runner.kv.any()


@EVERY
def test_an_interrupt_at_any_line(every):
    lines = trace_lines(functools.partial(work, busy_engine()), FOLDERS)
    for number in first_and_last_visits(lines)[::every]:
        engine = busy_engine()
        trace_lines(functools.partial(work, engine), FOLDERS, [number])
        check(engine)


def test_a_second_interrupt_while_the_first_is_cleaned_up():
    rng, count = random.Random(0), len(trace_lines(functools.partial(work, busy_engine()), FOLDERS))
    for _ in range(150):
        engine, first = busy_engine(), rng.randrange(count)
        trace_lines(functools.partial(work, engine), FOLDERS, [first, first + rng.randint(1, 60)])
        check(engine)


def test_a_tenant_is_zeroed_even_if_its_pages_were_just_being_taken_over():
    lines = trace_lines(functools.partial(work, busy_engine()), FOLDERS)
    taken = next(number for number, (file, _) in enumerate(lines) if file.endswith("lease.py"))
    engine = busy_engine()
    trace_lines(functools.partial(work, engine), FOLDERS, [taken])
    engine.drop_tenant("a")
    assert not engine.runner.kv.any()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs setitimer")
def test_real_signals():
    rng, previous = random.Random(0), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(100):
            engine = busy_engine()
            # An interrupt inside torch's own context manager can leave inference mode on; this one restores it.
            with torch.inference_mode(False), pytest.raises(KeyboardInterrupt):
                for _ in range(5):  # Python drops an interrupt that arrives inside a finalizer
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 8e-3))
                    for _ in range(100):
                        work(engine)
            check(engine)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_an_interrupted_load_never_answers_with_half_new_weights():
    weights, outcomes = make_engine(seed=1, **SMALL).model.weights, set()
    lines = trace_lines(functools.partial(busy_engine().load_weights, weights), FOLDERS)
    for number in first_and_last_visits(lines):
        engine = busy_engine()
        trace_lines(functools.partial(engine.load_weights, weights), FOLDERS, [number])
        try:
            logits = ask(engine, SECOND, tenant="a").logits
            outcomes.add([torch.equal(logits, expected(tuple(SECOND), seed).logits) for seed in (0, 1)].index(True))
        except RuntimeError as error:
            outcomes.add(str(error))
        engine.load_weights(weights)
        assert_same_bits(ask(engine, SECOND, tenant="a"), expected(tuple(SECOND), 1))
    assert outcomes == {0, 1, "load_weights was interrupted, and the weights are half new: call it again"}


def test_a_call_from_a_callback_leaves_the_outer_calls_leases_alone():
    engine = make_engine(**SMALL)

    def fail(_):
        raise KeyboardInterrupt

    def call_again(_):
        with pytest.raises(KeyboardInterrupt):
            ask(engine, FIRST, progress=fail)
        engine.drop_tenant("other")

    assert_same_bits(ask(engine, SECOND, progress=call_again), expected(tuple(SECOND)))
    assert_idle(engine)


def test_a_submitted_request_outlives_an_interrupt_at_any_line():
    def start():
        engine = make_engine(64, page_size=8, max_step_tokens=16, **SMALL)
        return engine, engine.submit(FIRST, 2, return_logits=True)

    lines = trace_lines(start()[1].result, FOLDERS)
    for number in first_and_last_visits(lines):
        engine, request = start()
        trace_lines(request.result, FOLDERS, [number])
        assert_same_bits(request.result(), expected(tuple(FIRST)))
        assert_idle(engine)
