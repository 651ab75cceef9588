"""However the weights change or move, the next call uses them and misses, or raises and names the parameter."""

import copy
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch
from tiny_llama import ask, assert_idle, assert_same_bits, make_engine, tokens

from prefixattn.model import Engine, versions

PROMPT, NAME = tokens(40), "model.layers.0.self_attn.v_proj.weight"


def parameter(engine, name=NAME):
    return dict(engine.named_parameters())[name]


def step(optimizer, **options):
    def change(engine):
        own = torch.nn.Parameter(engine.model.weights[NAME])
        own.grad = torch.ones_like(own)
        optimizer([own], lr=0.1, **options).step()

    return change


def reported(engine):
    engine.model.weights[NAME].data.mul_(2)
    engine.weights_changed()


def add_through_data(engine):
    parameter(engine).data += 0.5


def swap_two_columns(engine):
    data = parameter(engine).data
    data[:, [0, 2]] = data[:, [2, 0]]


SEEN = {
    "in place": lambda engine: engine.model.weights[NAME].mul_(2),
    "in inference mode": torch.inference_mode()(lambda engine: engine.model.weights[NAME][3].fill_(1)),
    "load_weights": lambda engine: engine.load_weights(make_engine(seed=1).model.weights),
    "SGD": step(torch.optim.SGD),
    "fused AdamW": step(torch.optim.AdamW, fused=True),
    "weights_changed": reported,
}
UNSEEN = {
    "a copy into .data": lambda engine: parameter(engine).data.copy_(torch.randn(64, 48)),
    "+= on .data": add_through_data,
    "two columns swapped": swap_two_columns,
    "the signs of a column": lambda engine: engine.model.weights[NAME].data[:, 3].neg_(),
}


def assert_runs_on_its_weights(engine, before=None):
    """Returns its result, which is that of an engine with the values that a trainer sees."""
    twin = make_engine()
    twin.load_weights(engine.named_parameters())
    assert_same_bits(result := ask(engine, PROMPT), ask(twin, PROMPT))
    assert before is None or not torch.equal(result.logits, before.logits)
    return result


@pytest.mark.parametrize("change", (SEEN | UNSEEN).values(), ids=SEEN | UNSEEN)
def test_a_change_of_weights_is_a_miss_in_every_engine_on_the_model(change):
    with torch.inference_mode():
        first = make_engine()
    engines = first, Engine(first.model, cache_tokens=256)
    before, _ = (ask(engine, PROMPT) for engine in engines)
    change(first)
    for engine in engines:
        assert assert_runs_on_its_weights(engine, before).miss.reason == "cleared"
        assert ask(engine, PROMPT).usage.cached_tokens == 39


def test_neither_handing_out_nor_another_models_optimizer_clears_anything():
    engine = make_engine()
    ask(engine, PROMPT)
    list(engine.parameters())
    SEEN["fused AdamW"](make_engine())
    assert ask(engine, PROMPT).usage.cached_tokens == 39


@pytest.mark.parametrize("name", ["in place", "fused AdamW", "weights_changed"])
def test_a_change_that_is_seen_fails_the_running_requests_at_once(name):
    engine = make_engine()
    running, waiting = engine.submit(PROMPT, 9), engine.submit(tokens(1010, seed=1), 1)
    next(iter(running))
    SEEN[name](engine)
    with pytest.raises(RuntimeError, match="weights changed"):
        next(iter(running))
    assert waiting.result().usage.cached_tokens == 0 and ask(engine, PROMPT).usage.cached_tokens == 0


@pytest.mark.parametrize("ending", ["result", "cancel"])
def test_a_stream_that_met_an_unseen_write_raises_at_its_end_and_leaves_no_key(ending):
    engine = make_engine(max_step_tokens=16)
    data, request = parameter(engine).data, engine.submit(PROMPT, 4)
    original = data.clone()
    engine.stats()  # the request is admitted
    data.mul_(2)
    next(iter(request))
    if ending == "cancel":
        request.cancel()
    with pytest.raises(RuntimeError, match="weights changed"):
        request.result()
    data.copy_(original)
    assert assert_runs_on_its_weights(engine).usage.cached_tokens == 0
    assert_idle(engine)


def test_the_weights_are_read_only_once_handed_out_and_then_at_a_calls_start_and_end():
    engine = make_engine()
    with mock.patch.object(versions, "checksum", wraps=versions.checksum) as reads:
        ask(engine, PROMPT, 9)
        engine.load_weights({NAME: torch.zeros(64, 48)}, partial=True)
        ask(engine, PROMPT, 9)
        assert reads.call_count == 0
        list(engine.parameters())
        engine.generate([PROMPT, PROMPT[:5]], 9)
        engine.stats()
        assert reads.call_count == 1 + 2


LOOSE = {
    "new values": lambda own: torch.randn_like(own),
    "another dtype": lambda own: own.float(),
    "another view": lambda own: own.view(48, 64).T,
}


@pytest.mark.parametrize("replace", LOOSE.values(), ids=LOOSE)
def test_a_parameter_that_comes_loose_is_named_until_it_is_put_back_or_loaded(replace):
    engine = make_engine()
    before, own = ask(engine, PROMPT), parameter(engine).data
    for mend in lambda: setattr(parameter(engine), "data", own), lambda: engine.load_weights(engine.named_parameters()):
        parameter(engine).data = replace(own).clone(memory_format=torch.preserve_format)
        for call in lambda: ask(engine, PROMPT), lambda: engine.logprobs([PROMPT], [[1]]):
            with pytest.raises(RuntimeError, match=f"{NAME} no longer lies in the memory"):
                call()
        mend()
        assert_runs_on_its_weights(engine)
    parameter(engine).data.mul_(2)
    assert_runs_on_its_weights(engine, before)
    assert_idle(engine)


def test_the_named_weights_cannot_be_replaced_unnoticed():
    engine = make_engine()
    with pytest.raises(TypeError):
        engine.model.weights[NAME] = torch.zeros(64, 48)
    engine.model.weights[NAME].data = engine.model.weights[NAME].clone()
    with pytest.raises(RuntimeError, match=NAME):
        ask(engine, PROMPT)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_an_engine_on_a_copy_trains_its_own_weights(duplicate):
    engine = make_engine(device="cpu")
    model, optimizer = duplicate((engine.model, torch.optim.SGD(engine.parameters(), lr=1.0)))
    twin, before = Engine(model, cache_tokens=256), ask(engine, PROMPT)
    assert_same_bits(ask(twin, PROMPT), before)
    twin.logprobs([PROMPT], [[1]])[0].sum().backward()
    optimizer.step()
    assert not torch.equal(ask(twin, PROMPT).logits, before.logits)
    assert_same_bits(ask(engine, PROMPT), before)
    with pytest.raises(TypeError, match=r"a copy of engine\.model"):
        duplicate(engine)


def test_weights_that_move_to_shared_memory_are_followed_even_inside_a_step(monkeypatch):
    engine = make_engine(device="cpu")
    before, parameters, follow = ask(engine, PROMPT, 5), list(engine.parameters()), engine.runner._follow_weights

    def follow_and_then_move():
        """As a queue's own thread could. The memory that this frees is then filled with NaN."""
        follow()
        litter.extend(torch.full_like(each.share_memory_(), torch.nan) for each in parameters)

    litter = []
    monkeypatch.setattr(engine.runner, "_follow_weights", follow_and_then_move)
    assert_same_bits(hit := ask(engine, PROMPT, 5), before)
    assert hit.usage.cached_tokens == 39 and engine.model.store.first_memory == engine.runner._memory == []
    parameter(engine).data.mul_(2)
    assert not torch.equal(ask(engine, PROMPT, 5).logits, before.logits)


@pytest.mark.gpu
def test_weights_that_move_on_a_gpu_get_new_graphs(device, monkeypatch):
    monkeypatch.setattr("prefixattn.model.engine.runner.GRAPH_SIZES", (1,))
    engine = make_engine(device=device, config={"num_hidden_layers": 1})
    before, fused = ask(engine, [5]), parameter(engine).data.new_empty(0).set_(parameter(engine).untyped_storage())
    values, place = fused.clone(), fused.data_ptr()
    fused.resize_(2 * len(fused))[: len(values)] = values
    assert fused.data_ptr() != place
    parameter(engine).data.mul_(2)
    after = ask(engine, [5])
    assert not torch.equal(after.logits, before.logits)
    assert_same_bits(after, ask(Engine(engine.model, cache_tokens=64, cuda_graphs=False), [5]))


@pytest.mark.slow
def test_a_worker_that_gets_the_parameters_can_write_them(tmp_path):
    (tmp_path / "main.py").write_text(f"""
import sys; sys.path[:] = {sys.path}
import torch.multiprocessing
from tiny_llama import *

def double(queue):
    for each in queue.get():
        each.data.mul_(2)

if __name__ == "__main__":
    engine, twin = (make_engine(device="cpu") for _ in "12")
    ask(engine, tokens(9), 4)
    context = torch.multiprocessing.get_context("spawn")
    (worker := context.Process(target=double, args=[queue := context.Queue()])).start()
    queue.put(list(engine.parameters()))
    assert_same_bits(ask(engine, tokens(9), 4), ask(twin, tokens(9), 4))
    worker.join()
    twin.load_weights({{name: 2 * each for name, each in twin.model.weights.items()}})
    assert_same_bits(ask(engine, tokens(9), 4), ask(twin, tokens(9), 4))
""")
    subprocess.run([sys.executable, tmp_path / "main.py"], check=True, timeout=300)


def test_a_compiled_optimizer_gets_no_graph_break_from_us_and_is_still_seen():
    def count_breaks(optimizer):
        torch.compiler.reset()
        (breaks := torch._dynamo.utils.counters["graph_break"]).clear()
        torch.compile(optimizer.step, backend="eager")()
        return sum(breaks.values())

    def sgd(own):
        own.grad = torch.ones_like(own)
        return torch.optim.SGD([own], lr=0.1)

    engine = make_engine(device="cpu")
    before, optimizer = ask(engine, PROMPT), sgd(parameter(engine))
    hooks = sys.modules["torch.optim.optimizer"]
    with mock.patch.multiple(hooks, _global_optimizer_pre_hooks={}, _global_optimizer_post_hooks={}):
        without_us = count_breaks(sgd(torch.nn.Parameter(torch.zeros(3))))
    assert count_breaks(optimizer) == without_us
    assert not torch.equal(ask(engine, PROMPT).logits, before.logits)


def test_importing_hooks_no_optimizer():
    code = "import sys, prefixattn.model; assert not sys.modules['torch.optim.optimizer']._global_optimizer_pre_hooks"
    subprocess.run([sys.executable, "-c", code], check=True)
