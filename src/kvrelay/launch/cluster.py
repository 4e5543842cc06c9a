"""A coordinator and its workers, as processes on this host."""

import os
import secrets
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Generic, Self

from kvrelay.core.config import ClusterConfig
from kvrelay.core.errors import KVRelayError
from kvrelay.launch.host import gpus_of
from kvrelay.launch.placement import Placement, S, Workers
from kvrelay.launch.polling import UNREACHABLE, get, wait_until
from kvrelay.launch.server import ServerProcess


class LocalCluster(Generic[S]):
    """As a context manager it starts its servers, which are of the class `kind`, and ends them.

    They get free ports, unless `keep_ports` asks for those in `config`. With `secure` they share a
    random secret if they are given none. With `fork`, servers on the CPU are forked from a
    process that has imported torch; otherwise each is a fresh interpreter.
    """

    def __init__(
        self,
        kind: type[S],
        config: ClusterConfig,
        *,
        ctx: Workers,
        gen: Workers,
        env: Mapping[str, str] | None = None,
        secure: bool = True,
        fork: bool = False,
        keep_ports: bool = True,
        capture_logs: bool = False,
    ) -> None:
        self._resources = ExitStack()
        env = {**os.environ, **config.secret_variables(), **(env or {})}
        if secure and not env.get("KVRELAY_CLUSTER_SECRET"):
            env["KVRELAY_CLUSTER_SECRET"] = secrets.token_urlsafe(32)
        place = Placement(
            kind, self._resources, env, keep_ports=keep_ports, capture_logs=capture_logs
        )
        self.config = config
        self.servers = place.lay_out(config, {"ctx": ctx, "gen": gen}, fork)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, KVRelayError):
            error.add_note(self.logs())
        self.stop()

    def start(self) -> Self:
        try:
            _start([server for server in self._needed if not server.running])
            self.wait_ready()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def stop(self) -> None:
        """Kill every process that was started here. Repeatable."""
        with self._resources:
            for server in self.servers:
                if server.process:
                    server.kill()

    @property
    def coordinator(self) -> S:
        return self.servers[0]

    @property
    def workers(self) -> list[S]:
        return self.servers[1:]

    @property
    def ctx(self) -> list[S]:
        return self._of("ctx")

    @property
    def gen(self) -> list[S]:
        return self._of("gen")

    @property
    def url(self) -> str:
        return self.coordinator.url

    def members(self) -> list[dict[str, Any]]:
        """The workers as the coordinator sees them."""
        key = self.coordinator.secret or self.coordinator.api_key
        status, body = get(f"{self.url}/cluster_info", key, timeout=60)
        if status != 200:
            raise KVRelayError(f"the coordinator answers {status}: {body}")
        return list(body["workers"])

    def wait_ready(self, timeout: float = 60) -> None:
        """Wait until every worker is healthy, and then for the coordinator to know it."""

        def healthy() -> bool:
            for server in self._needed:
                server.check_running()
            return all(worker.is_healthy() for worker in self.workers)

        wait_until(healthy, timeout=float("inf"))
        if self.ctx and self.gen:
            self.coordinator.wait_healthy(timeout)
            self.wait_in_rotation(*self.workers, timeout=timeout)

    def wait_in_rotation(self, *workers: S, timeout: float = 60) -> None:
        def ready() -> bool:
            try:
                members = self.members()
            except UNREACHABLE:  # it may be restarting too
                return False
            urls = {with_scheme(m["url"]) for m in members}
            urls -= {with_scheme(m["url"]) for m in members if m["state"] != "serving"}
            return all(worker.url in urls for worker in workers)

        names = ", ".join(worker.name for worker in workers)
        wait_until(ready, f"the coordinator to take in {names}", timeout)

    def logs(self, lines: int = 60) -> str:
        """The end of each server's log."""
        tails = {server.name: server.log().splitlines()[-lines:] for server in self.servers}
        return "\n".join("\n".join([f"--- {name}", *tail]) for name, tail in tails.items() if tail)

    @property
    def _needed(self) -> list[S]:
        """A coordinator cannot run without both roles."""
        return self.servers if self.ctx and self.gen else self.workers

    def _of(self, role: str) -> list[S]:
        return [server for server in self.servers if server.role == role]


def with_scheme(address: str) -> str:
    """A worker's server, which its data-parallel siblings share."""
    server = address.partition("#")[0]
    return server if "://" in server else f"http://{server}"


def _start(servers: Sequence[ServerProcess]) -> None:
    """Start them all at once, but for vLLM servers that share a GPU, which take turns.

    vLLM sizes its cache by how much of the GPU's memory goes while it profiles itself, so it would
    count a neighbour that is still loading as its own.
    """
    while servers:
        taken: set[int] = set()
        profiling, later = [], []
        for server in servers:
            gpus = _profiled_gpus(server)
            if taken & gpus:
                later.append(server)
                continue
            server.start()
            taken |= gpus
            profiling += [server] if gpus else []
        for server in profiling if later else ():
            server.wait_healthy()
        servers = later


def _profiled_gpus(server: ServerProcess) -> set[int]:
    if server.launch is None or server.role == "coordinator":
        return set()
    section = server.launch.config.section("ctx" if server.role == "ctx" else "gen")
    is_sized = any(arg.startswith("--kv-cache-memory-bytes") for arg in section.engine_args)
    return set(gpus_of(section)) if section.engine == "vllm" and not is_sized else set()
