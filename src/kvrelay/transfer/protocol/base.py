"""What the sender's and the receiver's state machines share: links, and transfers' promises."""

import asyncio
import itertools
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
from msgspec import Struct

from kvrelay.core.config import TransceiverConfig
from kvrelay.core.errors import TransferCancelled, TransferError, TransferTimeout
from kvrelay.core.stats import FailedTransfer, LiveTransfer
from kvrelay.core.ticket import PROTOCOL_VERSION, new_id, sign, signatures_match
from kvrelay.transfer.geometry.chunks import Table
from kvrelay.transfer.protocol import messages
from kvrelay.transfer.protocol.clock import Clock, Deadline
from kvrelay.transfer.protocol.commands import Command, RankReport
from kvrelay.transfer.protocol.link import Link
from kvrelay.transfer.protocol.messages import Hello, Message, ProtocolError, Terms
from kvrelay.transfer.protocol.ports import Memory

log = logging.getLogger(__name__)

SHUTTING_DOWN = "the worker is shutting down"
_FAILURES_KEPT = 16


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


class Transfer:
    """What a lease and a claim share."""

    TRANSITIONS: ClassVar[Mapping[Any, set[Any]]]

    state: Enum
    promise: asyncio.Future[Receipt]
    silence: Deadline
    num_tokens: int
    digest: bytes
    free: Callable[[], object]

    def __init__(self, job: int, transfer_id: str, request_id: str, now: float) -> None:
        self.job, self.transfer_id, self.request_id, self.born = job, transfer_id, request_id, now
        self.tables: list[Table] = []

    def enter(self, state: Enum) -> None:
        assert state in self.TRANSITIONS[self.state], f"{self.state} cannot lead to {state}"
        self.state = state


T = TypeVar("T", bound=Transfer)
L = TypeVar("L", bound=Link)


class BaseProtocol(ABC, Generic[T, L]):
    def __init__(
        self,
        memory: Memory,
        ranks: Sequence[Callable[[Command], None]],
        clock: Clock,
        *,
        model: str,
        config: TransceiverConfig,
        backend: messages.Backend,
        secret: str | None,
    ) -> None:
        self.epoch = new_id()
        self.links: list[L] = []
        self.stats = Stats()
        self._failures: deque[tuple[float, str, str, str]] = deque(maxlen=_FAILURES_KEPT)
        self.closed: str | None = None  # why
        self._memory, self._ranks, self._clock = memory, ranks, clock
        self._config, self._secret = config, secret
        self._numbers = itertools.count(1)  # for jobs and links
        allowed = config.allow_tcp, config.allow_mapped_reads, config.verify_transfers
        self._hello = Hello(
            version=PROTOCOL_VERSION,
            epoch=self.epoch,
            proof="",
            model=model,
            layout=memory.layout,
            ranks=len(ranks),
            timeout_ms=config.kv_transfer_timeout_ms,
            terms=Terms(backend, config.staging_mib << 20, *allowed),
        )

    def on_message(self, link: L, message: Message) -> None:
        """Raises ProtocolError, which the caller hands back to `on_lost`."""
        link.silence.restart()
        match message:
            case messages.Reject(reason):
                self.drop(link, TransferError(f"{link.name} refused the link: {reason:.500}"))
            case Hello() if link.peer is None:
                self._on_hello(link, message)
            case _ if link.peer is None or isinstance(message, Hello):
                raise ProtocolError("a link begins with one Hello")
            case _:
                self._handle(link, message)

    def on_lost(self, link: L, cause: Exception) -> None:
        if isinstance(cause, ProtocolError):
            log.warning("closing the link to %s: %s", link.name, cause)
            link.wire.send(messages.Reject(str(cause)))
        self.drop(link, TransferError(f"the link to {link.name} failed: {cause}"))

    def drop(self, link: L, error: TransferError) -> None:
        if link in self.links:
            self.links.remove(link)
            link.silence.stop()
            if link.heartbeat:
                link.heartbeat.stop()
            link.wire.close()
            self._on_dropped(link, error)

    def on_error(self, number: int, cause: Exception) -> None:
        """Something that worked for the job or the link with that number has raised."""
        log.error("a transfer's callback or background task failed", exc_info=cause)
        error = TransferError(f"{type(cause).__name__}: {cause}")
        for transfer in self.transfers():
            if transfer.job == number:
                self.fail(transfer, error)
        for link in list(self.links):
            if link.number == number:
                self.drop(link, error)

    def close(self, reason: str = SHUTTING_DOWN) -> None:
        self.closed = self.closed or reason
        error = TransferError(self.closed)
        for transfer in self.transfers():
            self.fail(transfer, error)
        for link in list(self.links):
            self.drop(link, error)

    def failures(self) -> list[FailedTransfer]:
        now = self._clock.time()
        return [
            {"request_id": id, "code": code, "message": message, "age_ms": round(1000 * (now - at))}
            for at, id, code, message in self._failures
        ]

    @abstractmethod
    def transfers(self) -> list[T]:
        """All that have not ended."""

    @abstractmethod
    def describe(self, transfer: T) -> LiveTransfer: ...

    @abstractmethod
    def fail(self, transfer: T, error: TransferError) -> None:
        """Does nothing to a transfer whose promise is settled."""

    @abstractmethod
    def on_report(self, rank: int, report: RankReport) -> None: ...

    @abstractmethod
    def _greet(self, link: L, peer: Hello) -> None: ...

    @abstractmethod
    def _handle(self, link: L, message: Message) -> None: ...

    @abstractmethod
    def _on_dropped(self, link: L, error: TransferError) -> None: ...

    def _on_heartbeat(self, link: L) -> None:
        link.wire.send(messages.Ping())

    # Links.

    def _add_link(self, link: L) -> None:
        # Twice the timeout, so that a transfer's own clock is the first to run out.
        silent = TransferTimeout(f"{link.name} has gone silent")
        link.silence = Deadline(
            self._clock, 2 * self._config.timeout, lambda: self.drop(link, silent)
        )
        link.silence.restart()
        self.links.append(link)

    def _say_hello(self, link: L, peer_epoch: str) -> None:
        proof = sign(self._secret, "hello", self.epoch, peer_epoch)
        link.wire.send(msgspec.structs.replace(self._hello, proof=proof))

    def _on_hello(self, link: L, peer: Hello) -> None:
        if not signatures_match(peer.proof, sign(self._secret, "hello", peer.epoch, self.epoch)):
            raise ProtocolError(
                "the two do not share a cluster secret, or the sender has restarted"
            )
        self._greet(link, peer)
        link.peer, link.terms = peer, self._hello.terms & peer.terms

        def beat() -> None:
            heartbeat.restart()
            self._on_heartbeat(link)

        link.timeout = min(peer.timeout_ms / 1000, self._config.timeout)
        link.heartbeat = heartbeat = Deadline(self._clock, link.timeout / 3, beat)
        heartbeat.restart()

    # Transfers.

    def _add(self, transfer: T, expire: Callable[[], None]) -> None:
        def release_if_cancelled(promise: asyncio.Future[Receipt]) -> None:
            if promise.cancelled():
                self.fail(transfer, released())

        transfer.promise = self._clock.create_future()
        transfer.promise.add_done_callback(release_if_cancelled)
        transfer.silence = Deadline(self._clock, self._config.timeout, expire)
        self.stats.in_flight += 1

    def _settle(self, transfer: T, outcome: Receipt | TransferError) -> None:
        """The one place where a promise is kept or broken."""
        match outcome:
            case Receipt():
                self.stats.completed += 1
                self.stats.bytes += outcome.nbytes
            case TransferTimeout():
                self.stats.timed_out += 1
                self._note_failure(transfer, outcome)
            case TransferCancelled():
                self.stats.cancelled += 1
            case _:
                self.stats.failed += 1
                self._note_failure(transfer, outcome)
        if transfer.promise.cancelled() or self._clock.is_closed():
            return
        if isinstance(outcome, Receipt):
            transfer.promise.set_result(outcome)
        else:
            transfer.promise.set_exception(outcome)
            transfer.promise.exception()  # nobody has to await it

    def _note_failure(self, transfer: Transfer, error: TransferError) -> None:
        self._failures.append((self._clock.time(), transfer.request_id, error.code, str(error)))

    def _hand_back(self, transfer: T) -> None:
        """`free` is the caller's code. If it raises, the link's other transfers must still end.

        So even a request to end the program waits until this change of state is complete.
        """
        try:
            if asyncio.iscoroutine(result := transfer.free()):
                result.close()
                raise TypeError("`free` returned a coroutine, which nobody will await")
        except (KeyboardInterrupt, SystemExit) as request:
            if not self._clock.is_closed():
                self._clock.call_later(0, partial(_raise, request))
        except BaseException:
            log.exception("`free` raised for transfer %s", transfer.transfer_id)

    def _describe(self, transfer: T, link: Link | None, moving: bool) -> LiveTransfer:
        return {
            "transfer_id": transfer.transfer_id,
            "request_id": transfer.request_id,
            "peer": link.name if link else None,
            "state": "moving" if moving else "waiting",
            "blocks": sum(len(table.blocks) for table in transfer.tables),
            "age_ms": round(1000 * (self._clock.time() - transfer.born)),
        }


def _raise(error: BaseException) -> None:
    raise error


def released() -> TransferCancelled:
    return TransferCancelled("the transfer was released")
