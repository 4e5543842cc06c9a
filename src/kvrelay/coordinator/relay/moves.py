"""Moves a stream off a gen that drains, with its KV.

The next gen first pulls the stream's blocks, while the old one goes on decoding. Then the old one's
events are left unread while the next one resumes the stream. Only when that has something new for
the client is the old leg closed, so a move that fails leaves the stream where it was.
"""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from weakref import WeakKeyDictionary

from msgspec.structs import replace
from prometheus_client import Counter

from kvrelay.coordinator.fleet.leases import Leases
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.proxy.dialect import Dialect, RoutedByLoad
from kvrelay.coordinator.proxy.legs import Decoded, DecodeLeg, decode
from kvrelay.coordinator.relay.picker import Picks
from kvrelay.coordinator.routing.router import RoutedLeg
from kvrelay.core.errors import KVRelayError, TransferError, Unavailable
from kvrelay.core.handoff import LoanRequest
from kvrelay.core.tasks import first_of, spawn

log = logging.getLogger(__name__)

_PULLS_AT_ONCE = 2  # to one gen. More would only slow the stream that is changing over
_LONGEST_PAUSE_SECONDS = 2.0
_FIRST_RETRY_SECONDS = 0.25


class Moved(Exception):
    """It ends the old leg."""

    def __init__(self, leg: asyncio.Task[Decoded]) -> None:
        self.leg = leg


@dataclass
class _Turns:
    pulling: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_PULLS_AT_ONCE))
    # One at a time, so that no client's pause includes another's.
    changing_over: asyncio.Lock = field(default_factory=asyncio.Lock)


_turns = WeakKeyDictionary[Member, _Turns]()


class StreamMove:
    """It tries for as long as the gen drains."""

    def __init__(self, dialect: Dialect, picks: Picks, first: DecodeLeg, outcomes: Counter) -> None:
        """`first` is the leg with which the attempt began."""
        self._dialect, self._picks, self._first, self._outcomes = dialect, picks, first, outcomes
        self._old = picks.routes["gen"].candidate
        self._request, self._stream = first.request, first.stream
        self._leg: asyncio.Task[Decoded] | None = None
        self._task = spawn(self._run())

    @property
    def is_over(self) -> bool:
        return self._task.done()

    def cancel(self) -> None:
        for task in filter(None, [self._task, self._leg]):
            task.cancel()

    async def _run(self) -> None:
        wait = _FIRST_RETRY_SECONDS
        while self._old.state == "draining":
            if route := self._picks.pick_successor():
                try:
                    await self._try(route)
                    return
                except (KVRelayError, TimeoutError) as error:
                    self._outcomes.labels("failed").inc()
                    log.warning("the stream stays on %s: %r", self._old.client.name, error)
                    wait *= 4  # its client may have felt the try
            await asyncio.sleep(wait)

    async def _try(self, route: RoutedLeg[Member]) -> None:
        turns = _turns.setdefault(route.candidate, _Turns())
        try:
            async with turns.pulling:
                was_pulled = await self._stock_cache(route.candidate)
                async with turns.changing_over:
                    await self._change_over(route)
        finally:
            self._stream.interlude = None
            if self._picks.routes.get("gen") is not route:
                route.finish(monotonic(), ok=False)
        self._outcomes.labels("pulled" if was_pulled else "computed").inc()

    async def _stock_cache(self, gen: Member) -> bool:
        """Returns whether the old gen has lent the KV."""
        dialect, patience = self._dialect, self._dialect.query_patience
        if gen.state != "serving":
            raise Unavailable(f"{gen.client.name} has left the rotation since it was picked")
        if not self._request.tokens:
            with suppress(RoutedByLoad):
                self._request = await dialect.tokenize(self._request, gen)
        if not (self._request.tokens and self._request.can_borrow):
            return False
        tokens = [*self._request.tokens, *(self._stream.output_tokens or ())]
        so_far, loan = replace(self._request, tokens=tokens), None
        leases = Leases(self._old, so_far.id, dialect.config.transfer_timeout)
        try:
            if dialect.config.pulls_prefixes and self._old.status.lends_prefixes:
                asked = LoanRequest(tokens, so_far.salt, leases.new())
                loan = await dialect.ask_for_loan(so_far, self._old, asked, patience)
            await dialect.stock_cache(so_far, gen, loan, dialect.patience)
        finally:
            leases.release()
        return loan is not None

    async def _change_over(self, route: RoutedLeg[Member]) -> None:
        outcome = asyncio.get_running_loop().create_future()

        async def interlude() -> None:
            try:
                leg = await self._begin_leg(route)
            except (KVRelayError, TimeoutError) as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)
                raise Moved(leg)

        self._stream.interlude = interlude
        await asyncio.wait([outcome], timeout=_LONGEST_PAUSE_SECONDS)
        if self._stream.interlude is interlude:
            raise Unavailable("it stands still, and can change over only at a token")
        await outcome

    async def _begin_leg(self, route: RoutedLeg[Member]) -> asyncio.Task[Decoded]:
        gen, has_taken_over = route.candidate, asyncio.Event()
        if gen.state != "serving" or gen.mismatch(self._old, self._request.model):
            raise Unavailable(f"{gen.client.name} has changed since it was picked")

        def note_output() -> None:
            if has_taken_over.is_set():
                self._first.on_output()
            else:
                self._picks.change_gen(route)
                has_taken_over.set()

        resumed = replace(
            self._first,
            request=self._stream.resumed(self._request),
            gen=gen,
            params=None,
            transfer_ids=[],
            before={gen: gen.status},
            on_output=note_output,
        )
        leg = self._leg = asyncio.create_task(decode(self._dialect, resumed))
        ended = asyncio.wait([leg], timeout=_LONGEST_PAUSE_SECONDS)
        await first_of(has_taken_over.wait(), ended)
        if has_taken_over.is_set():
            return leg
        if leg.cancel():
            raise TimeoutError(f"it would have paused for over {_LONGEST_PAUSE_SECONDS:g} s")
        raise leg.exception() or TransferError("its new leg was aborted")
