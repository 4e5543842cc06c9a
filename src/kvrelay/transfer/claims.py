"""The receiver's state machine. Blocks count after a commit, and are freed only once quiet."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from kvrelay.core.errors import TransferCancelled, TransferError, TransferTimeout
from kvrelay.core.layout import BlockTable
from kvrelay.core.ticket import Ticket
from kvrelay.transfer import messages, moves, plan
from kvrelay.transfer.link import Link, Wire, pair
from kvrelay.transfer.messages import Chunk, Hello, Message, ProtocolError
from kvrelay.transfer.side import Side, Transfer

log = logging.getLogger(__name__)

MAX_RUNS = 4096  # of a group, in one Pull; any further ones travel packed


class Claim(Transfer):
    """A ticket in a receiver's hands. It keeps the lease alive, and holds nothing until `pull`."""

    owner: "Claims"
    link: Link
    linked: asyncio.Future[None]
    error: TransferError | None = None

    free: Callable[[], object] | None = None  # set by `pull`
    num_tokens: int
    digest: bytes
    announced: list[bytearray]  # for each route, a flag for each block
    commit: messages.Commit | None = None
    expiries = 0

    async def connected(self) -> None:
        """Wait until a pull could start. Raises if the claim has failed."""
        if not self.linked.done():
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
    ) -> None:
        """Fill each table from its `start` up to `num_tokens`.

        If `promise` succeeds, the blocks are the caller's again. If it fails, they must be left
        alone until `free` is called, which is once nothing can write to them any more. Slots of the
        first and last blocks outside the range are undefined afterwards.
        """
        self.owner.pull(self, tables, num_tokens, digest, free)

    def release(self) -> None:
        """Give the transfer up, unless it has ended. The sender frees its blocks at once."""
        self.owner.release(self)


class Claims(Side[Claim]):
    def __init__(self, *args: Any, dial: Callable[[Ticket], Wire], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._dial = dial
        self._by_sender: dict[tuple[str, str, int], Link] = {}

    @property
    def stuck(self) -> int:
        claims = (claim for claim in self.jobs.values() if claim.expiries > 1)
        return sum(len(table.blocks) for claim in claims for table in claim.tables)

    def claim(self, ticket: Ticket, request_id: str = "") -> Claim:
        if self.closed:
            raise TransferError("the worker is shutting down")
        if not ticket.is_authentic(self._secret):
            self.stats.failed += 1
            raise TransferError("the ticket's signature is wrong")
        claim = Claim(next(self._numbers), ticket.transfer_id, request_id, self._clock.time())
        claim.owner, claim.link = self, self._link_to(ticket)
        claim.linked = self._clock.create_future()
        self._add(claim, lambda: self._expire(claim), claim.release)
        claim.link.wire.send(messages.Renew(claim.job, claim.transfer_id))
        if claim.link.ready:
            claim.linked.set_result(None)
        else:
            claim.silence.restart()
        return claim

    def pull(
        self,
        claim: Claim,
        tables: Sequence[BlockTable],
        num_tokens: int,
        digest: bytes,
        free: Callable[[], object],
    ) -> None:
        if claim.error:
            raise claim.error
        if claim.free:
            raise ValueError("a claim is pulled once")
        claim.started = time.perf_counter()
        claim.tables = self._checked(tables, num_tokens)
        claim.num_tokens, claim.digest, claim.free = num_tokens, digest, free
        claim.silence.restart()
        self._ask(claim)
        self._fence()

    def release(self, claim: Claim) -> None:
        if not claim.settled:
            self._fail(claim, TransferCancelled("the transfer was released"))

    def drop(self, link: Link, error: TransferError) -> None:
        self._by_sender = {key: ours for key, ours in self._by_sender.items() if ours is not link}
        super().drop(link, error)

    # Links.

    def _link_to(self, ticket: Ticket) -> Link:
        key = ticket.epoch, ticket.host, ticket.port
        if key not in self._by_sender:
            link = self._add_link(self._dial(ticket), f"{ticket.host}:{ticket.port}")
            self._by_sender[key] = link
            self._say_hello(link, ticket.epoch)
        return self._by_sender[key]

    def _greet(self, link: Link, peer: Hello) -> None:
        if not any(key[0] == peer.epoch for key, ours in self._by_sender.items() if ours is link):
            raise ProtocolError("the sender has restarted since it gave out the ticket")
        self._authenticate(peer)
        link.routes = pair(peer, self._hello)
        self._open_channel(link, [])

    def _on_opened(self, link: Link, addresses: list[bytes]) -> None:
        assert link.channel is not None
        link.attachment = link.channel
        link.wire.send(messages.Attach(link.channel, addresses))

    def _on_expose(self, link: Link, expose: messages.Expose) -> None:
        assert link.peer
        if len(expose.exposures) != link.peer.ranks or link.ready:
            raise ProtocolError("an Expose answers an Attach, with one pool for each rank")
        if not self._hello.mappable or self._hello.mappable != link.peer.mappable:
            self._on_ready(link)
            return
        for rank, mover in enumerate(self._movers):
            sources = {route.source for route in link.routes if route.target == rank}
            needed = [e if source in sources else b"" for source, e in enumerate(expose.exposures)]
            mover(moves.Map(expose.attachment, needed))

    def _on_mapped(self, link: Link, readable: list[bool]) -> None:
        link.mapped = all(readable) and self._config.allow_mapped_reads
        self._on_ready(link)

    def _on_ready(self, link: Link) -> None:
        link.ready = True
        for claim in self._transfers_on(link):
            if not claim.linked.done():
                claim.linked.set_result(None)
                if not claim.free:
                    claim.silence.stop()
            self._ask(claim)

    def _on_broken(self, link: Link, error: TransferError) -> None:
        if not link.ready:  # it never opened, so another try would fare no better
            self.drop(link, error)
        else:
            self._close_channel(link, error)
            self._open_channel(link, [])

    def _on_heartbeat(self, link: Link) -> None:
        super()._on_heartbeat(link)
        for claim in self._transfers_on(link):
            if not claim.settled and claim.channel is None and not claim.paused:
                link.wire.send(messages.Renew(claim.job, claim.transfer_id))

    # Receiving.

    def _ask(self, claim: Claim) -> None:
        link = claim.link
        waits = claim.settled or claim.paused or not claim.free or not link.ready
        if waits or claim.channel is not None or not self._passes(claim, "gen.pull", self._ask):
            return
        assert link.attachment is not None
        claim.channel = link.channel
        wants = [self._want(claim, group) for group in range(len(claim.tables))]
        what = claim.digest, claim.num_tokens, wants, link.mapped
        link.wire.send(messages.Pull(claim.job, claim.transfer_id, link.attachment, *what))
        claim.announced = [bytearray(len(claim.tables[r.group].blocks)) for r in link.routes]
        self._expect_answer()

    def _want(self, claim: Claim, group: int) -> messages.Want:
        table, paged = claim.tables[group], self._pool.groups[group]
        runs = []
        if paged.block_major and not claim.link.mapped:
            route = next(route for route in claim.link.routes if route.group == group)
            if route.heads == paged.heads:
                runs = plan.long_runs(table.blocks, table.first, route.block_bytes, self._costs)
        return messages.Want(table.start, runs[:MAX_RUNS])

    def _handle(self, link: Link, message: Message) -> None:
        match message:
            case Chunk() if message.attachment == link.attachment:
                self._on_chunk(link, message)
            case messages.Expose() if message.attachment == link.attachment:
                self._on_expose(link, message)
            case messages.Reset(attachment, reason) if attachment == link.attachment:
                self._on_broken(link, TransferError(f"{link.name}: {reason:.500}"))
            case messages.Progress(number) if claim := self._pulled(link, number):
                claim.started = time.perf_counter()
                claim.silence.restart()
            case messages.Commit(number) if claim := self._pulled(link, number):
                if any(0 in flags for flags in claim.announced):
                    raise ProtocolError("a Commit came before all of its blocks")
                claim.commit, link.transport = message, message.transport
                self._conclude(claim)
            case messages.Refuse(number, reason, timed_out) if claim := self._live(link, number):
                claim.mute = True  # if the ticket was not ours, a Release would end another's lease
                kind = TransferTimeout if timed_out else TransferError
                self._fail(claim, kind(f"{link.name}: {reason:.500}"))

    def _on_chunk(self, link: Link, chunk: Chunk) -> None:
        if chunk.route >= len(link.routes):
            raise ProtocolError("a Chunk names a route that does not exist")
        route, claim = link.routes[chunk.route], self._pulled(link, chunk.claim)
        if bool(chunk.origin) != link.mapped or len(chunk.origin) % 4:
            raise ProtocolError("a Chunk names the sender's blocks just for a mapped read")
        if claim is None:
            lender = route.source if link.mapped else None
            self._movers[route.target](moves.Drain(chunk.attachment, chunk.tag, lender))
            return
        table, flags = claim.tables[route.group], claim.announced[chunk.route]
        start = chunk.first - table.first
        stop = start + chunk.count
        if start < 0 or stop > len(flags) or 1 in flags[start:stop]:
            raise ProtocolError("a Chunk repeats blocks, or has some that were not asked for")
        flags[start:stop] = b"\1" * chunk.count
        blocks, nbytes = table.blocks[start:stop].tobytes(), chunk.count * route.block_bytes
        what = route.group, route.target_head, route.heads, blocks, nbytes
        move = chunk.attachment, claim.job, chunk.tag, *what
        claim.open_moves += 1
        claim.nbytes += nbytes
        claim.silence.restart()
        if link.mapped:
            read = moves.Read(*move, route.source, chunk.origin, route.source_head, chunk.skip)
            self._movers[route.target](read)
        else:
            self._movers[route.target](moves.Receive(*move))

    def _on_done(self, claim: Claim, tag: int) -> None:
        if not claim.settled:
            claim.silence.restart()
            if not claim.open_moves:
                self._expect_answer()
        self._conclude(claim)

    def _live(self, link: Link, number: int) -> Claim | None:
        claim = self.jobs.get(number)
        return claim if claim and claim.link is link and not claim.settled else None

    def _pulled(self, link: Link, number: int) -> Claim | None:
        claim = self._live(link, number)
        return claim if claim and claim.channel is not None else None

    # Ending.

    def _expire(self, claim: Claim) -> None:
        timeout_ms = self._config.kv_transfer_timeout_ms
        silent = f"{claim.link.name} was silent for kv_transfer_timeout_ms ({timeout_ms})"
        claim.expiries += 1
        self._fail(claim, TransferTimeout(silent))
        if claim.open_moves and claim.expiries == 1:
            self._cancel_moves(claim, overdue=True)
            claim.silence.restart()
        elif claim.open_moves:
            log.error("transfer %s can still be written; its blocks stay held", claim.transfer_id)

    def _fail(self, claim: Claim, error: TransferError) -> None:
        if claim.settled:
            return
        claim.error = error
        if not claim.mute:
            timed_out = isinstance(error, TransferTimeout)
            claim.link.wire.send(messages.Release(claim.job, claim.transfer_id, timed_out))
        if not claim.linked.done() and not self._clock.is_closed():
            claim.linked.set_result(None)
        self._settle(claim, error)
        self._cancel_moves(claim)
        claim.silence.restart()
        self._conclude(claim)

    def _conclude(self, claim: Claim) -> None:
        """Hand the blocks back, one way or the other, as soon as nothing can write to them."""
        if claim.open_moves or claim.job not in self.jobs:
            return
        if not claim.settled:
            if claim.commit is None:
                return
            if claim.promise.cancelled():  # nobody is left to take the blocks
                self.release(claim)
                return
            self._settle(claim, self._receipt(claim, claim.commit))
        claim.silence.stop()
        del self.jobs[claim.job]
        self.stats.in_flight -= 1
        if claim.error and claim.free:
            self._hand_back(claim, claim.free)
