"""A worker's Prometheus metrics."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrelay.core.errors import KVRelayError
from kvrelay.engine.sequence import Sequence
from kvrelay.transfer import Receiver, Sender
from kvrelay.worker.stats import Stats

log = logging.getLogger(__name__)

_SECONDS = [step * 10.0**power for power in range(-4, 3) for step in (1, 2.5, 5)]
_OUTCOMES = "completed", "timed_out", "cancelled", "failed"


class RequestMetrics:
    """What is measured as requests pass."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"kvrelay_{name}_seconds", meaning, buckets=_SECONDS, registry=registry
            )

        self.queue_seconds = seconds("queue", "From joining the queue to getting blocks")
        self.transfer_seconds = seconds("transfer", "The copy alone, from Pull to Commit")
        self.first_token_seconds = seconds("time_to_first_token", "From arrival at this worker")
        self.recomputes = Counter(
            "kvrelay_recomputes", "Prompts prefilled here after a failed pull", registry=registry
        )
        self._requests = Counter(
            "kvrelay_worker_requests", "Choices by how they ended", ["outcome"], registry=registry
        )
        self._succeeded = self._requests.labels("ok")

    def first_token(self, sequence: Sequence, seconds: float) -> None:
        self.queue_seconds.observe(sequence.queue_seconds or 0)
        if sequence.output:
            self.first_token_seconds.observe(seconds)

    @contextmanager
    def outcome(self) -> Iterator[None]:
        """Count how a choice ends, and log it unless it is a success."""
        try:
            yield
        except KVRelayError as error:
            self._requests.labels(error.code).inc()
            level = logging.WARNING if error.status >= 500 else logging.INFO
            log.log(level, "failed with %s: %s", error.code, error)
            raise
        except (asyncio.CancelledError, ConnectionResetError):
            self._requests.labels("abandoned").inc()
            log.info("abandoned")
            raise
        except Exception:
            self._requests.labels(KVRelayError.code).inc()
            raise
        self._succeeded.inc()


class StatsCollector(Collector):
    """What is read at each scrape, from the same source as `/stats`."""

    def __init__(self, stats: Callable[[], Stats], side: Sender | Receiver) -> None:
        self._stats = stats
        self._side = side

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        blocks, tokens, transfers = asdict(stats.blocks), stats.tokens, stats.transfers
        total = blocks.pop("total")
        oldest_ms = max((transfer["age_ms"] for transfer in self._side.transfers()), default=0)
        states = {state: stats.state == state for state in ("serving", "draining", "unhealthy")}

        yield _gauge("worker_state", "1 for the state that it is in", states, "state")
        yield _gauge("blocks", "KV blocks by state", blocks, "state")
        yield _gauge("pool_blocks", "The pool's size", total)
        yield _gauge("stuck_blocks", "Held blocks that may still be written", stats.stuck_blocks)
        yield _gauge("sequences", "Sequences by state", asdict(stats.sequences), "state")
        yield _counter("preemptions", "Sequences that lost their blocks", stats.preemptions)
        computed = {"prefilled": tokens.prefilled, "generated": tokens.generated}
        yield _counter("tokens", "Tokens computed here", computed, "kind")
        yield _counter("prefix_cache_queried_tokens", "Prompt tokens looked up", tokens.looked_up)
        yield _counter("prefix_cache_hit_tokens", "Prompt tokens found", tokens.reused)

        ended = {outcome: transfers[outcome] for outcome in _OUTCOMES}
        yield _counter("transfers", "Transfers by outcome", ended, "outcome")
        yield _counter("transfer_bytes", "KV bytes committed", transfers["bytes"])
        yield _gauge("transfers_in_flight", "Live leases or claims", transfers["in_flight"])
        yield _gauge("oldest_lease_age_seconds", "Of the live leases or claims", oldest_ms / 1000)
        transports: dict[str, float] = {}
        for link in stats.links:
            transport = link["transport"] or "unknown"
            transports[transport] = transports.get(transport, 0) + 1
        yield _gauge("links", "Links to peers by UCX transport", transports, "transport")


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
