"""Where the engine meets the transfer: who owns a sequence's blocks at each moment of a hand-off.

Blocks are lent to a transfer before it can touch them, and only the transfer gives them back.
"""

import asyncio
import logging
from functools import partial

import msgspec

from kvrelay.builtin.engine.engine import Engine
from kvrelay.builtin.engine.sequence import Sequence, State
from kvrelay.builtin.worker.watcher import Watcher
from kvrelay.core.errors import KVRelayError, TransferCancelled, TransferError
from kvrelay.core.handoff import ContextLeg
from kvrelay.core.hashing import prompt_digest
from kvrelay.core.sampling import SampledToken
from kvrelay.core.tasks import spawn
from kvrelay.core.ticket import Ticket, new_id
from kvrelay.node.handoff import Inbound, Outbound
from kvrelay.transfer import Claim, Lease, Receipt

log = logging.getLogger(__name__)


class Prefill(msgspec.Struct, frozen=True, array_like=True):
    """What ctx knows of a prompt besides its KV. It travels in the Commit."""

    first_token: SampledToken
    num_cached: int
    queue_seconds: float | None
    seconds: float | None
    prompt_alternatives: int | None = None  # None unless the prompt's scores follow
    prompt_scores: list[SampledToken] = []


def scores_fit(num_tokens: int, alternatives: int) -> bool:
    """Whether a commit's payload has room for them. A score takes 23 bytes, an alternative 15."""
    return num_tokens * (23 + 15 * alternatives) <= 500_000


class Prefills:
    """Ctx's side: prefills a prompt and leases its blocks."""

    def __init__(self, engine: Engine, outbound: Outbound) -> None:
        self._engine = engine
        self._outbound = outbound

    async def lease(self, sequence: Sequence, leg: ContextLeg) -> Lease:
        """Returns after the prefill, or under `generation_first` as soon as it has its blocks."""
        transfer_id = leg.transfer_id or new_id()
        released = TransferCancelled(f"transfer {transfer_id} was released")
        with self._outbound.preparing(
            transfer_id, partial(self._engine.remove, sequence, released)
        ):
            watcher = Watcher(sequence)
            self._engine.add(sequence)
            try:
                await watcher.leaves(State.WAITING)
                if leg.style == "context_first":
                    await watcher.leaves(State.RUNNING)
                return self._offer(watcher, transfer_id)
            except BaseException:
                self._end(sequence)
                raise

    def _offer(self, watcher: Watcher, transfer_id: str) -> Lease:
        sequence = watcher.sequence
        digest, free = prompt_digest(sequence.tokens, sequence.salt), partial(self._end, sequence)
        self._engine.lend(sequence)
        lease = self._outbound.offer(
            transfer_id, sequence.request_id, len(sequence.tokens), digest, free
        )
        if sequence.state is State.PREFILLED:
            lease.finish(sequence.tables, _encode(sequence))
        else:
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
        if sequence.error and not lease.promise.done():  # its request has been answered
            log.warning("the prefill of transfer %s failed: %s", lease.transfer_id, sequence.error)
        lease.release()


class Arrivals:
    """Gen's side: queues a sequence, pulls its KV, and starts it decoding at the Commit."""

    def __init__(self, engine: Engine, inbound: Inbound) -> None:
        self._engine = engine
        self._inbound = inbound

    async def receive(self, watcher: Watcher, ticket: Ticket) -> tuple[Receipt, Prefill]:
        """Once this returns the sequence is the caller's to remove from the engine."""
        sequence = watcher.sequence
        claim = self._inbound.claim(ticket, sequence.request_id)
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
        self._inbound.decline(ticket, request_id)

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
    times = sequence.queue_seconds, sequence.prefill_seconds
    scores = sequence.params.prompt_logprobs, sequence.prompt_scores
    return msgspec.msgpack.encode(Prefill(sequence.output[0], sequence.num_cached, *times, *scores))


def _decode(receipt: Receipt) -> Prefill:
    try:
        return msgspec.msgpack.decode(receipt.payload, type=Prefill)
    except msgspec.DecodeError as error:
        raise TransferError(f"ctx's commit holds no first token: {error}") from None
