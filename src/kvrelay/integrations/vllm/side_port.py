"""The routes of a kvrelay worker that vLLM's own server lacks."""

import time
from typing import Literal

import msgspec
from aiohttp import web

from kvrelay.api import Server, json_response
from kvrelay.api.admin import route_worker_admin
from kvrelay.api.server import read_body
from kvrelay.api.vllm import EngineStatus
from kvrelay.core.errors import BadRequest, NotFound
from kvrelay.core.events import WorkerStatus
from kvrelay.core.layout import KVLayout
from kvrelay.core.ticket import PROTOCOL_VERSION
from kvrelay.integrations.vllm.handoff import Inbound, Outbound
from kvrelay.integrations.vllm.orders import SchedulerStats
from kvrelay.integrations.vllm.settings import Settings
from kvrelay.transfer import Receiver


class SidePort:
    def __init__(
        self,
        server: Server,
        settings: Settings,
        handoff: Outbound | Inbound,
        model: str,
        layout: KVLayout,
    ) -> None:
        self.scheduler = SchedulerStats()
        self.step_began: float | None = None  # of the one that is running
        self._settings, self._model, self._layout = settings, model, layout
        self._transceiver = handoff.transceiver
        self._outcomes = handoff.outcomes if isinstance(handoff, Inbound) else {}
        self._draining = False
        route_worker_admin(
            server,
            stats=self._stats,
            transfers=self._transceiver.transfers,
            release=self._transceiver.release,
            drain=self._drain,
        )
        server.route("GET", "/status", self._status)
        server.route("GET", "/transfers/{id}", self._get_outcome)
        server.route("POST", "/outcomes", self._get_outcomes)

    @property
    def _stuck(self) -> int:
        return self._transceiver.stuck if isinstance(self._transceiver, Receiver) else 0

    def _state(self) -> Literal["serving", "draining", "unhealthy"]:
        began, limit = self.step_began, self._settings.config.stall_timeout_ms / 1000
        stalled = began is not None and time.monotonic() - began > limit
        starved = self._stuck and 2 * self._stuck >= self.scheduler.blocks["total"]
        return "unhealthy" if stalled or starved else "draining" if self._draining else "serving"

    async def _status(self, http: web.Request) -> web.Response:
        status = WorkerStatus(
            role=self._settings.role,
            state=self._state(),
            load=self.scheduler.load,
            max_seq_len=self._settings.max_seq_len,
            max_batch_size=self._settings.max_batch_size,
            waiting=self.scheduler.waiting,
            protocol=PROTOCOL_VERSION,
            model=self._model,
            layout=self._layout,
        )
        return json_response(
            EngineStatus(
                self._transceiver.epoch,
                status,
                self._settings.publisher,
                shares_tickets=True,
                takes_adapters=self._settings.takes_adapters,
            )
        )

    def _stats(self) -> dict[str, object]:
        return {
            "role": self._settings.role,
            "epoch": self._transceiver.epoch,
            "state": self._state(),
            "blocks": self.scheduler.blocks,
            "stuck_blocks": self._stuck,
            "transfers": self._transceiver.stats,
            "links": self._transceiver.links(),
            "tokens": self.scheduler.tokens,
        }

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
        requests, transfers = self.scheduler.load.requests, self._transceiver.stats.in_flight
        return {"state": self._state(), "requests": requests, "transfers": transfers}
