"""Decoding under CUDA graphs. With no GPU, a recording of the dispatched ops stands in for the graph."""

from unittest import mock

import graph_on_cpu
import pytest
import torch
from tiny_llama import ask, assert_same_bits, make_engine, tokens

from prefixattn.model.engine import runner


@pytest.fixture(params=["hopper", "triton"])
def engines(request, device, monkeypatch):
    """One engine that decodes under graphs of 1 and 4 rows, and one that has none."""
    if request.param == "hopper" and device.type == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(runner, "GRAPH_SIZES", (1, 4))
    options = {"backend": request.param, "config": {"num_hidden_layers": 1}}
    graphed = make_engine(**options)
    if device.type == "cpu":
        monkeypatch.setattr(runner, "capture", graph_on_cpu.capture)
        graphed.runner.warm_up(16)
        graphed.runner.capture_graphs()
        assert graphed.runner.kv.isnan().all()
    return graphed, make_engine(**options, cuda_graphs=False)


def test_graphs_give_the_eager_bits_as_batches_and_weights_change(engines):
    graphed, eager = engines
    prompts = [tokens(127), tokens(3, seed=1), tokens(15, seed=2)]
    with mock.patch.object(graphed.model, "forward", wraps=graphed.model.forward) as forward:
        results = graphed.generate(prompts, [4, 2, 3], return_logits=True)
    assert forward.call_count == 1  # the prefill
    for result, expected in zip(results, eager.generate(prompts, [4, 2, 3], return_logits=True)):
        assert_same_bits(result, expected)
    torch.testing.assert_close(graphed.runner.kv, eager.runner.kv, rtol=0, atol=0, equal_nan=True)

    weights = make_engine(seed=1, config={"num_hidden_layers": 1}).model.weights
    for engine in engines:
        engine.load_weights(weights)
    assert_same_bits(ask(graphed, [5]), ask(eager, [5]))


def test_the_cpu_replays_its_decodes_with_the_eager_bits(monkeypatch):
    """The prompts share enough for a second pass, and the batch shrinks from three to one."""
    prompts = [[*tokens(900), last] for last in range(3)]
    replaying, eager = (make_engine(device="cpu", backend="cpu", cache_tokens=2048) for _ in range(2))
    for seed in range(2):
        with mock.patch.object(replaying.model, "run_layers", wraps=replaying.model.run_layers) as run_layers:
            results = replaying.generate(prompts, [9, 5, 7], return_logits=True)
        assert (
            run_layers.call_count == (2 + 3, 2)[seed]
        )  # two chunks of a prompt, and at first a recording of each size
        with monkeypatch.context() as patch:
            patch.setattr(runner, "MOST_CPU_GRAPH_ROWS", 0)
            for result, expected in zip(results, eager.generate(prompts, [9, 5, 7], return_logits=True)):
                assert_same_bits(result, expected)
        for engine in replaying, eager:
            engine.load_weights(make_engine(seed=1).model.weights)
