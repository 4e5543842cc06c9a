"""The set-ups that are compared, and the processes behind them."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from kvrelay.bench.coordinator.routers import vllm_router_flags
from kvrelay.core.config import ROLES, ClusterConfig
from kvrelay.core.config.load import amend_config
from kvrelay.core.errors import ConfigError
from kvrelay.launch import launcher
from kvrelay.launch.cluster import LocalCluster, start_servers
from kvrelay.launch.host import reserve_ports
from kvrelay.launch.server import ServerProcess

PLAIN, OURS, NO_PULLS, FLEXIBLE = "plain", "kvrelay", "no pulls", "flexible"
CONNECTORS = {"pull": "NixlConnector", "push": "NixlPushConnector"}
LOOPBACK_ONLY = {"VLLM_NO_USAGE_STATS": "1", "NCCL_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class Setup:
    name: str
    front: ServerProcess | None  # what clients call. Without one they send both legs themselves
    gen: ServerProcess
    ctx: ServerProcess | None = None

    @property
    def decoders(self) -> list[ServerProcess]:
        return [self.gen, self.ctx] if self.ctx and self.name == FLEXIBLE else [self.gen]


def installed_peers(wanted: list[str]) -> tuple[list[str], str | None]:
    """Those that can run here, and a note on what cannot."""
    if wanted and not find_spec("nixl"):
        return [], "NIXL is not installed, so there is no peer: pip install nixl"
    if wanted and not find_spec("vllm_router"):
        note = "vllm-router is not installed, so its columns are left out: pip install vllm-router"
        return [peer for peer in wanted if peer == "push"], note
    return wanted, None


def check_config(config: ClusterConfig) -> None:
    if config.tls:
        raise ConfigError("this compares with peers that have no TLS: take `tls` out of the file")
    for section in map(config.section, ROLES):
        if section.engine != "vllm":
            raise ConfigError("this needs a file with `engine: vllm`, such as -c configs/vllm.yaml")
        if section.num_to_start > 1 or config.disagg_cluster:
            raise ConfigError("this compares one ctx and one gen: list no more, and no etcd")
        if "--kv-transfer-config" in " ".join(section.engine_args).replace("_", "-"):
            raise ConfigError("this chooses the connectors: take them out of engine_args")


class Lineup:
    """Every other server is a copy of one of kvrelay's, and so has its flags and its device."""

    def __init__(self, config: ClusterConfig, held: ExitStack) -> None:
        for section in map(config.section, ROLES):  # a plain server and a peer's join each
            section.kv_cache_config.free_gpu_memory_fraction /= 3
        env = LOOPBACK_ONLY | dict(os.environ)
        self._cluster = LocalCluster(ServerProcess, config, ctx=1, gen=1, env=env, fork=False)
        self._held = held
        held.callback(self._cluster.stop)

    def start(self, also_without_pulls: bool) -> list[Setup]:
        """The plain server, and then kvrelay. They run until `held` is closed."""
        coordinator, ctx, gen = self._cluster.servers
        plain = self._with_connector(gen, PLAIN, None)
        fronts = {OURS: coordinator}
        if self._cluster.config.pulls_prefixes:  # and so its servers can take both roles
            fronts[FLEXIBLE] = self._copy(coordinator, FLEXIBLE, {"roles": "flexible"})
        if also_without_pulls:
            router = {"router": {"enable_prefix_pulls": False}}
            fronts[NO_PULLS] = self._copy(coordinator, NO_PULLS, {"context_servers": router})
        self._held.enter_context(_running([ctx, gen, plain]))
        self._held.enter_context(_running(list(fronts.values())))
        return [Setup(PLAIN, plain, plain), *(Setup(*each, gen, ctx) for each in fronts.items())]

    @contextmanager
    def peer(self, name: str) -> Iterator[list[Setup]]:
        """A pair with one of `CONNECTORS`, in each way that it can be driven."""
        ctx, gen = (
            self._with_connector(
                ours,
                f"NIXL {name} {ours.role}",
                {"kv_connector": CONNECTORS[name], "kv_role": role},
            )
            for ours, role in zip(
                self._cluster.workers, ["kv_producer", "kv_consumer"], strict=True
            )
        )
        with _running([ctx, gen]), ExitStack() as held:
            setups = [Setup("NIXL push, both legs", None, gen, ctx)] if name == "push" else []
            if find_spec("vllm_router"):
                setups.insert(
                    0, Setup(f"NIXL {name}, router", self._router(ctx, gen, held), gen, ctx)
                )
            yield setups

    def _router(self, ctx: ServerProcess, gen: ServerProcess, held: ExitStack) -> ServerProcess:
        flags, port = vllm_router_flags([("ctx", ctx.url), ("gen", gen.url)])
        router = self._copy(self._cluster.coordinator, "vllm-router", {}, port=port)
        assert router.launch
        assert router.launch.log_file
        env = router.launch.env | {"OPENAI_API_KEY": gen.secret or "", "HF_HUB_OFFLINE": "1"}
        argv = [sys.executable, "-m", "vllm_router.launch_router", *flags]
        with router.launch.log_file.open("w") as log:
            router.process = launcher.execute(argv, env=env, output=log.fileno())
        held.callback(router.kill)
        router.wait_healthy()
        router.api_key = gen.secret  # it may pass a client's key on
        return router

    def _with_connector(
        self, worker: ServerProcess, name: str, transfer: Mapping[str, str] | None
    ) -> ServerProcess:
        from kvrelay.transfer.transport.environment import UCX_DEFAULTS  # which imports torch

        assert worker.launch
        key = "context_servers" if worker.role == "ctx" else "generation_servers"
        flags = getattr(worker.launch.config, key).engine_args
        flag = f"--kv-transfer-config={json.dumps(transfer) if transfer else None}"
        server = self._copy(worker, name, {key: {"engine_args": [*flags, flag]}})
        assert server.launch
        server.launch.env = UCX_DEFAULTS | server.launch.env  # as kvrelay gives itself
        server.launch.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = "127.0.0.1"
        server.launch.env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(self._free_port())
        return server

    def _copy(
        self, server: ServerProcess, name: str, settings: Mapping[str, Any], port: int = 0
    ) -> ServerProcess:
        assert server.launch
        file = server.launch.config_file.with_stem(name)
        launch = replace(server.launch, config_file=file, log_file=file.with_suffix(".log"))
        launch.config = amend_config(launch.config, settings)
        url = f"http://127.0.0.1:{port or self._free_port()}"
        return replace(server, name=name, url=url, admin_url=url, launch=launch, process=None)

    def _free_port(self) -> int:
        ranks = max(self._cluster.config.section(role).data_parallel_size for role in ROLES)
        return reserve_ports(ranks, self._held)


@contextmanager
def _running(servers: list[ServerProcess]) -> Iterator[None]:
    try:
        start_servers(servers)
        for server in servers:
            server.wait_healthy()
        yield
    except Exception:
        for server in servers:
            if server.process:
                server.check_running()  # a dead server's last words say more than a failed request
        raise
    finally:
        for server in servers:
            if server.process:
                server.kill()
