"""Random use of the cache, against a list of what must and may be cached and a pool of make-believe keys."""

import math
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from prefixattn.cache import CachePolicy, Lease, PoolBusyError, PoolFullError, PrefixCache, Usage

TENANTS = [None, "", "None"]
tenants = st.sampled_from([None, None, *TENANTS])
tails = st.lists(st.integers(0, 1), max_size=7).map(tuple)
picks = st.integers(0, 20)


def shared_length(a, b):
    return next((at for at, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


@dataclass
class Running:
    lease: Lease
    tenant: str | None
    prompt: tuple
    tokens: tuple
    name: str | None
    ttl: float | None
    kept: bool
    copied: bool = False


class CacheMachine(RuleBasedStateMachine):
    @initialize(
        pages=st.sampled_from([None, None, 3, 5, 9]),
        page_size=st.integers(1, 4),
        ttl=st.sampled_from([None, 3]),
        min_tokens=st.sampled_from([0, 0, 3]),
        explicit_only=st.sampled_from([False, False, False, True]),
    )
    def start(self, pages, page_size, **policy):
        self.now, self.weights, self.size = 0, 0, page_size
        self.policy = CachePolicy(clock=lambda: self.now, **policy)
        self.cache = PrefixCache(pages, page_size, self.policy)
        self.slots = {}  # (page, offset): all that a real key depends on
        self.running, self.sent = [], [()]
        self.released = []  # (tenant, tokens that must stay, tokens that may stay, until when)
        self.pins = {}  # (tenant, name): (tokens, until when)
        self.totals = dict.fromkeys(TENANTS, Usage())

    def slot(self, request, position):
        return int(request.lease.pages[position // self.size]), position % self.size

    def key(self, request, position):
        return request.tenant, self.weights, request.tokens[: position + 1]

    def zero(self, pages):
        self.slots = {slot: key for slot, key in self.slots.items() if slot[0] not in pages}

    def held(self, request):
        """Until it publishes, a lease keeps only the whole pages of its hit."""
        lease = request.lease
        if request.kept and lease.written > lease.cached:
            return request.tokens[: lease.written], request.tokens[: lease.written]
        return request.tokens[: lease.cached // self.size * self.size], request.tokens[: lease.cached]

    def bounds(self, tenant, tokens):
        spans = [self.held(request) for request in self.running if request.tenant == tenant]
        spans += [(kept, kept) for (owner, _), (kept, end) in self.pins.items() if owner == tenant and end > self.now]
        for owner, must, may, end in self.released:
            if owner == tenant and end > self.now:
                spans.append((must if self.cache.pages is None else (), may))
        return [max((shared_length(span[side], tokens) for span in spans), default=0) for side in (0, 1)]

    def names(self, tenant):
        return [name for (owner, name), (_, end) in self.pins.items() if owner == tenant and end > self.now]

    @rule(
        tenant=tenants,
        pick=picks,
        keep=picks,
        tail=tails,
        reply=tails,
        explicit=st.sampled_from([False, False, False, True]),
        ttl=st.sampled_from([None, 2, 5]),
        at_once=st.booleans(),
        fill_pool=st.sampled_from([False, False, True]),
    )
    def acquire(self, tenant, pick, keep, tail, reply, explicit, ttl, at_once, fill_pool):
        prompt = self.sent[-1 - pick % len(self.sent)][: 20 - keep] + tail or (0,)
        name = f"prefix {len(self.sent)}" if explicit and len(prompt) >= self.policy.min_tokens else None
        tokens = prompt if name else prompt + reply[:3]
        slots = len(tokens) if name or not fill_pool else max(len(tokens), (self.cache.pages or 0) * self.size)
        matched = self.cache.lookup(prompt, tenant=tenant)
        before = self.observe()
        try:
            if name:
                lease = self.cache.acquire_prefix(name, prompt, tenant=tenant, ttl=ttl)
            else:
                lease = self.cache.acquire(prompt, tenant=tenant, reserve=slots - len(prompt))
        except (PoolBusyError, PoolFullError) as error:
            assert self.observe() == before
            if isinstance(error, PoolBusyError):
                assert self.running
            else:
                assert slots > self.cache.pages * self.size or any(map(self.names, TENANTS))
            return
        assert lease.cached == (min(matched, len(prompt) - 1) if matched >= self.policy.min_tokens else 0)
        assert sum(lease.miss.lost.values()) == len(prompt) - lease.cached
        lease.extend(tokens[len(prompt) :])
        self.zero(lease.stale_pages)
        self.sent.append(tokens)
        self.running.append(Running(lease, tenant, prompt, tokens, name, ttl, name or self.policy.keeps(len(prompt))))
        if at_once:
            self.write(-1, len(tokens), publish=True)
            self.end(-1)

    @precondition(lambda self: self.running)
    @rule(pick=picks, count=st.integers(1, 6), publish=st.booleans())
    def write(self, pick, count, publish):
        """A write that is not published stands for a forward pass that failed midway."""
        request = self.running[pick % len(self.running)]
        lease = request.lease
        if lease.copy and not request.copied:
            for offset in range(self.size):
                self.slots[lease.copy.target, offset] = self.slots.get((lease.copy.source, offset))
        request.copied = True
        for position in range(lease.written):
            assert self.slots[self.slot(request, position)] == self.key(request, position)
        end = min(lease.written + count, len(request.tokens))
        for position in range(lease.written, end):
            self.slots[self.slot(request, position)] = self.key(request, position) if publish else (request.tenant,)
        if publish:
            lease.publish(end)

    @precondition(lambda self: self.running)
    @rule(pick=picks)
    def end(self, pick):
        request = self.running.pop(pick % len(self.running))
        if request.lease.written >= len(request.prompt):
            self.totals[request.tenant] += request.lease.finish()
            if request.name:
                self.pins[request.tenant, request.name] = request.prompt, self.now + (request.ttl or math.inf)
        request.lease.release()
        if request.kept and not request.name:
            self.released.append((request.tenant, *self.held(request), self.now + (self.policy.ttl or math.inf)))

    @rule(seconds=st.integers(1, 3))
    def wait(self, seconds):
        self.now += seconds

    @precondition(lambda self: self.pins)
    @rule(pick=picks, ttl=st.sampled_from([None, 4]))
    def delete_or_refresh(self, pick, ttl):
        tenant, name = list(self.pins)[pick % len(self.pins)]
        if name not in self.names(tenant):
            with pytest.raises(ValueError, match="no explicit prefix"):
                self.cache.refresh_prefix(name, tenant=tenant)
        elif ttl:
            self.cache.refresh_prefix(name, tenant=tenant, ttl=ttl)
            self.pins[tenant, name] = self.pins[tenant, name][0], self.now + ttl
        else:
            self.cache.delete_prefix(name, tenant=tenant)
            del self.pins[tenant, name]

    @precondition(lambda self: len(self.sent) % 4 == 0)
    @rule(tenant=tenants)
    def drop_tenant(self, tenant):
        if any(request.tenant == tenant for request in self.running):
            with pytest.raises(ValueError, match="still running"):
                self.cache.drop_tenant(tenant)
            return
        self.zero(self.cache.drop_tenant(tenant))
        assert all(key[0] != tenant for key in self.slots.values() if key)
        self.released = [entry for entry in self.released if entry[0] != tenant]
        self.pins = {key: pin for key, pin in self.pins.items() if key[0] != tenant}
        self.totals[tenant] = Usage()

    @precondition(lambda self: len(self.sent) % 5 == 0 and not self.running)
    @rule()
    def load_weights(self):
        self.cache.clear()
        assert self.cache.used_pages == 0
        self.weights, self.released, self.pins = self.weights + 1, [], {}

    def observe(self):
        lengths = [self.cache.lookup(tokens, tenant=tenant) for tenant in TENANTS for tokens in self.sent[-6:]]
        return lengths, self.cache.used_pages, self.cache.held_pages

    @invariant()
    def agrees_with_the_model(self):
        for tenant in TENANTS:
            assert [prefix.name for prefix in self.cache.list_prefixes(tenant=tenant)] == self.names(tenant)
            assert self.cache.stats(tenant=tenant).usage == self.totals[tenant]
            for tokens in self.sent[-4:]:
                least, most = self.bounds(tenant, tokens)
                assert least <= self.cache.lookup(tokens, tenant=tenant) <= most
        writable = Counter(page for run in self.running for page in run.lease.pages[run.lease.cached // self.size :])
        assert set(writable.values()) <= {1}
        self.cache.audit()

    def teardown(self):
        if hasattr(self, "cache"):
            for request in self.running:
                request.lease.release()
            self.cache.clear()
            assert self.cache.used_pages == self.cache.held_pages == 0


TestCacheNeverLeaksCrossesTenantsOrServesWrongKeys = CacheMachine.TestCase
TestCacheNeverLeaksCrossesTenantsOrServesWrongKeys.settings = settings(max_examples=200, stateful_step_count=40)
