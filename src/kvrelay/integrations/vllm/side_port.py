"""The routes of a kvrelay worker that vLLM's own server lacks."""

import time
from typing import Literal

from aiohttp import web

from kvrelay.api import Server, json_response
from kvrelay.api.vllm import EngineStatus
from kvrelay.core.errors import NotFound
from kvrelay.core.events import WorkerStatus
from kvrelay.core.layout import KVLayout
from kvrelay.core.ticket import PROTOCOL_VERSION
from kvrelay.integrations.vllm.handoff import Inbound, Outbound
from kvrelay.integrations.vllm.orders import Census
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
        self.census = Census()
        self.step_began: float | None = None  # of the one that is running
        self._settings, self._handoff, self._model, self._layout = settings, handoff, model, layout
        self._transceiver = handoff.transceiver
        self._draining = False
        for method in "GET", "POST", "DELETE":
            server.route(method, "/faults", server.fault_rules)
        server.route("GET", "/status", self._status)
        server.route("GET", "/stats", self._stats)
        server.route("GET", "/transfers", self._transfers)
        server.route("GET", "/transfers/{id}", self._outcome)
        server.route("DELETE", "/transfers/{id}", self._release)
        server.route("POST", "/drain", self._drain)
        server.route("DELETE", "/drain", self._drain)

    @property
    def _stuck(self) -> int:
        return self._transceiver.stuck if isinstance(self._transceiver, Receiver) else 0

    def _state(self) -> Literal["serving", "draining", "unhealthy"]:
        began, limit = self.step_began, self._settings.config.stall_timeout_ms / 1000
        stalled = began is not None and time.monotonic() - began > limit
        starved = self._stuck and 2 * self._stuck >= self.census.blocks["total"]
        return "unhealthy" if stalled or starved else "draining" if self._draining else "serving"

    async def _status(self, http: web.Request) -> web.Response:
        status = WorkerStatus(
            role=self._settings.role,
            state=self._state(),
            load=self.census.load,
            max_seq_len=self._settings.max_seq_len,
            protocol=PROTOCOL_VERSION,
            model=self._model,
            layout=self._layout,
        )
        return json_response(
            EngineStatus(self._transceiver.epoch, status, self._settings.publisher)
        )

    async def _stats(self, http: web.Request) -> web.Response:
        return json_response(
            {
                "role": self._settings.role,
                "epoch": self._transceiver.epoch,
                "state": self._state(),
                "blocks": self.census.blocks,
                "stuck_blocks": self._stuck,
                "transfers": self._transceiver.stats,
                "links": self._transceiver.links(),
                "tokens": self.census.tokens,
            }
        )

    async def _transfers(self, http: web.Request) -> web.Response:
        return json_response({"transfers": self._transceiver.transfers()})

    async def _outcome(self, http: web.Request) -> web.Response:
        outcomes = self._handoff.outcomes if isinstance(self._handoff, Inbound) else {}
        if outcome := outcomes.get(http.match_info["id"]):
            return json_response(outcome)
        raise NotFound("no load with this transfer id has ended here lately")

    async def _release(self, http: web.Request) -> web.Response:
        self._transceiver.release(transfer_id := http.match_info["id"])
        return json_response({"released": transfer_id})

    async def _drain(self, http: web.Request) -> web.Response:
        self._draining = http.method == "POST"
        requests, transfers = self.census.load.requests, self._transceiver.stats.in_flight
        return json_response({"state": self._state(), "requests": requests, "transfers": transfers})
