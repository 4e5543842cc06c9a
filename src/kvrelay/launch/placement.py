"""Lays a cluster out on this host: each server's port, configuration file, environment and log."""

import copy
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Generic

from kvrelay.core.config import ClusterConfig, Role, WorkerConfig
from kvrelay.core.config.load import amend_config
from kvrelay.core.config.schema import DNS
from kvrelay.core.urls import reachable
from kvrelay.launch.engines import engine_of
from kvrelay.launch.host import reserve_ports, share_host
from kvrelay.launch.running import S
from kvrelay.launch.server import Launch

Workers = int | Sequence[Mapping[str, Any]]  # how many, or each one's own settings

ROLES: tuple[Role, Role] = ("ctx", "gen")


class Placement(Generic[S]):
    """Makes servers of the class `kind`. Their files and ports last until `resources` is closed."""

    def __init__(
        self,
        kind: type[S],
        resources: ExitStack,
        env: dict[str, str],
        *,
        keep_ports: bool,
        capture_logs: bool,
    ) -> None:
        self._kind = kind
        self._resources = resources
        self._folder = Path(resources.enter_context(tempfile.TemporaryDirectory("-kvrelay")))
        self._env = env
        self._keep_ports = keep_ports
        self._capture_logs = capture_logs

    def lay_out(
        self, config: ClusterConfig, workers: Mapping[Role, Workers], fork: bool
    ) -> list[S]:
        """The coordinator and then the workers, not yet started. `config` gets their ports."""
        if {config.section(role).hostname for role in ROLES} <= {"127.0.0.1", "localhost"}:
            self._env.setdefault("UCX_NET_DEVICES", "lo")  # or UCX listens on every interface
        if engine_of(config).is_supervised:  # killed, it leaves its sockets behind
            self._env["TMPDIR"] = str(self._folder)
        each = {r: [{}] * n if isinstance(n := workers[r], int) else n for r in ROLES}
        config.port = (self._keep_ports and config.port) or self._free_port()
        for role in ROLES:
            self._give_ports(config.section(role), len(each[role]))

        planned = [
            (role, index, amend_config(config, own))
            for role in ROLES
            for index, own in enumerate(each[role])
        ]
        sections = [own.section(role) for role, _, own in planned]
        share_host(sections)
        fork = fork and all(section.device == "cpu" for section in sections)
        address = f"{reachable(config.hostname)}:{config.port}"
        return [
            self._server("coordinator", "coordinator", address, copy.deepcopy(config), fork),
            *(
                self._server(role, f"{role}{index}", config.section(role).urls[index], own, fork)
                for role, index, own in planned
            ),
        ]

    def _give_ports(self, section: WorkerConfig, count: int) -> None:
        def addresses(listed: list[str], count: int) -> list[str]:
            fixed = [url for url in listed if not url.startswith(DNS)]
            kept, host = fixed[:count] if self._keep_ports else [], reachable(section.hostname)
            ports = (self._free_port(section.data_parallel_size) for _ in range(count - len(kept)))
            return kept + [f"{host}:{port}" for port in ports]

        section.urls = addresses(section.urls, count)
        section.admin_urls = addresses(section.admin_urls, count if section.loads_connector else 0)

    def _free_port(self, in_a_row: int = 1) -> int:
        return reserve_ports(in_a_row, self._resources)

    def _server(self, role: str, name: str, address: str, config: ClusterConfig, fork: bool) -> S:
        log_file = self._folder / f"{name}.log" if self._capture_logs else None
        launch = Launch(config, self._folder / f"{name}.yaml", log_file, dict(self._env), fork)
        keys = self._env.get("KVRELAY_CLUSTER_SECRET"), self._env.get("KVRELAY_API_KEY")
        admin = address
        for section in map(config.section, ROLES):
            admin = dict(zip(section.urls, section.admin_urls, strict=False)).get(address, admin)
        return self._kind(role, name, f"http://{address}", f"http://{admin}", *keys, launch)
