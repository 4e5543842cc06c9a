"""The sender's state machine. A lease ends in a commit, a release or its timer, and only once."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from msgspec import ValidationError, convert

from kvrelay.core.errors import TransferCancelled, TransferError, TransferTimeout
from kvrelay.core.layout import BlockTable, blocks_for
from kvrelay.core.ticket import Id, Ticket, new_id
from kvrelay.transfer import messages, moves, plan
from kvrelay.transfer.clock import Timer
from kvrelay.transfer.link import Link, Wire, pair
from kvrelay.transfer.messages import Chunk, Hello, Message, ProtocolError, Pull
from kvrelay.transfer.side import Receipt, Side, Table, Transfer

REMEMBERED_ENDINGS = 4096


class Lease(Transfer):
    """Blocks that wait for a receiver. `ticket` collects them, and `promise` tells how it ended."""

    ticket: Ticket
    owner: "Leases"
    cap: Timer
    num_tokens: int
    digest: bytes
    free: Callable[[], object]

    ready_tokens = 0
    payload: bytes | None = None  # set by `finish`
    claim = 0  # the receiver's number for it
    pull: Pull | None = None
    cursors: list[int]  # for each route, the next block to send
    unposted: dict[int, Chunk]  # by tag
    hidden_seconds = 0.0

    def advance(self, tables: Sequence[BlockTable] | None, ready_tokens: int) -> None:
        """Let the first `ready_tokens` go. Any call shows the receiver that prefill is alive."""
        self.owner.advance(self, tables, ready_tokens, None)

    def finish(self, tables: Sequence[BlockTable], payload: bytes = b"") -> None:
        """All tokens are written. The timeout runs from here, and `payload` goes in the commit."""
        self.owner.advance(self, tables, self.num_tokens, payload)

    def release(self) -> None:
        """End the lease now, unless it has ended."""
        if not self.settled:
            self.owner.release(self.transfer_id)


class Leases(Side[Lease]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.address = "127.0.0.1", 1  # where receivers connect; set once that is known
        self.live: dict[str, Lease] = {}
        # Why recent transfers ended, for whoever comes late. A release can come before the offer.
        self._endings: dict[str, tuple[type[TransferError], str]] = {}

    def accept(self, wire: Wire, name: str) -> Link:
        link = self._add_link(wire, name)
        if self.closed:  # it was already on its way in
            self.drop(link, TransferError("the worker is shutting down"))
        return link

    def offer(
        self,
        tables: Sequence[BlockTable] | None,
        num_tokens: int,
        digest: bytes,
        free: Callable[[], object],
        payload: bytes = b"",
        *,
        transfer_id: str | None = None,
        request_id: str = "",
    ) -> Lease:
        transfer_id = _valid(transfer_id) if transfer_id else new_id()
        self.check(transfer_id)
        checked = self._checked(tables, num_tokens) if tables is not None else []
        _check_size(payload)
        lease = Lease(next(self._numbers), transfer_id, request_id, self._clock.time())
        lease.owner, lease.num_tokens, lease.digest, lease.free = self, num_tokens, digest, free
        lease.ticket = self.ticket_for(transfer_id)
        self._add(lease, lambda: self._expire(lease), lease.release)
        self.live[transfer_id] = lease
        too_old = f"the lease reached max_lease_ms ({1000 * self._config.max_lease:.0f})"
        lease.cap = self._clock.call_later(
            self._config.max_lease, lambda: self._fail(lease, TransferTimeout(too_old))
        )
        if tables is not None:
            self._fence()
            lease.tables, lease.ready_tokens, lease.payload = checked, num_tokens, payload
            lease.silence.restart()
        return lease

    def ticket_for(self, transfer_id: str) -> Ticket:
        timeout_ms = self._config.kv_transfer_timeout_ms
        return Ticket(transfer_id, self.epoch, *self.address, timeout_ms).signed(self._secret)

    def advance(
        self, lease: Lease, tables: Sequence[BlockTable] | None, ready: int, payload: bytes | None
    ) -> None:
        if lease.settled or lease.payload is not None:
            return
        _check_size(payload or b"")
        if tables is not None and (ready > lease.ready_tokens or payload is not None):
            ready = min(ready, lease.num_tokens)
            lease.tables, lease.ready_tokens = self._checked(tables, ready), ready
            self._fence()
        _lap(lease, sending=lease.open_moves > 0)
        lease.payload = payload
        self._restart(lease)
        if lease.link and lease.pull and not lease.mute:
            lease.link.wire.send(messages.Progress(lease.claim))
        self._send(lease)

    def release(self, transfer_id: str) -> None:
        error = TransferCancelled("the transfer was released")
        if lease := self.live.get(transfer_id):
            self._fail(lease, error)
        elif transfer_id not in self._endings:
            self._remember(transfer_id, error)

    def check(self, transfer_id: str) -> None:
        if self.closed:
            raise TransferError("the worker is shutting down")
        if transfer_id in self.live:
            raise TransferError(f"the transfer id {transfer_id} is in use")
        if transfer_id in self._endings:
            raise self._ending(transfer_id)

    # The receiver's messages.

    def _greet(self, link: Link, peer: Hello) -> None:
        self._authenticate(peer)
        link.routes = pair(self._hello, peer)
        self._say_hello(link, peer.epoch)

    def _handle(self, link: Link, message: Message) -> None:
        match message:
            case messages.Attach():
                self._on_attach(link, message)
            case messages.Renew():
                if lease := self._claimed(link, message):
                    lease.link, lease.claim = link, message.claim
                    self._restart(lease)
            # A pull that crossed a Reset needs no answer: its claim fails at the Reset.
            case Pull() if message.attachment == link.attachment:
                if lease := self._claimed(link, message):
                    self._on_pull(link, lease, message)
            case messages.Release(claim, transfer_id, timed_out):
                lease = self.live.get(transfer_id)
                if lease and (not lease.pull or (lease.link, lease.claim) == (link, claim)):
                    kind = TransferTimeout if timed_out else TransferCancelled
                    self._fail(lease, kind("the receiver gave the transfer up"))

    def _on_attach(self, link: Link, attach: messages.Attach) -> None:
        assert link.peer
        if len(attach.addresses) != link.peer.ranks:
            raise ProtocolError("an Attach needs one address for each rank")
        if attach.attachment != link.attachment:
            self._close_channel(link, TransferError("the receiver reset the link"))
            self._open_channel(link, attach.addresses)
            link.attachment = attach.attachment

    def _on_opened(self, link: Link, addresses: list[bytes]) -> None:
        assert link.attachment is not None
        link.wire.send(messages.Expose(link.attachment, addresses))

    def _claimed(self, link: Link, message: messages.Renew | Pull) -> Lease | None:
        """The lease, if nobody has pulled it yet. Otherwise the claim is told why not."""
        lease = self.live.get(message.transfer_id)
        if lease is None:
            _refuse(link, message.claim, self._ending(message.transfer_id))
        elif not lease.pull:
            return lease
        elif (lease.link, lease.claim) != (link, message.claim):
            _refuse(link, message.claim, TransferError("the ticket has been used"))
        return None

    def _on_pull(self, link: Link, lease: Lease, pull: Pull) -> None:
        assert link.peer
        if len(pull.wants) != len(self._pool.groups):
            raise ProtocolError("a Pull needs one range for each group")
        if (pull.digest, pull.num_tokens) != (lease.digest, lease.num_tokens):
            # The lease stays, so a wrong ticket cannot spoil the request that it belongs to.
            _refuse(link, pull.claim, TransferError("the ticket is for another prompt"))
            if (lease.link, lease.claim) == (link, pull.claim):
                lease.link = None
            return
        lease.link, lease.claim, lease.pull, link.mapped = link, pull.claim, pull, pull.mapped
        lease.channel, lease.started, lease.unposted = link.channel, time.perf_counter(), {}
        size = link.peer.layout.tokens_per_block
        lease.cursors = [pull.wants[route.group].start // size for route in link.routes]
        self._restart(lease)
        self._send(lease)

    # Sending.

    def _send(self, lease: Lease) -> None:
        """Send all that is ready, and commit once everything has arrived."""
        if lease.settled or lease.paused or not lease.pull or not lease.tables:
            return
        if not self._passes(lease, "ctx.send", self._send):
            return
        if "ctx.chunk" not in lease.passed and self._faults.watches("ctx.chunk", lease.request_id):
            # One block goes ahead, so that the fault falls part-way even through a small transfer.
            if not lease.nbytes:
                self._send_ready(lease, most_blocks=1)
            if lease.open_moves or not self._passes(lease, "ctx.chunk", self._send):
                return
        self._send_ready(lease)
        if lease.settled or lease.payload is None or lease.open_moves:
            return
        if self._passes(lease, "ctx.commit", self._send):
            assert lease.link
            transport = lease.link.transport or "none"
            commit = messages.Commit(lease.claim, lease.payload, transport, lease.hidden_seconds)
            lease.link.wire.send(commit)
            self._end(lease, self._receipt(lease, commit))

    def _send_ready(self, lease: Lease, most_blocks: int | None = None) -> None:
        assert lease.link
        assert lease.link.peer
        assert lease.pull
        size = lease.link.peer.layout.tokens_per_block
        # Until the end only whole blocks go, since none is sent twice.
        finished = lease.payload is not None
        ready = blocks_for(lease.num_tokens, size) if finished else lease.ready_tokens // size
        for index, route in enumerate(lease.link.routes):
            wanted, table = lease.pull.wants[route.group].start, lease.tables[route.group]
            span = range(lease.cursors[index], ready)[:most_blocks]
            if not span or wanted >= lease.ready_tokens or lease.settled:
                continue
            if max(wanted, span.start * size) < table.start:
                lacking = f"the sender holds tokens from {table.start} on, not from {wanted}"
                self._fail(lease, TransferError(lacking))
            else:
                lease.cursors[index] = span.stop
                self._send_span(lease, lease.link, lease.pull, index, span)

    def _send_span(self, lease: Lease, link: Link, pull: Pull, index: int, span: range) -> None:
        assert link.peer
        assert link.channel is not None
        route = link.routes[index]
        table = lease.tables[route.group]
        ours, theirs = self._pool.layout.tokens_per_block, link.peer.layout.tokens_per_block
        for piece in self._pieces(link.peer, pull, route, table, span):
            first = max(piece.start * theirs // ours, table.first)
            stop = blocks_for(piece.stop * theirs, ours)
            blocks = table.blocks[first - table.first : stop - table.first].tobytes()
            skip, nbytes = piece.start * theirs - first * ours, len(piece) * route.block_bytes
            tag = next(self._numbers)
            announcement = lease.claim, pull.attachment, tag, index, piece.start, len(piece)
            move: moves.Move
            if pull.mapped:
                lease.unposted[tag] = Chunk(*announcement, blocks, skip)
                move = moves.Lend(link.channel, lease.job, tag)
            else:
                lease.unposted[tag] = Chunk(*announcement)
                what = route.group, route.source_head, route.heads, blocks, nbytes
                how = route.target, len(piece), theirs, skip
                move = moves.Send(link.channel, lease.job, tag, *what, *how)
            lease.open_moves += 1
            lease.nbytes += nbytes
            self._movers[route.source](move)
        self._restart(lease)

    def _pieces(
        self, peer: Hello, pull: Pull, route: plan.Route, table: Table, span: range
    ) -> Iterator[range]:
        paged, costs = self._pool.groups[route.group], self._costs
        ours, theirs = paged.tokens_per_block, peer.layout.tokens_per_block
        if pull.mapped:
            return plan.mapped(span, route.block_bytes, blocks_for(theirs, ours), costs)
        direct: Iterable[plan.Run] = ()
        their_runs = pull.wants[route.group].runs
        if their_runs and ours == theirs and paged.block_major and route.heads == paged.heads:
            blocks = table.blocks[span.start - table.first : span.stop - table.first]
            our_runs = plan.long_runs(blocks, span.start, route.block_bytes, costs)
            direct = plan.shared_runs(our_runs, their_runs, route.block_bytes, costs)
        slot_bytes = min(self._hello.slot_bytes, peer.slot_bytes)
        return plan.plan(span, direct, route.block_bytes, slot_bytes, costs)

    def _on_posted(self, lease: Lease, tag: int, transport: str) -> None:
        link = lease.link
        assert link
        assert link.peer
        link.transport = transport
        if "tcp" in transport and not (self._config.allow_tcp and link.peer.allow_tcp):
            self._fail(lease, TransferError("UCX fell back to TCP, and allow_tcp is false"))
        # Even for a lease that has ended: the receiver drains it, and that completes the send.
        link.wire.send(lease.unposted.pop(tag))
        self._restart(lease)

    def _on_done(self, lease: Lease, tag: int) -> None:
        self._restart(lease)
        if lease.payload is None:
            _lap(lease, sending=True)
        if not lease.open_moves:
            self._send(lease)

    def _on_broken(self, link: Link, error: TransferError) -> None:
        assert link.attachment is not None
        link.wire.send(messages.Reset(link.attachment, str(error)))
        self._close_channel(link, error)

    # Ending.

    def _restart(self, lease: Lease) -> None:
        """The clock runs from the end of prefill, and whenever a send is open."""
        if lease.open_moves or (lease.payload is not None and not lease.settled):
            lease.silence.restart()
        else:
            lease.silence.stop()
            if lease.settled:
                self.jobs.pop(lease.job, None)

    def _expire(self, lease: Lease) -> None:
        timeout_ms = self._config.kv_transfer_timeout_ms
        what = "the receiver was silent" if lease.link else "nobody collected the blocks"
        self._fail(lease, TransferTimeout(f"{what} for kv_transfer_timeout_ms ({timeout_ms})"))
        self._cancel_moves(lease, overdue=True)

    def _fail(self, lease: Lease, error: TransferError) -> None:
        if not lease.settled:
            if lease.link and not lease.mute:
                _refuse(lease.link, lease.claim, error)
            self._cancel_moves(lease)
            self._end(lease, error)

    def _end(self, lease: Lease, outcome: Receipt | TransferError) -> None:
        """The blocks are free at once. A send may still read them, but nothing will commit it."""
        del self.live[lease.transfer_id]
        lease.cap.cancel()
        self.stats.in_flight -= 1
        used = TransferError("the ticket has been used")
        self._remember(lease.transfer_id, used if isinstance(outcome, Receipt) else outcome)
        self._settle(lease, outcome)
        self._restart(lease)
        self._hand_back(lease, lease.free)

    def _remember(self, transfer_id: str, error: TransferError) -> None:
        self._endings[transfer_id] = type(error), str(error)
        if len(self._endings) > REMEMBERED_ENDINGS:
            del self._endings[next(iter(self._endings))]

    def _ending(self, transfer_id: str) -> TransferError:
        kind, reason = self._endings.get(transfer_id, (TransferError, "the ticket is unknown"))
        return kind(reason)


def _lap(lease: Lease, sending: bool) -> None:
    """During prefill, count only the time in which a send was open."""
    now = time.perf_counter()
    lease.hidden_seconds += (now - lease.started) * sending
    lease.started = now


def _refuse(link: Link, claim: int, error: TransferError) -> None:
    link.wire.send(messages.Refuse(claim, str(error), isinstance(error, TransferTimeout)))


def _valid(transfer_id: str) -> str:
    try:
        return convert(transfer_id, Id)
    except ValidationError:
        raise ValueError("a transfer id is up to 128 letters, digits, '.', '_' and '-'") from None


def _check_size(payload: bytes) -> None:
    if len(payload) > messages.MAX_PAYLOAD_BYTES:
        raise ValueError(f"a payload is at most {messages.MAX_PAYLOAD_BYTES} bytes")
