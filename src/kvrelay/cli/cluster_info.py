"""How a command finds a running cluster, and reads its coordinator's `/cluster_info`."""

import contextlib
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from kvrelay.core.config import api_key, cluster_secret, load_config
from kvrelay.core.errors import ConfigError, KVRelayError
from kvrelay.core.urls import base_url, reachable, server_url
from kvrelay.http.known_servers import call_as_member
from kvrelay.launch.server import get

Json = dict[str, Any]
CoordinatorUrl = Annotated[
    str | None,
    typer.Option("--url", metavar="URL", help="The coordinator. Default: 127.0.0.1:8000."),
]

_PATIENCE_SECONDS = 10  # the coordinator itself waits a few for a silent worker


def find_coordinator(url: str | None, file: Path | None) -> str:
    if url and file:
        raise ConfigError("give --url or --config, not both")
    if not url:
        config = load_config(file)
        url = server_url(f"{reachable(config.hostname)}:{config.port}", secure=bool(config.tls))
        call_as_member([url], config.tls)
    return base_url(url).removesuffix("/dashboard")


def read_cluster(url: str, patience: float = _PATIENCE_SECONDS) -> Json:
    key = api_key() or cluster_secret() or ""
    if not (key.isascii() and key.isprintable()):  # or the client's complaint would quote it
        raise ConfigError("the key has a character that cannot be sent in a header")
    try:
        response = get(f"{url}/cluster_info?details=1", key, patience)
    except ConnectionError as error:
        raise KVRelayError(f"cannot reach a coordinator at {url}: {error}") from None
    if response.status == 401:
        raise KVRelayError(f"{url} asks for a key: set KVRELAY_API_KEY to the coordinator's")
    if response.status == 426:
        raise KVRelayError(f"{url} speaks only TLS: give its file, or a --url with https://")
    with contextlib.suppress(msgspec.DecodeError):
        if "state" in (info := msgspec.json.decode(response.data, type=Json)):
            return info
    raise KVRelayError(f"{url} is no kvrelay coordinator: /cluster_info gave {response.status}")
