"""One attempt's work on its ctx, from the pull of a prefix to the release of its leases."""

import asyncio
from collections.abc import Callable
from time import monotonic

from prometheus_client import Counter

from kvrelay.coordinator.fleet.leases import Leases
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.observe.timelines import Timeline, ms_since
from kvrelay.coordinator.proxy import legs
from kvrelay.coordinator.proxy.dialect import Dialect, Prefilled
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.coordinator.relay.picker import Picks
from kvrelay.coordinator.relay.pulls import PrefixPull
from kvrelay.core.handoff import Loan, Timings

_SHORT_QUEUE = 4  # legs on a ctx. Behind more, gen will have changed by the time of the prefill


class Prefill:
    # None if gen has to compute the prompt after all. A late reply replaces an early ticket.
    result: Prefilled | None = None
    running: asyncio.Task[Prefilled] | None = None  # ctx's leg, if gen's began before its reply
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

    async def run(self, request: ClientRequest, pulls: Counter) -> None:
        """Until the decode leg can begin."""
        can_overlap = self._dialect.can_overlap(request, self.ctx)
        self.is_overlapped = can_overlap and self._decide_overlap(request)
        await (self._pull_and_send(request, pulls) if self._route.pull else self._send(request))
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

    def close(self) -> None:
        """Leave nothing behind on ctx."""
        self.end_load(ok=False)
        self.leases.release()
        if running := self.running:
            self.running = None
            running.cancel()  # hanging up makes ctx abort it

    def _decide_overlap(self, request: ClientRequest) -> bool:
        """Whether gen gets the request during its prefill. `auto` then sets room aside on one."""
        if (style := self._dialect.style) != "auto":
            return style == "generation_first"
        ctx, tokens = self.ctx, request.most_tokens
        if self._timeline.attempts > 1 or ctx.requests + ctx.foreign.requests > _SHORT_QUEUE:
            return False
        if not any(gen.can_spare(tokens) for gen in self._picks.gens_for(ctx)):
            return False
        if not (gen := self._picks.gen_for(ctx)).can_spare(tokens):
            return False
        gen.promised_tokens += tokens
        self._promised = gen, tokens
        return True

    async def _pull_and_send(self, request: ClientRequest, pulls: Counter) -> None:
        pull = PrefixPull(self._route, self._timeline, self.leases.timeout)
        try:
            loan = await pull.ask_for_loan(self._dialect, request)
            await self._send(request, loan)
            if loan and self.result and self.result.pull:
                await pull.ask_for_details(loan, self.result.pull, request.wants_timings)
        finally:
            pulls.labels(pull.end()).inc()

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
