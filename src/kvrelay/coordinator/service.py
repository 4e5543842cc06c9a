"""One coordinator process, from its first connection to its last."""

import asyncio
import logging
import socket
from time import monotonic

from aiohttp import web

from kvrelay.api import Completions, Emit, Job, Server, Tokenizer, json_response
from kvrelay.api.requests import Request
from kvrelay.coordinator.client import Client
from kvrelay.coordinator.dashboard import route_dashboard
from kvrelay.coordinator.fleet import Fleet
from kvrelay.coordinator.metrics import Metrics, StateCollector
from kvrelay.coordinator.relay import Relay
from kvrelay.coordinator.reports import Reports
from kvrelay.core.config import ClusterConfig, api_key, cluster_secret
from kvrelay.core.errors import Unavailable

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 0.25
_DRAIN_POLL_SECONDS = 0.02


class Coordinator:
    def __init__(
        self, config: ClusterConfig, tokenizer: Tokenizer | None, process_urls: list[str]
    ) -> None:
        """Without a tokenizer, text is left for ctx to tokenize."""
        self._config = config
        self._tokenizer = tokenizer
        self._drain_deadline: float | None = None
        self._server = server = Server(config)
        self._fleet = Fleet(config)
        self._relay = Relay(config, self._fleet, server.faults, Metrics(server.registry))
        self._completions = Completions(
            server,
            self._generate,
            self._tokenize,
            accept_legs=False,
            max_open=config.max_concurrent_requests,
        )
        server.registry.register(StateCollector(self._fleet, self._completions))
        server.route("GET", "/health", self._health, "open")
        headers = {"Authorization": f"Bearer {cluster_secret() or api_key() or ''}"}
        self._processes = [Client(url, "a coordinator process", headers, 2) for url in process_urls]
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
                if self._relay.releases:
                    await asyncio.wait(self._relay.releases, timeout=1)
                for chore in chores:
                    chore.cancel()

    async def _sweep(self) -> None:
        tick = min(_SWEEP_SECONDS, self._config.worker_timeout_ms / 1000 / 8)
        while True:
            await asyncio.sleep(tick)
            self._fleet.sweep(tick)
            for client in self._processes:
                client.sweep(tick)

    def stop_waiting(self) -> None:
        """Cut the drain short."""
        self._drain_deadline = 0.0

    async def _drain(self) -> None:
        self._drain_deadline = monotonic() + self._config.drain_timeout_ms / 1000
        log.info("stopping, with %d requests to finish", self._completions.open)
        while self._completions.open and monotonic() < self._drain_deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    def _refuse_if_draining(self) -> None:
        if self._drain_deadline is not None:
            raise Unavailable("this coordinator is stopping")

    async def _generate(self, job: Job, emit: Emit) -> None:
        self._refuse_if_draining()
        await self._relay.generate(job, emit)

    async def _tokenize(self, request: Request) -> list[int]:
        rotation = self._fleet.rotation
        if not self._tokenizer or rotation.problem:  # left to ctx, or to fail for want of one
            return []
        return await self._tokenizer.encode(request, rotation.max_seq_len)

    async def _health(self, http: web.Request) -> web.Response:
        self._refuse_if_draining()
        if problem := self._fleet.rotation.problem:
            raise Unavailable(problem)
        return json_response({"status": "serving"})
