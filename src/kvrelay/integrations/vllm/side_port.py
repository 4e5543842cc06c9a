"""The routes of a kvrelay worker that vLLM's own server lacks."""

import asyncio
import time
from collections.abc import Sequence

import msgspec
from aiohttp import web

from kvrelay.core.errors import BadRequest, NotFound, Unavailable
from kvrelay.core.events import WorkerState, WorkerStatus
from kvrelay.core.stats import WorkerStats
from kvrelay.core.ticket import PROTOCOL_VERSION
from kvrelay.core.vllm import EngineStatus
from kvrelay.http.server import Server, json_response, read_body
from kvrelay.integrations.vllm.handoff import Inbound, Outbound
from kvrelay.integrations.vllm.layout import Cache
from kvrelay.integrations.vllm.orders import SchedulerStats
from kvrelay.integrations.vllm.settings import Settings
from kvrelay.integrations.vllm.weights import Identity
from kvrelay.node.admin import route_worker_admin
from kvrelay.transfer import Sender
from kvrelay.transfer.protocol.base import Stats


class SidePort:
    def __init__(
        self,
        server: Server,
        settings: Settings,
        sides: Sequence[Outbound | Inbound],
        identity: Identity,
        cache: Cache,
    ) -> None:
        total = cache.num_blocks - 1  # less the null block
        unused = {"total": total, "free": total, "cached": 0, "active": 0, "held": 0}
        self.scheduler = SchedulerStats(unused, {"prefilled": 0, "generated": 0})
        self.step_began: float | None = None  # of the one that is running
        self._settings, self._identity, self._layout = settings, identity, cache.pool.layout
        self._pauses = 0
        self._transceivers = [side.transceiver for side in sides]
        self._epoch = self._transceivers[0].epoch
        self._outbound = next((side for side in sides if isinstance(side, Outbound)), None)
        self._inbound = next((side for side in sides if isinstance(side, Inbound)), None)
        self._outcomes = self._inbound.outcomes if self._inbound else {}
        self._draining = False
        route_worker_admin(
            server,
            stats=self._stats,
            transfers=lambda: [t for each in self._transceivers for t in each.transfers()],
            release=self._release,
            drain=self._drain,
        )
        server.route("GET", "/health", self._health, "open")
        server.route("GET", "/status", self._status)
        server.route("GET", "/transfers/{id}", self._get_outcome)
        server.route("POST", "/outcomes", self._get_outcomes)
        server.route("GET", "/tickets/{id}", self._get_ticket)

    def begin_step(self, stats: SchedulerStats) -> None:
        self._pauses += stats.is_paused and not self.scheduler.is_paused
        self.scheduler, self.step_began = stats, time.monotonic()

    @property
    def _stuck(self) -> int:
        return self._inbound.transceiver.stuck if self._inbound else 0

    def _transfer_stats(self) -> Stats:
        counts = (msgspec.structs.astuple(each.stats) for each in self._transceivers)
        return Stats(*map(sum, zip(*counts, strict=True)))

    def _release(self, transfer_id: str) -> None:
        for each in self._transceivers:
            each.release(transfer_id)

    def _ailment(self) -> str | None:
        began, limit = self.step_began, self._settings.config.stall_timeout_ms
        if began is not None and 1000 * (time.monotonic() - began) > limit:
            return f"a step has run for over stall_timeout_ms ({limit})"
        if self._stuck and 2 * self._stuck >= self.scheduler.blocks["total"]:
            return f"{self._stuck} blocks are stuck under transfers that will not end"
        return None

    def _state(self) -> WorkerState:
        if self._ailment():
            return "unhealthy"
        return "draining" if self._draining else "paused" if self.scheduler.is_paused else "serving"

    async def _health(self, http: web.Request) -> web.Response:
        """vLLM's own stays 200 for as long as its processes live."""
        if ailment := self._ailment():
            raise Unavailable(ailment)
        return json_response({"status": self._state()})

    async def _status(self, http: web.Request) -> web.Response:
        status = WorkerStatus(
            role=self._settings.roles[0],
            state=self._state(),
            load=self.scheduler.load,
            max_seq_len=self._settings.max_seq_len,
            max_batch_size=self._settings.max_batch_size,
            waiting=self.scheduler.waiting,
            lends_prefixes=self._settings.lends,
            borrows_prefixes=self._settings.borrows,
            protocol=PROTOCOL_VERSION,
            model=self._identity.model,
            settings=self._identity.settings,
            weights=self._identity.weights.version,
            adapters=self._identity.weights.adapters,
            layout=self._layout,
        )
        return json_response(
            EngineStatus(
                self._epoch,
                status,
                self._settings.publisher,
                shares_tickets=True,
                takes_adapters=self._settings.takes_adapters,
                has_both_roles=len(self._settings.roles) > 1,
                max_legs=self._settings.max_legs,
                pauses=self._pauses,
            )
        )

    def _stats(self) -> WorkerStats:
        return WorkerStats(
            role="+".join(self._settings.roles),
            epoch=self._epoch,
            state=self._state(),
            blocks=self.scheduler.blocks,
            stuck_blocks=self._stuck,
            transfers=msgspec.structs.asdict(self._transfer_stats()),
            failed_transfers=[one for each in self._transceivers for one in each.failures()],
            links=[
                {**link, "sends": isinstance(each, Sender)}
                for each in self._transceivers
                for link in each.links()
            ],
            tokens=self.scheduler.tokens,
        )

    async def _get_ticket(self, http: web.Request) -> web.Response:
        """It waits for the prefill to begin, for as long as a request may queue."""
        if not self._outbound:
            raise NotFound("this server lends no blocks")
        patience = self._settings.config.cache_transceiver_config.queue_timeout_ms / 1000
        try:
            async with asyncio.timeout(patience):
                return json_response(await self._outbound.params_of(http.match_info["id"]))
        except TimeoutError:
            raise NotFound("no prefill with this transfer id has begun here") from None

    async def _get_outcome(self, http: web.Request) -> web.Response:
        if outcome := self._outcomes.get(http.match_info["id"]):
            return json_response(outcome)
        raise NotFound("no load with this transfer id has ended here lately")

    async def _get_outcomes(self, http: web.Request) -> web.Response:
        body = await read_body(http, self._settings.config.max_body_bytes)
        try:
            ids = msgspec.json.decode(body, type=list[str])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise BadRequest(f"the body must be a list of transfer ids: {error}") from None
        return json_response({id: self._outcomes[id] for id in ids if id in self._outcomes})

    def _drain(self, draining: bool) -> dict[str, object]:
        self._draining = draining
        requests, transfers = self.scheduler.load.requests, self._transfer_stats().in_flight
        return {"state": self._state(), "requests": requests, "transfers": transfers}
