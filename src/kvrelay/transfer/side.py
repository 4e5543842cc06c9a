"""What the sender's and the receiver's state machines share: links, promises and fault points.

Neither does I/O. Events come in as method calls; messages go out through each link's wire, and
commands through each rank's mover.
"""

import asyncio
import itertools
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from kvrelay.core.config import TransceiverConfig
from kvrelay.core.errors import TransferCancelled, TransferError, TransferTimeout
from kvrelay.core.faults import Faults, Point
from kvrelay.core.layout import BlockTable, blocks_for
from kvrelay.core.ticket import PROTOCOL_VERSION, new_id, sign, signatures_match
from kvrelay.transfer import messages, moves
from kvrelay.transfer.clock import Clock, Deadline
from kvrelay.transfer.link import Link, Wire
from kvrelay.transfer.messages import Hello, Message, ProtocolError
from kvrelay.transfer.plan import COSTS, Blocks
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.staging import slot_bytes

log = logging.getLogger(__name__)


class Receipt(Struct, frozen=True):
    """A committed transfer."""

    payload: bytes
    nbytes: int
    seconds: float  # of copying alone: no wait in a queue or for prefill
    hidden_seconds: float  # the part of that which ran during prefill
    transport: str


class Stats(Struct):
    in_flight: int = 0
    completed: int = 0
    timed_out: int = 0
    cancelled: int = 0
    failed: int = 0
    bytes: int = 0


class Table(NamedTuple):
    """A checked BlockTable."""

    blocks: Blocks
    start: int  # a token
    first: int  # the position of blocks[0] in the sequence


class Transfer:
    """What a lease and a claim share."""

    promise: asyncio.Future[Receipt]
    silence: Deadline

    def __init__(self, job: int, transfer_id: str, request_id: str, now: float) -> None:
        self.job, self.transfer_id, self.request_id, self.born = job, transfer_id, request_id, now
        self.link: Link | None = None
        self.channel: int | None = None  # where its moves are, once it is pulled
        self.tables: list[Table] = []
        self.open_moves = 0
        self.nbytes = 0
        self.started = 0.0  # the pull, or the end of prefill if that came later
        self.settled = False
        self.passed: set[Point] = set()
        self.paused = False  # by a fault
        self.mute = False


T = TypeVar("T", bound=Transfer)


class Side(ABC, Generic[T]):
    def __init__(
        self,
        pool: Pool,
        movers: Sequence[Callable[[moves.Command], None]],
        clock: Clock,
        *,
        model: str,
        config: TransceiverConfig,
        secret: str | None = None,
        faults: Faults | None = None,
        fence: Callable[[], None] = lambda: None,
        expect_answer: Callable[[], None] = lambda: None,
        can_map: bool = False,
    ) -> None:
        self.epoch = new_id()
        self.links: list[Link] = []
        self.jobs: dict[int, T] = {}  # every transfer that is unsettled, or has a move open
        self.stats = Stats()
        self.closed = False
        self._pool, self._movers, self._clock = pool, movers, clock
        self._fence, self._expect_answer = fence, expect_answer
        self._config, self._secret, self._faults = config, secret, faults or Faults()
        self._costs = COSTS[pool.device.type]
        self._numbers = itertools.count(1)  # for jobs, channels and tags, so none ever repeats
        self._hello = Hello(
            version=PROTOCOL_VERSION,
            epoch=self.epoch,
            proof="",
            model=model,
            layout=pool.layout,
            ranks=len(movers),
            slot_bytes=slot_bytes(pool, config),
            timeout_ms=config.kv_transfer_timeout_ms,
            allow_tcp=config.allow_tcp,
            mappable=pool.device.type if can_map else None,
        )

    def on_message(self, link: Link, message: Message) -> None:
        """Raises ProtocolError, which the caller hands back to `on_lost`."""
        match message:
            case messages.Reject(reason):
                self.drop(link, TransferError(f"{link.name} refused the link: {reason:.500}"))
                return
            case Hello() if link.peer is None:
                self._greet(link, message)
                link.peer = message
                self._start_heartbeat(link, message.timeout_ms / 1000)
            case _ if link.peer is None or isinstance(message, Hello):
                raise ProtocolError("a link begins with one Hello")
            case messages.Ping():
                pass
            case _:
                self._handle(link, message)
        link.silence.restart()

    def on_lost(self, link: Link, cause: Exception) -> None:
        if isinstance(cause, ProtocolError):
            log.warning("closing the link to %s: %s", link.name, cause)
            link.wire.send(messages.Reject(str(cause)))
        self.drop(link, TransferError(f"the link to {link.name} failed: {cause}"))

    def on_report(self, rank: int, report: moves.Report) -> None:
        match report:
            case moves.Done(job, tag, ok):
                transfer = self.jobs[job]
                transfer.open_moves -= 1
                if not ok:
                    self._fail(transfer, TransferError("a UCX operation failed"))
                self._on_done(transfer, tag)
            case moves.Posted(job, tag, transport):
                self._on_posted(self.jobs[job], tag, transport)
            case moves.Opened(channel, address):
                self._gather(channel, rank, address, self._on_opened)
            case moves.Mapped(channel, readable):
                self._gather(channel, rank, readable, self._on_mapped)
            case moves.Broken(channel, reason):
                if link := self._link_of(channel):
                    log.warning("resetting the link to %s: %s", link.name, reason)
                    self._on_broken(link, TransferError(f"the link was reset: {reason}"))

    def drop(self, link: Link, error: TransferError) -> None:
        if link not in self.links:
            return
        self.links.remove(link)
        link.silence.stop()
        if link.heartbeat:
            link.heartbeat.stop()
        link.wire.close()
        self._close_channel(link, error)
        for transfer in self._transfers_on(link):
            self._fail(transfer, error)

    def close(self) -> None:
        self.closed = True
        error = TransferError("the worker is shutting down")
        for transfer in list(self.jobs.values()):
            self._fail(transfer, error)
        for link in list(self.links):
            self.drop(link, error)

    def describe(self, transfer: Transfer) -> dict[str, Any]:
        return {
            "transfer_id": transfer.transfer_id,
            "request_id": transfer.request_id,
            "peer": transfer.link and transfer.link.name,
            "state": "waiting" if transfer.channel is None else "moving",
            "blocks": sum(len(table.blocks) for table in transfer.tables),
            "age_ms": round(1000 * (self._clock.time() - transfer.born)),
        }

    @abstractmethod
    def _greet(self, link: Link, peer: Hello) -> None: ...

    @abstractmethod
    def _handle(self, link: Link, message: Message) -> None: ...

    @abstractmethod
    def _on_opened(self, link: Link, addresses: list[bytes]) -> None: ...

    @abstractmethod
    def _on_done(self, transfer: T, tag: int) -> None: ...

    @abstractmethod
    def _on_broken(self, link: Link, error: TransferError) -> None: ...

    @abstractmethod
    def _fail(self, transfer: T, error: TransferError) -> None:
        """Does nothing to a settled transfer."""

    def _on_posted(self, transfer: T, tag: int, transport: str) -> None:
        """Only a sender's movers report this."""

    def _on_mapped(self, link: Link, readable: list[bool]) -> None:
        """Only a receiver's movers report this."""

    def _on_heartbeat(self, link: Link) -> None:
        link.wire.send(messages.Ping())

    # Links.

    def _add_link(self, wire: Wire, name: str) -> Link:
        link = Link(wire, name)
        # Twice the timeout, so that a transfer's own clock is the first to run out.
        silent = TransferTimeout(f"{name} has gone silent")
        link.silence = Deadline(
            self._clock, 2 * self._config.timeout, lambda: self.drop(link, silent)
        )
        link.silence.restart()
        self.links.append(link)
        return link

    def _say_hello(self, link: Link, peer_epoch: str) -> None:
        proof = sign(self._secret, "hello", self.epoch, peer_epoch)
        link.wire.send(msgspec.structs.replace(self._hello, proof=proof))

    def _authenticate(self, peer: Hello) -> None:
        expected = sign(self._secret, "hello", peer.epoch, self.epoch)
        if not signatures_match(peer.proof, expected):
            raise ProtocolError(
                "the two do not share a cluster secret, or the sender has restarted"
            )

    def _start_heartbeat(self, link: Link, peer_timeout: float) -> None:
        def beat() -> None:
            heartbeat.restart()
            self._on_heartbeat(link)

        heartbeat = Deadline(self._clock, min(peer_timeout, self._config.timeout) / 3, beat)
        link.heartbeat = heartbeat
        heartbeat.restart()

    def _open_channel(self, link: Link, peers: list[bytes]) -> None:
        link.channel = next(self._numbers)
        self._tell_movers(moves.Open(link.channel, peers))

    def _close_channel(self, link: Link, error: TransferError) -> None:
        """Ends what was pulled over the link. What was not, and the connection, go on."""
        channel, link.channel, link.attachment = link.channel, None, None
        link.answers, link.ready, link.mapped = {}, False, False
        if channel is not None:
            self._tell_movers(moves.Close(channel))
            for transfer in self._transfers_on(link):
                if transfer.channel == channel:
                    self._fail(transfer, error)

    def _gather(
        self, channel: int, rank: int, answer: Any, then: Callable[[Link, list[Any]], None]
    ) -> None:
        if link := self._link_of(channel):
            link.answers[rank] = answer
            if len(link.answers) == len(self._movers):
                then(link, [link.answers.pop(rank) for rank in range(len(self._movers))])

    def _link_of(self, channel: int) -> Link | None:
        return next((link for link in self.links if link.channel == channel), None)

    def _transfers_on(self, link: Link) -> list[T]:
        return [transfer for transfer in self.jobs.values() if transfer.link is link]

    def _tell_movers(self, command: moves.Command) -> None:
        for mover in self._movers:
            mover(command)

    # Transfers.

    def _add(self, transfer: T, expire: Callable[[], None], release: Callable[[], None]) -> None:
        transfer.promise = self._clock.create_future()
        transfer.promise.add_done_callback(lambda _: release())  # in case it was cancelled
        transfer.silence = Deadline(self._clock, self._config.timeout, expire)
        self.jobs[transfer.job] = transfer
        self.stats.in_flight += 1

    def _settle(self, transfer: T, outcome: Receipt | TransferError) -> None:
        """The one place where a promise is kept or broken."""
        transfer.settled = True
        match outcome:
            case Receipt():
                assert transfer.link
                self.stats.completed += 1
                self.stats.bytes += outcome.nbytes
                transfer.link.nbytes += outcome.nbytes
                transfer.link.seconds += outcome.seconds
            case TransferTimeout():
                self.stats.timed_out += 1
            case TransferCancelled():
                self.stats.cancelled += 1
            case _:
                self.stats.failed += 1
        if transfer.promise.cancelled() or self._clock.is_closed():
            return
        if isinstance(outcome, Receipt):
            transfer.promise.set_result(outcome)
        else:
            transfer.promise.set_exception(outcome)
            transfer.promise.exception()  # nobody has to await it

    def _hand_back(self, transfer: T, free: Callable[[], object]) -> None:
        """`free` is the caller's code. If it raises, the link's other transfers must still end."""
        try:
            free()
        except Exception:
            log.exception("`free` raised for transfer %s", transfer.transfer_id)

    def _receipt(self, transfer: T, commit: messages.Commit) -> Receipt:
        hidden = commit.hidden_seconds
        seconds = time.perf_counter() - transfer.started + hidden
        return Receipt(commit.payload, transfer.nbytes, seconds, hidden, commit.transport)

    def _cancel_moves(self, transfer: T, overdue: bool = False) -> None:
        if transfer.open_moves and transfer.link and transfer.channel == transfer.link.channel:
            assert transfer.channel is not None
            self._tell_movers(moves.Cancel(transfer.channel, transfer.job, overdue))

    def _checked(self, tables: Iterable[BlockTable], num_tokens: int) -> list[Table]:
        """Raises ValueError unless each table reaches `num_tokens`, with blocks of the pool."""
        if num_tokens < 1:
            raise ValueError("a transfer needs at least one token")
        checked, size = [], self._pool.layout.tokens_per_block
        for table, group in zip(tables, self._pool.groups, strict=True):
            first = table.start // size
            needed = blocks_for(num_tokens, size) - first if table.start < num_tokens else 0
            blocks = np.array(table.blocks[:needed], np.int32)
            if len(blocks) < needed or table.start < 0:
                raise ValueError(f"tokens {table.start} to {num_tokens} need {needed} blocks")
            if needed and blocks.view(np.uint32).max() >= group.blocks:
                raise ValueError(f"a block number is outside the pool's {group.blocks} blocks")
            checked.append(Table(blocks, table.start, first))
        return checked

    def _passes(self, transfer: T, point: Point, resume: Callable[[T], None]) -> bool:
        """Whether the transfer may go past a fault point now. A delay ends in `resume`."""
        if not self._faults.rules or point in transfer.passed:
            return True
        transfer.passed.add(point)
        rule = self._faults.fire(point, transfer.request_id)
        if rule is None:
            return True

        def go_on() -> None:
            transfer.paused = False
            resume(transfer)

        transfer.paused, transfer.mute = True, rule.action == "drop"
        if rule.action == "error":
            self._fail(transfer, TransferError(str(rule.error())))
        elif rule.action == "delay":
            self._clock.call_later(rule.ms / 1000, go_on)
        return False
