"""The hand-off as vLLM itself measures it, whichever connector makes it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from kvrelay.core.errors import KVRelayError
from kvrelay.testing import Cluster, Server

# From a request's arrival in the engine to its first step, which has to wait for its KV.
_WAIT = "vllm:request_queue_time_seconds"


class DecoderWaits:
    """How long requests wait in the vLLM decoders behind coordinators. Other servers have none."""

    def __init__(self, urls: Sequence[str], key: str | None) -> None:
        self._decoders = [decoder for url in urls for decoder in _decoders(url, key)]
        self._before = 0.0, 0.0

    def restart(self) -> None:
        self._before = self._totals()

    def mean_ms(self) -> float | None:
        """Since `restart`."""
        seconds, count = (
            now - then for now, then in zip(self._totals(), self._before, strict=True)
        )
        return 1000 * seconds / count if count else None

    def _totals(self) -> tuple[float, float]:
        samples = list(self._samples())
        seconds = sum(sample.value for sample in samples if sample.name == f"{_WAIT}_sum")
        return seconds, sum(sample.value for sample in samples if sample.name == f"{_WAIT}_count")

    def _samples(self) -> Iterator[Any]:
        for decoder in self._decoders:
            for family in text_string_to_metric_families(decoder.get("/metrics").ok().body):
                yield from family.samples


def _decoders(url: str, key: str | None) -> list[Server]:
    with contextlib.suppress(KVRelayError):  # it is not a coordinator
        cluster = Cluster.attach(url, key=key)
        if any(member.get("engine") == "vllm" for member in cluster.members()):
            return [gen for gen in cluster.gen if gen.is_healthy()]  # as seen from here
    return []
