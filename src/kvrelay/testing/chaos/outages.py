"""Kills, freezes, restarts and starves a cluster's processes."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvrelay.core.errors import KVRelayError
from kvrelay.launch.server import wait_until
from kvrelay.testing.cluster import Cluster
from kvrelay.testing.server import Server

_TIME_SLICE = 0.02  # seconds for which starved processes run between two stalls
_LONGEST_STALL = 0.3


class Outages:
    """Each method returns once the cluster is whole again."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._signalling = threading.Lock()  # so that a starved victim is not left stopped
        self.replacing_coordinator = threading.Lock()
        self._coordinator_lives = threading.Event()
        self._coordinator_lives.set()
        self._coordinator_died_at = 0.0
        self.out: set[Server] = set()  # those that cannot answer now

    def strike(self, victim: Server, action: str, seconds: float) -> None:
        """`action` is "kill", "restart", "drain", or "freeze", which lasts for `seconds`."""
        if action == "restart":
            self.restart(victim, victim.start)
            return
        with self._taken_out(victim):
            if action == "freeze":
                victim.freeze()
                time.sleep(seconds)
                victim.thaw()
            elif action == "drain":
                self._drain_and_return(victim)
            elif victim is self._cluster.coordinator:
                self._replace_coordinator()
            else:
                victim.restart()

    def restart(self, worker: Server, start: Callable[[], None]) -> None:
        """Drain the worker by SIGTERM, and have `start` start its next process."""
        with self._taken_out(worker):
            code = worker.terminate(self._cluster.config.drain_timeout_ms / 1000 + 30)
            start()
            worker.wait_healthy()
        if code:
            raise KVRelayError(f"{worker.name} exited with code {code} on SIGTERM")

    def starve(self, seconds: float, seed: int) -> None:
        """Give the processes about a tenth of their time, as a container's CPU quota does.

        They are stopped and continued, since a few busy rivals do nothing to a large host.
        """
        rng, end = random.Random(seed), time.monotonic() + seconds
        while time.monotonic() < end:
            with self._signalling:
                starved = [server for server in self._cluster.servers if server not in self.out]
                for server in starved:
                    server.freeze()
                time.sleep(rng.uniform(0, _LONGEST_STALL))
                for server in starved:
                    server.thaw()
            time.sleep(_TIME_SLICE)

    def wait_for_coordinator(self) -> float:
        """Returns a time at which it was alive."""
        now = time.monotonic()
        while not self._coordinator_lives.is_set():
            self._coordinator_lives.wait()
            now = time.monotonic()
        return now

    def coordinator_died_since(self, alive_at: float) -> bool:
        return self._coordinator_died_at > alive_at

    @contextmanager
    def _taken_out(self, victim: Server) -> Iterator[None]:
        with self._signalling:
            self.out.add(victim)
        try:
            yield
            if victim is not self._cluster.coordinator:
                self._cluster.wait_in_rotation(victim)
        finally:
            self.out.discard(victim)

    def _drain_and_return(self, worker: Server) -> None:
        def is_empty() -> bool:
            return not worker.post("/drain").ok().body["requests"]

        wait_until(
            is_empty, f"{worker.name} to drain", self._cluster.config.drain_timeout_ms / 1000
        )
        worker.delete("/drain").ok()

    def _replace_coordinator(self) -> None:
        self._coordinator_lives.clear()
        self._coordinator_died_at = time.monotonic()
        try:
            with self.replacing_coordinator:
                self._cluster.coordinator.restart()
        finally:
            self._coordinator_lives.set()
