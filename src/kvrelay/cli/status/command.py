"""Reads a coordinator's `/cluster_info`, once or each second."""

import contextlib
import json
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console, RenderableType
from rich.live import Live

from kvrelay.cli.status.view import view
from kvrelay.console.options import ConfigFile
from kvrelay.coordinator.observe.cluster_info import ClusterDetails
from kvrelay.core.config import api_key, cluster_secret, load_config
from kvrelay.core.errors import ConfigError, KVRelayError
from kvrelay.core.urls import base_url, reachable, server_url
from kvrelay.http.known_servers import call_as_member
from kvrelay.launch.server import get

Json = dict[str, Any]

_REFRESH_SECONDS = 1
_PATIENCE_SECONDS = 10  # the coordinator itself waits a few for a silent worker
_WATCH_PATIENCE_SECONDS = 3  # for longer, an old reading would pass for the present one


def status(
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="The coordinator. Default: 127.0.0.1:8000."),
    ] = None,
    config: ConfigFile = None,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Refresh each second, until Ctrl-C.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one line of JSON; with --watch, one a second.")
    ] = False,
) -> None:
    """Show a running cluster's workers, pools, leases and links.

    It sends KVRELAY_API_KEY as its key, or KVRELAY_CLUSTER_SECRET if that is not set. It exits with
    1 if the cluster cannot serve, is stopping, or fails most of its requests.
    """
    url = _coordinator(url, config)
    if watch:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        with contextlib.suppress(KeyboardInterrupt):
            _watch(url, as_json)
        return
    info = _read(url, _PATIENCE_SECONDS)
    if as_json:
        print(json.dumps(info))
    else:
        Console().print(_draw(url, info))
    raise typer.Exit(0 if info["state"] == "serving" else 1)


def _coordinator(url: str | None, file: Path | None) -> str:
    if url and file:
        raise ConfigError("give --url or --config, not both")
    if not url:
        config = load_config(file)
        url = server_url(f"{reachable(config.hostname)}:{config.port}", secure=bool(config.tls))
        call_as_member([url], config.tls)
    return base_url(url).removesuffix("/dashboard")


def _read(url: str, patience: float) -> Json:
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


def _draw(url: str, reading: Json | KVRelayError) -> RenderableType:
    if isinstance(reading, KVRelayError):
        return view(url, reading)
    try:
        return view(url, msgspec.convert(reading, ClusterDetails))
    except msgspec.ValidationError as error:
        raise KVRelayError(f"cannot draw this answer, so use --json: {error}") from None


def _watch(url: str, as_json: bool) -> None:
    console = Console()
    if console.is_terminal and not as_json:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            for reading in _readings(url):
                live.update(_draw(url, reading), refresh=True)
    for reading in _readings(url):
        if not as_json:
            console.print(_draw(url, reading), "")
        elif isinstance(reading, KVRelayError):
            print(json.dumps({"state": "no answer", "problem": str(reading)}), flush=True)
        else:
            print(json.dumps(reading), flush=True)


def _readings(url: str) -> Iterator[Json | KVRelayError]:
    """Without end. A coordinator that goes away is news to show, and may come back."""
    while True:
        try:
            yield _read(url, _WATCH_PATIENCE_SECONDS)
        except KVRelayError as error:
            yield error
        time.sleep(_REFRESH_SECONDS)
