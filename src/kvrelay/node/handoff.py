"""Where every transfer of a worker begins, and where its end is logged and remembered."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from kvrelay.core.errors import BadRequest, KVRelayError, TransferCancelled
from kvrelay.core.handoff import LoadFailure, LoadOutcome, Timings
from kvrelay.core.recent import Recent
from kvrelay.core.ticket import Ticket
from kvrelay.transfer import Claim, Lease, Receipt, Receiver, Sender

log = logging.getLogger(__name__)


class Outbound:
    """The leases on this worker's blocks."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._coming: dict[str, Callable[[], None]] = {}  # by transfer id

    @contextmanager
    def preparing(self, transfer_id: str, cancel: Callable[[], None]) -> Iterator[None]:
        """Around the work that comes before an offer. A release meanwhile calls `cancel`."""
        self._sender.check(transfer_id)
        if transfer_id in self._coming:
            raise BadRequest(f"transfer {transfer_id} is already under way")
        self._coming[transfer_id] = cancel
        try:
            yield
        finally:
            del self._coming[transfer_id]

    def offer(
        self,
        transfer_id: str | None,
        request_id: str,
        num_tokens: int,
        digest: bytes,
        free: Callable[[], object],
    ) -> Lease:
        """The blocks follow by the lease's `advance` and `finish`. If this raises, none is lent."""
        lease = self._sender.offer(
            None,
            num_tokens=num_tokens,
            digest=digest,
            free=free,
            transfer_id=transfer_id,
            request_id=request_id,
        )
        lease.promise.add_done_callback(partial(_log_lease, lease.transfer_id))
        return lease

    def release(self, transfer_id: str) -> None:
        """End a hand-off at whatever stage it is, even one that has yet to arrive."""
        self._sender.release(transfer_id)
        if cancel := self._coming.get(transfer_id):
            cancel()


class Inbound:
    """This worker's claims on other workers' blocks."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self.outcomes = Recent[str, LoadOutcome]()  # by transfer id

    def claim(self, ticket: Ticket, request_id: str) -> Claim:
        try:
            claim = self._receiver.claim(ticket, request_id)
        except KVRelayError as error:
            self._note_failure(ticket.transfer_id, error)
            raise
        claim.promise.add_done_callback(partial(self._note_outcome, claim))
        return claim

    def decline(self, ticket: Ticket, request_id: str) -> None:
        """Tell the sender that its lease will not be collected."""
        if ticket.transfer_id not in self.outcomes:  # else it is spent, or is another request's
            with suppress(KVRelayError):  # a ticket that cannot be claimed has no lease to free
                self._receiver.claim(ticket, request_id).release()

    def lack_ticket(self, request_id: str) -> None:
        log.warning("request %r is to load KV, but has no valid ticket", request_id)
        self._receiver.stats.failed += 1

    def release(self, transfer_id: str) -> None:
        self._receiver.release(transfer_id)

    def _note_outcome(self, claim: Claim, promise: asyncio.Future[Receipt]) -> None:
        if claim.error:
            self._note_failure(claim.transfer_id, claim.error)
        else:
            self.outcomes[claim.transfer_id] = LoadOutcome(timings_of(promise.result()))

    def _note_failure(self, transfer_id: str, error: KVRelayError) -> None:
        log.log(_level_of(error), "transfer %s failed: %s", transfer_id, error)
        self.outcomes[transfer_id] = LoadOutcome(error=LoadFailure(str(error), error.code))


def timings_of(receipt: Receipt) -> Timings:
    return Timings(
        transfer_ms=round(1000 * receipt.seconds, 3),
        after_prefill_ms=round(1000 * (receipt.seconds - receipt.hidden_seconds), 3),
        transfer_bytes=receipt.nbytes,
        transport=receipt.transport,
    )


def _log_lease(transfer_id: str, promise: asyncio.Future[Receipt]) -> None:
    """By now the request has been answered, so nobody else would tell of a failure."""
    if error := promise.exception():
        log.log(_level_of(error), "freed the blocks of transfer %s: %s", transfer_id, error)


def _level_of(error: BaseException) -> int:
    return logging.INFO if isinstance(error, TransferCancelled) else logging.WARNING
