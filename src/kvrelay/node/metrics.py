"""A worker's `/stats` as Prometheus metrics, read at each scrape."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import get_args

from msgspec import UNSET
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrelay.core.events import WorkerState
from kvrelay.core.stats import LiveTransfer, WorkerStats

_OUTCOMES = "completed", "timed_out", "cancelled", "failed"


class StatsCollector(Collector):
    def __init__(
        self, stats: Callable[[], WorkerStats], transfers: Callable[[], list[LiveTransfer]]
    ) -> None:
        self._stats = stats
        self._transfers = transfers

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        blocks, tokens, transfers = dict(stats.blocks), stats.tokens, stats.transfers
        total = blocks.pop("total")
        states = {state: stats.state == state for state in get_args(WorkerState)}

        yield _gauge("worker_state", "1 for the state that it is in", states, "state")
        yield _gauge("blocks", "KV blocks by state", blocks, "state")
        yield _gauge("pool_blocks", "The pool's size", total)
        yield _gauge("stuck_blocks", "Held blocks that may still be written", stats.stuck_blocks)
        computed = {kind: tokens[kind] for kind in ("prefilled", "generated")}
        yield _counter("tokens", "Tokens computed here", computed, "kind")
        yield _counter(
            "pulled_tokens", "Pulled from other workers' caches", tokens.get("pulled", 0)
        )
        if stats.sequences is not UNSET and stats.preemptions is not UNSET:
            yield _gauge("sequences", "Sequences by state", stats.sequences, "state")
            yield _counter("preemptions", "Sequences that lost their blocks", stats.preemptions)
            queried = tokens["looked_up"]
            yield _counter("prefix_cache_queried_tokens", "Prompt tokens looked up", queried)
            yield _counter("prefix_cache_hit_tokens", "Prompt tokens found", tokens["reused"])

        ended = {outcome: transfers[outcome] for outcome in _OUTCOMES}
        oldest_ms = max((transfer["age_ms"] for transfer in self._transfers()), default=0)
        transports = Counter(link["transport"] or "unknown" for link in stats.links)
        yield _counter("transfers", "Transfers by outcome", ended, "outcome")
        yield _counter("transfer_bytes", "KV bytes committed", transfers["bytes"])
        yield _gauge("transfers_in_flight", "Live leases or claims", transfers["in_flight"])
        yield _gauge("oldest_lease_age_seconds", "Of the live leases or claims", oldest_ms / 1000)
        yield _gauge("links", "Links to peers by transport", transports, "transport")


def _gauge(name: str, meaning: str, value: float | Mapping[str, float], label: str = "") -> Metric:
    return _family(GaugeMetricFamily, name, meaning, value, label)


def _counter(
    name: str, meaning: str, value: float | Mapping[str, float], label: str = ""
) -> Metric:
    return _family(CounterMetricFamily, name, meaning, value, label)


def _family(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    value: float | Mapping[str, float],
    label: str,
) -> Metric:
    if not isinstance(value, Mapping):
        return kind(f"kvrelay_{name}", meaning, value)
    family = kind(f"kvrelay_{name}", meaning, labels=[label])
    for key, number in value.items():
        family.add_metric([key], number)
    return family
