"""Starts the coordinator: one process, or `num_workers` of them that share its port."""

import asyncio
import logging
import multiprocessing
import socket
from collections.abc import Sequence

import uvloop

from kvrelay.api import Tokenizer, address, configure_logging, listen, stop_signal
from kvrelay.coordinator.fleet import ROLES
from kvrelay.coordinator.relay import cache_aware_roles
from kvrelay.coordinator.service import Coordinator
from kvrelay.core.config import ClusterConfig
from kvrelay.core.errors import ConfigError, KVRelayError

log = logging.getLogger(__name__)


def serve(config: ClusterConfig) -> None:
    """Run a coordinator until SIGTERM or SIGINT."""
    configure_logging(config, f"coordinator:{config.port}")
    if not config.disagg_cluster and (empty := [r for r in ROLES if not config.section(r).urls]):
        section = "context_servers" if empty[0] == "ctx" else "generation_servers"
        raise ConfigError(f"no {empty[0]} workers: set {section}.urls, or disagg_cluster")
    with listen(config, config.port) as listener:
        tokenizer = Tokenizer.load(config) if cache_aware_roles(config) else None
        port = listener.getsockname()[1]
        log.info("listening on http://%s", address(config.hostname, port))
        if config.num_workers == 1:
            uvloop.run(_run(Coordinator(config, tokenizer, []), [listener]))
            return
    # Binding it alone first showed that no other coordinator shares the port.
    _serve_many(config, port, tokenizer)


def _serve_many(config: ClusterConfig, port: int, tokenizer: Tokenizer | None) -> None:
    """The processes share nothing, and end together: a supervisor restarts them as one."""
    private = [socket.create_server(("127.0.0.1", 0)) for _ in range(config.num_workers)]
    urls = [address(*listener.getsockname()) for listener in private]

    def run(number: int, lifelines: Sequence[int]) -> None:
        configure_logging(config, f"coordinator:{port}/{number}")
        listeners = [listen(config, port, shared=True), private[number]]
        uvloop.run(_run(Coordinator(config, tokenizer, urls), listeners, lifelines))

    def run_child(number: int) -> None:
        parent = multiprocessing.parent_process()
        run(number, [parent.sentinel] if parent else [])

    fork = multiprocessing.get_context("fork")  # safe: there is no loop or thread yet
    children = [fork.Process(target=run_child, args=[n]) for n in range(1, config.num_workers)]
    for child in children:
        child.start()
    try:
        run(0, [child.sentinel for child in children])
    finally:
        for child in children:
            child.terminate()
        for child in children:
            child.join()
    if failed := [child.exitcode for child in children if child.exitcode]:
        raise KVRelayError(f"a coordinator process ended with exit code {failed[0]}")


async def _run(
    coordinator: Coordinator, listeners: list[socket.socket], lifelines: Sequence[int] = ()
) -> None:
    """A lifeline becomes readable when the process at its other end has gone."""
    loop, stop = asyncio.get_running_loop(), stop_signal()

    def cut(lifeline: int) -> None:
        loop.remove_reader(lifeline)
        stop.set()

    for lifeline in lifelines:
        loop.add_reader(lifeline, cut, lifeline)
    await coordinator.run(listeners, stop)
