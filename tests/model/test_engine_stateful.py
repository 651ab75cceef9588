"""Random requests, expiries, pins, interrupts, calls that break in and changes of weights, on a nearly full pool."""

import contextlib
import functools
import math

import pretend_cuda
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from interrupts import trace_lines
from tiny_llama import assert_idle, assert_same_bits, cold, fail_after, make_engine, tokens

from prefixattn.cache import CachePolicy, PoolFullError, Reason
from prefixattn.model import NotFiniteError

TENANTS = (None, "", "None")
NEW_TOKENS = 3
INFINITE = 2  # a token that no prompt here has, and no answer
tenants, names = st.sampled_from(TENANTS), st.sampled_from("ab")
failures = st.one_of(st.none(), st.none(), st.integers(1, 7))
# A few stems with a few endings, so that prompts often meet, part inside a page, and come back.
prompts = st.builds(
    lambda stem, length, ending: (*tokens(44, stem)[:length], *ending),
    st.integers(0, 1),
    st.sampled_from([1, 7, 8, 9, 24, 44]),
    st.sampled_from([(), (3,), (3, 4, 5), (6,) * 9]),
)


def common_length(a, b):
    return next((index for index, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def with_an_infinite_token(engine):
    engine.model.weights["model.embed_tokens.weight"][INFINITE] = math.inf
    return engine


@functools.cache
def expected(prompt, seed):
    return cold(prompt, NEW_TOKENS, seed=seed)


class EngineMachine(RuleBasedStateMachine):
    @initialize(
        ttl=st.sampled_from([None, 10]),
        min_tokens=st.sampled_from([0, 0, 9]),
        explicit_only=st.sampled_from([False, False, True]),
        pages=st.integers(8, 16),
        max_step_tokens=st.sampled_from([13, 128]),
    )
    def start(self, pages, max_step_tokens, **policy):
        self.now = self.seed = 0
        self.policy = CachePolicy(clock=lambda: self.now, **policy)
        self.engine = make_engine(8 * pages, page_size=8, max_step_tokens=max_step_tokens, policy=self.policy)
        with_an_infinite_token(self.engine)
        self.sent = {tenant: [] for tenant in TENANTS}  # every sequence that the tenant may have cached
        self.pins = {tenant: {} for tenant in TENANTS}  # name: (tokens, expiry)

    @contextlib.contextmanager
    def perhaps_failing(self, layers):
        try:
            with contextlib.nullcontext() if layers is None else fail_after(layers):
                yield
        except KeyboardInterrupt:
            assert layers is not None
        except PoolFullError:
            assert any(self.pins.values())

    def send(self, batch):
        """The most that each request can hit: what its own tenant has sent, other requests of the batch included."""
        fed = [(*prompt, *expected(prompt, self.seed).token_ids) for prompt, _ in batch]
        most = []
        for index, (prompt, tenant) in enumerate(batch):
            beside = [each for other, each in enumerate(fed) if other != index and batch[other][1] == tenant]
            most.append(max((common_length(prompt, each) for each in self.sent[tenant] + beside), default=None))
        for (_, tenant), each in zip(batch, fed):
            self.sent[tenant].append(each)
        return most

    def check_hit(self, outcome, prompt, tenant, most):
        pinned = max((common_length(prompt, each) for each, _ in self.pins[tenant].values()), default=0)
        least = min(pinned, len(prompt) - 1) if pinned >= self.policy.min_tokens else 0
        assert least <= outcome.usage.cached_tokens <= (most or 0)
        assert outcome.usage.prompt_tokens == len(prompt)
        if most is None:
            assert outcome.miss.reason in (Reason.NEW, Reason.BELOW_MINIMUM)

    @rule(batch=st.lists(st.tuples(prompts, tenants), min_size=1, max_size=4), failure=failures)
    def generate(self, batch, failure):
        limits, (texts, owners) = self.send(batch), zip(*batch)
        with self.perhaps_failing(failure):
            results = self.engine.generate(texts, NEW_TOKENS, owners, return_logits=True)
            for (prompt, tenant), result, most in zip(batch, results, limits):
                assert_same_bits(result, expected(prompt, self.seed))
                self.check_hit(result, prompt, tenant, most)

    @rule(prompt=prompts, tenant=tenants, failure=failures)
    def score(self, prompt, tenant, failure):
        (most,), result = self.send([(prompt, tenant)]), expected(prompt, self.seed)
        with self.perhaps_failing(failure):
            (score,) = self.engine.score([prompt], [result.token_ids], tenant)
            assert torch.equal(score.logprobs, result.logprobs)
            self.check_hit(score, prompt, tenant, most)

    @rule(name=names, prompt=prompts, tenant=tenants, ttl=st.sampled_from([None, 10]), failure=failures)
    def pin_or_delete(self, name, prompt, tenant, ttl, failure):
        if self.pins[tenant].pop(name, None):
            self.engine.delete_prefix(name, tenant)
        elif len(prompt) >= self.policy.min_tokens:
            self.sent[tenant].append(prompt)
            with self.perhaps_failing(failure):
                self.engine.create_prefix(name, prompt, tenant, ttl=ttl)
                self.pins[tenant][name] = (prompt, self.now + (ttl or float("inf")))

    @rule(seconds=st.sampled_from([4, 11]))
    def wait(self, seconds):
        self.now += seconds
        for tenant, pins in self.pins.items():
            self.pins[tenant] = {name: pin for name, pin in pins.items() if pin[1] > self.now}

    @rule(tenant=tenants)
    def drop_tenant(self, tenant):
        self.engine.drop_tenant(tenant)
        self.sent[tenant], self.pins[tenant] = [], {}

    @rule(batch=st.lists(st.tuples(prompts, tenants), min_size=1, max_size=3), line=st.integers(0, 1200))
    def interrupt(self, batch, line):
        self.send(batch)
        texts, owners = zip(*batch)
        with self.perhaps_failing(None):
            trace_lines(lambda: self.engine.generate(texts, NEW_TOKENS, owners), ["cache", "model"], [line])

    @rule(
        batch=st.lists(st.tuples(prompts, tenants), min_size=2, max_size=3),
        line=st.integers(0, 1200),
        method=st.sampled_from(["cancel", "stats", "drop_tenant"]),
    )
    def break_in(self, batch, line, method):
        """The first of the batch is a stream, which is abandoned."""
        (prompt, tenant), *others = batch
        self.send(batch)
        stream, (texts, owners), results = self.engine.submit(prompt, NEW_TOKENS, tenant), zip(*others), []

        def call():
            if method == "cancel":
                stream.cancel()
            elif method == "stats":
                self.engine.stats(tenant)
            elif self.engine._batch._turns._is_taken():
                with pytest.raises(RuntimeError, match="in the middle of another call"):
                    self.engine.drop_tenant(tenant)

        def generate():
            results.extend(self.engine.generate(texts, NEW_TOKENS, owners, return_logits=True))

        with self.perhaps_failing(None):
            trace_lines(generate, ["cache", "model"], [line], call)
        stream.cancel()
        for text, result in zip(texts, results):
            assert_same_bits(result, expected(text, self.seed))

    @rule(prompt=prompts, tenant=tenants)
    def overflow(self, prompt, tenant):
        """Beside a good request with the same prompt."""
        self.send([(prompt, tenant)])
        with self.perhaps_failing(None), pytest.raises(NotFiniteError):
            try:
                self.engine.generate([(*prompt, INFINITE), prompt], NEW_TOKENS, tenant, return_logits=True)
            except NotFiniteError as failure:
                assert_same_bits(failure.results[1], expected(prompt, self.seed))
                raise

    @rule(how=st.sampled_from(["load", "in place", "unseen", "rebind"]), next_call=st.tuples(prompts, tenants))
    def change_weights(self, how, next_call):
        self.seed = 1 - self.seed
        weights = with_an_infinite_token(make_engine(seed=self.seed)).model.weights
        for name, parameter in self.engine.named_parameters():
            if how == "in place":
                parameter.detach().copy_(weights[name])
            elif how == "unseen":
                parameter.data.copy_(weights[name])
            elif how == "rebind":
                parameter.data = weights[name]
        if how == "rebind":
            with pytest.raises(RuntimeError, match=r"model\.\S+ no longer lies in the memory"):
                self.engine.generate([next_call[0]], 1, "another")
        if how in ("load", "rebind"):
            self.engine.load_weights(weights)
        for tenant in TENANTS:
            # Nothing can hit any more, but a tenant that has been here may be told that the cache was cleared.
            self.sent[tenant], self.pins[tenant] = [()] if self.sent[tenant] else [], {}
        self.generate([next_call], None)

    @rule(index=st.integers(0, 20))
    def move_a_weight(self, index):
        parameters = list(self.engine.parameters())
        parameters[index % len(parameters)].share_memory_()

    @invariant()
    def only_pins_hold_pages(self):
        for tenant, pins in self.pins.items():
            assert [prefix.name for prefix in self.engine.list_prefixes(tenant)] == list(pins)
        if any(self.pins.values()):
            self.engine.cache.audit()
        else:
            assert_idle(self.engine)


TestEngineMachine = EngineMachine.TestCase
TestEngineMachine.settings = settings(max_examples=10 if pretend_cuda.capability() else 50, stateful_step_count=30)
