"""Carries orders out on a Sender or a Receiver. All of it runs on their event loop."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any

from kvrelay.core.errors import KVRelayError, TransferCancelled, TransferError
from kvrelay.core.handoff import Timings
from kvrelay.core.recent import Recent
from kvrelay.core.vllm import Outcome
from kvrelay.http.errors import ErrorDetail
from kvrelay.integrations.vllm.layout import Cache
from kvrelay.integrations.vllm.orders import (
    Abandon,
    Advance,
    Blocks,
    Decline,
    Expect,
    Fetch,
    Lend,
    Offer,
    Order,
)
from kvrelay.integrations.vllm.params import decode_params
from kvrelay.transfer import Claim, Lease, Receipt, Receiver, Sender
from kvrelay.transfer.protocol.ports import Event

log = logging.getLogger(__name__)

_OTHER_KV = "the ticket is for another prompt"


class Outbound:
    """Each `Lend` is answered by one call of `hand_back`, with its key."""

    def __init__(self, sender: Sender, cache: Cache, hand_back: Callable[[str], None]) -> None:
        self.transceiver, self._cache, self._hand_back = sender, cache, hand_back
        self.blank_ticket = sender.ticket_for("blank")
        self._prefilling: dict[str, Lease] = {}  # a lease that ends this early has nothing to free
        self._offers: dict[str, Offer] = {}  # of the live leases, by transfer id
        self._offered = asyncio.Event()

    def obey(self, order: Order, fence: Event | None) -> None:
        """`fence` follows the last kernel that can touch the order's blocks."""
        match order:
            case Offer():
                self._offer(order)
            case Advance(key, blocks, ready) if lease := self._prefilling.get(key):
                tables = self._cache.tables(blocks, lease.num_tokens) if blocks else None
                lease.advance(tables, ready, event=fence)
            case Lend(key, blocks) if lease := self._prefilling.get(key):
                self._lend(key, lease, blocks, fence)
            case Lend(key):
                self._hand_back(key)
            case Abandon(key) if lease := self._prefilling.get(key):
                lease.release()

    def end_prefills(self) -> None:
        """The weights have changed, so the rest of these would not be what their leases say."""
        for lease in list(self._prefilling.values()):
            lease.release()

    async def params_of(self, transfer_id: str) -> dict[str, Any]:
        """A decoder's `kv_transfer_params`, as soon as vLLM has given the prefill its blocks."""
        while transfer_id not in self._offers:
            await self._offered.wait()
        return decode_params(self._offers[transfer_id], self.blank_ticket)

    def _offer(self, order: Offer) -> None:
        def free() -> None:
            del self._offers[order.transfer_id]
            if not self._prefilling.pop(order.key, None):
                self._hand_back(order.key)

        try:
            self._prefilling[order.key] = self.transceiver.offer(
                None,
                num_tokens=order.num_tokens,
                digest=_kv_digest(order),
                free=free,
                transfer_id=order.transfer_id,
                request_id=order.request_id,
            )
        except TransferError as error:  # its release has overtaken it
            log.info("transfer %s is not offered: %s", order.transfer_id, error)
        else:
            self._offers[order.transfer_id] = order
            self._offered.set()
            self._offered.clear()

    def _lend(self, key: str, lease: Lease, blocks: Blocks, fence: Event | None) -> None:
        del self._prefilling[key]
        try:
            lease.finish(self._cache.tables(blocks, lease.num_tokens), event=fence)
        except ValueError:
            log.exception("vLLM's blocks for transfer %s cannot be lent", lease.transfer_id)
            lease.release()


class Inbound:
    """Each `Fetch` is answered by one call of `hand_back`, once nothing can write to its blocks.

    That has its key, and whether the blocks hold the prompt.
    """

    def __init__(
        self, receiver: Receiver, cache: Cache, hand_back: Callable[[str, bool], None]
    ) -> None:
        self.transceiver, self._cache, self._hand_back = receiver, cache, hand_back
        self._claims: dict[str, Claim] = {}
        self.outcomes = Recent[str, Outcome]()  # by transfer id

    def obey(self, order: Order, fence: Event | None) -> None:
        match order:
            case Expect():
                self._expect(order)
            # If the error was the load's own, the ticket is spent or is another request's.
            case Decline(_, request_id, ticket) if ticket.transfer_id not in self.outcomes:
                with suppress(TransferError):
                    self.transceiver.claim(ticket, request_id).release()
            case Fetch():
                self._fetch(order, fence)
            case Abandon(key) if claim := self._claims.pop(key, None):
                claim.release()

    def _expect(self, order: Expect) -> None:
        if order.ticket is None:
            log.warning("%r has no valid ticket in its kv_transfer_params", order.request_id)
            self.transceiver.stats.failed += 1
            return
        try:
            claim = self.transceiver.claim(order.ticket, order.request_id)
        except TransferError as error:
            self._note_failure(order.ticket.transfer_id, error)
        else:
            self._claims[order.key] = claim
            claim.promise.add_done_callback(partial(self._concluded, order.key, claim))

    def _fetch(self, order: Fetch, fence: Event | None) -> None:
        failed = partial(self._hand_back, order.key, False)
        claim = self._claims.get(order.key)
        if claim is None or claim.error:
            failed()
            return
        try:
            tables = self._cache.tables(order.blocks, order.num_tokens, order.start)
            digest = _kv_digest(order)
            claim.pull(tables, num_tokens=order.num_tokens, digest=digest, free=failed, event=fence)
        except ValueError:
            log.exception("vLLM's blocks for transfer %s cannot be filled", claim.transfer_id)
            claim.release()
            failed()
        if order.patience_ms:
            timer = asyncio.get_running_loop().call_later(order.patience_ms / 1000, claim.release)
            claim.promise.add_done_callback(lambda _: timer.cancel())

    def _concluded(self, key: str, claim: Claim, promise: asyncio.Future[Receipt]) -> None:
        self._claims.pop(key, None)
        if claim.error:
            self._note_failure(claim.transfer_id, claim.error)
            return
        receipt = promise.result()
        timings = Timings(
            transfer_ms=round(1000 * receipt.seconds, 3),
            transfer_bytes=receipt.nbytes,
            transport=receipt.transport,
        )
        self.outcomes[claim.transfer_id] = Outcome(timings)
        self._hand_back(key, True)

    def _note_failure(self, transfer_id: str, error: KVRelayError) -> None:
        level = logging.INFO if isinstance(error, TransferCancelled) else logging.WARNING
        cause = str(error).replace(_OTHER_KV, f"{_OTHER_KV}, or for other weights or settings")
        log.log(level, "transfer %s failed: %s", transfer_id, cause)
        self.outcomes[transfer_id] = Outcome(error=ErrorDetail(cause, code=error.code))


def _kv_digest(order: Offer | Fetch) -> bytes:
    """A lease is read only by a server that would have computed the same KV."""
    return sha256(order.digest + order.version.encode()).digest()
