"""Tells what an operator did to a vLLM server from what went wrong with it."""

from contextlib import suppress
from http import HTTPStatus

from msgspec import Struct

from kvrelay.coordinator.fleet.members import History, Member, decode_reply
from kvrelay.core.errors import KVRelayError


class _Paused(Struct):
    is_paused: bool


async def history_now(server: Member) -> History:
    """It asks, where the last heartbeat may be behind. For a server that is lost, that must do."""
    with suppress(KVRelayError):
        await server.refresh()
        if server.state != "paused" and await _is_paused(server):
            server.note_pause()
        else:
            await server.refresh()  # it may have paused and resumed meanwhile
    return server.history


async def takes_aborts(server: Member) -> bool:
    """Whether an `abort` was somebody's wish. vLLM also ends its requests so when it stops."""
    try:
        await _is_paused(server)  # which an engine that is stopping refuses
        status, _ = await server.client.fetch("GET", "/abort_requests", server.timeout)
    except KVRelayError:
        return False
    return server.state == "serving" and status == HTTPStatus.METHOD_NOT_ALLOWED


async def _is_paused(server: Member) -> bool:
    """Only a server that can be paused has the route."""
    status, body = await server.client.fetch("GET", "/is_paused", server.timeout)
    return status != 404 and decode_reply(server.client, body, _Paused).is_paused
