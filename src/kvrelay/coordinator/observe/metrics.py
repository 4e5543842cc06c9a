"""The coordinator's Prometheus metrics."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import get_args

from msgspec.structs import astuple
from prometheus_client import CollectorRegistry, Counter, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from kvrelay.coordinator.fleet.fleet import Fleet
from kvrelay.coordinator.fleet.members import State
from kvrelay.coordinator.observe.tenants import TenantMetrics
from kvrelay.coordinator.observe.timelines import PromptTokens, Timeline
from kvrelay.core.config import ROLES, Role
from kvrelay.http.admission import Admission

PREFIX = "kvrelay_coordinator"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class _Durations(Collector):
    """A histogram for one thread. The library's takes two locks and walks its buckets."""

    def __init__(self, name: str, about: str) -> None:
        self._name, self._about = f"{PREFIX}_{name}", about
        self._counts, self._sum = [0] * (len(_SECONDS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_SECONDS, seconds)] += 1
        self._sum += seconds

    def collect(self) -> Iterator[Metric]:
        bounds = [*map(floatToGoString, _SECONDS), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        yield HistogramMetricFamily(self._name, self._about, buckets, self._sum)


class Metrics:
    """What is counted as it happens."""

    def __init__(self, registry: CollectorRegistry, tenants: TenantMetrics) -> None:
        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(name, about, labels, PREFIX, registry=registry)

        self.retries = counter("retries", "Attempts that were followed by another", "cause")
        self._failures = counter(
            "failures", "Refusals and failed attempts, retried or not", "cause"
        )
        self._requests = counter(
            "requests", "Choices by outcome: ok, cancelled or an error's code", "outcome"
        )
        self._succeeded = self._requests.labels("ok")
        self._local = counter("local_prefills", "Choices answered by gen alone")
        self._routed = counter("routed_tokens", "Prompt tokens routed by cache", "role")
        self._hit = counter("hit_tokens", "Those of them expected in the cache", "role")
        self.pulls = counter(
            "pulls", "Pulls of cached prefixes: pulled, skipped, failed", "outcome"
        )
        self.moves = counter("moves", "Of streams: pulled, computed, failed", "outcome")
        prompt_tokens = counter("prompt_tokens", "By where their KV came from", "source")
        self._prompt_tokens = [prompt_tokens.labels(s) for s in PromptTokens.__struct_fields__]
        self._ttft = _Durations("time_to_first_token_seconds", "From arrival to the first token")
        self._duration = _Durations("request_seconds", "From arrival to the last token")
        registry.register(self._ttft)
        registry.register(self._duration)
        self.tenants = tenants
        registry.register(tenants)

    def count(self, timeline: Timeline) -> None:
        if timeline.tenant:
            self.tenants.count(timeline.tenant, timeline)
        for failure in timeline.failures:
            self._failures.labels(failure.cause).inc()
        if timeline.ttft_ms is not None:
            self._ttft.observe(timeline.ttft_ms / 1000)
        if timeline.outcome != "ok":
            self._requests.labels(timeline.outcome).inc()
            return
        self._succeeded.inc()
        self._duration.observe(timeline.total_ms / 1000)
        if timeline.prompt_tokens:
            for source, count in zip(
                self._prompt_tokens, astuple(timeline.prompt_tokens), strict=True
            ):
                if count:
                    source.inc(count)
        if not timeline.ctx:
            self._local.inc()

    def count_hit(self, role: Role, hit: int, routed: int) -> None:
        self._hit.labels(role).inc(hit)
        self._routed.labels(role).inc(routed)


class StateCollector(Collector):
    """What is read off the coordinator when someone asks."""

    def __init__(self, fleet: Fleet, requests: Admission) -> None:
        self._fleet = fleet
        self._requests = requests

    def collect(self) -> Iterator[Metric]:
        fleet, members = self._fleet, self._fleet.members.values()
        yield _gauge("open_requests", "Choices being answered", self._requests.open)
        queued = sum(map(len, fleet.queues.values()))
        yield _gauge("queued_requests", "Those of them that wait for room on a gen", queued)
        yield CounterMetricFamily(
            f"{PREFIX}_refused", "Requests refused at admission", self._requests.refused
        )
        yield _gauge("unpaired_workers", "Workers that match none", len(fleet.pairing().unpaired))
        if (reachable := fleet.discovery.etcd_reachable) is not None:
            yield _gauge("etcd_reachable", "Whether etcd answers", reachable)
        for name, about, of in (
            ("wanted_workers", "How many the load calls for", fleet.demand.wanted),
            ("busy_workers", "How many the load would keep fully busy", fleet.demand.busy.get),
        ):
            family = GaugeMetricFamily(f"{PREFIX}_{name}", about, labels=["role"])
            for role in ROLES:
                family.add_metric([role], of(role) or 0)
            yield family

        workers = GaugeMetricFamily(f"{PREFIX}_workers", "Known workers", labels=["role", "state"])
        for role in ROLES:
            for state in get_args(State):
                count = sum((m.role, m.state) == (role, state) for m in members)
                workers.add_metric([role, state], count)
        yield workers

        live = [member for member in members if member.state != "down"]
        for name, about, values in (
            ("indexed_blocks", "Blocks in the index", [len(m.index) for m in live]),
            ("index_lag_events", "Events not yet applied", [m.index.lag for m in live]),
            ("index_degraded", "1 if routed by load alone", [bool(m.index.degraded) for m in live]),
        ):
            family = GaugeMetricFamily(f"{PREFIX}_{name}", about, labels=["role", "worker"])
            for member, value in zip(live, values, strict=True):
                family.add_metric([member.role, member.url], value)
            yield family


def _gauge(name: str, about: str, value: float) -> Metric:
    return GaugeMetricFamily(f"{PREFIX}_{name}", about, value)
