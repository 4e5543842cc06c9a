"""The operator's routes, which a built-in worker and a vLLM server's side port both have."""

from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web

from kvrelay.core.errors import BadRequest
from kvrelay.core.handoff import Loan, LoanReply, LoanRequest
from kvrelay.core.stats import LiveTransfer, LiveTransfers, WorkerStats
from kvrelay.http.logs import current_request_id
from kvrelay.http.server import Server, json_response, read_body
from kvrelay.node.metrics import StatsCollector


def route_worker_admin(
    server: Server,
    *,
    stats: Callable[[], WorkerStats],
    transfers: Callable[[], list[LiveTransfer]],
    release: Callable[[str], object],
    drain: Callable[[bool], object],
) -> None:
    """`drain` is told whether to leave the rotation or come back, and returns what is left."""

    async def get_stats(http: web.Request) -> web.Response:
        return json_response(stats())

    async def get_transfers(http: web.Request) -> web.Response:
        return json_response(LiveTransfers(transfers()))

    async def delete_transfer(http: web.Request) -> web.Response:
        release(transfer_id := http.match_info["id"])
        return json_response({"released": transfer_id})

    async def set_draining(http: web.Request) -> web.Response:
        return json_response(drain(http.method == "POST"))

    server.registry.register(StatsCollector(stats, transfers))
    server.route_admin()
    server.route("GET", "/stats", get_stats)
    server.route("GET", "/transfers", get_transfers)
    server.route("DELETE", "/transfers/{id}", delete_transfer)
    server.route("POST", "/drain", set_draining)
    server.route("DELETE", "/drain", set_draining)


def route_loans(server: Server, lend: Callable[[LoanRequest, str], Awaitable[Loan | None]]) -> None:
    """`lend` is also given the request's id."""

    async def post_loan(http: web.Request) -> web.Response:
        body = await read_body(http, server.config.max_body_bytes)
        try:
            request = msgspec.json.decode(body, type=LoanRequest)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise BadRequest(f"invalid request for a loan: {error}") from None
        return json_response(LoanReply(await lend(request, current_request_id.get())))

    server.route("POST", "/loans", post_loan)
