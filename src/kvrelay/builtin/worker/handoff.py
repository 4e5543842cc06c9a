"""Where the engine meets the transfer: who owns a sequence's blocks at each moment of a hand-off.

Blocks are lent to a transfer before it can touch them, and only the transfer gives them back.
"""

import asyncio
import logging
from contextlib import suppress
from functools import partial

import msgspec

from kvrelay.builtin.engine.engine import Engine
from kvrelay.builtin.engine.sequence import Sequence, State
from kvrelay.builtin.worker.watcher import Watcher
from kvrelay.core.errors import BadRequest, KVRelayError, TransferCancelled, TransferError
from kvrelay.core.handoff import ContextLeg
from kvrelay.core.hashing import prompt_digest
from kvrelay.core.sampling import SampledToken
from kvrelay.core.tasks import spawn
from kvrelay.core.ticket import Ticket, new_id
from kvrelay.transfer import Claim, Lease, Receipt, Receiver, Sender

log = logging.getLogger(__name__)


class Prefill(msgspec.Struct, frozen=True, array_like=True):
    """What ctx knows of a prompt besides its KV. It travels in the Commit."""

    first_token: SampledToken
    num_cached: int
    queue_seconds: float | None
    seconds: float | None
    prompt_alternatives: int | None = None  # None unless the prompt's scores follow
    prompt_scores: list[SampledToken] = []

    @classmethod
    def of(cls, sequence: Sequence) -> "Prefill":
        times = sequence.queue_seconds, sequence.prefill_seconds
        scores = sequence.params.prompt_logprobs, sequence.prompt_scores
        return cls(sequence.output[0], sequence.num_cached, *times, *scores)


def scores_fit(num_tokens: int, alternatives: int) -> bool:
    """Whether a commit's payload has room for them. A score takes 23 bytes, an alternative 15."""
    return num_tokens * (23 + 15 * alternatives) <= 500_000


class Outbound:
    """Ctx's side: prefills a prompt and leases its blocks."""

    def __init__(self, engine: Engine, sender: Sender) -> None:
        self._engine = engine
        self._sender = sender
        self._unleased: dict[str, Sequence] = {}

    async def lease(self, sequence: Sequence, leg: ContextLeg) -> Lease:
        """Returns after the prefill, or under `generation_first` as soon as it has its blocks."""
        transfer_id = leg.transfer_id or new_id()
        self._sender.check(transfer_id)
        if transfer_id in self._unleased:
            raise BadRequest(f"transfer {transfer_id} is already under way")
        watcher = Watcher(sequence)
        self._engine.add(sequence)
        self._unleased[transfer_id] = sequence
        try:
            await watcher.leaves(State.WAITING)
            if leg.style == "context_first":
                await watcher.leaves(State.RUNNING)
            return self._offer(watcher, transfer_id)
        except BaseException:
            self._end(sequence)
            raise
        finally:
            del self._unleased[transfer_id]

    def release(self, transfer_id: str) -> None:
        """End a hand-off at whatever stage it is, even one that has yet to arrive."""
        self._sender.release(transfer_id)
        if sequence := self._unleased.get(transfer_id):
            self._engine.remove(sequence, TransferCancelled(f"transfer {transfer_id} was released"))

    def _offer(self, watcher: Watcher, transfer_id: str) -> Lease:
        sequence = watcher.sequence
        prefilled = sequence.state is State.PREFILLED
        self._engine.lend(sequence)
        lease = self._sender.offer(
            sequence.tables if prefilled else None,
            num_tokens=len(sequence.tokens),
            digest=prompt_digest(sequence.tokens, sequence.salt),
            free=partial(self._end, sequence),
            payload=_encode(sequence) if prefilled else b"",
            transfer_id=transfer_id,
            request_id=sequence.request_id,
        )
        lease.promise.add_done_callback(partial(_log_ending, sequence, transfer_id))
        if not prefilled:
            spawn(_feed(lease, watcher))
        return lease

    def _end(self, sequence: Sequence) -> None:
        self._engine.remove(sequence)
        self._engine.reclaim(sequence)


async def _feed(lease: Lease, watcher: Watcher) -> None:
    """Pass each step's KV to a lease that was offered before its prefill."""
    sequence = watcher.sequence
    while sequence.state is State.RUNNING:
        # A cached prefix may still be on its way from the host tier until a step has run.
        ready = sequence.num_computed if sequence.num_computed > sequence.blocks.num_cached else 0
        lease.advance(sequence.tables, ready)
        await watcher.changed()
    if sequence.state is State.PREFILLED:
        lease.finish(sequence.tables, _encode(sequence))
    else:
        lease.release()


def _log_ending(sequence: Sequence, transfer_id: str, promise: asyncio.Future[Receipt]) -> None:
    """By now the request has been answered, so nobody else would tell of a failure."""
    if error := sequence.error or promise.exception():
        level = logging.INFO if isinstance(error, TransferCancelled) else logging.WARNING
        log.log(level, "freed the blocks of transfer %s: %s", transfer_id, error)


class Inbound:
    """Gen's side: queues a sequence, pulls its KV, and starts it decoding at the Commit."""

    def __init__(self, engine: Engine, receiver: Receiver) -> None:
        self._engine = engine
        self._receiver = receiver

    async def receive(self, watcher: Watcher, ticket: Ticket) -> tuple[Receipt, Prefill]:
        """Once this returns the sequence is the caller's to remove from the engine."""
        sequence = watcher.sequence
        claim = self._receiver.claim(ticket, request_id=sequence.request_id)
        claim.promise.add_done_callback(partial(self._settle, sequence))
        try:
            self._engine.scheduler.check(sequence)
            await claim.connected()  # first, so that an unreachable ctx holds no blocks here
            self._engine.add(sequence)
            await watcher.leaves(State.WAITING, State.RESERVED)
            self._pull(claim, sequence)
            await watcher.leaves(State.RECEIVING)
            receipt = claim.promise.result()
            return receipt, _decode(receipt)
        except BaseException:
            self._engine.remove(sequence)
            claim.release()
            raise

    def refuse(self, ticket: Ticket, request_id: str) -> None:
        """Tell ctx that its lease will not be collected."""
        with suppress(KVRelayError):  # a ticket that cannot be claimed has no lease to free
            self._receiver.claim(ticket, request_id=request_id).release()

    def release(self, transfer_id: str) -> None:
        self._receiver.release(transfer_id)

    def _pull(self, claim: Claim, sequence: Sequence) -> None:
        self._engine.lend(sequence)
        try:
            claim.pull(
                sequence.blocks.missing,
                num_tokens=len(sequence.tokens),
                digest=prompt_digest(sequence.tokens, sequence.salt),
                free=partial(self._engine.reclaim, sequence),
            )
        except BaseException:
            self._engine.reclaim(sequence)
            raise

    def _settle(self, sequence: Sequence, promise: asyncio.Future[Receipt]) -> None:
        """A callback, since committed blocks must be taken back even if the request is gone."""
        if error := promise.exception():
            assert isinstance(error, KVRelayError)
            self._engine.remove(sequence, error)
            return
        try:
            self._engine.commit(sequence, _decode(promise.result()).first_token)
        except TransferError as unreadable:
            self._engine.remove(sequence, unreadable)
            self._engine.reclaim(sequence)


def _encode(sequence: Sequence) -> bytes:
    return msgspec.msgpack.encode(Prefill.of(sequence))


def _decode(receipt: Receipt) -> Prefill:
    try:
        return msgspec.msgpack.decode(receipt.payload, type=Prefill)
    except msgspec.DecodeError as error:
        raise TransferError(f"ctx's commit holds no first token: {error}") from None
