"""`kvrelay ctx`, `kvrelay gen` and `kvrelay coordinator`: one process each."""

import os
from collections.abc import Callable
from typing import Annotated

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
from kvrelay.core.config import Role, WorkerConfig, load_config
from kvrelay.core.errors import ConfigError
from kvrelay.core.tls import credentials
from kvrelay.core.urls import port_of
from kvrelay.discovery.etcd import check_credentials
from kvrelay.launch.engines import ENGINES, engine_of
from kvrelay.launch.supervisor import fork_supervisor

_SUPERVISED = {name: engine.title for name, engine in ENGINES.items() if engine.is_supervised}

AdminPort = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=65535,
        metavar="N",
        help=f"The side port of a {' or '.join(_SUPERVISED.values())} server. "
        "Default: from admin_urls; with etcd, any free port.",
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
        if tls := settings.section(role).tls:
            credentials(tls)  # before another project's server spends minutes on its model
        if settings.disagg_cluster:
            check_credentials(settings.disagg_cluster)
        if admin_port and not settings.section(role).loads_connector:
            engines = " or ".join(f"`engine: {name}`" for name in _SUPERVISED)
            raise ConfigError(f"--admin-port is for {engines} with kvrelay's connector")
        require_torch()
        if (engine := engine_of(settings)).is_supervised:
            fork_supervisor(settings, role, port, admin_port)
        engine.serve(settings, role, port)

    command.__name__ = role
    command.__doc__ = f"{summary}\n\n`--port` may be left out if the file lists one {role} worker."
    return command


def _only_port(section: WorkerConfig, role: Role) -> int:
    if len(section.urls) != 1:
        raise ConfigError(
            f"give --port: the configuration lists {len(section.urls)} {role} workers"
        )
    return port_of(section.urls[0])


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

    SIGHUP makes it read the workers' `urls`, and the `tenants` and their keys, again.
    """
    flags = given(port=port, hostname=host, model=model, allow_insecure_bind=allow_insecure_bind)
    settings = load_config(config, flags)
    os.environ.update(settings.secret_variables())

    from kvrelay.coordinator.processes import serve

    serve(settings, (lambda: load_config(config, flags)) if config else None)
