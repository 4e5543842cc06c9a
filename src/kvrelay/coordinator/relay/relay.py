"""Takes one request through its two legs, and through as many attempts as it is allowed."""

import asyncio
import logging
from collections.abc import Awaitable
from time import monotonic

from kvrelay.coordinator.fleet.fleet import Fleet
from kvrelay.coordinator.fleet.leases import Leases
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.fleet.pairing import Pairing
from kvrelay.coordinator.observe.metrics import Metrics
from kvrelay.coordinator.observe.timelines import Timeline, Timelines, ms_since
from kvrelay.coordinator.observe.tracing import ChoiceTrace, Tracer
from kvrelay.coordinator.proxy import legs
from kvrelay.coordinator.proxy.dialect import Dialect
from kvrelay.coordinator.proxy.models import Models
from kvrelay.coordinator.proxy.reply import WorkerReply
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.coordinator.proxy.stream import ResumableStream
from kvrelay.coordinator.proxy.tokens import RoutingTokens
from kvrelay.coordinator.relay.flexible import FlexiblePicks
from kvrelay.coordinator.relay.moves import Moved, StreamMove
from kvrelay.coordinator.relay.picker import AllFull, NoWorker, Picker, Picks
from kvrelay.coordinator.relay.prefill import CtxWork
from kvrelay.coordinator.relay.retries import Blame, RetryPolicy
from kvrelay.core.errors import (
    BadRequest,
    KVRelayError,
    TooLarge,
    TransferTimeout,
    Unavailable,
)
from kvrelay.core.events import WorkerStatus
from kvrelay.core.faults import Faults
from kvrelay.http.client import Disconnected
from kvrelay.http.logs import current_request_id

log = logging.getLogger(__name__)

_STOPPING = "this coordinator is stopping"


class Relay:
    def __init__(
        self, dialect: Dialect, fleet: Fleet, faults: Faults, metrics: Metrics, tracer: Tracer
    ) -> None:
        config = dialect.config
        self.dialect = dialect
        self.fleet = fleet
        self.models = Models(dialect, fleet)
        self.tokens = RoutingTokens(dialect, fleet)
        self.faults = faults
        self.metrics = metrics
        self._tracer = tracer
        self.timelines = Timelines(config.perf_metrics_max_requests)
        self.picker = Picker(config, fleet, metrics)
        self.max_retries = config.max_retries
        self.stopping = False
        self.transfer_timeout, self.queue_timeout = config.transfer_timeout, config.queue_timeout

    @property
    def problem(self) -> str | None:
        """Why no new request can be served."""
        if self.stopping:
            return _STOPPING
        pairing = self.fleet.pairing()
        return None if pairing.paused_gens else pairing.problem  # requests wait for those

    def refuse_if_stopping(self) -> None:
        if self.stopping:
            raise Unavailable(_STOPPING)

    def note_turned_away(self, error: KVRelayError) -> None:
        """Count the current request, which gets this error without having reached `run`."""
        timeline = Timeline.begin(current_request_id.get(), 0, monotonic())
        timeline.outcome = error.code
        timeline.fail(error)
        self.timelines.add(timeline, routed=False)
        self.metrics.count(timeline)

    async def run(
        self, request: ClientRequest, timeline: Timeline, stream: ResumableStream
    ) -> WorkerReply:
        """Return the reply of a decode leg that has succeeded, or raise the last error."""
        queue = self.fleet.queue_for(request.model)
        timeline.timings.routing_ms = timeline.elapsed_ms()  # each later step adds to it
        trace = self._tracer.begin(timeline, request.model)
        self.timelines.open(timeline)
        try:
            self.refuse_if_stopping()
            if not queue.enter_at_once():
                timeline.clock.enter("coordinator queue")
                waited = await queue.enter(self.queue_timeout, request.standing)
                timeline.timings.coordinator_queue_ms = waited
                timeline.clock.enter("routing")
            try:
                reply = await _Attempts(self, request, timeline, stream, trace).run()
            finally:
                queue.leave(request.standing)
            timeline.succeed()
        except KVRelayError as error:
            timeline.outcome = error.code
            if not timeline.failures or isinstance(error, BadRequest):  # no attempt recorded it
                timeline.fail(error)
            raise
        except Exception as error:
            if not isinstance(error, ConnectionError):  # which is the client leaving
                timeline.outcome = KVRelayError.code
                timeline.fail(KVRelayError(f"{type(error).__name__}: see the coordinator's log"))
            raise
        finally:
            self.timelines.add(timeline)
            self.metrics.count(timeline)
            trace.end()
            log.info("%s", timeline)
        await asyncio.sleep(0)  # so that a turn's replies go out together, as its requests do
        return reply


class _Attempts:
    """One request's attempts. Each picks its workers anew, and leaves nothing behind on them."""

    def __init__(
        self,
        relay: Relay,
        request: ClientRequest,
        timeline: Timeline,
        stream: ResumableStream,
        trace: ChoiceTrace,
    ) -> None:
        self._relay = relay
        self._request = request
        self._timeline = timeline
        self._stream = stream
        self._trace = trace
        self._retries = RetryPolicy(relay.max_retries, request.model)
        kind = FlexiblePicks if relay.picker.flexible else Picks
        self._picks = kind(relay.picker, request, timeline, self._retries)
        self._waited = 0.0  # for workers
        # Of the current attempt:
        self._routes = self._picks.routes
        self._reached: Member  # whose leg is the latest to have begun
        self._prefill: CtxWork | None = None
        self._has_output = False
        self._leg: legs.DecodeLeg | None = None
        self._move: StreamMove | None = None

    async def run(self) -> WorkerReply:
        if self._request.tokens:
            await self._picks.prepare()
        while True:
            pairing = self._relay.fleet.pairing(self._request.model)
            try:
                return await self._attempt(pairing)
            except (BadRequest, TooLarge):
                raise
            except AllFull as error:
                raise self._retries.failure or error from None
            except NoWorker as error:
                self._end_attempt()
                if not (await self._loses_adapter() or await self._workers_change(pairing)):
                    raise self._retries.failure or error from None
            except KVRelayError as error:
                self._note_failure(await self._blame_for(error))
            finally:
                self._end_attempt()

    async def _blame_for(self, error: KVRelayError) -> Blame:
        if self._prefill and self._leg and not self._has_output:
            return await self._prefill.judge(error, self._reached)
        return Blame(error, self._reached)

    def _note_failure(self, blame: Blame) -> None:
        timeline, pair = self._timeline, [route.candidate for route in self._routes.values()]
        timeline.fail(blame.error, _lost_worker(blame, pair))
        self._retries.note_failure(blame, pair, self._stream.can_resume)
        self._relay.metrics.retries.labels(timeline.failures[-1].cause).inc()
        log.warning("attempt %d failed: %s", timeline.attempts, blame.error)

    async def _loses_adapter(self) -> bool:
        """Whether it was unloaded since the request arrived, which is then for a gen to judge."""
        request = self._request
        if request.model != request.get("model", str):
            return False
        if (again := await self._relay.models.resolve(request)).model == request.model:
            return False
        self._request = self._picks.request = again
        return True

    async def _workers_change(self, tried: Pairing) -> bool:
        """Whether there are others to try. It waits for one that is paused, or was just listed."""
        fleet, started = self._relay.fleet, monotonic()
        if fleet.pairing(self._request.model) is not tried:
            return True
        if not tried.expects_worker:
            return False
        self._timeline.clock.enter("coordinator queue")
        try:
            async with asyncio.timeout(self._relay.queue_timeout - self._waited):
                await fleet.next_change()
        except TimeoutError:
            return False
        finally:
            self._waited += monotonic() - started
            timings = self._timeline.timings
            timings.coordinator_queue_ms = (timings.coordinator_queue_ms or 0) + ms_since(started)
        self._timeline.clock.enter("routing")
        return True

    async def _attempt(self, pairing: Pairing) -> WorkerReply:
        self._timeline.ctx = self._timeline.gen = None
        ctx = self._picks.pick_ctx(pairing)
        self._timeline.begin_attempt()
        self._request = self._stream.resumed(self._request)
        before = {ctx: ctx.status} if ctx else {}
        if ctx:
            self._reached = ctx
            if self._relay.dialect.can_hand_off(self._request, ctx):
                await self._run_prefill(ctx)
            if not self._prefill:
                self._picks.drop_ctx()
        gen = self._picks.gen_for(ctx) if ctx else self._routes["gen"].candidate
        reply = await self._decode(gen, before)
        self._picks.finish(ok=True)
        return reply

    async def _run_prefill(self, ctx: Member) -> None:
        relay, timeline = self._relay, self._timeline
        prefill = self._prefill = CtxWork(
            relay.dialect, self._picks, timeline, relay.tokens.report, relay.transfer_timeout
        )
        prefill.decide_overlap(self._request)
        timeline.clock.enter("on ctx")
        with self._trace.leg("ctx", ctx.url):
            await prefill.run(self._request)
        if not prefill.result:
            prefill.close()
            self._prefill = None
            return
        self._request = prefill.result.request
        timeline.clock.enter("hand-off")
        timeline.clock.overlapped = prefill.is_overlapped
        if relay.faults.rules:
            await self._fire_handoff_fault(prefill.leases)

    async def _decode(self, gen: Member, before: dict[Member, WorkerStatus]) -> WorkerReply:
        timeline, prefill, self._reached = self._timeline, self._prefill, gen
        self._leg = legs.DecodeLeg(
            self._request,
            gen,
            params=prefill.result.params if prefill and prefill.result else None,
            transfer_ids=prefill.leases.ids if prefill else [],
            before=before | {gen: gen.status},
            timings=timeline.timings,
            stream=self._stream,
            on_prefilled=prefill.end_load if prefill else None,
            on_output=self._note_output,
        )
        timeline.clock.enter("on gen")
        with self._trace.leg("gen", gen.url):
            decoded = await self._follow_moves(legs.decode(self._relay.dialect, self._leg))
            timeline.usage, timeline.reply_id = decoded.report.usage, decoded.report.reply_id
            timeline.timings.update(decoded.timings)
            if prefill and (counts := prefill.result) and counts.cached_tokens is not None:
                timeline.count_prefill(counts.prompt_tokens, counts.cached_tokens)
        if prefill:
            prefill.settle_leases(gen, decoded.report.timings, self._trace.add_workers_stages)
        else:
            self._trace.add_workers_stages()
        return decoded.reply

    async def _follow_moves(self, leg: Awaitable[legs.Decoded]) -> legs.Decoded:
        while True:
            try:
                return await leg
            except Moved as moved:
                leg, self._reached = moved.leg, self._routes["gen"].candidate

    def _begin_move(self) -> None:
        if self._move and not self._move.is_over:
            return
        if self._leg and not self._request.only_gen and self._stream.output_tokens is not None:
            relay = self._relay
            self._move = StreamMove(relay.dialect, self._picks, self._leg, relay.metrics.moves)

    async def _fire_handoff_fault(self, leases: Leases) -> None:
        rule = self._relay.faults.fire("coordinator.handoff", self._timeline.request_id)
        if rule and rule.action == "delay":
            await asyncio.sleep(rule.ms / 1000)
        elif rule and rule.action == "error":
            raise rule.error()
        elif rule:  # as if lost on the way: nobody tells ctx, and the leg's silence ends it
            leases.forget()
            await asyncio.sleep(self._relay.transfer_timeout)
            raise TransferTimeout("the hand-off was dropped between its legs (injected fault)")

    def _note_output(self) -> None:
        if self._has_output:
            if self._reached.state == "draining":
                self._begin_move()
            return
        self._has_output = True
        self._timeline.clock.enter("decode")
        if self._timeline.ttft_ms is None:
            self._timeline.ttft_ms = self._timeline.elapsed_ms()
        self._timeline.reply_id = self._stream.report.reply_id
        if self._prefill:
            self._prefill.end_load()
        self._routes["gen"].note_prefilled(monotonic())
        self._retries.note_output(self._stream.weights)

    def _end_attempt(self) -> None:
        self._picks.finish(ok=False)
        if self._prefill:
            self._prefill.close()
        if self._move:
            self._move.cancel()
        self._prefill = self._move = None
        self._leg = None  # it refers to this object, and the collector is slow to free a cycle
        self._has_output = False


def _lost_worker(blame: Blame, pair: list[Member]) -> str | None:
    """The name of the one whose death or silence failed an attempt, whichever leg told of it."""
    if isinstance(blame.error, Disconnected):
        return blame.worker.client.name
    return next((worker.client.name for worker in pair if worker.state == "down"), None)
