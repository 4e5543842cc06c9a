"""Takes one request through its two legs, and through as many attempts as it is allowed."""

import asyncio
import logging
from time import monotonic

from kvrelay.coordinator.engines.interface import Legs
from kvrelay.coordinator.fleet.fleet import Fleet
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.fleet.pairing import Pairing
from kvrelay.coordinator.observe.metrics import Metrics
from kvrelay.coordinator.observe.timelines import Timeline, Timelines, ms_since, to_microsecond
from kvrelay.coordinator.observe.tracing import ChoiceTrace, Tracer
from kvrelay.coordinator.relay.leases import Leases
from kvrelay.coordinator.relay.pulls import PrefixPull, forget_pull
from kvrelay.coordinator.relay.retries import RetryPolicy
from kvrelay.coordinator.routing.prompt import Prompt
from kvrelay.coordinator.routing.router import Route, Router
from kvrelay.core.config import ROLES, ClusterConfig, Role
from kvrelay.core.errors import (
    BadRequest,
    KVRelayError,
    Overloaded,
    TooLarge,
    TransferTimeout,
    Unavailable,
)
from kvrelay.core.faults import Faults
from kvrelay.http.client import Disconnected
from kvrelay.http.logs import current_request_id

log = logging.getLogger(__name__)

_HASH_OFF_LOOP_TOKENS = 4096  # below this, hashing costs about as much as changing threads
_STOPPING = "this coordinator is stopping"


class Relay:
    def __init__(
        self, config: ClusterConfig, fleet: Fleet, faults: Faults, metrics: Metrics, tracer: Tracer
    ) -> None:
        self.fleet = fleet
        self.faults = faults
        self.metrics = metrics
        self._tracer = tracer
        self.timelines = Timelines(config.perf_metrics_max_requests)
        self.routers = {role: Router(config.section(role).router.type, role) for role in ROLES}
        self.max_retries = config.max_retries
        conditional = config.conditional_disagg_config
        self.max_local_prefill = conditional.max_local_prefill_length if conditional else None
        # The roles whose caches decide where a request goes, which takes its tokens.
        self.cache_aware = {role for role in ROLES if self.routers[role].policy == "kv_cache_aware"}
        if conditional:
            self.cache_aware.add("gen")
        self.pulls_prefixes = config.pulls_prefixes
        self.stopping = False
        sections = [config.section(role).cache_transceiver_config for role in ROLES]
        self.transfer_timeout = max(section.timeout for section in sections)
        self.queue_timeout = max(section.queue_timeout_ms for section in sections) / 1000
        # A leg's longest silence is over T, so that a worker's account of a timeout arrives first.
        self.patience = self.transfer_timeout + config.worker_timeout_ms / 1000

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

    async def run(self, legs: Legs) -> None:
        """Return once a decode leg has succeeded, or raise the last attempt's error."""
        timeline, queue = legs.timeline, self.fleet.queue_for(legs.model)
        timeline.timings.routing_ms = timeline.elapsed_ms()  # each later step adds to it
        trace = self._tracer.begin(legs)
        self.timelines.open(timeline)
        try:
            self.refuse_if_stopping()
            timeline.clock.enter("coordinator queue")
            timeline.timings.coordinator_queue_ms = await queue.enter(self.queue_timeout)
            timeline.clock.enter("routing")
            try:
                await _Attempts(self, legs, trace).run()
            finally:
                queue.leave()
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


class _Attempts:
    """One request's attempts. Each picks its workers anew, and leaves nothing behind on them."""

    def __init__(self, relay: Relay, legs: Legs, trace: ChoiceTrace) -> None:
        self._relay = relay
        self._legs = legs
        self._trace = trace
        self._timeline = legs.timeline
        self._retries = RetryPolicy(relay.max_retries, legs.model)
        self._waited = 0.0  # for workers
        # Of the current attempt:
        self._routes: dict[Role, Route[Member]] = {}
        self._reached: Role = "ctx"
        self._leases: Leases | None = None
        self._has_output = False

    async def run(self) -> None:
        failure = None
        await self._prepare_prompts()
        while True:
            pairing = self._relay.fleet.pairing(self._legs.model)
            try:
                return await self._attempt(pairing)
            except (BadRequest, TooLarge):
                raise
            except _AllFull as error:
                raise failure or error from None
            except _NoWorker as error:
                self._end_attempt()
                if not await self._workers_change(pairing):
                    raise failure or error from None
            except KVRelayError as error:
                failure = error
                pair = [route.candidate for route in self._routes.values()]
                reached = self._routes[self._reached].candidate
                self._timeline.fail(error, _lost_worker(error, reached, pair))
                self._retries.blame(error, reached, pair)
                if self._retries.is_exhausted or not self._legs.can_retry:
                    raise
                self._relay.metrics.retries.labels(self._timeline.failures[-1].cause).inc()
                log.warning("attempt %d failed: %s", self._timeline.attempts, error)
            finally:
                self._end_attempt()

    async def _prepare_prompts(self) -> None:
        legs, aware = self._legs, self._relay.cache_aware
        if not aware:
            self._prompts = dict.fromkeys(ROLES, Prompt.of_length(len(legs.tokens)))
            return
        started = monotonic()
        await legs.find_tokens()
        prompt, opaque = Prompt(legs.tokens, legs.salt), Prompt.of_length(len(legs.tokens))
        self._prompts = {role: prompt if role in aware else opaque for role in ROLES}
        if prompt.length > _HASH_OFF_LOOP_TOKENS:
            await asyncio.to_thread(prompt.prepare, list(self._relay.fleet.members.values()))
        self._count_routing(started)

    async def _workers_change(self, tried: Pairing) -> bool:
        """Whether there are others to try. It waits for one that is paused, or was just listed."""
        fleet, started = self._relay.fleet, monotonic()
        if fleet.pairing(self._legs.model) is not tried:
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

    async def _attempt(self, pairing: Pairing) -> None:
        ctx = self._pick_ctx(pairing)
        self._timeline.attempts += 1
        if self._timeline.lender:
            forget_pull(self._legs)
        leases = await self._prefill(ctx) if ctx else None
        if ctx and "gen" not in self._routes:  # only now, when the loads are freshest
            self._pick("gen", self._relay.fleet.gens_for(ctx, self._legs.model))
        self._reached, gen = "gen", self._routes["gen"].candidate
        self._timeline.clock.enter("on gen")
        with self._trace.leg("gen", gen.url):
            await self._legs.decode(gen, leases, self._note_output)
        for route in self._routes.values():
            route.finish(monotonic())

    async def _prefill(self, ctx: Member) -> Leases | None:
        relay, self._reached = self._relay, "ctx"
        leases = self._leases = Leases(ctx, self._timeline.request_id, relay.transfer_timeout)
        self._timeline.clock.enter("on ctx")
        with self._trace.leg("ctx", ctx.url):
            prefilled = await self._pull_and_prefill(ctx, leases)
        if not prefilled:
            leases.release()
            self._routes.pop("ctx").finish(monotonic(), ok=False)
            self._timeline.ctx = None
            return None
        self._timeline.clock.enter("hand-off")
        self._timeline.clock.overlapped = self._legs.overlapped
        if not self._legs.overlapped:
            self._routes["ctx"].finish(monotonic())
        if relay.faults.rules:
            await self._fire_handoff_fault(leases)
        return leases

    async def _pull_and_prefill(self, ctx: Member, leases: Leases) -> bool:
        route, legs = self._routes["ctx"], self._legs
        if not route.pull:
            return await legs.prefill(ctx, leases)
        pull = PrefixPull(route, legs, self._relay.transfer_timeout)
        try:
            await pull.ask_for_loan()
            return await legs.prefill(ctx, leases)
        finally:
            self._relay.metrics.pulls.labels(pull.end()).inc()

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
            return
        self._has_output = True
        self._timeline.clock.enter("decode")
        if self._timeline.ttft_ms is None:
            self._timeline.ttft_ms = self._timeline.elapsed_ms()
        if route := self._routes.get("ctx"):  # an overlapped prefill is now over too
            route.finish(monotonic())
        self._retries.note_output(self._routes["gen"].candidate)

    def _pick_ctx(self, pairing: Pairing) -> Member | None:
        """None if gen, which then has to be picked first, does without."""
        legs, max_local = self._legs, self._relay.max_local_prefill
        self._timeline.ctx = self._timeline.gen = None
        if pairing.gens and not legs.hands_off:
            self._pick("gen", [gen for gen in pairing.gens if legs.only_gen in (None, gen)])
            return None
        if pairing.problem:
            raise _NoWorker(pairing.problem)
        if pairing.loners and not self._retries.narrow(pairing.paired["ctx"], pairing):
            self._pick("gen", pairing.loners)
            return None
        if max_local is None:
            return self._pick("ctx", pairing.paired["ctx"])
        gen = self._pick("gen", pairing.paired["gen"])
        cached = self._routes["gen"].cached_tokens
        if cached and len(self._legs.tokens) - cached <= max_local:
            return None
        return self._pick("ctx", pairing.partners[gen])

    def _pick(self, role: Role, candidates: list[Member]) -> Member:
        pairing = self._relay.fleet.pairing(self._legs.model)
        if not (preferred := self._retries.narrow(candidates, pairing)):
            raise _NoWorker(f"no live {role} worker can take the request")
        if not (able := _with_room(preferred)):  # one that failed this request is better than none
            others = [worker for worker in candidates if worker not in preferred]
            able = _with_room(self._retries.narrow(others, pairing))
        if not able:
            raise _AllFull(f"every {role} has all that it takes (max_batch_size + max_queue_size)")
        prompt, started = self._prompts[role], monotonic()
        pulls = role == "ctx" and self._relay.pulls_prefixes and self._legs.can_borrow
        lenders = pairing.lenders if pulls else ()
        route = self._relay.routers[role].pick(able, prompt, started, lenders)
        self._routes[role] = route
        if role in self._relay.cache_aware:
            self._relay.metrics.count_hit(role, route.cached_tokens, prompt.length)
        setattr(self._timeline, role, route.candidate.url)
        self._count_routing(started)
        return route.candidate

    def _count_routing(self, started: float) -> None:
        timings = self._timeline.timings
        timings.routing_ms = to_microsecond(
            (timings.routing_ms or 0) + (monotonic() - started) * 1000
        )

    def _end_attempt(self) -> None:
        now = monotonic()
        for route in self._routes.values():
            route.finish(now, ok=False)
        self._routes.clear()
        if self._leases:
            self._leases.release()
        self._leases, self._has_output = None, False


def _lost_worker(error: KVRelayError, reached: Member, pair: list[Member]) -> str | None:
    """The name of the one whose death or silence failed an attempt, whichever leg told of it."""
    if isinstance(error, Disconnected):
        return reached.client.name
    return next((worker.client.name for worker in pair if worker.state == "down"), None)


def _with_room(workers: list[Member]) -> list[Member]:
    """Those that can queue another leg. Gens that can start it soon are preferred."""
    able = [w for w in workers if not w.requests or w.requests < w.capacity]
    if len(able) > 1 and able[0].role == "gen":
        return [gen for gen in able if not gen.requests or gen.requests < gen.room] or able
    return able


class _AllFull(Overloaded):
    """Another leg would only be refused."""


class _NoWorker(Unavailable):
    """There is nobody left to try."""
