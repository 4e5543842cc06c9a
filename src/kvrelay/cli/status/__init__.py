"""`kvrelay status`: a cluster at a glance, as its coordinator sees it."""

import contextlib
import json
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import msgspec
import typer

from kvrelay.cli.options import ConfigFile
from kvrelay.core.config import api_key, cluster_secret, load_config
from kvrelay.core.errors import ConfigError, KVRelayError

if TYPE_CHECKING:
    from kvrelay.coordinator.observe.cluster_info import ClusterDetails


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
    from rich.console import Console

    from kvrelay.cli.status.view import view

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
        Console().print(view(url, _typed(info)))
    raise typer.Exit(0 if info["state"] == "serving" else 1)


def _coordinator(url: str | None, file: Path | None) -> str:
    if url and file:
        raise ConfigError("give --url or --config, not both")
    if not url:
        config = load_config(file)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.hostname, config.hostname)
        url = f"[{host}]:{config.port}" if ":" in host else f"{host}:{config.port}"
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("give host:port, or an http or https URL")
    except ValueError as error:
        raise ConfigError(f"--url {url}: {error}") from None
    return url.removesuffix("/v1").removesuffix("/dashboard")


def _read(url: str, patience: float) -> Json:
    from kvrelay.launch.polling import UNREACHABLE, get

    key = api_key() or cluster_secret()
    if key and not (
        key.isascii() and key.isprintable()
    ):  # or http.client's complaint would quote it
        raise ConfigError("the key has a character that cannot be sent in a header")
    try:
        status, body = get(f"{url}/cluster_info?details=1", key, patience)
    except (*UNREACHABLE, ValueError) as error:
        raise KVRelayError(f"cannot reach a coordinator at {url}: {error}") from None
    if status == 401:
        raise KVRelayError(f"{url} asks for a key: set KVRELAY_API_KEY to the coordinator's")
    if not isinstance(body, dict) or "warnings" not in body:
        raise KVRelayError(f"{url} is no kvrelay coordinator: /cluster_info gave {status}")
    return {"state": "not serving" if body["problem"] else "serving"} | body  # 0.1.0 gives none


def _typed(info: Json) -> "ClusterDetails":
    from kvrelay.coordinator.observe.cluster_info import ClusterDetails

    try:
        return msgspec.convert(info, ClusterDetails)
    except msgspec.ValidationError as error:
        raise KVRelayError(f"cannot draw this answer, so use --json: {error}") from None


def _watch(url: str, as_json: bool) -> None:
    from rich.console import Console, RenderableType
    from rich.live import Live

    from kvrelay.cli.status.view import view

    def draw(reading: Json | KVRelayError) -> RenderableType:
        return view(url, reading if isinstance(reading, KVRelayError) else _typed(reading))

    console = Console()
    if console.is_terminal and not as_json:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            for reading in _readings(url):
                live.update(draw(reading), refresh=True)
    for reading in _readings(url):
        if not as_json:
            console.print(draw(reading), "")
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
