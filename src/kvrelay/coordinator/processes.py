"""Starts the coordinator: one process, or `num_workers` of them that share its port."""

import asyncio
import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence

import uvloop
from msgspec.structs import replace

from kvrelay.coordinator.dialects import DIALECTS
from kvrelay.coordinator.service import Coordinator
from kvrelay.coordinator.tenants.registry import Tenants
from kvrelay.core.config import ROLES, ClusterConfig
from kvrelay.core.errors import ConfigError, KVRelayError
from kvrelay.core.urls import server_url
from kvrelay.discovery.etcd import check_credentials
from kvrelay.http.logs import configure_logging
from kvrelay.http.sockets import address, listen

log = logging.getLogger(__name__)

_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT
_YOUNG_OBJECTS = 20_000  # Python's 700 is fewer than the open requests hold, all of them alive


Reread = Callable[[], ClusterConfig]


def serve(config: ClusterConfig, reread: Reread | None = None) -> None:
    """Run a coordinator until SIGTERM or SIGINT has drained it. A second one cuts that short.

    On SIGHUP it takes the workers' `urls` and the tenants from what `reread` returns.
    """
    for number in _STOP_SIGNALS:  # until it serves, there is nothing to drain
        signal.signal(number, lambda *_: sys.exit(0))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])  # it waits until it can be obeyed
    configure_logging(config, f"coordinator:{config.port}")
    _check_discovery(config)
    check_tenants(config)
    tenants = Tenants(config)
    with listen(config, config.port) as listener:
        port = listener.getsockname()[1]
        log.info(
            "listening on %s", server_url(address(config.hostname, port), secure=bool(config.tls))
        )
        if config.num_workers == 1:
            coordinator = Coordinator(config, [], tenants)
            uvloop.run(_run(coordinator, [listener], lambda: _reload(coordinator, config, reread)))
            return
    # Binding it alone first showed that no other coordinator shares the port.
    _serve_many(config, port, tenants, reread)


def _check_discovery(config: ClusterConfig) -> None:
    if config.disagg_cluster:
        check_credentials(config.disagg_cluster)
    elif empty := [role for role in ROLES if not config.section(role).urls]:
        section = "context_servers" if empty[0] == "ctx" else "generation_servers"
        raise ConfigError(f"no {empty[0]} workers: set {section}.urls, or disagg_cluster")


def check_tenants(config: ClusterConfig) -> None:
    if config.tenants and not DIALECTS[engine := config.context_servers.engine].salt_field:
        raise ConfigError(f"`engine: {engine}` cannot keep tenants' caches apart: remove tenants")


def _reload(coordinator: Coordinator, running: ClusterConfig, reread: Reread | None) -> None:
    if not reread or (running.disagg_cluster and not running.tenants):
        log.warning("SIGHUP changes nothing, since the workers are not listed in a file")
        return
    try:
        _check_discovery(config := reread())
        if _kind(config) != _kind(running):
            raise ConfigError(
                "a change of engine, a change to or from etcd, and adding or removing the whole "
                "section `tenants` take a restart"
            )
        coordinator.reload(config)
    except ConfigError as error:
        what = "the workers and the tenants' keys" if running.tenants else "the workers"
        log.error("not reloaded, so %s stay as they were: %s", what, " ".join(str(error).split()))
        return
    lists = [*((role, config.section(role).urls) for role in ROLES), ("tenants", [*config.tenants])]
    log.info("reloaded: %s", "; ".join(f"{what} {', '.join(its)}" for what, its in lists if its))
    if _not_reloaded(config) != _not_reloaded(running):
        log.warning("only urls, admin_urls and tenants are reloaded: other changes take a restart")


def _kind(config: ClusterConfig) -> tuple[str, bool, bool]:
    return config.context_servers.engine, bool(config.disagg_cluster), bool(config.tenants)


def _not_reloaded(config: ClusterConfig) -> ClusterConfig:
    ctx, gen = (replace(config.section(role), urls=[], admin_urls=[]) for role in ROLES)
    return replace(config, context_servers=ctx, generation_servers=gen, tenants={})


def _serve_many(config: ClusterConfig, port: int, tenants: Tenants, reread: Reread | None) -> None:
    """The processes share only the tenants' counts. They end together, to be restarted as one."""
    private = [socket.create_server(("127.0.0.1", 0)) for _ in range(config.num_workers)]
    urls = [address(*listener.getsockname()) for listener in private]
    childrens_end, parents_end = socket.socketpair()

    def run(number: int, lifelines: Sequence[int]) -> None:
        configure_logging(config, f"coordinator:{port}/{number}")
        listeners = [listen(config, port, shared=True), private[number]]
        tenants.open.process = number
        coordinator = Coordinator(config, urls, tenants)

        def reload() -> None:
            for child in multiprocessing.active_children():
                assert child.pid
                os.kill(child.pid, signal.SIGHUP)
            _reload(coordinator, config, reread)

        uvloop.run(_run(coordinator, listeners, reload, lifelines, parents_end.close))

    def run_child(number: int) -> None:
        parents_end.close()
        run(number, [childrens_end.fileno()])

    fork = multiprocessing.get_context("fork")  # safe: there is no loop or thread yet
    children = [fork.Process(target=run_child, args=[n]) for n in range(1, config.num_workers)]
    for child in children:
        child.start()
    try:
        run(0, [child.sentinel for child in children])
    finally:
        parents_end.close()
        for child in children:
            child.join()
    if failed := [child.exitcode for child in children if child.exitcode]:
        raise KVRelayError(f"a coordinator process ended with exit code {failed[0]}")


async def _run(
    coordinator: Coordinator,
    listeners: list[socket.socket],
    reload: Callable[[], None],
    lifelines: Sequence[int] = (),
    tell_others: Callable[[], None] = lambda: None,
) -> None:
    """A lifeline becomes readable when the process at its other end stops."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def begin_to_stop() -> None:
        for lifeline in lifelines:
            loop.remove_reader(lifeline)
        tell_others()
        stop.set()

    def first_signal() -> None:
        begin_to_stop()
        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, coordinator.stop_waiting)

    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, first_signal)
    loop.add_signal_handler(signal.SIGHUP, reload)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    for lifeline in lifelines:
        loop.add_reader(lifeline, begin_to_stop)
    gc.freeze()  # the libraries' objects need not be walked again and again
    gc.set_threshold(_YOUNG_OBJECTS)
    await coordinator.run(listeners, stop)
