"""Changes which workers the coordinator lists, by its file and SIGHUP, as an operator would."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from kvrelay.testing.chaos.outages import Outages
from kvrelay.testing.cluster import Cluster
from kvrelay.testing.server import Server


class Membership:
    """Of one role, which has a spare. Each method leaves all of its workers in the rotation."""

    def __init__(self, cluster: Cluster, outages: Outages, workers: Sequence[Server]) -> None:
        self._cluster = cluster
        self._outages = outages
        self._workers = workers

    def leave(self, worker: Server, seconds: float) -> None:
        with self._listing([other for other in self._workers if other is not worker]):
            self._wait_for(
                lambda states: states.get(worker.url) != "serving", f"{worker.name} to leave"
            )
            time.sleep(seconds)

    @contextmanager
    def alone(self, worker: Server) -> Iterator[Callable[[], None]]:
        """Gives a function that swaps it, in one step, for a worker that has been forgotten."""
        others = [other for other in self._workers if other is not worker]
        with self._listing([worker]):
            urls = {other.url for other in others}
            self._wait_for(urls.isdisjoint, f"the coordinator to know only {worker.name}")
            yield lambda: self._swap_for(others[0])

    def _swap_for(self, successor: Server) -> None:
        self._list([successor])
        self._cluster.wait_in_rotation(successor)

    @contextmanager
    def _listing(self, workers: Sequence[Server]) -> Iterator[None]:
        self._list(workers)
        try:
            yield
        finally:
            self._list(self._workers)
        self._cluster.wait_in_rotation(*self._workers)

    def _list(self, workers: Sequence[Server]) -> None:
        with self._outages.replacing_coordinator:  # SIGHUP would end one that is only starting
            self._cluster.list_only(*workers)

    def _wait_for(self, holds: Callable[[Mapping[str, str]], bool], what: str) -> None:
        timeout = 60 + self._cluster.config.worker_timeout_ms / 1000
        self._cluster.wait_for_states(holds, what, timeout)
