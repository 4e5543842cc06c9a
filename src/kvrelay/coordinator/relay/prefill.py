"""One attempt's work on its ctx, from the pull of a prefix to the release of its leases."""

import asyncio
from collections.abc import Callable
from functools import partial
from time import monotonic

from kvrelay.coordinator.fleet.leases import Leases
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.observe.timelines import Timeline, ms_since
from kvrelay.coordinator.proxy import legs
from kvrelay.coordinator.proxy.dialect import Dialect, Interrupted, Prefilled
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.coordinator.relay.picker import Picks
from kvrelay.coordinator.relay.pulls import PrefixPull
from kvrelay.coordinator.relay.retries import Blame
from kvrelay.core.errors import BadRequest, KVRelayError, TooLarge, TransferError, TransferTimeout
from kvrelay.core.handoff import LoadOutcome, Loan, Timings
from kvrelay.http.client import Disconnected

_SHORT_QUEUE = 4  # legs on a ctx. Behind more, gen will have changed by the time of the prefill


class CtxWork:
    # None if gen has to compute the prompt after all. A late reply replaces an early ticket.
    result: Prefilled | None = None
    running: asyncio.Task[Prefilled] | None = None  # ctx's leg, if gen's began before its reply
    is_overlapped = False
    _promised: tuple[Member, int] | None = None  # tokens that are set aside on a gen

    def __init__(
        self,
        dialect: Dialect,
        picks: Picks,
        timeline: Timeline,
        report_problem: Callable[[str], None],
        timeout: float,
    ) -> None:
        """`picks` has picked the ctx. `timeout` is T."""
        self._dialect, self._picks, self._timeline = dialect, picks, timeline
        self._report_problem = report_problem
        self._route = picks.routes["ctx"]
        self.ctx = self._route.candidate
        self.leases = Leases(self.ctx, timeline.request_id, timeout)

    def decide_overlap(self, request: ClientRequest) -> None:
        """Whether gen gets the request during its prefill."""
        style = self._dialect.style
        if style != "context_first" and self._dialect.can_overlap(request, self.ctx):
            self.is_overlapped = style != "auto" or self._set_room_aside(request.most_tokens)

    async def run(self, request: ClientRequest) -> None:
        """Until the decode leg can begin."""
        await (self._pull_and_send(request) if self._route.pull else self._send(request))
        if self.result and not self.is_overlapped:
            self.end_load()

    def end_load(self, ok: bool = True) -> None:
        """The prefill no longer counts as ctx's load. Only the first call matters.

        That comes with ctx's reply, or in an overlap with gen's first sign that it has the KV.
        """
        self._route.finish(monotonic(), ok)
        if self._promised:
            (gen, tokens), self._promised = self._promised, None
            gen.promised_tokens -= tokens

    async def judge(self, error: KVRelayError, gen: Member) -> Blame:
        """For a decode leg that has failed before any output, which ctx's leg may have caused.

        Under `auto`, what could not have happened without the overlap costs no retry.
        """
        if not (self.running and isinstance(error, TransferError)):
            return Blame(error, gen)
        is_auto, was_prefilling = self._dialect.style == "auto", not self.running.done()
        if isinstance(error, Disconnected) or gen.state == "down":
            return Blame(error, gen, is_excused=is_auto and was_prefilling)
        if was_prefilling and not is_auto:
            return Blame(error, gen)
        try:
            result = await self.running
        except (BadRequest, TooLarge):
            raise
        except KVRelayError as cause:
            return Blame(cause, self.ctx)
        if is_auto and result.was_preempted:
            return Blame(Interrupted("ctx preempted the prefill that gen was following"), gen)
        if is_auto and was_prefilling and isinstance(error, TransferTimeout):
            slow = "a step of the prefill that gen was following outlasted its timeout"
            return Blame(Interrupted(slow), gen)
        return Blame(error, gen)

    def settle_leases(self, gen: Member, timings: Timings | None, then: Callable[[], None]) -> None:
        """Once gen has answered: learn from what it loaded, and release what it has left.

        Without its `timings`, gen is asked later. `then` is called when all is known.
        """
        assert self.result
        tokens = len(self.result.request.tokens)
        learn = partial(self._picks.picker.note_load, self.ctx, gen, tokens)
        if not timings:
            leases = self.leases.take()
            gen.loads.later(leases.ids, partial(_settle_late, leases, self._timeline, learn, then))
            return
        if timings.transfer_ms is not None:  # else gen computed the prompt
            self.leases.forget()
            learn(timings)
        then()

    def close(self) -> None:
        """Leave nothing behind on ctx."""
        self.end_load(ok=False)
        self.leases.release()
        if running := self.running:
            self.running = None
            running.cancel()  # hanging up makes ctx abort it

    def _set_room_aside(self, tokens: int) -> bool:
        """On a gen, if an overlap is worth it. Returns whether it has."""
        ctx = self.ctx
        if self._timeline.attempts > 1 or ctx.requests + ctx.foreign.requests > _SHORT_QUEUE:
            return False
        if not any(gen.can_spare(tokens) for gen in self._picks.gens_for(ctx)):
            return False
        if not (gen := self._picks.gen_for(ctx)).can_spare(tokens):
            return False
        gen.promised_tokens += tokens
        self._promised = gen, tokens
        return True

    async def _pull_and_send(self, request: ClientRequest) -> None:
        pull = PrefixPull(self._route, self._timeline, self.leases.timeout)
        try:
            loan = await pull.ask_for_loan(self._dialect, request)
            await self._send(request, loan)
            if loan and self.result and self.result.pull:
                await pull.ask_for_details(loan, self.result.pull, request.wants_timings)
        finally:
            self._picks.picker.metrics.pulls.labels(pull.end()).inc()

    async def _send(self, request: ClientRequest, loan: Loan | None = None) -> None:
        self._sent_at, dialect, leases = monotonic(), self._dialect, self.leases
        result = await legs.prefill(dialect, request, self.ctx, leases, loan, self.is_overlapped)
        if result:
            self._note(result)
            if running := result.running:
                self.running = running
                running.add_done_callback(self._note_late_reply)

    def _note_late_reply(self, running: asyncio.Task[Prefilled]) -> None:
        has_failed = running.cancelled() or running.exception()
        if not self.running:  # it has been closed
            return
        self.end_load(ok=not has_failed)
        if not has_failed:
            self._note(running.result())
        elif gen := self._picks.routes.get("gen"):  # which would wait for a frozen ctx until T
            self.leases.release_claims(gen.candidate)

    def _note(self, result: Prefilled) -> None:
        self.result = result
        self._timeline.timings.update(result.timings or Timings(prefill_ms=ms_since(self._sent_at)))
        if result.problem:
            self._report_problem(result.problem)


def _settle_late(
    leases: Leases,
    timeline: Timeline,
    learn: Callable[[Timings], None],
    then: Callable[[], None],
    outcomes: dict[str, LoadOutcome],
) -> None:
    """This outlives the request, so it holds on to little of it."""
    loaded = {id: outcome.timings for id, outcome in outcomes.items() if outcome.timings}
    leases.release(but=loaded)
    if leases.ids:
        timeline.timings.update(loaded[leases.ids[0]])
        learn(timeline.timings)
    then()
