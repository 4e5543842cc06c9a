"""One coordinator process, from its first connection to its last."""

import asyncio
import logging
import socket
from time import monotonic

from aiohttp import web

from kvrelay.coordinator.dialects import DIALECTS
from kvrelay.coordinator.fleet.fleet import Fleet
from kvrelay.coordinator.observe.dashboard import route_dashboard
from kvrelay.coordinator.observe.metrics import Metrics, StateCollector
from kvrelay.coordinator.observe.tenants import TenantMetrics
from kvrelay.coordinator.observe.tracing import make_tracer
from kvrelay.coordinator.relay.relay import Relay
from kvrelay.coordinator.reports import Reports
from kvrelay.coordinator.routes import ClientRoutes
from kvrelay.coordinator.tenants.registry import Tenants
from kvrelay.core.config import ClusterConfig, api_key, cluster_secret
from kvrelay.core.errors import Unavailable
from kvrelay.http.admission import Admission
from kvrelay.http.client import Client
from kvrelay.http.server import HttpServer, json_response
from kvrelay.http.sockets import max_open_requests

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 0.25
_DRAIN_POLL_SECONDS = 0.02


class Coordinator:
    def __init__(
        self, config: ClusterConfig, process_urls: list[str], tenants: Tenants | None = None
    ) -> None:
        """Processes that share a port are given the same `tenants`."""
        self._config = config
        self._tenants = tenants = tenants or Tenants(config)
        self._drain_deadline = 0.0
        self._server = server = HttpServer(config)
        dialect = DIALECTS[config.context_servers.engine](config)
        if config.tenants:
            server.tenant_of = tenants.owner_of
        self._fleet = Fleet(config, dialect.pull_delay)
        self._tracer = tracer = make_tracer(config)
        metrics = Metrics(server.registry, TenantMetrics(tenants, self._fleet))
        self._relay = Relay(dialect, self._fleet, server.faults, metrics, tracer)
        server.wrap_api = tracer.wrap
        server.on_api_error = self._relay.note_turned_away
        self._requests = Admission(*max_open_requests(config), config.max_body_bytes)
        self._requests.may_displace = lambda: any(self._fleet.queues.values())
        ClientRoutes(server, dialect, self._relay, self._requests, tenants)
        server.registry.register(StateCollector(self._fleet, self._requests))
        server.route("GET", "/health", self._health, "open")
        headers = {"Authorization": f"Bearer {cluster_secret() or api_key() or ''}"}
        self._processes = [
            Client(url, "a coordinator process", headers, 2, tls=config.tls) for url in process_urls
        ]
        Reports(config, server, self._relay, self._processes)
        route_dashboard(server)

    async def run(self, listeners: list[socket.socket], stop: asyncio.Event) -> None:
        """Serve until `stop` is set, then finish the open requests."""
        async with asyncio.TaskGroup() as tasks:
            chores = [tasks.create_task(self._fleet.run()), tasks.create_task(self._sweep())]
            await self._server.start(*listeners)
            try:
                await stop.wait()
                await self._drain()
            finally:
                await self._server.stop()
                if releases := [task for m in self._fleet.members.values() for task in m.releases]:
                    await asyncio.wait(releases, timeout=1)
                for chore in chores:
                    chore.cancel()
        await asyncio.to_thread(self._tracer.close)

    async def _sweep(self) -> None:
        tick = min(_SWEEP_SECONDS, self._config.worker_timeout_ms / 1000 / 8)
        while True:
            await asyncio.sleep(tick)
            self._fleet.sweep(tick)
            for client in self._processes:
                client.sweep(tick)

    def reload(self, config: ClusterConfig) -> None:
        """Take the workers' addresses and the tenants from `config`, or raise and take neither."""
        if config.tenants:
            self._tenants.load(config)
        if not config.disagg_cluster:
            self._fleet.discovery.reload(config)

    def stop_waiting(self) -> None:
        """Cut the drain short."""
        self._drain_deadline = 0.0

    async def _drain(self) -> None:
        self._relay.stopping = True
        self._drain_deadline = monotonic() + self._config.drain_timeout_ms / 1000
        log.info("stopping, with %d requests to finish", self._requests.open)
        while self._requests.open and monotonic() < self._drain_deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def _health(self, http: web.Request) -> web.Response:
        if problem := self._relay.problem:
            raise Unavailable(problem)
        return json_response({"status": "serving"})
