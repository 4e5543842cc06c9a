"""A worker's metrics of its requests. Those of its state are in `kvrelay.node.metrics`."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Histogram

from kvrelay.builtin.engine.sequence import Sequence
from kvrelay.core.errors import KVRelayError

log = logging.getLogger(__name__)

_SECONDS = [step * 10.0**power for power in range(-4, 3) for step in (1, 2.5, 5)]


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
