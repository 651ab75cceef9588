"""Serves a trace's requests one after another from real caches."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from prefixattn.cache import PRICES, CachePolicy, PoolFullError, PrefixCache, Price, Reason, Usage
from prefixattn.cache.checks import check_ttl
from prefixattn.counts import cdiv, check_count

from .trace import LoggedRequest, Trace

ROUTINGS = ("prefix-affinity", "round-robin")
OTHER_INSTANCE, TOO_LARGE = "other_instance", "too_large"
# A replay deletes and clears nothing.
CAUSES = (
    *(str(reason) for reason in Reason if reason not in (Reason.DELETED, Reason.CLEARED)),
    OTHER_INSTANCE,
    TOO_LARGE,
)
# Affinity passes over an instance that is this far above the mean load, or one system prompt would draw all requests.
_LOAD_RATIO, _LOAD_SLACK = 1.25, 8


@dataclass(frozen=True)
class Setting:
    """`capacity` is tokens per instance and `ttl` seconds; None is no limit. A trace of blocks has a page per block."""

    capacity: int | None = None
    ttl: float | None = None
    min_tokens: int = 0
    instances: int = 1
    routing: str = ROUTINGS[0]
    page_size: int = 16

    def __post_init__(self) -> None:
        check_count("page_size", self.page_size, 1)
        if self.capacity is not None:
            check_count("capacity", self.capacity, 1)
        check_ttl(self.ttl)
        check_count("min_tokens", self.min_tokens)
        check_count("instances", self.instances, 1)
        if self.routing not in ROUTINGS:
            raise ValueError(f"routing must be one of {', '.join(ROUTINGS)}, got {self.routing!r}")


@dataclass(frozen=True)
class ReplayResult:
    """`lost` is uncached input tokens by cause. Costs are by price, in units of one plain input token."""

    setting: Setting
    usage: Usage
    lost: dict[str, int]
    input_cost: dict[str, float]
    total_cost: dict[str, float]
    requests_per_instance: list[int]

    @property
    def hit_rate(self) -> float:
        return self.usage.hit_rate


def replay(
    trace: Trace,
    setting: Setting | None = None,
    *,
    prices: Mapping[str, Price] = PRICES,
    progress: Callable[[Iterable[LoggedRequest]], Iterable[LoggedRequest]] = iter,
) -> ReplayResult:
    setting = setting or Setting()
    cluster = _Cluster(trace, setting)
    total, lost, costs = Usage(), Counter[str](), dict.fromkeys(prices, 0.0)
    for request in progress(trace.requests):
        usage, causes = cluster.serve(request)
        total += usage
        lost.update(causes)
        for name, price in prices.items():
            costs[name] += price.input_cost(usage)
    output = Usage(completion_tokens=total.completion_tokens)
    with_output = {name: costs[name] + price.cost(output) for name, price in prices.items()}
    return ReplayResult(setting, total, {cause: lost[cause] for cause in CAUSES}, costs, with_output, cluster.loads)


class _Cluster:
    """The caches count ids. Where an id is a block, this scales settings down to ids and results up to tokens."""

    def __init__(self, trace: Trace, setting: Setting) -> None:
        if setting.ttl is not None and trace.seconds is None:
            raise ValueError(f"a time to live needs timestamps, and {trace.name} has none")
        self._setting, self._block, self._now = setting, trace.block_size, 0.0
        page_size = setting.page_size if self._block == 1 else 1
        pages = None if setting.capacity is None else setting.capacity // (page_size * self._block)
        if pages == 0:
            raise ValueError(f"capacity is {setting.capacity} tokens, less than one page of {page_size * self._block}")
        self._min_ids = cdiv(setting.min_tokens, self._block)
        policy = CachePolicy(ttl=setting.ttl, min_tokens=self._min_ids, clock=lambda: self._now, history=None)
        self._caches = [PrefixCache(pages, page_size, policy) for _ in range(setting.instances)]
        self.loads = [0] * setting.instances

    def serve(self, request: LoggedRequest) -> tuple[Usage, Mapping[str, int]]:
        self._now = request.seconds or 0.0
        ids, length, block = request.ids, request.input_length, self._block
        matches = [cache.lookup(ids, tenant=request.tenant) for cache in self._caches] if len(self.loads) > 1 else [0]
        instance = self._route(matches)
        self.loads[instance] += 1
        uncached = Usage(length, completion_tokens=request.output_length)
        if length < self._setting.min_tokens:  # the cache would count a partial block as whole
            return uncached, {Reason.BELOW_MINIMUM: length}
        reply = request.output_ids[:-1]  # an engine never writes the last token that it generates
        try:
            lease = self._caches[instance].acquire(ids, tenant=request.tenant, reserve=len(reply))
        except PoolFullError:
            return uncached, {TOO_LARGE: length}
        with lease:
            lease.extend(reply)
            lease.publish(length // block + len(reply))

        elsewhere = min(max(matches), len(ids) - 1) * block if max(matches) >= self._min_ids else 0
        at = cached = lease.cached * block
        lost = Counter[str]()
        for reason, count in lease.miss.lost.items():
            end = min(at + count * block, length)
            misrouted = max(min(elsewhere, end) - at, 0)
            lost[OTHER_INSTANCE] += misrouted
            lost[reason] += end - at - misrouted
            at = end
        written = max(length - (len(ids) - lease.usage.cache_write_tokens) * block, 0)
        return Usage(length, cached, written, request.output_length), lost

    def _route(self, matches: list[int]) -> int:
        loads, count = self.loads, len(self.loads)
        if self._setting.routing == "round-robin":
            return sum(loads) % count
        most = _LOAD_RATIO * sum(loads) / count + _LOAD_SLACK
        allowed = (instance for instance in range(count) if loads[instance] <= most)
        return max(allowed, key=lambda instance: (matches[instance], -loads[instance]))
