"""Reads a coordinator's `/cluster_info`, once or each second."""

import contextlib
import json
import signal
import time
from collections.abc import Iterator
from typing import Annotated

import msgspec
import typer
from rich.console import Console, RenderableType
from rich.live import Live

from kvrelay.cli.cluster_info import CoordinatorUrl, Json, find_coordinator, read_cluster
from kvrelay.cli.status.view import view
from kvrelay.console.options import ConfigFile
from kvrelay.coordinator.observe.cluster_info import ClusterDetails
from kvrelay.core.errors import KVRelayError

_REFRESH_SECONDS = 1
_WATCH_PATIENCE_SECONDS = 3  # for longer, an old reading would pass for the present one


def status(
    url: CoordinatorUrl = None,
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
    url = find_coordinator(url, config)
    if watch:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        with contextlib.suppress(KeyboardInterrupt):
            _watch(url, as_json)
        return
    info = read_cluster(url)
    if as_json:
        print(json.dumps(info))
    else:
        Console().print(_draw(url, info))
    raise typer.Exit(0 if info["state"] == "serving" else 1)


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
            yield read_cluster(url, _WATCH_PATIENCE_SECONDS)
        except KVRelayError as error:
            yield error
        time.sleep(_REFRESH_SECONDS)
