"""The hand-off as an engine itself measures it, whichever connector makes it."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence

from kvrelay.bench.metrics import read_metrics
from kvrelay.core.errors import KVRelayError
from kvrelay.launch.engines import ENGINES
from kvrelay.launch.running import find_cluster
from kvrelay.launch.server import ServerProcess

# The engines that have such a metric, by the key of their figure.
WAITS = {f"{name}_wait_ms": engine for name, engine in ENGINES.items() if engine.queue_metric}


class DecoderWaits:
    """How long requests wait for their first step, in the gens whose engine has such a metric."""

    def __init__(self, urls: Sequence[str], key: str | None) -> None:
        self._decoders = [decoder for url in urls for decoder in _decoders(url, key)]
        self._before: Counter[str] = Counter()

    def restart(self) -> None:
        self._before = self._totals()

    def means_ms(self) -> Iterator[tuple[str, float | None]]:
        """Since `restart`, for each of WAITS."""
        since = self._totals() - self._before
        for key, engine in WAITS.items():
            count = since[f"{engine.queue_metric}_count"]
            yield key, 1000 * since[f"{engine.queue_metric}_sum"] / count if count else None

    def _totals(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for gen in self._decoders:
            for sample in read_metrics(gen, *(f"{e.queue_metric}_" for e in WAITS.values())):
                totals.update({sample.name: sample.value})
        return totals


def _decoders(url: str, key: str | None) -> Iterator[ServerProcess]:
    with contextlib.suppress(KVRelayError):  # it is not a coordinator
        cluster = find_cluster(ServerProcess, url, key=key)
        if any(f"{member['engine']}_wait_ms" in WAITS for member in cluster.members()):
            yield from filter(ServerProcess.is_healthy, cluster.gen)  # those seen from here
