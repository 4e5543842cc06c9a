"""Loans of cached prefixes: one worker lends one, and another pulls it instead of computing it.

A loan is a lease like any other. Neither side ever waits for free blocks, so two workers that
pull from each other cannot deadlock: whichever has no room gives its pull up.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

from kvrelay.builtin.cache.allocation import Allocation
from kvrelay.builtin.engine.engine import Engine
from kvrelay.core.config import Role
from kvrelay.core.errors import TransferError
from kvrelay.core.handoff import Borrowing, Loan, LoanRequest, Timings
from kvrelay.core.hashing import prompt_digest
from kvrelay.node.handoff import Inbound, Outbound
from kvrelay.transfer import Claim, Receipt

log = logging.getLogger(__name__)


class Lender:
    def __init__(
        self, engine: Engine, outbound: Outbound, role: Role, their_size: Callable[[], int]
    ) -> None:
        self._engine = engine
        self._role = role
        self._outbound = outbound
        self._their_block_size = their_size

    async def lend(self, request: LoanRequest, request_id: str) -> Loan | None:
        """Lease the longest prefix of the prompt that is cached in either tier, if any is."""
        tokens, salt = request.tokens, request.cache_salt
        reserve = self._engine.scheduler.blocks.reserve_to_lend
        if not (blocks := self._engine.guarded(reserve, tokens, salt, self._their_block_size())):
            return None
        prefix = tokens[: blocks.num_cached]
        digest, free = prompt_digest(prefix, salt), partial(self._engine.free, blocks)
        try:
            await self._engine.prepare(blocks)
            lease = self._outbound.offer(request.transfer_id, request_id, len(prefix), digest, free)
        except BaseException:
            free()
            raise
        lease.finish(blocks.tables)
        lease.promise.add_done_callback(partial(self._settle, prefix, salt))
        return Loan(lease.ticket, len(prefix))

    def _settle(self, prefix: list[int], salt: str | None, loan: asyncio.Future[Receipt]) -> None:
        """A ctx's copy is now the spare one. A gen's will save it part of the next hand-off."""
        if not loan.exception() and self._role == "ctx":
            self._engine.scheduler.blocks.demote(prefix, salt)


class Borrower:
    """Pulls a loan into the prefix cache, where the prompt's prefill then finds it."""

    def __init__(self, engine: Engine, inbound: Inbound) -> None:
        self._engine = engine
        self._inbound = inbound
        # One pull at a time of each prefix, so that a burst moves the one that it shares only once.
        self._turns = WeakValueDictionary[bytes, asyncio.Lock]()

    async def borrow(self, asked: Borrowing, request_id: str) -> Timings:
        """Say how the pull went. One that fails or is slow only leaves the cache as it was."""
        started, loan = time.monotonic(), asked.loan
        try:
            async with asyncio.timeout(loan.patience_ms and loan.patience_ms / 1000):
                timings = await self._borrow(asked, request_id)
        except TimeoutError:
            timings = Timings(pull_error=f"the pull took over {loan.patience_ms} ms")
        except TransferError as error:
            timings = Timings(pull_error=str(error))
        if timings.pull_error:
            log.warning("computing a prefix that could not be pulled: %s", timings.pull_error)
        timings.pull_ms = round(1000 * (time.monotonic() - started), 3)
        return timings

    async def _borrow(self, asked: Borrowing, request_id: str) -> Timings:
        claim = self._inbound.claim(asked.loan.ticket, request_id)
        try:
            await claim.connected()  # first, so that an unreachable lender holds no blocks here
            prefix = asked.tokens[: asked.loan.num_tokens]
            digest = prompt_digest(prefix, asked.cache_salt)
            async with self._turns.setdefault(digest, asyncio.Lock()):
                return await self._pull(claim, prefix, asked.cache_salt, digest)
        finally:
            claim.release()

    async def _pull(
        self, claim: Claim, prefix: list[int], salt: str | None, digest: bytes
    ) -> Timings:
        blocks = self._engine.guarded(self._engine.scheduler.blocks.reserve_to_borrow, prefix, salt)
        if blocks is None:
            return Timings()
        free = partial(self._engine.free, blocks)
        if blocks.num_cached == len(prefix) and not any(table.blocks for table in blocks.missing):
            free()
            return Timings()
        try:
            await self._engine.prepare(blocks)
            claim.pull(blocks.missing, num_tokens=len(prefix), digest=digest, free=free)
        except BaseException:
            free()
            raise
        claim.promise.add_done_callback(partial(self._keep, blocks, prefix))
        await asyncio.wait([claim.promise])
        receipt = claim.promise.result()
        return Timings(
            pulled_tokens=len(prefix) - blocks.num_cached,
            pull_copy_ms=round(1000 * receipt.seconds, 3),
            pull_transport=receipt.transport,
        )

    def _keep(self, blocks: Allocation, prefix: list[int], pull: asyncio.Future[Receipt]) -> None:
        """A callback, since committed blocks must be taken back even if the request is gone."""
        if not pull.exception():
            scheduler = self._engine.scheduler
            scheduler.blocks.advance(blocks, prefix, len(prefix))
            scheduler.tokens.pulled += len(prefix) - blocks.num_cached
            self._engine.free(blocks)
