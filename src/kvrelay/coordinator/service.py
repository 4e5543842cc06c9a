"""One coordinator process, from its first connection to its last."""

import asyncio
import contextlib
import gc
import logging
import socket

from aiohttp import web

from kvrelay.api import Completions, Emit, Job, Server, Tokenizer, json_response
from kvrelay.api.requests import Request
from kvrelay.coordinator.client import Client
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
        self._draining = False
        self._server = server = Server(config)
        self._fleet = Fleet(config)
        self._relay = Relay(config, self._fleet, server.faults, Metrics(server.registry))
        self._completions = Completions(
            server,
            self._generate,
            self._tokenize if tokenizer else None,
            accept_legs=False,
            max_open=config.max_concurrent_requests,
        )
        server.registry.register(StateCollector(self._fleet, self._completions))
        server.route("GET", "/health", self._health, "open")
        headers = {"Authorization": f"Bearer {cluster_secret() or api_key() or ''}"}
        self._processes = [Client(url, "a coordinator process", headers, 2) for url in process_urls]
        Reports(config, server, self._relay, self._processes)

    async def run(self, listeners: list[socket.socket], stop: asyncio.Event) -> None:
        """Serve until `stop` is set, then finish the open requests."""
        async with asyncio.TaskGroup() as tasks:
            chores = [tasks.create_task(self._fleet.run()), tasks.create_task(self._sweep())]
            await self._server.start(*listeners)
            gc.freeze()  # the libraries' objects need not be walked again and again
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

    async def _drain(self) -> None:
        self._draining = True
        log.info("stopping, with %d requests to finish", self._completions.open)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._config.drain_timeout_ms / 1000):
                while self._completions.open:
                    await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def _generate(self, job: Job, emit: Emit) -> None:
        if self._draining:
            raise Unavailable("this coordinator is stopping")
        await self._relay.generate(job, emit)

    async def _tokenize(self, request: Request) -> list[int]:
        assert self._tokenizer
        rotation = self._fleet.rotation
        if rotation.problem:
            raise Unavailable(rotation.problem)
        return await self._tokenizer.encode(request, rotation.max_seq_len)

    async def _health(self, http: web.Request) -> web.Response:
        if (
            problem := "this coordinator is stopping"
            if self._draining
            else self._fleet.rotation.problem
        ):
            raise Unavailable(problem)
        return json_response({"status": "serving"})
