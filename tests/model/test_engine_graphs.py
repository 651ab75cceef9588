"""Small steps under CUDA graphs or a CPU's recordings, and what a step takes from a card."""

import gc
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from cards import count_waits
from tiny_llama import ask, assert_same_bits, make_engine, tokens

from prefixattn.model import LLAMA_3_8B
from prefixattn.model.engine import placement, runner


@pytest.fixture
def engines(backend, device, monkeypatch):
    """One engine that has graphs of 1 and 4 tokens, and one that has none."""
    captures, capture = [], torch.cuda.graph.__enter__
    monkeypatch.setattr(runner, "GRAPH_SIZES", (1, 4))
    monkeypatch.setattr(torch.cuda.graph, "__enter__", lambda self: captures.append(gc.isenabled()) or capture(self))
    options = {"device": device, "backend": backend, "config": {"num_hidden_layers": 1}}
    graphed = make_engine(**options)
    assert captures == [False, False]  # the collector could free an old graph
    return graphed, make_engine(**options, cuda_graphs=False)


@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
@pytest.mark.gpu
def test_graphs_give_the_eager_bits_as_batches_and_weights_change(engines):
    graphed, eager = engines
    prompts = [tokens(127), tokens(3, seed=1), tokens(15, seed=2)]
    with mock.patch.object(graphed.model, "forward", wraps=graphed.model.forward) as forward:
        results = graphed.generate(prompts, [4, 2, 3], return_logits=True)
        hit = ask(graphed, [*prompts[2], 1, 2, 3])
    assert forward.call_count == 1  # the prefill
    for result, expected in zip(results, eager.generate(prompts, [4, 2, 3], return_logits=True)):
        assert_same_bits(result, expected)
    assert_same_bits(hit, ask(eager, [*prompts[2], 1, 2, 3]))
    assert 2 <= hit.usage.prompt_tokens - hit.usage.cached_tokens <= 3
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


@pytest.mark.gpu
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_p": 0.9}, {"temperature": [0, 1]}], ids=str)
def test_a_step_waits_for_the_device_once(sampling, device):
    engine, steps = make_engine(device=device, max_step_tokens=40), []
    with count_waits() as waits:
        engine.generate([tokens(5), tokens(100, seed=1)], 4, return_logits=True, progress=steps.append, **sampling)
    assert len(waits) == len(steps) > 4


def test_kept_logits_hold_only_their_own_rows(device):
    engine = make_engine(device=device)
    keeper = engine.submit(tokens(3), 3, return_logits=True)
    engine.generate([tokens(2, seed) for seed in range(1, 8)], 3)
    rows = [token.logits for token in keeper._job.new]
    assert [(row.untyped_storage().nbytes(), row.is_pinned()) for row in rows] == [(97 * 2, False)] * 3
    assert_same_bits(keeper.result(), ask(make_engine(device=device), tokens(3), 3))


def test_the_default_pool_leaves_a_24_gb_card_room_for_its_steps(monkeypatch):
    """Llama 3 8B's weights leave 7 GiB. A step peaks at 1,272 MiB, and a graph keeps a workspace of its own."""
    model = SimpleNamespace(config=LLAMA_3_8B, device=torch.device("cuda"), dtype=torch.bfloat16)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (7 << 30, 24 << 30))
    left = (7 << 30) - placement.default_cache_tokens(model, 8192) * (128 << 10)
    assert (1272 + 540 + 512) << 20 < left < 3.5 * 2**30
