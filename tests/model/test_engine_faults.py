"""Overflows, cancelled requests and forks never give a wrong result or lose a right one."""

import subprocess
import sys
from pathlib import Path

import pytest
import tiny_llama
import torch
from tiny_llama import ask, assert_idle, assert_same_bits, cold, make_engine, tokens

from prefixattn.cache import Usage
from prefixattn.model import NotFiniteError

PROMPT, NAME = tokens(40), "model.layers.0.self_attn.v_proj.weight"


@pytest.mark.parametrize("length", [16, 21, 40], ids=["ends a chunk", "in a later chunk", "ends the prompt"])
def test_a_request_that_overflows_publishes_nothing_bad_and_leaves_the_others_their_results(length):
    def overflowing():
        """Token 96 alone has a first channel, and the first layer's values magnify it past float16."""
        engine = make_engine(dtype=torch.float16, max_step_tokens=16)
        embedding = engine.model.weights["model.embed_tokens.weight"]
        embedding[:, 0], embedding[96, 0], engine.model.weights[NAME][:, 0] = 0, 50, 6e4
        return engine

    good = [token % 96 for token in PROMPT]
    bad, engine = [*good[: length - 1], 96, *good[length:]], overflowing()
    with pytest.raises(NotFiniteError, match=r"prompts \[0\] are not finite") as error:
        engine.generate([bad, good], 2, return_logits=True)
    assert error.value.results[0] is None and engine.cache.lookup(bad) < length
    for result in error.value.results[1], ask(engine, good):
        assert_same_bits(result, ask(overflowing(), good))
    with pytest.raises(NotFiniteError):
        engine.create_prefix("bad", bad)
    assert_idle(engine)


def test_cancelled_work_counts_once():
    def stop(progress):
        if progress.new_tokens == 6:
            raise KeyboardInterrupt

    engine, prompt = make_engine(), tokens(100)
    with pytest.raises(KeyboardInterrupt):
        ask(engine, prompt, 20, progress=stop)
    assert engine.stats().usage == Usage(100, 0, 100, 6)
    assert_same_bits(ask(engine, prompt), cold(prompt))
    assert engine.stats().usage == Usage(200, 99, 100, 8) and sum(engine.stats().lost.values()) == 101


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_child_that_is_forked_while_a_thread_generates_can_generate():
    script = """
import os, signal, threading
from tiny_llama import *
engine, inside, forked = make_engine(device="cpu"), threading.Event(), threading.Event()
expected = cold(tokens(30), device="cpu")
run, parent = engine.runner.run, os.getpid()

def pause_inside_the_turn(chunks):
    if os.getpid() == parent:
        inside.set()
        forked.wait()
    return run(chunks)

engine.runner.run = pause_inside_the_turn
thread = threading.Thread(target=lambda: ask(engine, tokens(40)))
thread.start()
inside.wait()
if not (child := os.fork()):
    signal.alarm(30)
    assert_same_bits(ask(engine, tokens(30)), expected)
    assert_idle(engine)
    os._exit(0)
forked.set()
assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(tiny_llama.__file__).parent, check=True)
