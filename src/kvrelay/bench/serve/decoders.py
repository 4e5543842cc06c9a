"""The hand-off as an engine itself measures it, whichever connector makes it."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client.parser import text_string_to_metric_families

from kvrelay.core.errors import KVRelayError
from kvrelay.launch.engines import ENGINES
from kvrelay.launch.running import find_cluster
from kvrelay.launch.server import ServerProcess, get


class DecoderWaits:
    """How long requests wait for their first step, in the gens whose engine has such a metric."""

    def __init__(self, urls: Sequence[str], key: str | None) -> None:
        self._decoders = [decoder for url in urls for decoder in _decoders(url, key)]
        self._before: Counter[str] = Counter()

    def restart(self) -> None:
        self._before = self._totals()

    def mean_ms(self) -> float | None:
        """Since `restart`."""
        since = self._totals() - self._before
        return 1000 * since["_sum"] / since["_count"] if since["_count"] else None

    def _totals(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for gen, metric in self._decoders:
            page = get(f"{gen.url}/metrics", gen.secret, timeout=60).data.decode()
            for family in text_string_to_metric_families(page):
                for sample in family.samples if family.name == metric else ():
                    totals.update({sample.name.removeprefix(metric): sample.value})
        return totals


def _decoders(url: str, key: str | None) -> Iterator[tuple[ServerProcess, str]]:
    with contextlib.suppress(KVRelayError):  # it is not a coordinator
        cluster = find_cluster(ServerProcess, url, key=key)
        engines = {member["engine"] for member in cluster.members()}
        for name, engine in ENGINES.items():
            if name in engines and engine.queue_metric:  # of the gens that can be seen from here
                yield from ((gen, engine.queue_metric) for gen in cluster.gen if gen.is_healthy())
