"""The prefix cache's rules, as a user of the engine sees them."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from tiny_llama import ask, assert_idle, assert_same_bits, chat_checkpoint, cold, fail_after, make_engine, tokens

from prefixattn.cache import CachePolicy, PoolFullError, Reason, Usage
from prefixattn.model import Engine

A, B = tokens(48, seed=1), tokens(48, seed=2)
TENANTS = [None, "", "None"]


def timed_engine(cache_tokens=1024, **policy):
    clock = SimpleNamespace(now=0)
    return make_engine(cache_tokens, policy=CachePolicy(clock=lambda: clock.now, **policy)), clock


def probe(engine, prompt, tenant=None):
    """How much of a prompt hits and why no more does, after checking that its logits are the cold ones."""
    result = ask(engine, prompt, 1, tenant)
    assert_same_bits(result, cold(prompt, 1))
    return result.usage.cached_tokens, result.miss.reason


@pytest.mark.parametrize("length", [1, 15, 16, 17, 32])
def test_a_wholly_cached_prompt_computes_its_last_token(length):
    engine = make_engine()
    assert probe(engine, A[:length]) == (0, Reason.NEW)
    assert probe(engine, A[:length]) == (length - 1, Reason.COMPLETE)


def test_a_hit_inside_a_page_leaves_its_source_intact():
    engine = make_engine()
    ask(engine, A)
    assert probe(engine, A[:21] + B) == (21, Reason.DIVERGED)
    assert probe(engine, A) == (47, Reason.COMPLETE)


ENTRY_POINTS = {
    "generate": lambda engine, tenant: ask(engine, A, 1, tenant).usage,
    "score": lambda engine, tenant: engine.score([A], [[1]], tenant)[0].usage,
    "create_prefix": lambda engine, tenant: engine.create_prefix("same name", A, tenant),
}


@pytest.mark.parametrize("enter", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
def test_tenants_share_nothing(enter):
    engine = make_engine()
    for tenant in TENANTS:
        assert engine.list_prefixes(tenant) == [] and engine.stats(tenant).requests == 0
        assert enter(engine, tenant).cached_tokens == 0
    assert [probe(engine, A, tenant) for tenant in TENANTS] == [(47, Reason.COMPLETE)] * 3
    assert probe(engine, A[:20] + B, "stranger") == (0, Reason.NEW)


def test_tenants_share_nothing_inside_a_batch():
    generated = make_engine(max_step_tokens=48).generate([A] * 3, 1, TENANTS)
    scored = make_engine(max_step_tokens=48).score([A] * 3, [[1]] * 3, TENANTS)
    assert {(each.usage.cached_tokens, each.miss.reason) for each in generated + scored} == {(0, Reason.NEW)}


@pytest.mark.parametrize(("layers", "cached"), [(1, 0), (3, 32)])
@pytest.mark.parametrize("enter", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
def test_a_failed_step_publishes_nothing_and_only_earlier_steps_count(enter, layers, cached):
    engine = make_engine(max_step_tokens=32)
    with fail_after(layers), pytest.raises(KeyboardInterrupt):
        enter(engine, None)
    assert_idle(engine)
    assert engine.list_prefixes() == [] and engine.stats().usage == Usage(cached, 0, cached)
    assert probe(engine, A)[0] <= cached


@pytest.mark.parametrize("length", [5, 48])
def test_one_prompt_twice_in_a_batch(length):
    engine = make_engine()
    for result in engine.generate([A[:length]] * 2, 20, return_logits=True):
        assert_same_bits(result, cold(A[:length], 20))
    assert_idle(engine)


def test_what_was_just_matched_is_not_evicted():
    engine = make_engine(cache_tokens=96)
    engine.generate([A, B], 1)
    assert probe(engine, A + B[:16]) == (48, Reason.NEW)
    assert probe(engine, B) == (32, Reason.EVICTED)


def test_a_hit_renews_the_time_to_live():
    engine, clock = timed_engine(ttl=10)
    outcomes = []
    for clock.now in (0, 9, 18, 29):
        outcomes.append(probe(engine, A))
    assert outcomes == [(0, Reason.NEW), (47, Reason.COMPLETE), (47, Reason.COMPLETE), (0, Reason.EXPIRED)]


def test_pages_outlive_their_time_while_a_request_uses_them():
    engine, clock = timed_engine(cache_tokens=96, ttl=10)
    ask(engine, A, 1)

    def pass_time(_):
        clock.now += 100
        ask(engine, B[:20], 1, "another")  # would take the pages, if they had been freed

    result = ask(engine, [*A, 1], 4, progress=pass_time)
    assert result.usage.cached_tokens == 48
    assert_same_bits(result, cold([*A, 1], 4))


def test_short_prompts_are_not_cached():
    engine = make_engine(policy=CachePolicy(min_tokens=40))
    assert [probe(engine, A[:39]) for _ in range(2)] == [(0, Reason.BELOW_MINIMUM)] * 2
    assert engine.stats().usage == Usage(78, 0, 0, 2)
    assert [probe(engine, A[:40])[0] for _ in range(2)] == [0, 39]


def test_an_explicit_prefix_is_warm_and_safe_from_eviction():
    engine = make_engine(cache_tokens=112)
    assert engine.create_prefix("a", A) == Usage(48, 0, 48, 0)
    engine.generate([tokens(60, seed) for seed in range(3, 6)], 1)
    assert probe(engine, [*A, 1])[0] == 48


def test_an_explicit_prefix_is_listed_refreshed_expired_and_deleted():
    engine, clock = timed_engine(explicit_only=True)
    engine.create_prefix("a", A, "owner", ttl=10)
    engine.create_prefix("b", B, "owner")
    clock.now = 9
    assert engine.refresh_prefix("a", "owner").expires_at == 19
    assert engine.refresh_prefix("a", "owner", ttl=20).expires_at == 29
    assert [(prefix.name, prefix.tokens) for prefix in engine.list_prefixes("owner")] == [("a", 48), ("b", 48)]
    for call in (engine.refresh_prefix, engine.delete_prefix):
        with pytest.raises(ValueError, match="no explicit prefix 'a'"):
            call("a", "stranger")
    clock.now = 30
    engine.delete_prefix("b", "owner")
    assert [probe(engine, prompt, "owner") for prompt in (A, B)] == [(0, Reason.EXPIRED), (0, Reason.DELETED)]
    assert engine.cache.used_pages == 0


def test_explicit_only_mode_keeps_nothing_else():
    engine = make_engine(policy=CachePolicy(explicit_only=True))
    engine.create_prefix("a", A[:21])
    assert [probe(engine, A)[0] for _ in range(2)] == [21, 21]


def test_a_chat_prefix_is_a_prefix_of_longer_chats():
    engine = Engine.from_pretrained(chat_checkpoint(), cache_tokens=256)
    system = [{"role": "system", "content": "Be brief."}]
    pinned = engine.create_prefix("system", system).prompt_tokens
    assert ask(engine, [*system, {"role": "user", "content": "Hi"}]).usage.cached_tokens == pinned


def test_a_pool_pinned_full_is_an_error_and_stays_usable():
    engine = make_engine(cache_tokens=48)
    engine.create_prefix("a", A)
    with pytest.raises(PoolFullError, match="explicit prefixes"):
        ask(engine, [2])
    engine.delete_prefix("a")
    assert probe(engine, B)[0] == 0


def test_cached_tokens_count_toward_the_context():
    engine = make_engine(config={"max_position_embeddings": 50})
    ask(engine, A, 2)
    with pytest.raises(ValueError, match="context holds 50"):
        ask(engine, [*A, 1], 2)


def test_dropping_a_tenant_zeroes_all_that_it_wrote():
    """The pool ends with the same contents, whatever the dropped tenant's tokens were."""
    pools = []
    for secret in (A, B):
        engine = make_engine(cache_tokens=96)
        engine.create_prefix("pinned", secret[:16], "leaver")
        ask(engine, secret + secret[:40], 3, "leaver")
        ask(engine, [3, 4, 5], 1, "stayer")  # takes over one of the leaver's pages, and fills only part of it
        engine.drop_tenant("leaver")
        pools.append(engine.runner.kv.clone())
        assert engine.list_prefixes("leaver") == [] and engine.stats("leaver").requests == 0
        assert probe(engine, [3, 4, 5], "stayer")[0] == 2
        assert probe(engine, secret, "leaver") == (0, Reason.NEW)
    assert torch.equal(*pools)
    assert pools[0].flatten(2, 3)[0, 0].any(-1).sum() == 3


def test_new_weights_empty_the_cache():
    engine, trained = make_engine(), make_engine(seed=1)
    engine.create_prefix("a", A)
    ask(engine, B, tenant="other")
    engine.load_weights((name, torch.nn.Parameter(x.float())) for name, x in trained.model.weights.items())
    assert engine.list_prefixes() == []
    for prompt, tenant in [(A, None), (B, "other")]:
        result = ask(engine, prompt, tenant=tenant)
        assert (result.usage.cached_tokens, result.miss.reason) == (0, Reason.CLEARED)
        assert_same_bits(result, ask(trained, prompt))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda weights: weights.pop("lm_head.weight"),
        lambda weights: weights.update({"lm_head.bias": torch.ones(97)}),
        lambda weights: weights.update({"lm_head.weight": torch.ones(1, 48)}),
        lambda weights: weights.update({"lm_head.weight": torch.ones(97, 48, device="meta")}),
        lambda weights: weights.update({"lm_head.weight": None}),
    ],
    ids=["missing", "extra", "shape", "meta", "none"],
)
def test_bad_weights_change_nothing(spoil):
    engine, weights = make_engine(), dict(make_engine(seed=1).model.weights)
    ask(engine, A)
    spoil(weights)
    with pytest.raises(ValueError, match="lm_head"):
        engine.load_weights(weights)
    assert probe(engine, A)[0] == 47


def test_a_change_of_weights_fails_the_running_request():
    engine, weights = make_engine(), make_engine(seed=1).model.weights
    with pytest.raises(RuntimeError, match="the weights changed"):
        ask(engine, A, progress=lambda _: engine.load_weights(weights))
    assert_same_bits(ask(engine, A), cold(A, seed=1))


def test_usage_is_counted_once_when_chunked_and_retried():
    engine = make_engine(max_step_tokens=3)
    ask(engine, A[:32], 1)
    with fail_after(1), pytest.raises(KeyboardInterrupt):
        ask(engine, A[:40])
    assert ask(engine, A[:40]).usage == Usage(40, 32, 8, 2)
    assert (engine.stats().requests, engine.stats().usage) == (2, Usage(72, 32, 40, 3))


def test_a_divergence_quotes_the_requests_own_ids():
    engine = make_engine()
    ask(engine, [1, 2, 3, 4])
    assert str(ask(engine, [1, 2, 5, 6]).miss) == "diverged at token 2: '[1, 2, 5, 6]'"


def test_a_timestamp_at_the_front_trips_the_alert_and_is_quoted():
    on_alert = mock.Mock()
    policy = CachePolicy(window=3, on_alert=on_alert)
    engine = Engine.from_pretrained(chat_checkpoint(), cache_tokens=2048, policy=policy)
    for second in range(4):
        system = f"2027-01-02 09:41:0{second} " + "Follow the rules. " * 30
        ask(engine, [{"role": "system", "content": system}, {"role": "user", "content": "Hi"}], 1)
    ((alert,),) = [call.args for call in on_alert.call_args_list]
    assert alert.miss.reason is Reason.DIVERGED and "2027-01-02 09:41:02 Follow" in alert.miss.text


def test_an_alert_that_raises_loses_no_result():
    engine = make_engine(policy=CachePolicy(window=1, on_alert=mock.Mock(side_effect=ConnectionError)))
    assert [len(result.token_ids) for result in engine.generate([A, B], [1, 5])] == [1, 5]
    assert_idle(engine)
