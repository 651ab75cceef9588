"""Whatever line an exception or another call arrives at, the next call sees a sound cache."""

import copy
import random

import pytest
from interrupts import EVERY, first_and_last_visits, trace_lines

from prefixattn.cache import CachePolicy, PrefixCache

PAGE = 4
STEM = list(range(10))


class Server:
    """A cache, and a pool in which each slot holds all that its key depends on."""

    def __init__(self, pages=14):
        self.now, self.slots = 0, {}
        self.cache = PrefixCache(pages, PAGE, CachePolicy(ttl=10, window=2, clock=lambda: self.now))
        self.finish(self.start("a", STEM, name="kept"))
        self.finish(self.start("b", [7] * 9))
        self.unwritten = self.start("a", [*STEM, 50, 51], name="late", copy=False)
        self.halfway = self.start("b", [7] * 6 + [8] * 5)
        self.write(self.halfway, 9)

    def start(self, tenant, tokens, name=None, ttl=None, copy=True):
        options = {"tenant": tenant}
        lease = (
            self.cache.acquire_prefix(name, tokens, ttl=ttl, **options)
            if name
            else self.cache.acquire(tokens, **options)
        )
        self.zero(lease.stale_pages)
        if copy:
            self.copy(lease)
        return lease, tenant, tokens

    def zero(self, pages):
        self.slots = {slot: key for slot, key in self.slots.items() if slot[0] not in pages}

    def copy(self, lease):
        for offset in range(PAGE * bool(lease.copy)):
            self.slots[lease.copy.target, offset] = self.slots.get((lease.copy.source, offset))

    def write(self, request, length):
        lease, tenant, tokens = request
        for at in range(length):
            slot, key = (lease.pages[at // PAGE], at % PAGE), (tenant, *tokens[: at + 1])
            assert at >= lease.written or self.slots[slot] == key
            self.slots[slot] = key
        lease.publish(length)

    def finish(self, request):
        self.write(request, len(request[2]))
        return request[0].finish()

    def work(self):
        """Splits, evictions across tenants, expiries, and every change of an explicit prefix."""
        self.finish(self.start("a", [*STEM[:6], 1, 1, 1]))
        self.finish(self.start("c", [3] * 9, name="brief", ttl=5))
        self.cache.refresh_prefix("brief", tenant="c")
        self.now += 11
        self.finish(self.start("c", [4] * 14))
        self.finish(self.start("a", [*STEM[:9], 2], name="gone"))
        self.cache.delete_prefix("gone", tenant="a")
        self.cache.drop_tenant("c", self.zero)

    def check(self):
        cache = self.cache
        for lease in cache.leases - {self.unwritten[0], self.halfway[0]}:
            lease.release()
        cache.audit()
        self.finish(self.halfway)
        cache.drop_tenant("c", self.zero)
        assert not any(key and key[0] == "c" for key in self.slots.values())
        self.finish(self.start("d", [5] * 16))  # overwrites whatever is wrongly free
        self.copy(self.unwritten[0])
        self.finish(self.unwritten)
        assert {"kept", "late"} <= {prefix.name for prefix in cache.list_prefixes(tenant="a")}
        assert self.finish(self.start("a", [*STEM, 50, 51, 52])).cached_tokens == 12
        self.finish(self.start("b", [7] * 6 + [8] * 6))
        stats = cache.stats(tenant="b")
        assert stats.requests == 3 and stats.usage.prompt_tokens == 32
        for tenant in "abd":
            cache.drop_tenant(tenant, self.zero)
        cache.audit()
        assert cache.used_pages == 0 and not any(self.slots.values())


def test_an_interrupt_at_any_line_leaves_hits_right_and_leases_prefixes_and_statistics_whole():
    lines = trace_lines(Server().work, ["cache"])
    assert len(lines) > 500
    for number in range(len(lines)):
        server = Server()
        trace_lines(server.work, ["cache"], [number])
        server.check()


@pytest.mark.parametrize("seed", range(4))
def test_a_rebuild_may_be_interrupted_too(seed):
    rng, count, rebuilds = random.Random(seed), len(trace_lines(Server().work, ["cache"])), 0
    for _ in range(100):
        server, number = Server(), rng.randrange(250)
        trace_lines(server.work, ["cache"], [rng.randrange(count)])
        rebuilds += len(trace_lines(server.cache.expire, ["cache"], [number])) > 60
        server.check()
    assert rebuilds > 10


@EVERY
@pytest.mark.parametrize("call", ["release", "cancel", "stats", "acquire", "lookup", "expire", "publish"])
def test_a_call_at_any_line_of_another_is_served_or_refused_and_spoils_nothing(call, every):
    def make_server():
        server = Server(17)
        server.write(spare := server.start("e", [9] * 5), 2)
        return server, spare[0]

    def break_in():
        actions = {
            "stats": lambda: answers.append(server.cache.stats(tenant="b").requests),
            "acquire": lambda: server.cache.acquire([9, 9, 9], tenant="e").release(),
            "lookup": lambda: answers.append(server.cache.lookup(STEM, tenant="a")),
            "expire": server.cache.expire,
            "publish": lambda: lease.publish(2),
        }
        try:
            (actions.get(call) or getattr(lease, call))()
        except RuntimeError as error:
            refusals.append(error)

    answers, refusals, lines = [], [], trace_lines(make_server()[0].work, ["cache"])
    for number in first_and_last_visits(lines)[::every]:
        server, lease = make_server()
        trace_lines(server.work, ["cache"], [number], break_in)
        assert (lease in server.cache.leases) == (call not in ("release", "cancel"))
        assert server.cache.stats(tenant="e").requests == (call == "cancel")
        lease.release()
        server.cache.drop_tenant("e", server.zero)
        server.check()
    assert set(answers) <= {1 if call == "stats" else len(STEM)}
    assert bool(refusals) == (call not in ("release", "cancel", "stats"))


def test_a_copy_of_a_cache_has_its_own_turns():
    cache = PrefixCache(4, PAGE)
    with cache.acquire(STEM) as lease:
        lease.publish(len(STEM))
    twin = copy.deepcopy(cache)
    cache.clear()
    assert (cache.lookup(STEM), twin.lookup(STEM)) == (0, len(STEM))
