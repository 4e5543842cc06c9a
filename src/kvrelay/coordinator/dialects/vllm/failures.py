"""Why a leg failed, which vLLM's own reply does not say."""

from collections.abc import Iterable, Mapping

from kvrelay.coordinator.dialects.vllm.pauses import history_now, takes_aborts
from kvrelay.coordinator.fleet.members import History, Member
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
    histories: Mapping[Member, History],
    transfer_ids: list[str],
) -> KVRelayError:
    async def interruption(workers: Iterable[Member]) -> Interrupted | None:
        """A pause aborts a leg, and vLLM 0.36 also refuses new ones. An update fails a load."""
        for each in workers:
            if await history_now(each) != histories[each]:
                return Interrupted(f"{each.client.name} was paused, or given other weights")
        return None

    if isinstance(error, Aborted):
        if (await history_now(worker)).pauses != histories[worker].pauses:
            return Interrupted(f"{worker.client.name} was paused")
        return error if await takes_aborts(worker) else Disconnected(str(error))
    if error.status < 500 or not isinstance(error, ErrorReply | NoTicket | Disconnected):
        return error
    if not isinstance(error, Disconnected) and (interrupted := await interruption([worker])):
        return interrupted
    # To vLLM a failed load is an error like any other.
    for outcome in (await worker.loads.now(transfer_ids)).values():
        if failed := outcome.error:
            is_silent = failed.code == TransferTimeout.code  # such a sender would not say
            senders = () if is_silent else histories.keys() - {worker}
            return await interruption(senders) or ErrorDetail(
                failed.message, code=failed.code
            ).as_error(500)
    return error
