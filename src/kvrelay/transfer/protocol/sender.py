"""The sender's state machine. It moves no bytes: it lets a receiver read, and ends leases."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from operator import index
from typing import Any, ClassVar, NamedTuple

from msgspec.structs import replace

from kvrelay.core.errors import TransferCancelled, TransferError, TransferTimeout
from kvrelay.core.layout import BlockTable
from kvrelay.core.recent import Recent
from kvrelay.core.stats import LiveTransfer
from kvrelay.core.ticket import Ticket, new_id
from kvrelay.transfer.protocol import arguments, commands, messages
from kvrelay.transfer.protocol.base import BaseProtocol, Receipt, Transfer, released
from kvrelay.transfer.protocol.clock import Timer
from kvrelay.transfer.protocol.link import Link, pair
from kvrelay.transfer.protocol.messages import Grant, Hello, Message, ProtocolError, Word
from kvrelay.transfer.protocol.ports import Event, OwnWords, Wire

USED = "the ticket has been used"


class LeaseState(Enum):
    OFFERED = auto()  # nobody has claimed it
    GRANTED = auto()  # the holder has the grant, and may begin to read at any moment
    RECALLED = auto()  # the holder has been asked to give it back
    PULLED = auto()  # the holder is reading, and the ticket is used
    ENDED = auto()


OFFERED, GRANTED, RECALLED, PULLED, ENDED = LeaseState


class Claimant(NamedTuple):
    link: Link
    claim: int  # the receiver's number for it


class Lease(Transfer):
    """Blocks that wait for a receiver. `ticket` collects them, and `promise` tells how it ended."""

    TRANSITIONS: ClassVar = {
        OFFERED: {GRANTED, PULLED, ENDED},
        GRANTED: {RECALLED, PULLED, OFFERED, ENDED},
        RECALLED: {PULLED, OFFERED, ENDED},
        PULLED: {ENDED},
        ENDED: set(),
    }

    state = OFFERED
    ticket: Ticket
    owner: "SenderProtocol"
    cap: Timer
    word: Word

    ready_tokens = 0
    payload: bytes | None = None  # set by `finish`
    grant: Grant  # of the tokens whose kernels have ended
    granted: Grant | None = None  # what the holder has

    claimants: list[Claimant]  # the earliest first
    holder: Claimant | None = None
    rival: Claimant | None = None  # it has pulled, and waits for the holder's answer to a Recall

    def advance(
        self, tables: Sequence[BlockTable] | None, ready_tokens: int, *, event: Event | None = None
    ) -> None:
        """Let the first `ready_tokens` go. Any call shows the receiver that prefill is alive."""
        self.owner.advance(self, tables, ready_tokens, event)

    def finish(
        self, tables: Sequence[BlockTable], payload: bytes = b"", *, event: Event | None = None
    ) -> None:
        """All tokens are written. The timeout runs from here, and `payload` goes in the receipt."""
        self.owner.finish(self, tables, payload, event)

    def release(self) -> None:
        """End the lease now, unless it has ended."""
        if self.state is not ENDED:
            self.owner.release(self.transfer_id)


class SenderProtocol(BaseProtocol[Lease, Link]):
    def __init__(
        self, *args: Any, table: OwnWords, allow_insecure_bind: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.address = "127.0.0.1", 1  # where receivers connect; set once that is known
        self.leases: dict[str, Lease] = {}
        self._table = table
        self._rank_addresses: dict[int, bytes] = {}
        # Why recent transfers ended, for whoever comes late. A release can come before the offer.
        self._endings = Recent[str, tuple[type[TransferError], str]]()
        for rank in self._ranks:
            rank(commands.Listen(self._hello.terms, bool(self._secret or allow_insecure_bind)))

    # The caller.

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
        event: Event | None = None,
    ) -> Lease:
        self._memory.check_thread()
        transfer_id = arguments.checked_id(transfer_id) if transfer_id else new_id()
        self.check(transfer_id)
        arguments.check_free(free)
        lease = Lease(next(self._numbers), transfer_id, request_id, self._clock.time())
        lease.owner, lease.free, lease.claimants = self, free, []
        lease.num_tokens = arguments.checked_length(num_tokens)
        lease.digest = arguments.checked_bytes("digest", digest, messages.MAX_DIGEST_BYTES)
        lease.ticket = self.ticket_for(transfer_id)
        if tables is not None:
            self._take(lease, tables, lease.num_tokens, payload, event)
        lease.word = self._table.add()
        lease.grant = Grant(0, lease.word, lease.digest, lease.num_tokens, 0, [], None)
        self._add(lease, partial(self._expire, lease))
        self.leases[transfer_id] = lease
        too_old = f"the lease reached max_lease_ms ({1000 * self._config.max_lease:.0f})"
        lease.cap = self._clock.call_later(
            self._config.max_lease, partial(self.fail, lease, TransferTimeout(too_old))
        )
        if tables is not None:
            self._grant_once_written(lease, event)
        return lease

    def advance(
        self, lease: Lease, tables: Sequence[BlockTable] | None, ready: int, event: Event | None
    ) -> None:
        if self._is_prefilling(lease):
            if tables is not None and index(ready) > lease.ready_tokens:
                self._take(lease, tables, min(index(ready), lease.num_tokens), None, event)
                self._grant_once_written(lease, event)
            if lease.state is PULLED:
                self._tell_holder(lease, messages.Progress)

    def finish(
        self, lease: Lease, tables: Sequence[BlockTable], payload: bytes, event: Event | None
    ) -> None:
        if self._is_prefilling(lease):
            self._take(lease, tables, lease.num_tokens, payload or b"", event)
            self._grant_once_written(lease, event)

    def release(self, transfer_id: str) -> None:
        self._memory.check_thread()
        if lease := self.leases.get(transfer_id):
            self.fail(lease, released())
        elif transfer_id not in self._endings:
            self._remember(transfer_id, released())

    def check(self, transfer_id: str) -> None:
        if self.closed:
            raise TransferError(self.closed)
        if transfer_id in self.leases:
            raise TransferError(f"the transfer id {transfer_id} is in use")
        if transfer_id in self._endings:
            raise self._ending(transfer_id)

    def ticket_for(self, transfer_id: str) -> Ticket:
        timeout_ms = self._config.kv_transfer_timeout_ms
        return Ticket(transfer_id, self.epoch, *self.address, timeout_ms).signed(self._secret)

    def transfers(self) -> list[Lease]:
        return list(self.leases.values())

    def describe(self, transfer: Lease) -> LiveTransfer:
        claimant = transfer.holder or next(iter(transfer.claimants), None)
        return self._describe(
            transfer, claimant.link if claimant else None, transfer.state is PULLED
        )

    def _is_prefilling(self, lease: Lease) -> bool:
        self._memory.check_thread()
        return lease.state is not ENDED and lease.payload is None

    def _take(
        self,
        lease: Lease,
        tables: Sequence[BlockTable],
        ready: int,
        payload: bytes | None,
        event: Event | None,
    ) -> None:
        """If this raises, the lease is as it was."""
        arguments.check_event(event)
        if payload is not None:
            payload = arguments.checked_bytes("payload", payload, messages.MAX_PAYLOAD_BYTES)
        lease.tables = arguments.checked_tables(tables, ready, self._memory)
        lease.ready_tokens, lease.payload = ready, payload

    # Granting.

    def _grant_once_written(self, lease: Lease, event: Event | None) -> None:
        tables = [(table.blocks.tobytes(), table.start) for table in lease.tables]
        grant = replace(
            lease.grant, ready_tokens=lease.ready_tokens, tables=tables, payload=lease.payload
        )
        self._renew(lease)
        self._memory.after_kernels(lease.job, event, partial(self._on_written, lease, grant))

    def _on_written(self, lease: Lease, grant: Grant) -> None:
        lease.grant = grant
        self._update(lease)

    def _update(self, lease: Lease) -> None:
        """Keep the holder's grant up to date.

        The first claim gets it at once, so that its pull will wait for no message.
        """
        if lease.state is OFFERED and lease.claimants:
            lease.holder = lease.claimants[0]
            lease.enter(GRANTED)
        if lease.state in (GRANTED, PULLED) and lease.grant is not lease.granted:
            lease.granted = lease.grant
            self._tell_holder(lease, lambda claim: replace(lease.grant, claim=claim))

    def _on_returned(self, lease: Lease) -> None:
        lease.enter(OFFERED)
        rival, lease.holder, lease.rival, lease.granted = lease.rival, None, None, None
        if rival:
            self._begin(lease, rival)
        else:
            self._update(lease)

    def _begin(self, lease: Lease, puller: Claimant) -> None:
        lease.enter(PULLED)
        for other in lease.claimants:
            if other != puller:
                _refuse(other, TransferError(USED))
        lease.claimants, lease.holder, lease.rival = [puller], puller, None
        self._update(lease)

    def _tell_holder(self, lease: Lease, message: Callable[[int], Message]) -> None:
        assert lease.holder
        lease.holder.link.wire.send(message(lease.holder.claim))

    # Links, and the receivers' messages.

    def accept(self, wire: Wire, name: str) -> Link:
        self._add_link(link := Link(next(self._numbers), wire, name))
        if self.closed:  # it was already on its way in
            self.drop(link, TransferError(self.closed))
        return link

    def on_report(self, rank: int, report: commands.RankReport) -> None:
        assert isinstance(report, commands.Listening)
        self._rank_addresses[rank] = report.address
        for link in self.links:
            if link.peer:
                self._welcome(link)

    def _greet(self, link: Link, peer: Hello) -> None:
        pair(self._hello, peer, self._memory.itemsizes)
        self._say_hello(link, peer.epoch)
        self._welcome(link)

    def _welcome(self, link: Link) -> None:
        if len(self._rank_addresses) == len(self._ranks):
            addresses = [address for _, address in sorted(self._rank_addresses.items())]
            link.wire.send(messages.Welcome(addresses, self._table.descriptor))

    def _handle(self, link: Link, message: Message) -> None:
        if not isinstance(message, messages.AboutClaim):
            return
        claimant, lease = Claimant(link, message.claim), self.leases.get(message.transfer_id)
        if lease is None or (lease.state is PULLED and claimant != lease.holder):
            if isinstance(message, messages.Renew | messages.Pull):
                error = TransferError(USED) if lease else self._ending(message.transfer_id)
                _refuse(claimant, error)
            return
        match message:
            case messages.Renew() | messages.Arrived():
                if claimant not in lease.claimants:
                    lease.claimants.append(claimant)
                self._renew(lease)
                self._update(lease)
            case messages.Pull() if lease.state is not PULLED:
                self._on_pull(lease, claimant, message)
            case messages.Return() if lease.state is RECALLED and claimant == lease.holder:
                self._on_returned(lease)
            case messages.Done():
                self._on_done(lease, link, message)
            case messages.Release():
                kind = TransferTimeout if message.timed_out else TransferCancelled
                self.fail(lease, kind("the receiver gave the transfer up"))

    def _on_pull(self, lease: Lease, puller: Claimant, pull: messages.Pull) -> None:
        if (pull.digest, pull.num_tokens) != (lease.digest, lease.num_tokens):
            # The lease stays, so a wrong ticket cannot spoil the request that it belongs to.
            cause = "the ticket is for another prompt, or for other weights or settings"
            _refuse(puller, TransferError(cause))
            self._forget(lease, puller)
            return
        self._renew(lease)
        if lease.holder in (None, puller):
            self._begin(lease, puller)
        elif lease.rival in (None, puller):
            lease.rival = puller
            if lease.state is GRANTED:
                lease.enter(RECALLED)
                self._tell_holder(lease, messages.Recall)
        else:
            _refuse(puller, TransferError(USED))
            self._forget(lease, puller)

    def _on_done(self, lease: Lease, link: Link, done: messages.Done) -> None:
        if lease.state is not PULLED or lease.payload is None:
            raise ProtocolError("a Done came before the whole grant")
        link.transport, link.mapped = done.transport, done.mapped
        link.nbytes += done.nbytes
        link.seconds += done.seconds
        times = done.seconds, done.hidden_seconds
        self._end(lease, Receipt(lease.payload, done.nbytes, *times, done.transport))

    def _forget(self, lease: Lease, claimant: Claimant) -> None:
        """It will never read."""
        lease.claimants = [other for other in lease.claimants if other != claimant]
        if claimant == lease.rival:
            lease.rival = None
        if claimant == lease.holder:
            self._on_returned(lease)

    def _on_dropped(self, link: Link, error: TransferError) -> None:
        for lease in self.transfers():
            lost = [claimant for claimant in lease.claimants if claimant.link is link]
            if lost and (lease.holder in lost or len(lost) == len(lease.claimants)):
                self.fail(lease, error)
            elif lease.state is not ENDED:
                for claimant in lost:
                    self._forget(lease, claimant)

    # Ending.

    def fail(self, transfer: Lease, error: TransferError) -> None:
        if transfer.state is not ENDED:
            for claimant in transfer.claimants:
                _refuse(claimant, error)
            self._end(transfer, error)

    def _renew(self, lease: Lease) -> None:
        """The clock runs from the end of prefill."""
        if lease.payload is not None:
            lease.silence.restart()

    def _expire(self, lease: Lease) -> None:
        timeout_ms = self._config.kv_transfer_timeout_ms
        what = "the receiver was silent" if lease.claimants else "nobody collected the blocks"
        self.fail(lease, TransferTimeout(f"{what} for kv_transfer_timeout_ms ({timeout_ms})"))

    def _end(self, lease: Lease, outcome: Receipt | TransferError) -> None:
        """The blocks are free at once. A receiver may still read them, but finds the word gone."""
        lease.enter(ENDED)
        del self.leases[lease.transfer_id]
        lease.silence.stop()
        lease.cap.cancel()
        self.stats.in_flight -= 1
        self._remember(
            lease.transfer_id, TransferError(USED) if isinstance(outcome, Receipt) else outcome
        )
        self._settle(lease, outcome)
        self._table.clear(lease.word)
        self._hand_back(lease)

    def _remember(self, transfer_id: str, error: TransferError) -> None:
        self._endings[transfer_id] = type(error), str(error)

    def _ending(self, transfer_id: str) -> TransferError:
        kind, reason = self._endings.get(transfer_id, (TransferError, "the ticket is unknown"))
        return kind(reason)


def _refuse(claimant: Claimant, error: TransferError) -> None:
    timed_out = isinstance(error, TransferTimeout)
    claimant.link.wire.send(messages.Refuse(claimant.claim, str(error), timed_out))
