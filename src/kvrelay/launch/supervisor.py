"""Stands beside another project's server, and does for it what a built-in worker does for itself.

It keeps the server in etcd, and drains it on SIGTERM, at which the server would abort its requests.
"""

import asyncio
import contextlib
import fcntl
import logging
import os
import signal
import sys
from time import monotonic

import aiohttp

from kvrelay.core.config import ClusterConfig, Role
from kvrelay.core.errors import ConfigError
from kvrelay.core.events import HEARTBEAT_SECONDS
from kvrelay.core.tasks import cancel, first_of
from kvrelay.core.tls import dialling
from kvrelay.core.urls import reachable, server_url
from kvrelay.discovery.etcd import stay_registered
from kvrelay.http.logs import configure_logging
from kvrelay.http.server import authorization, stop_signal
from kvrelay.http.sockets import address, advertised_host
from kvrelay.launch.host import reserve_ports

log = logging.getLogger(__name__)

_FAILURES = aiohttp.ClientError, TimeoutError
_POLL_SECONDS = 0.1
# A draining server turns no request away, so every coordinator must have had time to notice.
_QUIET_SECONDS = 4 * HEARTBEAT_SECONDS
_EXIT_SECONDS = 10  # it may never exit while a client waits for an engine that it has stopped


def fork_supervisor(config: ClusterConfig, role: Role, port: int, admin_port: int | None) -> None:
    """Return in a child, which is to become the server. The parent exits when that does.

    The role's section is left listing this server and its side port alone.
    """
    section = config.section(role)
    with contextlib.ExitStack() as held:  # the supervisor holds its ports for as long as it runs
        if section.loads_connector:
            admin_port = admin_port or section.side_port_of(port)
            if not (admin_port or config.disagg_cluster):
                raise ConfigError(
                    f"give --admin-port: admin_urls names no one side port for {port}"
                )
            admin_port = admin_port or reserve_ports(section.data_parallel_size, held)
            section.urls = [f"{section.hostname}:{port}"]
            section.admin_urls = [f"{section.hostname}:{admin_port}"]
        lifeline, writer = os.pipe()
        if not (pid := os.fork()):
            os.setsid()
            _end_with(lifeline)
            os.close(writer)
            return
        os.close(lifeline)
        configure_logging(section, f"{role}:{port}")
        sys.exit(asyncio.run(_Supervisor(config, role, port, admin_port).run(pid)))


def _end_with(lifeline: int) -> None:
    """Have the kernel kill this whole process group once the pipe's other end closes.

    A parent's death signal would reach only the server's first process, and not its engine.
    """
    os.set_inheritable(lifeline, True)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


class _Supervisor:
    def __init__(
        self, config: ClusterConfig, role: Role, port: int, admin_port: int | None
    ) -> None:
        self._membership = config.disagg_cluster
        self._section = config.section(role)
        self._role: Role = role
        self._port = port
        self._admin_port = admin_port

    async def run(self, pid: int) -> int:
        stop = stop_signal()
        exited = asyncio.create_task(asyncio.to_thread(os.waitpid, pid, 0))
        timeout = aiohttp.ClientTimeout(5)
        async with aiohttp.ClientSession(headers=authorization(), timeout=timeout) as self._session:
            registration = asyncio.create_task(self._register())
            await first_of(stop.wait(), asyncio.shield(exited))
            was_stopped = stop.is_set()
            stop.clear()  # a second signal cuts the drain short
            if not exited.done():
                await first_of(self._drain(), stop.wait(), asyncio.shield(exited))
            await cancel(registration)
        with contextlib.suppress(ProcessLookupError):
            if not exited.done():
                os.kill(pid, signal.SIGTERM)
                await asyncio.wait([exited], timeout=self._exit_seconds)
            os.killpg(pid, signal.SIGKILL)  # also what a server that crashed has left
        code = os.waitstatus_to_exitcode((await exited)[1])
        if was_stopped and code in (-signal.SIGTERM, -signal.SIGKILL):
            return 0
        return code if code >= 0 else 128 - code  # as a shell reports a signal

    @property
    def _exit_seconds(self) -> float:
        """A server that could not be drained may drain itself, under --shutdown-timeout."""
        return _EXIT_SECONDS + (0 if self._admin_port else self._section.drain_timeout_ms / 1000)

    async def _register(self) -> None:
        if not self._membership:
            return
        while not await self._is_healthy():
            await asyncio.sleep(HEARTBEAT_SECONDS)
        host = advertised_host(self._section)
        admin_url = address(host, self._admin_port) if self._admin_port else None
        await stay_registered(self._membership, self._role, address(host, self._port), admin_url)

    async def _is_healthy(self) -> bool:
        with contextlib.suppress(*_FAILURES):
            async with self._call("GET", self._port, "/health") as response:
                return response.ok
        return False

    def _call(
        self, method: str, port: int, path: str
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        tls = self._section.tls
        url = server_url(f"{reachable(self._section.hostname)}:{port}", secure=bool(tls))
        return self._session.request(method, url + path, ssl=dialling(tls) or True)

    async def _drain(self) -> None:
        """A server with another connector has no side port, and so cannot be drained."""
        if not self._admin_port:
            return
        log.info("draining")
        ports = range(self._admin_port, self._admin_port + self._section.data_parallel_size)
        await asyncio.gather(*map(self._drain_rank, ports))

    async def _drain_rank(self, admin_port: int) -> None:
        busy_at = monotonic()
        deadline = busy_at + self._section.drain_timeout_ms / 1000
        while monotonic() < busy_at + _QUIET_SECONDS:
            if monotonic() > deadline:
                log.warning("drain_timeout_ms has passed: ending the requests that are left")
                return
            try:
                async with self._call("POST", admin_port, "/drain") as response:
                    response.raise_for_status()
                    left = await response.json()
            except aiohttp.ClientConnectorError:  # it is still loading, and has served nothing
                return
            except _FAILURES:
                left = None
            if not left or left["requests"] or left["transfers"]:
                busy_at = monotonic()
            await asyncio.sleep(_POLL_SECONDS)
