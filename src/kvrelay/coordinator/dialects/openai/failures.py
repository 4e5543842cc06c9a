"""Why a leg failed on another project's server, whose own reply does not say."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress

from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.proxy.dialect import Interrupted
from kvrelay.coordinator.proxy.reply import ErrorReply, WorkerReply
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


class _Invalid(ErrorReply, BadRequest):
    pass


class _Full(ErrorReply, Overloaded):
    pass


class _NotReady(ErrorReply, Unavailable):
    pass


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
    """For an engine whose nodes know of every pause."""

    async def status_now(server: Member) -> WorkerStatus:
        with suppress(KVRelayError):
            await server.refresh()
        return server.status

    if not isinstance(error, ErrorReply):
        return error
    # SGLang 0.5 answers 400 to a request that a pause aborts. No failed load excuses another 400.
    loads = transfer_ids if error.status >= 500 else []
    return await find_cause(error, worker, before, loads, status_now)


async def find_cause(
    error: KVRelayError,
    worker: Member,
    before: Mapping[Member, WorkerStatus],
    transfer_ids: list[str],
    status_now: Callable[[Member], Awaitable[WorkerStatus]],
) -> KVRelayError:
    """For `Dialect.diagnose`, of an error that is the server's own."""

    async def interruption(workers: Iterable[Member]) -> Interrupted | None:
        """A pause aborts a leg, and vLLM 0.36 also refuses new ones. An update fails a load."""
        for each in workers:
            if _history(await status_now(each)) != _history(before[each]):
                return Interrupted(f"{each.client.name} was paused, or given other weights")
        return None

    if not isinstance(error, Disconnected) and (interrupted := await interruption([worker])):
        return interrupted
    # To the server a failed load is an error like any other.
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
