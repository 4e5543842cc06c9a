"""A coordinator and its workers, as processes on this host."""

import copy
import os
import secrets
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from kvrelay.core.config import ROLES, ClusterConfig
from kvrelay.core.config.load import amend_config
from kvrelay.core.errors import KVRelayError
from kvrelay.core.urls import reachable, server_url
from kvrelay.http.known_servers import call_as_member
from kvrelay.launch.engines import engine_of
from kvrelay.launch.host import give_ports, gpus_of, reserve_ports, share_host
from kvrelay.launch.running import RunningCluster, S
from kvrelay.launch.server import Launch, ServerProcess, wait_until

Workers = int | Sequence[Mapping[str, Any]]  # how many, or each one's own settings


class LocalCluster(RunningCluster[S]):
    """As a context manager it starts its servers, which are of the class `kind`, and ends them.

    They get free ports and log to files, but in the `foreground` they keep the ports in `config`
    and log to standard error. With `secure` they share a random secret if they are given none.
    With `fork`, servers on the CPU are forked from a process that has imported torch; otherwise
    each is a fresh interpreter.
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
        fork: bool = True,
        foreground: bool = False,
    ) -> None:
        self.config = config
        self._resources = ExitStack()
        folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory("-kvrelay")))
        env = _environment(config, env or {}, secure, folder)
        keys = env.get("KVRELAY_CLUSTER_SECRET"), env.get("KVRELAY_API_KEY")

        settings = [[{}] * each if isinstance(each, int) else each for each in (ctx, gen)]
        config.port = (foreground and config.port) or reserve_ports(1, self._resources)
        for role, each in zip(ROLES, settings, strict=True):
            give_ports(config.section(role), len(each), self._resources, keep=foreground)
        workers = [
            (role, index, amend_config(config, own))
            for role, each in zip(ROLES, settings, strict=True)
            for index, own in enumerate(each)
        ]
        sections = [own.section(role) for role, _, own in workers]
        share_host(sections)
        fork = fork and all(section.device == "cpu" for section in sections)

        def add(role: str, name: str, own: ClusterConfig, address: str, admin: str) -> None:
            log_file = None if foreground else folder / f"{name}.log"
            launch = Launch(own, folder / f"{name}.yaml", log_file, dict(env), fork)
            urls = [server_url(each, secure=bool(config.tls)) for each in (address, admin)]
            call_as_member(urls, config.tls)
            self.servers.append(kind(role, name, urls[0], urls[1], *keys, launch))

        super().__init__([])
        address = f"{reachable(config.hostname)}:{config.port}"
        add("coordinator", "coordinator", copy.deepcopy(config), address, address)
        for role, index, own in workers:
            section = config.section(role)
            admin_urls = section.admin_urls or section.urls
            add(role, f"{role}{index}", own, section.urls[index], admin_urls[index])

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, KVRelayError):
            error.add_note(self.logs())
        self.stop()

    def start(self) -> Self:
        try:
            start_servers([server for server in self._needed if not server.running])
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
        def all_serve(states: Mapping[str, str]) -> bool:
            return all(states.get(worker.url) == "serving" for worker in workers)

        names = ", ".join(worker.name for worker in workers)
        self.wait_for_states(all_serve, f"the coordinator to take in {names}", timeout)

    def wait_for_states(
        self, holds: Callable[[Mapping[str, str]], bool], what: str, timeout: float
    ) -> None:
        """`holds` is given the state of each server that the coordinator knows, by its URL."""

        def is_so() -> bool:
            try:
                members = self.members()
            except ConnectionError:  # it may be restarting
                return False
            # A server is serving only if all its data-parallel ranks are, so the others come last.
            members.sort(key=lambda member: member["state"] != "serving")
            secure = self.url.startswith("https:")
            return holds({server_url(m["url"], secure=secure): m["state"] for m in members})

        # Each answer is the view of one of the coordinator's processes, so one is not enough.
        wait_until(lambda: all(is_so() for _ in range(8)), what, timeout)

    def logs(self, lines: int = 60) -> str:
        """The end of each server's log."""
        tails = {server.name: server.log().splitlines()[-lines:] for server in self.servers}
        return "\n".join("\n".join([f"--- {name}", *tail]) for name, tail in tails.items() if tail)

    @property
    def _needed(self) -> list[S]:
        """A coordinator cannot run without both roles."""
        return self.servers if self.ctx and self.gen else self.workers


def _environment(
    config: ClusterConfig, given: Mapping[str, str], secure: bool, folder: Path
) -> dict[str, str]:
    env = {**os.environ, **config.secret_variables(), **given}
    if secure and not env.get("KVRELAY_CLUSTER_SECRET"):
        env["KVRELAY_CLUSTER_SECRET"] = secrets.token_urlsafe(32)
    if {config.section(role).hostname for role in ROLES} <= {"127.0.0.1", "localhost"}:
        env.setdefault("UCX_NET_DEVICES", "lo")  # or UCX listens on every interface
    if engine_of(config).is_supervised:  # killed, it leaves its sockets behind
        env["TMPDIR"] = str(folder)
    return env


def start_servers(servers: Sequence[ServerProcess]) -> None:
    """Start them all at once, but for servers that profile a GPU that they share, which take turns.

    Such a server sizes its cache by how much of the GPU's memory goes meanwhile, so it would count
    a neighbour that is still loading as its own.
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
    flag = engine_of(server.launch.config).cache_size_flag
    profiles = flag and not any(arg.startswith(flag) for arg in section.engine_args)
    return set(gpus_of(section)) if profiles else set()
