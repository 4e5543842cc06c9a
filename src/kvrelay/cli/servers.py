"""`kvrelay ctx`, `kvrelay gen` and `kvrelay coordinator`: one process each."""

from collections.abc import Callable

from kvrelay.cli.options import ConfigFile, Device, Host, InsecureBind, Model, Port, given
from kvrelay.core.config import Role, WorkerConfig, load_config
from kvrelay.core.errors import ConfigError


def _worker_command(role: Role, summary: str) -> Callable[..., None]:
    def command(
        config: ConfigFile = None,
        port: Port = None,
        host: Host = None,
        model: Model = None,
        device: Device = None,
        allow_insecure_bind: InsecureBind = False,
    ) -> None:
        flags = given(
            hostname=host, model=model, device=device, allow_insecure_bind=allow_insecure_bind
        )
        settings = load_config(config, flags)
        port = port or _only_port(settings.section(role), role)

        if settings.section(role).engine == "vllm":
            from kvrelay.integrations.vllm import launch

            launch.serve(settings.section(role), role, port)

        from kvrelay.worker import serve

        serve(settings, role, port)

    command.__name__ = role
    command.__doc__ = f"{summary}\n\n`--port` may be left out if the file lists one {role} worker."
    return command


def _only_port(section: WorkerConfig, role: Role) -> int:
    if len(section.urls) != 1:
        raise ConfigError(
            f"give --port: the configuration lists {len(section.urls)} {role} workers"
        )
    return int(section.urls[0].rpartition(":")[2])


ctx = _worker_command("ctx", "Run one prefill worker.")
gen = _worker_command("gen", "Run one decode worker.")


def coordinator(
    config: ConfigFile = None,
    port: Port = None,
    host: Host = None,
    model: Model = None,
    allow_insecure_bind: InsecureBind = False,
) -> None:
    """Run the OpenAI endpoint that pairs prefill workers with decode workers."""
    flags = given(port=port, hostname=host, model=model, allow_insecure_bind=allow_insecure_bind)
    settings = load_config(config, flags)

    from kvrelay.coordinator import serve

    serve(settings)
