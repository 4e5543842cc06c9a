"""Carries orders out as leases and claims, on the node's event loop."""

import asyncio
import logging
import queue
from contextlib import suppress
from functools import partial
from typing import Protocol

from kvrelay.core.errors import TransferError
from kvrelay.node.admin import AdminRoutes
from kvrelay.node.handoff import Inbound, Outbound
from kvrelay.node.node import Node
from kvrelay.node.orders import (
    Abandon,
    Advance,
    Announce,
    Blocks,
    Decline,
    Expect,
    Fetch,
    Finish,
    Offer,
    Order,
)
from kvrelay.transfer import BlockTable, Claim, Lease, Receipt
from kvrelay.transfer.protocol.ports import Event

log = logging.getLogger(__name__)


class Tables(Protocol):
    def __call__(self, blocks: Blocks, num_tokens: int, start: int = 0) -> list[BlockTable]:
        """Where a request keeps its first `num_tokens` in the pool, from token `start` on."""


class Dispatcher:
    """Each `Finish` puts its key in `sent` once, and each `Fetch` its key in `loaded`.

    By then no transfer can touch the blocks. `loaded` has the sender's payload if they hold the
    prompt, and else None.
    """

    def __init__(self, node: Node, routes: AdminRoutes, tables: Tables) -> None:
        self.sent = queue.SimpleQueue[str]()
        self.loaded = queue.SimpleQueue[tuple[str, bytes | None] | None]()
        self._node, self._routes, self._tables = node, routes, tables
        self._prefilling: dict[str, Lease] = {}  # a lease that ends this early has nothing to free
        self._claims: dict[str, Claim] = {}

    def obey(self, order: Order, fence: Event | None) -> None:
        """`fence` follows the last kernel that can touch the order's blocks."""
        outbound, inbound = self._node.outbound, self._node.inbound
        match order:
            case Offer() if outbound:
                self._offer(outbound, order)
            case Announce(_, transfer_id, answer):
                self._routes.announce(transfer_id, answer)
            case Advance(key, blocks, ready) if lease := self._prefilling.get(key):
                tables = self._tables(blocks, lease.num_tokens) if blocks else None
                lease.advance(tables, ready, event=fence)
            case Finish():
                self._finish(order, fence)
            case Expect() if inbound:
                self._expect(inbound, order)
            case Decline(_, request_id, ticket) if inbound:
                inbound.decline(ticket, request_id)
            case Fetch():
                self._fetch(order, fence)
            case Abandon(key):
                for transfer in self._prefilling.get(key), self._claims.pop(key, None):
                    if transfer:
                        transfer.release()

    def end_prefills(self) -> None:
        """The weights have changed, so the rest of these would not be what their leases say."""
        for lease in list(self._prefilling.values()):
            lease.release()

    def _offer(self, outbound: Outbound, order: Offer) -> None:
        def free() -> None:
            if not self._prefilling.pop(order.key, None):
                self.sent.put(order.key)

        try:
            self._prefilling[order.key] = outbound.offer(
                order.transfer_id, order.request_id, order.num_tokens, order.digest, free
            )
        except TransferError as error:  # its release has overtaken it
            log.info("transfer %s is not offered: %s", order.transfer_id, error)

    def _finish(self, order: Finish, fence: Event | None) -> None:
        if not (lease := self._prefilling.pop(order.key, None)):
            self.sent.put(order.key)
            return
        try:
            lease.finish(self._tables(order.blocks, lease.num_tokens), order.payload, event=fence)
        except ValueError:
            log.exception("the blocks of transfer %s cannot be lent", lease.transfer_id)
            lease.release()

    def _expect(self, inbound: Inbound, order: Expect) -> None:
        if order.ticket is None:
            inbound.lack_ticket(order.request_id)
            return
        with suppress(TransferError):  # its `Fetch` will fail
            claim = self._claims[order.key] = inbound.claim(order.ticket, order.request_id)
            claim.promise.add_done_callback(partial(self._concluded, order.key))

    def _fetch(self, order: Fetch, fence: Event | None) -> None:
        failed = partial(self.loaded.put, (order.key, None))
        claim = self._claims.get(order.key)
        if claim is None or claim.error:
            failed()
            return
        try:
            tables = self._tables(order.blocks, order.num_tokens, order.start)
            claim.pull(
                tables, num_tokens=order.num_tokens, digest=order.digest, free=failed, event=fence
            )
        except ValueError:
            log.exception("the blocks for transfer %s cannot be filled", claim.transfer_id)
            claim.release()
            failed()
        if order.patience_ms:
            timer = asyncio.get_running_loop().call_later(order.patience_ms / 1000, claim.release)
            claim.promise.add_done_callback(lambda _: timer.cancel())

    def _concluded(self, key: str, promise: asyncio.Future[Receipt]) -> None:
        self._claims.pop(key, None)
        if not promise.exception():
            self.loaded.put((key, promise.result().payload))
