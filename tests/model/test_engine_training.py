"""`engine.logprobs` has the sampler's bits, and transformers' gradients."""

import pytest
import torch
from attention_tools import assert_same_bits
from tiny_llama import FAMILIES, ask, make_engine, save_checkpoint, tokens

from prefixattn.model import Engine

ADDITIONS = {"qkv_bias": True, "qk_norm": True, "sliding_window": 50, "tie_word_embeddings": True}


@pytest.mark.parametrize("config", [{}, ADDITIONS], ids=["llama", "additions"])
@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_logprobs_have_the_bits_of_generate_and_score(temperature, config):
    engine, prompts = make_engine(config=config), [tokens(126)] * 3 + [tokens(1, seed=1)] * 3
    samples = engine.generate(prompts[::3], [5, 2], temperature=temperature, n=3)
    answers = [sample.token_ids for sample in samples]
    scores = engine.score(prompts, answers, temperature=temperature)
    for field, at in ("logprobs", 1.0), ("tempered_logprobs", temperature):
        for trained, *others in zip(engine.logprobs(prompts, answers, at), samples, scores, strict=True):
            assert trained.requires_grad and trained.dtype == torch.float32
            for other in others:
                assert_same_bits(trained.detach().cpu(), getattr(other, field))
    assert torch.equal(samples[0].logprobs, samples[0].tempered_logprobs) == (temperature == 1)


def test_every_back_end_trains_with_its_samplers_bits(backend):
    engine = make_engine(backend=backend, config={"num_hidden_layers": 1})
    sample = ask(engine, tokens(9), 2, temperature=1.0)
    assert_same_bits(engine.logprobs([tokens(9)], [sample.token_ids])[0].detach().cpu(), sample.logprobs)


@pytest.mark.parametrize("settings", [{}, *FAMILIES.values()], ids=["llama", *FAMILIES])
def test_gradients_match_transformers(settings, tmp_path):
    model = save_checkpoint(tmp_path, **settings).requires_grad_()
    engine = Engine.from_pretrained(tmp_path, "cpu")
    prompts, answers = [tokens(30), tokens(4, seed=1), [5]], [tokens(6, seed=2), [7], []]
    torch.cat(engine.logprobs(prompts, answers, 0.8)).sum().backward()
    for prompt, answer in zip(prompts, answers):
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1] / 0.8
        logits.log_softmax(1)[range(len(answer)), answer].sum().backward()
    ours, theirs = dict(engine.named_parameters()), dict(model.named_parameters())
    assert ours.keys() == theirs.keys()
    for name, parameter in theirs.items():
        assert (ours[name].grad - parameter.grad).norm() < 1e-4 * parameter.grad.norm() + 1e-6, name


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_after_an_optimizer_step_the_cache_misses_and_the_bits_agree(options):
    engine, prompt = make_engine(), tokens(40)
    optimizer, before = torch.optim.AdamW(engine.parameters(), lr=0.01, **options), ask(engine, prompt)
    (-engine.logprobs([prompt], [before.token_ids])[0].sum()).backward()
    assert ask(engine, prompt).usage.cached_tokens == 39
    optimizer.step()
    (after,) = engine.score([prompt], [before.token_ids])
    assert after.usage.cached_tokens == 0 and after.logprobs.sum() > before.logprobs.sum()
    assert_same_bits(engine.logprobs([prompt], [before.token_ids])[0].detach().cpu(), after.logprobs)


def test_load_weights_takes_compiled_names_and_a_part_when_asked():
    engine, other, name = make_engine(), make_engine(seed=1), "model.layers.1.mlp.up_proj.weight"
    kept, part = {key: each.clone() for key, each in engine.model.weights.items()}, {name: other.model.weights[name]}
    with pytest.raises(ValueError, match="the weights lack"):
        engine.load_weights(part)
    engine.load_weights(part, partial=True)
    assert all(torch.equal(engine.model.weights[key], each) for key, each in (kept | part).items())
    engine.load_weights((f"_orig_mod.{key}", each) for key, each in other.named_parameters())
    assert_same_bits(ask(engine, tokens(9)).logits, ask(other, tokens(9)).logits)


def test_no_prompts_give_no_logprobs_and_bad_ones_are_named():
    engine = make_engine()
    assert engine.logprobs([], []) == []
    assert [len(each) for each in engine.logprobs([[1]], [[]])] == [0]
    with pytest.raises(ValueError, match=r"continuations\[0\] has token id 97"):
        engine.logprobs([[1]], [[97]])
    with pytest.raises(ValueError, match="temperature"):
        engine.logprobs([[1]], [[2]], -1)


def test_a_repeated_tokens_gradients_are_not_summed_in_16_bits():
    engine = make_engine(device="cpu")
    weights = engine.model.store.with_gradients()
    ids = torch.zeros(600, dtype=torch.int64, device=engine.model.device)
    engine.model.embed(ids, ids, weights)[0].sum().backward()
    assert (next(engine.parameters()).grad[0] == 600).all()
