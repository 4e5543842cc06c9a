"""The receiver's state machine.

Blocks count only once the lease is proven to have outlived the read. A failed transfer's blocks are
handed back only once nothing can write to them.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, ClassVar

import numpy as np

from kvrelay.core.errors import TransferError, TransferTimeout
from kvrelay.core.layout import BlockTable, blocks_between, blocks_for
from kvrelay.core.stats import LiveTransfer
from kvrelay.core.ticket import Ticket
from kvrelay.transfer.geometry.chunks import Table, chunk_of
from kvrelay.transfer.geometry.routes import Route
from kvrelay.transfer.protocol import arguments, commands, messages
from kvrelay.transfer.protocol.base import BaseProtocol, Receipt, Transfer, released
from kvrelay.transfer.protocol.link import Link, pair
from kvrelay.transfer.protocol.messages import Grant, Hello, Message, ProtocolError
from kvrelay.transfer.protocol.ports import Event, PeerWords, Wire

log = logging.getLogger(__name__)

_PROGRESS_REPORTS = 20  # within the shorter of the two sides' timeouts


class LinkState(Enum):
    GREETING = auto()
    OPENING = auto()  # each rank looks for a transport
    OPEN = auto()


class ClaimState(Enum):
    CLAIMED = auto()  # it keeps the lease alive, and has no blocks
    FENCED = auto()  # it has blocks, which the caller's kernels may still be using
    READY = auto()  # it waits for its link
    READING = auto()  # what has been granted, or waiting for more
    PROVING = auto()  # all has been read, and the lease's word is next
    DRAINING = auto()  # it has failed, and a read can still write to its blocks
    STUCK = auto()  # and that has lasted a whole timeout
    ENDED = auto()


CLAIMED, FENCED, READY, READING, PROVING, DRAINING, STUCK, ENDED = ClaimState
_SETTLED = DRAINING, STUCK, ENDED


class ReceiverLink(Link):
    state = LinkState.GREETING
    ticket: Ticket  # the first, which names the sender
    routes: list[Route]
    sizes: list[tuple[int, int]]  # the sender's block size and ours, for each group that moves
    welcome: messages.Welcome
    opened: list[commands.Opened]
    table: PeerWords | None = None


class Claim(Transfer):
    """A ticket in a receiver's hands. It keeps the lease alive, and holds nothing until `pull`."""

    TRANSITIONS: ClassVar = {
        CLAIMED: {FENCED, ENDED},
        FENCED: {READY, ENDED},
        READY: {READING, ENDED},
        READING: {PROVING, DRAINING, ENDED},
        PROVING: {ENDED},
        DRAINING: {STUCK, ENDED},
        STUCK: {ENDED},
        ENDED: set(),
    }

    state = CLAIMED
    owner: "ReceiverProtocol"
    link: ReceiverLink
    linked: asyncio.Future[None] | None = None  # while somebody waits in `connected`
    error: TransferError | None = None

    grant: Grant | None = None
    cursors: list[int]  # for each group, the next block to read, counted from the sequence's start
    open_reads = 0
    nbytes = 0
    started = hidden_seconds = 0.0

    async def connected(self) -> None:
        """Wait until a pull could start. Raises if the claim has failed."""
        if self.link.state is not LinkState.OPEN and self.state not in _SETTLED:
            self.linked = self.linked or self.promise.get_loop().create_future()
            await asyncio.shield(self.linked)
        if self.error:
            raise self.error

    def pull(
        self,
        tables: Sequence[BlockTable],
        *,
        num_tokens: int,
        digest: bytes,
        free: Callable[[], object],
        event: Event | None = None,
    ) -> None:
        """Fill each table from its `start` up to `num_tokens`.

        If `promise` succeeds, the blocks are the caller's again. If it fails, they must be left
        alone until `free` is called, which is once nothing can write to them any more. Slots of the
        first and last blocks outside the range are undefined afterwards.
        """
        self.owner.pull(self, tables, num_tokens, digest, free, event)

    def release(self) -> None:
        """Give the transfer up, unless it has ended. The sender frees its blocks at once."""
        self.owner.release(self)


class ReceiverProtocol(BaseProtocol[Claim, ReceiverLink]):
    def __init__(
        self,
        *args: Any,
        dial: Callable[[Ticket], Wire],
        map_table: Callable[[bytes], PeerWords | None],
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.claims: dict[int, Claim] = {}  # by job, until they have ended
        self._dial, self._map_table = dial, map_table
        self._by_sender: dict[tuple[str, str, int], ReceiverLink] = {}
        self._targets = arguments.Targets(self._memory.capacities, self._memory.aliases)

    # The caller.

    @property
    def stuck(self) -> int:
        claims = (claim for claim in self.claims.values() if claim.state is STUCK)
        return sum(len(table.blocks) for claim in claims for table in claim.tables)

    def claim(self, ticket: Ticket, request_id: str = "") -> Claim:
        self._memory.check_thread()
        if self.closed:
            raise TransferError(self.closed)
        if not ticket.is_authentic(self._secret):
            self.stats.failed += 1
            raise TransferError("the ticket's signature is wrong")
        transfer_id = arguments.checked_id(ticket.transfer_id)
        claim = Claim(next(self._numbers), transfer_id, request_id, self._clock.time())
        claim.owner, claim.link = self, self._link_to(ticket)
        self._add(claim, partial(self._expire, claim))
        self.claims[claim.job] = claim
        self._renew(claim)
        if claim.link.state is not LinkState.OPEN:
            claim.silence.restart()
        return claim

    def pull(
        self,
        claim: Claim,
        tables: Sequence[BlockTable],
        num_tokens: int,
        digest: bytes,
        free: Callable[[], object],
        event: Event | None,
    ) -> None:
        self._memory.check_thread()
        if claim.error:
            raise claim.error
        if claim.state is not CLAIMED:
            raise ValueError("a claim is pulled once")
        claim.started = time.perf_counter()
        arguments.check_free(free)
        arguments.check_event(event)
        claim.num_tokens = arguments.checked_length(num_tokens)
        claim.digest = arguments.checked_bytes("digest", digest, messages.MAX_DIGEST_BYTES)
        checked = arguments.checked_tables(tables, claim.num_tokens, self._memory)
        self._targets.add(claim.job, checked)
        claim.tables, claim.free = checked, free
        claim.enter(FENCED)
        self._memory.after_kernels(claim.job, event, partial(self.on_fenced, claim))
        if claim.state is not ENDED:
            claim.silence.restart()

    def release(self, claim: Claim) -> None:
        self._memory.check_thread()
        self.fail(claim, released())

    def transfers(self) -> list[Claim]:
        return list(self.claims.values())

    def describe(self, transfer: Claim) -> LiveTransfer:
        return self._describe(
            transfer, transfer.link, transfer.state not in (CLAIMED, FENCED, READY)
        )

    # Reading.

    def on_fenced(self, claim: Claim) -> None:
        if claim.state is FENCED:
            claim.enter(READY)
            self._begin(claim)

    def _begin(self, claim: Claim) -> None:
        link = claim.link
        if claim.state is not READY or link.state is not LinkState.OPEN:
            return
        claim.enter(READING)
        claim.cursors = [claim.tables[g].start // size for g, (_, size) in enumerate(link.sizes)]
        if claim.grant:
            self._read(claim, claim.grant)  # first, so that the message is sent during the copy
        if claim.state is READING:
            prompt = claim.digest, claim.num_tokens
            link.wire.send(messages.Pull(claim.job, claim.transfer_id, *prompt))
            self._proceed(claim)

    def _on_grant(self, claim: Claim, grant: Grant) -> None:
        self._check_grant(claim.link, grant)
        if claim.state is READING:
            if claim.grant and claim.grant.payload is None:
                _lap(claim, reading=claim.open_reads > 0)
            claim.silence.restart()
            self._read(claim, grant)
            self._proceed(claim)
        elif claim.state is not PROVING:
            claim.grant = grant

    def _read(self, claim: Claim, grant: Grant) -> None:
        """Start to read all that the grant allows, and that has not been read yet."""
        if (grant.digest, grant.num_tokens) != (claim.digest, claim.num_tokens):
            claim.grant = None  # the sender answers the Pull with a refusal
            return
        claim.grant, sizes = grant, claim.link.sizes
        # Until the end only whole blocks are read, since none is read twice.
        is_whole = grant.ready_tokens >= claim.num_tokens
        for group, (blocks, start) in enumerate(grant.tables[: len(sizes)]):
            wanted, (_, size) = claim.tables[group].start, sizes[group]
            stop = blocks_for(claim.num_tokens, size) if is_whole else grant.ready_tokens // size
            span = range(claim.cursors[group], stop)
            if not span or wanted >= grant.ready_tokens:
                continue
            if max(wanted, span.start * size) < start:
                lacking = f"the sender holds tokens from {start} on, not from {wanted}"
                self.fail(claim, TransferError(lacking))
                return
            claim.cursors[group] = stop
            self._read_span(claim, group, Table(np.frombuffer(blocks, np.int32), start), span)

    def _read_span(self, claim: Claim, group: int, theirs: Table, span: range) -> None:
        link = claim.link
        chunk = chunk_of(theirs, claim.tables[group], span, *link.sizes[group])
        blocks = chunk.theirs.tobytes(), chunk.ours.tobytes(), chunk.skip
        for route in link.routes:
            if route.group == group:
                claim.open_reads += 1
                claim.nbytes += len(span) * route.block_bytes
                read = commands.Read(link.number, claim.job, route.source, group, *blocks)
                self._ranks[route.target](read)

    def _on_ended(self, claim: Claim, error: str | None) -> None:
        claim.open_reads -= 1
        if claim.state is not READING:
            if not claim.open_reads:
                self._end(claim)
        elif error:
            self.fail(claim, TransferError(f"reading from {claim.link.name} failed: {error}"))
        else:
            claim.silence.restart()
            if claim.grant and claim.grant.payload is None:
                _lap(claim, reading=True)
            self._proceed(claim)

    def _proceed(self, claim: Claim) -> None:
        """Once no read is open: ask for more, or prove the lease."""
        link, grant = claim.link, claim.grant
        if claim.open_reads or not grant or claim.state is not READING:
            return
        if grant.payload is None:
            arrived = grant.ready_tokens, claim.nbytes
            link.wire.send(messages.Arrived(claim.job, claim.transfer_id, *arrived))
            return
        claim.enter(PROVING)
        if link.table:
            self._on_checked(claim, link.table.holds(grant.word))
        else:
            self._ranks[0](commands.Check(link.number, claim.job, grant.word))

    def _on_checked(self, claim: Claim, lease_is_live: bool) -> None:
        if not lease_is_live:
            return  # the sender's Refuse is on its way, and says why
        try:
            self._memory.check_unmoved()
        except ValueError as error:
            self.fail(claim, TransferError(str(error)))
            return
        if claim.promise.cancelled():  # nobody is left to take the blocks
            self.fail(claim, released())
            return
        link, grant = claim.link, claim.grant
        assert grant
        assert grant.payload is not None
        assert link.transport
        seconds = time.perf_counter() - claim.started + claim.hidden_seconds
        figures = claim.nbytes, seconds, claim.hidden_seconds, link.transport
        link.wire.send(messages.Done(claim.job, claim.transfer_id, *figures, link.mapped))
        link.nbytes += claim.nbytes
        link.seconds += seconds
        self._settle(claim, Receipt(grant.payload, *figures))
        self._end(claim)

    def _renew(self, claim: Claim) -> None:
        claim.link.wire.send(messages.Renew(claim.job, claim.transfer_id))

    # The sender's messages, and the ranks' reports.

    def _handle(self, link: ReceiverLink, message: Message) -> None:
        match message:
            case messages.Welcome():
                self._on_welcome(link, message)
            case Grant(job) if claim := self._live(job, link):
                self._on_grant(claim, message)
            case messages.Progress(job) if claim := self._live(job, link):
                if claim.state is READING:
                    claim.silence.restart()
            case messages.Recall(job) if claim := self._live(job, link):
                if claim.state in (CLAIMED, FENCED, READY):  # otherwise its Pull is the answer
                    claim.grant = None
                    link.wire.send(messages.Return(job, claim.transfer_id))
            case messages.Refuse(job, reason, timed_out) if claim := self._live(job, link):
                # No Release: if the ticket was not ours, that would end another's lease.
                kind = TransferTimeout if timed_out else TransferError
                self._abandon(claim, kind(f"{link.name}: {reason:.500}"))

    def on_report(self, rank: int, report: commands.RankReport) -> None:
        match report:
            case commands.Ended(job, error):
                self._on_ended(self.claims[job], error)
            case commands.Checked(job, holds, error) if claim := self._live(job):
                if error:
                    self.fail(claim, TransferError(f"{claim.link.name} cannot be read: {error}"))
                else:
                    self._on_checked(claim, holds)
            case commands.Moving(job) if claim := self._live(job):
                claim.silence.restart()
                self._renew(claim)
            case commands.Opening(number) if link := self._numbered(number):
                self._on_opening(link)
            case commands.Opened(number) if link := self._numbered(number):
                self._on_opened(link, report)
            case commands.Unreachable(number, reason) if link := self._numbered(number):
                self.on_lost(link, ProtocolError(reason))

    def _live(self, job: int, link: Link | None = None) -> Claim | None:
        claim = self.claims.get(job)
        is_live = claim and claim.state not in _SETTLED and link in (None, claim.link)
        return claim if is_live else None

    def _check_grant(self, link: ReceiverLink, grant: Grant) -> None:
        assert link.peer
        layout, ready = link.peer.layout, grant.ready_tokens
        sizes = map(layout.block_size, range(len(layout.groups)))
        is_short = any(
            len(blocks) != 4 * blocks_between(start, ready, size)
            for (blocks, start), size in zip(grant.tables, sizes, strict=False)
        )
        groups = len(layout.groups) if ready else 0
        ends_early = grant.payload is not None and ready != grant.num_tokens
        if is_short or ends_early or len(grant.tables) != groups:
            raise ProtocolError("a Grant's blocks do not cover its tokens")

    # Links.

    def _link_to(self, ticket: Ticket) -> ReceiverLink:
        if (sender := _sender_of(ticket)) not in self._by_sender:
            name = f"{ticket.host}:{ticket.port}"
            link = ReceiverLink(next(self._numbers), self._dial(ticket), name)
            link.ticket, self._by_sender[sender] = ticket, link
            self._add_link(link)
            self._say_hello(link, ticket.epoch)
        return self._by_sender[sender]

    def _greet(self, link: ReceiverLink, peer: Hello) -> None:
        if peer.epoch != link.ticket.epoch:
            raise ProtocolError("the sender has restarted since it gave out the ticket")
        link.routes = pair(peer, self._hello, self._memory.itemsizes)
        theirs, ours = peer.layout, self._memory.layout
        moving = range(ours.common_groups(theirs))
        link.sizes = [(theirs.block_size(group), ours.block_size(group)) for group in moving]
        self._on_opening(link)

    def _on_opening(self, link: ReceiverLink) -> None:
        for claim in self._claims_on(link):
            claim.silence.restart()

    def _on_welcome(self, link: ReceiverLink, welcome: messages.Welcome) -> None:
        assert link.peer
        if link.state is not LinkState.GREETING or len(welcome.ranks) != link.peer.ranks:
            raise ProtocolError("one Welcome follows the Hello, with an address for each rank")
        link.state, link.welcome, link.opened = LinkState.OPENING, welcome, []
        where, period = (link.ticket.host, welcome.ranks), link.timeout / _PROGRESS_REPORTS
        for number, rank in enumerate(self._ranks):
            routes = [route for route in link.routes if route.target == number]
            rank(commands.Open(link.number, *where, routes, link.terms, period))

    def _on_opened(self, link: ReceiverLink, opened: commands.Opened) -> None:
        link.opened.append(opened)
        if len(link.opened) < len(self._ranks):
            return
        link.state = LinkState.OPEN
        link.transport = "+".join(sorted({name for o in link.opened for name in o.transports}))[:64]
        link.mapped = all(opened.mapped for opened in link.opened)
        if all(opened.shares_memory for opened in link.opened):
            link.table = self._map_table(link.welcome.lease_table)
        for claim in self._claims_on(link):
            self._wake(claim)
            claim.silence.restart()
            if claim.state is CLAIMED:
                claim.silence.stop()
            self._begin(claim)

    def _on_heartbeat(self, link: ReceiverLink) -> None:
        """Once a claim is reading, only progress renews the lease."""
        super()._on_heartbeat(link)
        for claim in self._claims_on(link):
            if claim.state in (CLAIMED, FENCED, READY):
                self._renew(claim)

    def _on_dropped(self, link: ReceiverLink, error: TransferError) -> None:
        del self._by_sender[_sender_of(link.ticket)]
        for claim in self._claims_on(link):
            self._abandon(claim, error)
        if link.state is not LinkState.GREETING:
            for rank in self._ranks:
                rank(commands.Close(link.number))
        if link.table:
            link.table.close()

    def _numbered(self, number: int) -> ReceiverLink | None:
        return next((link for link in self.links if link.number == number), None)

    def _claims_on(self, link: Link) -> list[Claim]:
        return [claim for claim in self.claims.values() if claim.link is link]

    # Ending.

    def fail(self, transfer: Claim, error: TransferError) -> None:
        if transfer.state not in _SETTLED:
            timed_out = isinstance(error, TransferTimeout)
            transfer.link.wire.send(messages.Release(transfer.job, transfer.transfer_id, timed_out))
        self._abandon(transfer, error)

    def _expire(self, claim: Claim) -> None:
        if claim.state is DRAINING:
            claim.enter(STUCK)
            log.error("transfer %s can still be written; its blocks stay held", claim.transfer_id)
            return
        timeout_ms = self._config.kv_transfer_timeout_ms
        silent = f"{claim.link.name} was silent for kv_transfer_timeout_ms ({timeout_ms})"
        self.fail(claim, TransferTimeout(silent))

    def _abandon(self, claim: Claim, error: TransferError) -> None:
        if claim.state in _SETTLED:
            return
        claim.error = error
        self._wake(claim)
        self._settle(claim, error)
        if claim.open_reads:
            claim.enter(DRAINING)
            claim.silence.restart()
            for rank in self._ranks:
                rank(commands.Cancel(claim.link.number, claim.job))
        else:
            self._end(claim)

    def _end(self, claim: Claim) -> None:
        """Nothing can write to the blocks any more."""
        has_blocks = claim.state is not CLAIMED
        claim.enter(ENDED)
        claim.silence.stop()
        del self.claims[claim.job]
        self.stats.in_flight -= 1
        if has_blocks:
            self._targets.remove(claim.job)
            if claim.error:
                self._hand_back(claim)

    def _wake(self, claim: Claim) -> None:
        if claim.linked and not claim.linked.done() and not self._clock.is_closed():
            claim.linked.set_result(None)


def _sender_of(ticket: Ticket) -> tuple[str, str, int]:
    return ticket.epoch, ticket.host, ticket.port


def _lap(claim: Claim, reading: bool) -> None:
    """During prefill, count only the time in which a read was open."""
    now = time.perf_counter()
    claim.hidden_seconds += (now - claim.started) * reading
    claim.started = now
