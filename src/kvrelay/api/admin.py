"""The operator's routes, which a built-in worker and a vLLM server's side port both have."""

from collections.abc import Callable
from typing import Any

from aiohttp import web

from kvrelay.api.server import Server, json_response
from kvrelay.api.stats_metrics import StatsCollector


def route_worker_admin(
    server: Server,
    *,
    stats: Callable[[], object],
    transfers: Callable[[], list[Any]],
    release: Callable[[str], object],
    drain: Callable[[bool], object],
) -> None:
    """`drain` is told whether to leave the rotation or come back, and returns what is left."""

    async def get_stats(http: web.Request) -> web.Response:
        return json_response(stats())

    async def get_transfers(http: web.Request) -> web.Response:
        return json_response({"transfers": transfers()})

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
