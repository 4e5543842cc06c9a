"""`kvrelay up`: a whole cluster on this host."""

import contextlib
import signal
import sys
import time
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from kvrelay.console.options import (
    ConfigFile,
    Device,
    Host,
    InsecureBind,
    Model,
    Port,
    given,
    require_torch,
)
from kvrelay.core.config import ProcessConfig, cluster_secret, load_config
from kvrelay.core.errors import ConfigError
from kvrelay.http.sockets import listen
from kvrelay.launch.cluster import LocalCluster
from kvrelay.launch.server import ServerProcess

_COUNT = "How many {} workers. Default: the file's urls or num_instances, or 1."


def up(
    config: ConfigFile = None,
    model: Model = None,
    ctx: Annotated[int | None, typer.Option(min=1, help=_COUNT.format("prefill"))] = None,
    gen: Annotated[int | None, typer.Option(min=1, help=_COUNT.format("decode"))] = None,
    port: Port = None,
    host: Host = None,
    device: Device = None,
    allow_insecure_bind: InsecureBind = False,
) -> None:
    """Run a coordinator and its workers on this host. Ctrl-C ends them all.

    The workers share the host's cores and GPUs, and one that dies is replaced. They accept only
    KVRELAY_CLUSTER_SECRET, which is random unless you set it. Set it if you want to call the
    workers yourself. With a `--host` beyond loopback, clients need a key: set KVRELAY_API_KEY.
    If the file has tenants, SIGHUP reloads them.
    """
    require_torch()
    flags = given(model=model, port=port, device=device, allow_insecure_bind=allow_insecure_bind)
    settings = load_config(config, flags)
    settings.hostname = host or settings.hostname  # the workers need not be exposed with it
    cluster = LocalCluster(
        ServerProcess,
        settings,
        ctx=ctx or settings.context_servers.num_to_start,
        gen=gen or settings.generation_servers.num_to_start,
        fork=False,
        foreground=True,
    )
    _check_ports(cluster)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if config and settings.tenants:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is a coordinator to tell
    _say(f"starting {len(cluster.ctx)} ctx and {len(cluster.gen)} gen with {settings.model}")
    with contextlib.suppress(KeyboardInterrupt), cluster:
        if config and settings.tenants:
            signal.signal(signal.SIGHUP, lambda *_: _reload_tenants(cluster.coordinator, config))
        _announce(cluster)
        with contextlib.suppress(KeyboardInterrupt):
            _watch(cluster)
        _say("finishing the requests in flight; Ctrl-C again ends them now")
        _drain(cluster)


def _check_ports(cluster: LocalCluster[ServerProcess]) -> None:
    """Before anything starts, or another cluster's healthy answers could pass for this one's."""
    listen(cluster.config, cluster.coordinator.port).close()
    for server in cluster.workers:
        hostname = urlsplit(server.url).hostname or ""
        listen(ProcessConfig(hostname=hostname, allow_insecure_bind=True), server.port).close()


def _reload_tenants(coordinator: ServerProcess, file: Path) -> None:
    """The coordinator reads a copy of the file, and checks the keys itself."""
    assert coordinator.launch
    try:
        if not (tenants := load_config(file).tenants):
            raise ConfigError("removing the whole section `tenants` takes a restart")
    except ConfigError as error:
        _say(f"not reloaded, so the tenants stay as they were: {error}")
        return
    coordinator.launch.config.tenants = tenants
    coordinator.launch.write_config()
    coordinator.signal(signal.SIGHUP)


def _say(message: str) -> None:
    print(f"kvrelay: {message}", file=sys.stderr, flush=True)


def _announce(cluster: LocalCluster[ServerProcess]) -> None:
    for server in cluster.workers:
        _say(f"{server.name} at {server.url}, pid {server.pid}")
    if not (cluster_secret() or cluster.config.secret_variables()):
        _say("the workers' secret is random; set KVRELAY_CLUSTER_SECRET to call them yourself")
    print(f"kvrelay: ready at {cluster.url}/v1", flush=True)


def _watch(cluster: LocalCluster[ServerProcess]) -> None:
    """Replace each process that ends. One that cannot start again ends the cluster."""
    while True:
        time.sleep(0.5)
        for server in cluster.servers:
            if not server.running:
                _say(f"{server.name} exited with code {server.wait_exit()}; starting it again")
                server.start()
                if server is cluster.coordinator:
                    cluster.wait_ready()
                server.wait_healthy()


def _drain(cluster: LocalCluster[ServerProcess]) -> None:
    # The coordinator goes first, since the requests that it has accepted still need the workers.
    for servers in ([cluster.coordinator], cluster.workers):
        for server in servers:
            server.signal(signal.SIGTERM)
        for server in servers:
            with contextlib.suppress(TimeoutError):
                server.wait_exit(cluster.config.drain_timeout_ms / 1000 + 5)
