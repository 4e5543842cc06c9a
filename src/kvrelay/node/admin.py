"""The routes by which coordinators and operators follow and steer a worker of any engine."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web

from kvrelay.core.config import cluster_secret
from kvrelay.core.errors import NotFound, TransferError, Unauthorized, Unavailable
from kvrelay.core.handoff import Borrowing, Loan, LoanReply, LoanRequest, Timings
from kvrelay.core.recent import Recent
from kvrelay.core.stats import LiveTransfers
from kvrelay.core.ticket import sign, signatures_match
from kvrelay.http.logs import current_request_id
from kvrelay.http.server import HttpServer, json_response
from kvrelay.node.metrics import StatsCollector
from kvrelay.node.node import Node

Lend = Callable[[LoanRequest, str], Awaitable[Loan | None]]  # also given the request's id
Borrow = Callable[[Borrowing, str], Awaitable[Timings]]


def proof_for(transfer_id: str) -> str:
    """It stands in for the secret, which must not go to an address that a request has named."""
    return sign(cluster_secret(), "ticket wanted", transfer_id) or "none"


class AdminRoutes:
    def __init__(self, server: HttpServer, node: Node) -> None:
        self._server, self._node = server, node
        self._outcomes = node.inbound.outcomes if node.inbound else {}
        self._announced = Recent[str, object]()  # by transfer id
        self._announcing = asyncio.Event()
        server.registry.register(StatsCollector(node.stats, node.transceivers.transfers))
        server.route_admin()
        server.route("GET", "/health", self._health, "open")
        server.route("GET", "/events", node.events.serve)
        server.route("GET", "/status", self._status)
        server.route("GET", "/stats", self._stats)
        server.route("POST", "/drain", self._drain)
        server.route("DELETE", "/drain", self._drain)
        server.route("GET", "/transfers", self._transfers)
        server.route("GET", "/transfers/{id}", self._outcome)
        server.route("DELETE", "/transfers/{id}", self._release)
        server.route("POST", "/outcomes", self._many_outcomes)
        server.route("GET", "/tickets/{id}", self._announcement)
        server.route("GET", "/tickets/{id}/{proof}", self._proven_announcement, "open")
        server.route("GET", "/loans/{id}", self._announcement)

    def announce(self, transfer_id: str, answer: object) -> None:
        """Give out a ticket or a loan before the request that asked for it has its reply."""
        self._announced[transfer_id] = answer
        self._announcing.set()
        self._announcing.clear()

    def take_loan_requests(self, lend: Lend) -> None:
        """For an engine that can be asked directly. It lends also while it drains."""

        async def post_loan(http: web.Request) -> web.Response:
            request = await self._server.read_json(http, LoanRequest, "request for a loan")
            return json_response(LoanReply(await lend(request, current_request_id.get())))

        self._server.route("POST", "/loans", post_loan)

    def take_borrowings(self, borrow: Borrow) -> None:
        """Likewise."""

        async def post_borrowing(http: web.Request) -> web.Response:
            asked = await self._server.read_json(http, Borrowing, "loan with its tokens")
            timings = await borrow(asked, current_request_id.get())
            if timings.pull_error:
                raise TransferError(timings.pull_error)
            return json_response(timings)

        self._server.route("POST", "/borrowings", post_borrowing)

    async def _health(self, http: web.Request) -> web.Response:
        node = self._node
        if reason := node.ailment() or (node.is_draining and "the worker is draining"):
            raise Unavailable(reason)
        return json_response({"status": "ok"})

    async def _status(self, http: web.Request) -> web.Response:
        return json_response(self._node.events.heartbeat())

    async def _stats(self, http: web.Request) -> web.Response:
        return json_response(self._node.stats())

    async def _drain(self, http: web.Request) -> web.Response:
        self._node.set_draining(http.method == "POST")
        return json_response({"state": self._node.state, **self._node.work_left()})

    async def _transfers(self, http: web.Request) -> web.Response:
        return json_response(LiveTransfers(self._node.transceivers.transfers()))

    async def _release(self, http: web.Request) -> web.Response:
        self._node.release(transfer_id := http.match_info["id"])
        return json_response({"released": transfer_id})

    async def _outcome(self, http: web.Request) -> web.Response:
        if outcome := self._outcomes.get(http.match_info["id"]):
            return json_response(outcome)
        raise NotFound("no load with this transfer id has ended here lately")

    async def _many_outcomes(self, http: web.Request) -> web.Response:
        ids = await self._server.read_json(http, list[str], "list of transfer ids")
        return json_response({id: self._outcomes[id] for id in ids if id in self._outcomes})

    async def _proven_announcement(self, http: web.Request) -> web.Response:
        """For a decoder that a router has only told where to ask."""
        if not signatures_match(http.match_info["proof"], proof_for(http.match_info["id"])):
            raise Unauthorized("the decoder has another KVRELAY_CLUSTER_SECRET")
        return await self._announcement(http)

    async def _announcement(self, http: web.Request) -> web.Response:
        """It may overtake its request, and so waits for as long as that may queue."""
        transfer_id, node = http.match_info["id"], self._node
        if not node.outbound:
            raise NotFound("this server lends no blocks")
        patience_ms = node.abilities.config.cache_transceiver_config.queue_timeout_ms
        try:
            async with asyncio.timeout(patience_ms / 1000):
                while transfer_id not in self._announced:
                    await self._announcing.wait()
        except TimeoutError:
            raise NotFound("no request with this transfer id has begun here") from None
        return json_response(self._announced[transfer_id])
