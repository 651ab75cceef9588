"""The prefix cache's promises, on page numbers alone."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from prefixattn.cache import CachePolicy, ExplicitPrefix, PoolBusyError, PoolFullError, PrefixCache, Reason, Usage
from prefixattn.counts import cdiv


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


def make(pages=None, page_size=16, **policy):
    return PrefixCache(pages, page_size, CachePolicy(**policy))


def text(number, length):
    """Texts with different numbers have no token in common."""
    return list(range(number * 1000, number * 1000 + length))


def serve(cache, prompt, reply=(), **options):
    with cache.acquire(prompt, reserve=len(reply), **options) as lease:
        lease.extend(reply)
        lease.publish(len(prompt) + len(reply))
        lease.finish(len(reply))
    cache.audit()
    return lease


def pin(cache, name, tokens, **options):
    with cache.acquire_prefix(name, tokens, **options) as lease:
        lease.publish(len(tokens))
        return lease.finish()


def why(lease):
    return lease.miss.reason, lease.miss.position


@pytest.mark.parametrize("length", [1, 15, 16, 17, 32])
def test_a_repeated_prompt_is_cached_but_for_its_last_token(length):
    cache = make()
    assert serve(cache, text(1, length)).usage == Usage(length, 0, length)
    again = serve(cache, np.array(text(1, length)))
    assert again.usage == Usage(length, length - 1, 0)
    assert why(again) == (Reason.COMPLETE, length - 1)
    assert cache.used_pages == cdiv(length, 16)


def test_a_hit_inside_a_page_shares_whole_pages_and_copies_the_last():
    cache = make()
    first = serve(cache, text(1, 64))
    second = serve(cache, text(1, 37) + text(2, 9))
    assert (second.cached, why(second)) == (37, (Reason.DIVERGED, 37))
    assert second.pages[:2].tolist() == first.pages[:2].tolist()
    assert second.copy == (first.pages[2], second.pages[2])
    assert second.pages[2] not in first.pages
    assert cache.lookup(text(1, 64)) == 64


def test_the_longest_of_many_partial_matches_wins():
    cache = make()
    for shared in (3, 11, 7, 1):
        serve(cache, text(1, shared) + text(shared + 1, 20))
    assert serve(cache, text(1, 30)).cached == 11


def test_the_next_turn_reuses_generated_tokens_and_wastes_no_page():
    cache, conversation = make(), []
    for turn in range(1, 30):
        lease = serve(cache, conversation + text(turn, 7), text(100 + turn, 6))
        assert why(lease) == (Reason.NEW, len(conversation))
        conversation += text(turn, 7) + text(100 + turn, 6)
        assert cache.used_pages == cdiv(len(conversation), 16)


def test_only_published_tokens_are_hit_while_their_owner_runs():
    cache = make()
    with cache.acquire(text(1, 40), reserve=8) as owner:
        assert cache.lookup(text(1, 40)) == 0
        owner.publish(21)
        assert cache.lookup(text(1, 40)) == 21
        owner.publish(40)
        assert serve(cache, text(1, 40)).cached == 39


def test_a_failed_request_leaks_nothing_and_its_retry_counts_once():
    cache = make()
    serve(cache, text(1, 32))
    with pytest.raises(ZeroDivisionError), cache.acquire(text(1, 40), reserve=100):
        raise ZeroDivisionError
    assert (cache.used_pages, cache.held_pages) == (2, 0)
    with cache.acquire(text(1, 40)) as retry:
        retry.publish(36)
        retry.publish(40)
        assert retry.finish(5) == Usage(40, 32, 8, 5)
    assert (cache.stats().requests, cache.stats().usage) == (2, Usage(72, 32, 40, 5))


def test_two_leases_on_one_prompt_leave_one_copy():
    cache = make()
    leases = [cache.acquire(text(1, 40)) for _ in range(2)]
    assert not set(leases[0].pages) & set(leases[1].pages)
    for lease in leases:
        lease.publish(40)
    for lease in leases:
        lease.finish()
    assert (cache.used_pages, cache.held_pages) == (3, 0)


def test_a_match_is_protected_before_anything_is_evicted():
    cache = make(8)
    serve(cache, text(1, 64))
    serve(cache, text(2, 64))
    assert serve(cache, text(1, 80)).cached == 64
    shrunk = serve(cache, text(2, 64))
    assert (why(shrunk), shrunk.miss.lost) == ((Reason.EVICTED, 48), {Reason.EVICTED: 16})


def test_eviction_takes_the_least_recently_used_tail_first():
    cache = make(6)
    for prompt in (text(1, 48), text(2, 48), text(1, 17), text(3, 48)):
        serve(cache, prompt)
    assert [cache.lookup(text(number, 48)) for number in (1, 2, 3)] == [17, 16, 48]


@pytest.mark.parametrize("length", [21, 48])
def test_a_prompt_that_needs_the_whole_pool_keeps_its_partial_page(length):
    cache = make(3)
    first = serve(cache, text(1, length))
    second = serve(cache, text(1, 19) + text(2, 29))
    assert (second.cached, second.copy, second.pages[1]) == (19, None, first.pages[1])
    assert cache.lookup(text(1, 21)) == 19


def test_the_source_of_a_copy_outlives_its_eviction():
    cache = make(4)
    serve(cache, text(1, 16))
    waiting = cache.acquire(text(1, 5) + text(2, 5))
    assert waiting.copy.source not in serve(cache, text(3, 32)).pages
    assert waiting.copy.source not in serve(cache, text(4, 32)).pages


def test_a_request_that_does_not_fit_says_whether_to_wait_and_changes_nothing():
    cache = make(6)
    pin(cache, "system", text(1, 32))
    serve(cache, text(2, 16))
    running = cache.acquire(text(3, 8), reserve=24)
    with pytest.raises(PoolBusyError):
        cache.acquire(text(4, 64))
    with pytest.raises(PoolFullError, match="explicit prefixes"):
        cache.acquire(text(4, 65))
    with pytest.raises(PoolFullError, match=r"97 tokens.*holds 96"):
        cache.acquire(text(4, 90), reserve=7)
    assert (cache.lookup(text(2, 16)), cache.stats().requests) == (16, 2)
    running.release()
    assert serve(cache, text(1, 96)).cached == 32


def test_a_hit_renews_only_what_it_matched(clock):
    cache = make(ttl=10, clock=clock)
    serve(cache, text(1, 64))
    clock.now = 9
    serve(cache, text(1, 21))
    clock.now = 10
    assert cache.lookup(text(1, 64)) == 21
    clock.now = 19
    late = serve(cache, text(1, 70))
    assert (why(late), late.miss.lost) == ((Reason.EXPIRED, 0), {Reason.EXPIRED: 64, Reason.NEW: 6})


def test_pages_in_use_outlive_their_time(clock):
    cache = make(ttl=10, clock=clock)
    serve(cache, text(1, 32))
    with cache.acquire(text(1, 40)):
        clock.now = 100
        assert cache.lookup(text(1, 32)) == 32
    clock.now = 110
    cache.expire()
    assert cache.used_pages == 0


@pytest.mark.parametrize("length", [5, 21, 32])
def test_an_expired_prompt_is_recognized_though_its_reply_shared_a_page(clock, length):
    cache = make(ttl=10, clock=clock)
    serve(cache, text(1, length), text(2, 20))
    clock.now = 10
    assert serve(cache, text(1, length)).miss.lost == {Reason.EXPIRED: length}


def test_no_token_of_an_expired_prefix_is_kept(clock):
    cache = make(ttl=10, clock=clock)
    secret = np.arange(0x5EC2E700, 0x5EC2E700 + 40, dtype=np.uint32)
    lease = serve(cache, np.concatenate([text(1, 16), secret]))
    clock.now = 5
    serve(cache, text(1, 17))
    assert secret[3].tobytes() in pickle.dumps((cache, lease))
    clock.now = 10
    cache.expire()
    state = pickle.dumps((cache, lease))
    assert not any(token.tobytes() in state for token in secret)


def test_the_history_is_bounded_and_forgets_the_oldest():
    cache = make(2, history=10)
    sizes = []
    for number in range(300, 400):
        serve(cache, text(number, 32))
        sizes.append(len(pickle.dumps(cache)))
    assert sizes[-1] < 1.1 * sizes[20]
    assert serve(cache, text(397, 32)).miss.reason == Reason.EVICTED
    assert serve(cache, text(300, 32)).miss.reason == Reason.DIVERGED


def test_the_minimum_applies_to_prompts_and_to_hits():
    cache = make(min_tokens=32)
    short = serve(cache, text(1, 31))
    assert (short.usage.plain_tokens, short.miss.reason, cache.used_pages) == (31, Reason.BELOW_MINIMUM, 0)
    serve(cache, text(1, 50))
    forked = serve(cache, text(1, 31) + text(2, 9))
    assert (forked.cached, why(forked)) == (0, (Reason.DIVERGED, 31))
    assert forked.miss.lost == {Reason.BELOW_MINIMUM: 31, Reason.DIVERGED: 9}
    assert serve(cache, text(1, 32) + text(3, 9)).cached == 32
    with pytest.raises(ValueError, match="min_tokens is 32"):
        pin(cache, "short", text(1, 31))


def test_an_explicit_prefix_survives_eviction_and_keeps_its_own_time(clock):
    cache = make(6, ttl=1, clock=clock)
    assert pin(cache, "manual", text(1, 40), ttl=60) == Usage(40, 0, 40)
    for number in range(2, 6):
        serve(cache, text(number, 48))
    clock.now = 50
    assert serve(cache, text(1, 45)).cached == 40
    assert cache.list_prefixes() == [ExplicitPrefix("manual", 40, 60, 60)]
    assert cache.refresh_prefix("manual").expires_at == 110
    with pytest.raises(ValueError, match="already has"):
        pin(cache, "manual", text(9, 5))
    clock.now = 109
    assert cache.lookup(text(1, 45)) == 40
    clock.now = 110
    assert (cache.list_prefixes(), why(serve(cache, text(1, 45)))) == ([], (Reason.EXPIRED, 0))


def test_explicit_only_keeps_nothing_else():
    cache = make(explicit_only=True)
    pin(cache, "long", text(1, 40))
    pin(cache, "short", text(1, 21))
    for _ in range(2):
        assert serve(cache, text(1, 60), text(2, 9)).usage == Usage(60, 40, 0)
    cache.delete_prefix("long")
    assert why(serve(cache, text(1, 60))) == (Reason.DELETED, 21)
    cache.delete_prefix("short")
    assert cache.used_pages == 0


def test_tenants_learn_nothing_of_each_other(clock):
    cache = make(ttl=10, clock=clock)
    for tenant in (None, "", "None"):
        assert (cache.list_prefixes(tenant=tenant), cache.stats(tenant=tenant).requests) == ([], 0)
        with pytest.raises(ValueError, match="no explicit prefix"):
            cache.delete_prefix("shared name", tenant=tenant)
        for prompt in (text(1, 40), text(1, 40) + text(2, 40)):
            assert serve(cache, prompt, tenant=tenant).miss.lost == {Reason.NEW: 40}
        pin(cache, "shared name", text(1, 20), tenant=tenant)
        clock.now += 10


def test_every_page_that_a_dropped_tenant_wrote_gets_zeroed():
    cache = make(4)
    written = serve(cache, text(1, 64), tenant="a").pages
    handed_over = serve(cache, text(2, 3), tenant="b").stale_pages
    cache.clear()
    pin(cache, "kept", text(3, 5), tenant="a")
    assert len(handed_over) == 1
    assert {*cache.drop_tenant("a"), *handed_over} == set(written)
    assert (cache.used_pages, cache.list_prefixes(tenant="a"), cache.stats(tenant="a").requests) == (0, [], 0)
    assert serve(cache, text(1, 64), tenant="a").miss.reason == Reason.NEW
    assert cache.stats(tenant="b").requests == 1


def test_clear_makes_every_request_miss_and_says_so():
    cache = make()
    pin(cache, "system", text(1, 20))
    with serve(cache, text(1, 40)), cache.acquire([1]), pytest.raises(ValueError, match="still running"):
        cache.clear()
    cache.clear()
    assert (cache.used_pages, cache.list_prefixes()) == (0, [])
    assert serve(cache, text(1, 40)).miss.lost == {Reason.CLEARED: 40}


def test_a_timestamp_at_the_front_raises_one_alert_that_points_at_it():
    alerts = []
    cache = make(on_alert=alerts.append)
    for _ in range(2):
        for question in range(20):
            serve(cache, text(1, 200) + text(2 + question, 10), tenant="shop")
        alerts_before = len(alerts)
        for second in range(20):
            with cache.acquire(
                [*text(1, 3), 90_000 + 100 * alerts_before + second, *text(2, 200)], tenant="shop"
            ) as lease:
                lease.miss = replace(lease.miss, text="12:00")
                lease.publish(204)
                lease.finish()
        assert len(alerts) == alerts_before + 1
    assert [str(alert.miss) for alert in alerts] == ["diverged at token 3: '12:00'"] * 2
    assert all(alert.tenant == "shop" and 0.4 < alert.hit_rate < 0.5 for alert in alerts)
    assert cache.stats(tenant="shop").recent_hit_rate == 3 / 204


def test_an_alert_that_raises_is_logged_and_leaks_nothing(caplog):
    cache = make(window=1, on_alert=lambda alert: 1 / 0)
    serve(cache, text(1, 40))
    assert "ZeroDivisionError" in caplog.text
    assert (cache.held_pages, cache.stats().requests) == (0, 1)


def test_a_tree_deeper_than_the_stack_is_matched_evicted_and_freed():
    depth = 3000
    cache, trunk = make(2 * depth, 1), np.arange(depth)
    for length in range(depth, 0, -1):
        with cache.acquire(np.append(trunk[:length], depth)) as lease:
            lease.publish(length + 1)
    assert cache.lookup(trunk) == depth
    assert serve(cache, text(9, depth + depth // 2)).cached == 0
    assert cache.lookup(trunk) < depth
    cache.drop_tenant(None)
    assert cache.used_pages == 0


@pytest.mark.parametrize("tokens", [[], [-1], [2**32], [1.5], "text", b"text", [[1]], None, np.ones(2), np.array([-1])])
def test_bad_tokens_are_refused(tokens):
    with pytest.raises(ValueError, match="tokens"):
        make().acquire(tokens)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make(0), "pages"),
        (lambda: make(page_size=1.5), "page_size"),
        (lambda: make(ttl=0), "ttl"),
        (lambda: make(ttl=float("nan")), "ttl"),
        (lambda: make(alert_below=50), "alert_below"),
        (lambda: make(clock=0.0), "clock"),
        (lambda: make().acquire([1], tenant=1), "tenant"),
        (lambda: make().acquire([1], reserve=-1), "reserve"),
        (lambda: make().acquire_prefix("", [1]), "name"),
        (lambda: make().acquire([1]).publish(2), "extend or reserve"),
        (lambda: make().acquire([1]).finish(), "only 0"),
        (lambda: serve(make(), [1]).finish(), "released"),
    ],
)
def test_misuse_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_drop_finds_its_tenants_pages_however_often_they_changed_hands():
    cache, last_writer = make(8, 4), {}
    for turn in range(400):
        tenant = "abc"[turn % 3]
        with cache.acquire([turn] * (1 + turn % 13), tenant=tenant) as lease:
            last_writer |= dict.fromkeys(lease.pages.tolist(), tenant)
            lease.publish(1)
    for tenant in "abc":
        assert cache.drop_tenant(tenant).tolist() == sorted(page for page in last_writer if last_writer[page] == tenant)
