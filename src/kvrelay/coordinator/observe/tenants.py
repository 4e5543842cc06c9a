"""Requests, tokens and waits by tenant, for `/tenants` and `/metrics`."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate

from msgspec import Struct, field
from msgspec.structs import replace
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from kvrelay.coordinator.fleet.fleet import Fleet
from kvrelay.coordinator.observe.timelines import Timeline
from kvrelay.coordinator.tenants.registry import Tenants

_PREFIX = "kvrelay_coordinator_tenant"
_SECONDS = 0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300


class TenantReport(Struct, kw_only=True):
    """The counts are since the coordinator started."""

    weight: float = 1
    priority: int = 0
    max_concurrent_requests: int | None = None
    open: int = 0
    queued: int = 0
    outcomes: dict[str, int] = field(default_factory=Counter)
    prompt_tokens: int = 0
    completion_tokens: int = 0
    started: int = 0  # choices that reached a worker
    queue_seconds: float = 0  # for which those had waited, in all

    def __add__(self, other: "TenantReport") -> "TenantReport":
        """With another process's."""
        summed = "open", "queued", "prompt_tokens", "completion_tokens", "started", "queue_seconds"
        sums = {name: getattr(self, name) + getattr(other, name) for name in summed}
        return replace(self, outcomes=Counter(self.outcomes) + Counter(other.outcomes), **sums)


def merged_reports(parts: Iterable[dict[str, TenantReport]]) -> dict[str, TenantReport]:
    whole: dict[str, TenantReport] = {}
    for part in parts:
        whole |= {name: whole[name] + own if name in whole else own for name, own in part.items()}
    return whole


class TenantMetrics(Collector):
    def __init__(self, tenants: Tenants, fleet: Fleet) -> None:
        self._tenants, self._fleet = tenants, fleet
        self._counts = defaultdict[str, TenantReport](TenantReport)
        self._waits = defaultdict[str, list[int]](lambda: [0] * (len(_SECONDS) + 1))

    def count(self, name: str, timeline: Timeline) -> None:
        counts = self._counts[name]
        counts.outcomes[timeline.outcome] += 1
        if timeline.attempts:
            seconds = (timeline.timings.coordinator_queue_ms or 0) / 1000
            counts.started += 1
            counts.queue_seconds += seconds
            self._waits[name][bisect_left(_SECONDS, seconds)] += 1

    def count_tokens(self, name: str, prompt: int, completion: int) -> None:
        self._counts[name].prompt_tokens += prompt
        self._counts[name].completion_tokens += completion

    def reports(self) -> dict[str, TenantReport]:
        return {
            name: replace(
                self._counts[name],
                weight=tenant.weight,
                priority=tenant.priority,
                max_concurrent_requests=tenant.max_concurrent_requests,
                open=self._tenants.open.own(name),
                queued=sum(queue.waiting.count_of(tenant) for queue in self._fleet.queues.values()),
            )
            for name, tenant in self._tenants.by_name.items()
        }

    def collect(self) -> Iterator[Metric]:
        if not (reports := self.reports()):
            return
        requests = CounterMetricFamily(
            f"{_PREFIX}_requests", "Choices by outcome", labels=["tenant", "outcome"]
        )
        tokens = CounterMetricFamily(
            f"{_PREFIX}_tokens", "Of prompts and of completions", labels=["tenant", "kind"]
        )
        waits = HistogramMetricFamily(
            f"{_PREFIX}_queue_seconds", "Waits of the choices that began", labels=["tenant"]
        )
        opened = GaugeMetricFamily(f"{_PREFIX}_open_requests", "Not yet over", labels=["tenant"])
        queued = GaugeMetricFamily(f"{_PREFIX}_queued_requests", "Waiting", labels=["tenant"])
        bounds = [*map(floatToGoString, _SECONDS), "+Inf"]
        for name, report in reports.items():
            for outcome, count in ({"ok": 0, "overloaded": 0} | report.outcomes).items():
                requests.add_metric([name, outcome], count)
            tokens.add_metric([name, "prompt"], report.prompt_tokens)
            tokens.add_metric([name, "completion"], report.completion_tokens)
            buckets = list(zip(bounds, accumulate(self._waits[name]), strict=True))
            waits.add_metric([name], buckets, report.queue_seconds)
            opened.add_metric([name], report.open)
            queued.add_metric([name], report.queued)
        yield from (requests, tokens, waits, opened, queued)
