"""`kvrelay ctx`, `kvrelay gen` and `kvrelay coordinator`: one process each."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Annotated

import typer

from kvrelay.cli.options import (
    ConfigFile,
    Device,
    Host,
    InsecureBind,
    Model,
    Port,
    given,
    require_torch,
)
from kvrelay.core.config import ClusterConfig, Role, WorkerConfig, load_config
from kvrelay.core.errors import ConfigError

AdminPort = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=65535,
        metavar="N",
        help="The side port of a vLLM server. Default: from admin_urls; with etcd, any free port.",
    ),
]
AdvertisedHost = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="The address at which the other processes reach it."),
]


def _worker_command(role: Role, summary: str) -> Callable[..., None]:
    def command(
        config: ConfigFile = None,
        port: Port = None,
        host: Host = None,
        model: Model = None,
        device: Device = None,
        allow_insecure_bind: InsecureBind = False,
        advertised_host: AdvertisedHost = None,
        admin_port: AdminPort = None,
    ) -> None:
        from kvrelay.discovery.etcd import check_credentials

        flags = given(
            hostname=host,
            advertised_hostname=advertised_host,
            model=model,
            device=device,
            allow_insecure_bind=allow_insecure_bind,
        )
        settings = load_config(config, flags)
        os.environ.update(settings.secret_variables())
        port = port or _only_port(settings.section(role), role)
        if settings.disagg_cluster:
            check_credentials(settings.disagg_cluster)
        if admin_port and not settings.section(role).loads_connector:
            raise ConfigError("--admin-port is for `engine: vllm` with kvrelay's connector")
        require_torch()
        if settings.section(role).engine == "vllm":
            _serve_vllm(settings, role, port, admin_port)

        from kvrelay.builtin.worker.process import serve

        serve(settings, role, port)

    command.__name__ = role
    command.__doc__ = f"{summary}\n\n`--port` may be left out if the file lists one {role} worker."
    return command


def _serve_vllm(settings: ClusterConfig, role: Role, port: int, admin_port: int | None) -> None:
    from kvrelay.integrations.vllm import launch
    from kvrelay.launch.host import reserve_ports
    from kvrelay.launch.supervisor import fork_supervisor

    section = settings.section(role)
    ranks = section.data_parallel_size  # each has a side port
    with ExitStack() as held:  # the supervisor holds its ports for as long as it runs
        if section.loads_connector:
            any_port = reserve_ports(ranks, held) if settings.disagg_cluster else None
            admin_port = admin_port or _listed_admin_port(section, port) or any_port
            if not admin_port:
                raise ConfigError(
                    f"give --admin-port: admin_urls names no one side port for {port}"
                )
            section.urls = [f"{section.hostname}:{port}"]
            section.admin_urls = [f"{section.hostname}:{admin_port}"]
        fork_supervisor(settings, role, port, admin_port)
    launch.serve(section, role, port, settings.pulls_prefixes)


def _listed_admin_port(section: WorkerConfig, port: int) -> int | None:
    pairs = zip(section.urls, section.admin_urls, strict=False)
    found = {_port_of(admin_url) for url, admin_url in pairs if _port_of(url) == port}
    return found.pop() if len(found) == 1 else None


def _port_of(url: str) -> int:
    return int(url.rpartition(":")[2])


def _only_port(section: WorkerConfig, role: Role) -> int:
    if len(section.urls) != 1:
        raise ConfigError(
            f"give --port: the configuration lists {len(section.urls)} {role} workers"
        )
    return _port_of(section.urls[0])


ctx = _worker_command("ctx", "Run one prefill worker.")
gen = _worker_command("gen", "Run one decode worker.")


def coordinator(
    config: ConfigFile = None,
    port: Port = None,
    host: Host = None,
    model: Model = None,
    allow_insecure_bind: InsecureBind = False,
) -> None:
    """Run the OpenAI endpoint that pairs prefill workers with decode workers.

    SIGHUP makes it read the workers' `urls` from the file again.
    """
    flags = given(port=port, hostname=host, model=model, allow_insecure_bind=allow_insecure_bind)
    settings = load_config(config, flags)
    os.environ.update(settings.secret_variables())

    from kvrelay.coordinator.processes import serve

    serve(settings, (lambda: load_config(config, flags)) if config else None)
