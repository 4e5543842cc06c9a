"""Why a leg failed, which vLLM's own reply does not say."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from http import HTTPStatus

from msgspec import Struct

from kvrelay.coordinator.dialects.vllm.confirmation import Unconfirmed
from kvrelay.coordinator.fleet.members import Member, decode_reply
from kvrelay.coordinator.proxy.dialect import Interrupted
from kvrelay.coordinator.proxy.reply import Aborted, ErrorReply, WorkerReply
from kvrelay.core.errors import (
    BadRequest,
    KVRelayError,
    Overloaded,
    TransferError,
    TransferTimeout,
    Unavailable,
)
from kvrelay.core.events import WorkerStatus
from kvrelay.http.client import Disconnected
from kvrelay.http.errors import ErrorDetail


class NoTicket(TransferError):
    """A prefill was answered like any other request, or was aborted."""


class _Invalid(ErrorReply, BadRequest):
    pass


class _Full(ErrorReply, Overloaded):
    pass


class _NotReady(ErrorReply, Unavailable):
    pass


class _Paused(Struct):
    is_paused: bool


def error_of(reply: WorkerReply, worker: str) -> KVRelayError:
    """Its message leaves out the server's, which may quote the prompt."""
    if reply.status == 401:  # about us, and not about the client
        return TransferError(f"{worker} refused the coordinator: is its key the secret?")
    usual = _Invalid if 400 <= reply.status < 500 else ErrorReply
    kind = {429: _Full, 503: _NotReady}.get(reply.status, usual)
    return kind(f"{worker} answered {reply.status}", reply)


async def diagnose(
    error: KVRelayError,
    worker: Member,
    before: Mapping[Member, WorkerStatus],
    transfer_ids: list[str],
) -> KVRelayError:
    async def interruption(workers: Iterable[Member]) -> Interrupted | None:
        """A pause aborts a leg, and vLLM 0.36 also refuses new ones. An update fails a load."""
        for each in workers:
            if _history(await _status_now(each)) != _history(before[each]):
                return Interrupted(f"{each.client.name} was paused, or given other weights")
        return None

    if isinstance(error, Aborted):
        if (await _status_now(worker)).pauses != before[worker].pauses:
            return Interrupted(f"{worker.client.name} was paused")
        is_answer = await (_is_serving if isinstance(error, Unconfirmed) else _takes_aborts)(worker)
        return error if is_answer else Disconnected(str(error))
    if error.status < 500 or not isinstance(error, ErrorReply | NoTicket | Disconnected):
        return error
    if not isinstance(error, Disconnected) and (interrupted := await interruption([worker])):
        return interrupted
    # To vLLM a failed load is an error like any other.
    for outcome in (await worker.loads.now(transfer_ids)).values():
        if failed := outcome.error:
            is_silent = failed.code == TransferTimeout.code  # such a sender would not say
            senders = () if is_silent else before.keys() - {worker}
            cause = ErrorDetail(failed.message, code=failed.code).as_error(500)
            return await interruption(senders) or cause
    return error


def _history(status: WorkerStatus) -> tuple[object, ...]:
    """What operators have done to a server."""
    return status.pauses, status.weights, status.adapters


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
