"""What an operator does to the workers of a running cluster."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import msgspec
import typer

from kvrelay.cli.cluster_info import CoordinatorUrl, Json, find_coordinator, read_cluster
from kvrelay.console.options import ConfigFile
from kvrelay.coordinator.observe.cluster_info import WorkerInfo
from kvrelay.core.config import cluster_secret, load_config
from kvrelay.core.errors import ConfigError, KVRelayError
from kvrelay.core.urls import server_url
from kvrelay.http.known_servers import call_as_member, tls_for
from kvrelay.launch.engines import ENGINES
from kvrelay.launch.server import call

_POLL_SECONDS = 0.05
_SECONDS_BETWEEN_LINES = 1
_PATIENCE_SECONDS = 30
_WORKER = "Its host:port, as `kvrelay status` shows it."


def drain(
    worker: Annotated[str, typer.Argument(help=_WORKER)],
    url: CoordinatorUrl = None,
    config: ConfigFile = None,
    undo: Annotated[bool, typer.Option("--undo", help="Put it back in the rotation.")] = False,
) -> None:
    """Take a worker out of the rotation, and wait until it is empty.

    Its streams move to other workers, and its other requests finish. It exits with 1 if some are
    left after `drain_timeout_ms`. The worker goes on running. It needs KVRELAY_CLUSTER_SECRET.
    """
    coordinator = find_coordinator(url, config)
    ranks = _find_workers(coordinator, [worker])
    if not all(rank.admin_url for rank in ranks):
        raise KVRelayError(f"{worker} has no side port, so it cannot be drained")
    timeout = load_config(config).section(ranks[0].role).drain_timeout_ms / 1000
    started = next_line = time.monotonic()
    for awaited in _awaited(coordinator, ranks, undo):
        if (now := time.monotonic()) > started + timeout:
            raise KVRelayError(f"drain_timeout_ms has passed, and {worker} still has {awaited}")
        if now >= next_line:
            print(f"{now - started:5.1f} s  {worker} has {awaited}", flush=True)
            next_line = now + _SECONDS_BETWEEN_LINES
        time.sleep(_POLL_SECONDS)
    outcome = "back in the rotation" if undo else "empty"
    print(f"{time.monotonic() - started:5.1f} s  {worker} is {outcome}")


def _awaited(coordinator: str, ranks: list[WorkerInfo], undo: bool) -> Iterator[str]:
    """The coordinator comes first, as it sends requests until it has heard of the drain."""

    def work_left() -> Counter[str]:
        left = Counter[str]()
        for rank in ranks:
            answer = _ask(coordinator, "DELETE" if undo else "POST", rank.admin_url or "", "/drain")
            left += Counter(requests=answer["requests"], transfers=answer["transfers"])
        return left

    work_left()
    names = [rank.url for rank in ranks]
    while any((rank.state == "draining") == undo for rank in _find_workers(coordinator, names)):
        yield "a state that the coordinator has not heard of"
    while not undo and (left := work_left()):
        yield "work left: " + ", ".join(f"{kind} {count}" for kind, count in left.items())


def reset_cache(
    workers: Annotated[
        list[str] | None, typer.Argument(help=f"{_WORKER} Default: all.", metavar="[WORKER]...")
    ] = None,
    url: CoordinatorUrl = None,
    config: ConfigFile = None,
) -> None:
    """Empty the workers' prefix caches.

    It tries each, and exits with 1 if any was not emptied. It needs KVRELAY_CLUSTER_SECRET.
    """
    coordinator, has_failed = find_coordinator(url, config), False
    chosen = _find_workers(coordinator, workers or [])
    engines = {each.url.partition("#")[0]: each.engine for each in chosen}
    for server, engine in engines.items():
        try:
            _ask(coordinator, "POST", server, ENGINES[engine].cache_reset_path)
            print(f"{server}: emptied")
        except KVRelayError as error:
            print(f"{server}: not emptied: {error}")
            has_failed = True
    raise typer.Exit(has_failed)


def _find_workers(coordinator: str, names: list[str]) -> list[WorkerInfo]:
    """All, if none is named. A server's name stands for each of its data-parallel ranks."""
    listed = read_cluster(coordinator)["workers"]
    known, found = msgspec.convert(listed, list[WorkerInfo]), []
    for name in names:
        address = name.rpartition("://")[2].rstrip("/")
        if not (ranks := [w for w in known if address in (w.url, w.url.partition("#")[0])]):
            urls = ", ".join(each.url for each in known) or "none"
            raise ConfigError(f"the coordinator has no worker {name!r}: it has {urls}")
        found += ranks
    return found or known


def _ask(coordinator: str, method: str, address: str, path: str) -> Json:
    url = server_url(address, secure=coordinator.startswith("https:"))
    call_as_member([url], tls_for(coordinator))
    try:
        response = call(method, url + path, cluster_secret(), _PATIENCE_SECONDS)
    except ConnectionError as error:
        raise KVRelayError(f"cannot reach {address}: {error}") from None
    if response.status == 401:
        raise KVRelayError(f"{address} asks for the secret: set KVRELAY_CLUSTER_SECRET")
    if response.status != 200:
        answer = response.data.decode(errors="replace").strip()
        raise KVRelayError(f"{address} answers {path} with {response.status}: {answer}")
    is_json = response.headers.get("Content-Type", "").startswith("application/json")
    return response.json() if is_json else {}
