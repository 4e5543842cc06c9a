"""What vLLM's and SGLang's launchers share, since the two servers spell many things alike."""

import importlib.util
import sys
from collections.abc import Mapping

from kvrelay.core.config import WorkerConfig
from kvrelay.core.errors import ConfigError


def require_installed(engine: str, title: str) -> None:
    if importlib.util.find_spec(engine) is None:
        raise ConfigError(f"`engine: {engine}` needs {title} installed for {sys.executable}")


def server_arguments(config: WorkerConfig, port: int, own: Mapping[str, object]) -> list[str]:
    """Both servers' flags, and one's `own`. True is a switch, and None or False is left out."""
    flags = {
        "--host": config.hostname,
        "--port": port,
        "--served-model-name": config.served_model_name,
        "--revision": config.revision,
        "--dtype": config.dtype,
        "--kv-cache-dtype": config.kv_cache_config.dtype,
        "--load-format": config.load_format,
        "--skip-tokenizer-init": config.skip_tokenizer_init,
        "--ssl-certfile": config.tls and config.tls.cert_file,
        "--ssl-keyfile": config.tls and config.tls.key_file,
        "--enable-ssl-refresh": config.tls is not None,
        **own,
    }
    return [
        flag if value is True else f"{flag}={value}"
        for flag, value in flags.items()
        if value is not None and value is not False
    ]


def server_environment(config: WorkerConfig, host_variable: str) -> dict[str, str]:
    """Defaults, under the user's own environment."""
    variables = {"OMP_NUM_THREADS": str(config.num_threads)} if config.num_threads else {}
    if config.hostname in ("127.0.0.1", "localhost"):
        variables |= {host_variable: "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if config.tls:  # the server's watch on a certificate would end when the file is replaced
        variables["WATCHFILES_FORCE_POLLING"] = "true"
    return variables
