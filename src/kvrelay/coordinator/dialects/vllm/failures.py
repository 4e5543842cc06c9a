"""Why a leg failed, which vLLM's own reply does not say."""

from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus

from msgspec import Struct

from kvrelay.coordinator.dialects.openai.failures import find_cause
from kvrelay.coordinator.dialects.vllm.confirmation import Unconfirmed
from kvrelay.coordinator.fleet.members import Member, decode_reply
from kvrelay.coordinator.proxy.dialect import Interrupted
from kvrelay.coordinator.proxy.reply import Aborted, ErrorReply
from kvrelay.core.errors import (
    KVRelayError,
    TransferError,
)
from kvrelay.core.events import WorkerStatus
from kvrelay.http.client import Disconnected


class NoTicket(TransferError):
    """A prefill was answered like any other request, or was aborted."""


class _Paused(Struct):
    is_paused: bool


async def diagnose(
    error: KVRelayError,
    worker: Member,
    before: Mapping[Member, WorkerStatus],
    transfer_ids: list[str],
) -> KVRelayError:
    if isinstance(error, Aborted):  # an update alone aborts nothing, so only a pause excuses it
        if (await _status_now(worker)).pauses != before[worker].pauses:
            return Interrupted(f"{worker.client.name} was paused")
        is_answer = await (_is_serving if isinstance(error, Unconfirmed) else _takes_aborts)(worker)
        return error if is_answer else Disconnected(str(error))
    if error.status < 500 or not isinstance(error, ErrorReply | NoTicket | Disconnected):
        return error
    return await find_cause(error, worker, before, transfer_ids, _status_now)


async def _status_now(server: Member) -> WorkerStatus:
    """It asks, where the last heartbeat may be behind. For a server that is lost, that must do."""
    with suppress(KVRelayError):
        await server.refresh()
        if server.state != "paused" and await _is_paused(server):
            server.note_pause()
        else:
            await server.refresh()  # it may have paused and resumed meanwhile
    return server.status


async def _takes_aborts(server: Member) -> bool:
    """Whether an `abort` was somebody's wish. vLLM also ends its requests so when it stops."""
    try:
        status, _ = await server.client.fetch("GET", "/abort_requests", server.timeout)
    except KVRelayError:
        return False
    return status == HTTPStatus.METHOD_NOT_ALLOWED and await _is_serving(server)


async def _is_serving(server: Member) -> bool:
    try:
        await _is_paused(server)  # which an engine that is stopping refuses
    except KVRelayError:
        return False
    return server.state == "serving"


async def _is_paused(server: Member) -> bool:
    """Only a server that can be paused has the route."""
    status, body = await server.client.fetch("GET", "/is_paused", server.timeout)
    return status != 404 and decode_reply(server.client, body, _Paused).is_paused
