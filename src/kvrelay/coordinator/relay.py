"""Takes one request through its two legs, and through as many attempts as it is allowed."""

import asyncio
import logging
from time import monotonic

from kvrelay.coordinator.engines.interface import Legs
from kvrelay.coordinator.fleet import Fleet
from kvrelay.coordinator.leases import Leases
from kvrelay.coordinator.members import ROLES, Member
from kvrelay.coordinator.metrics import Metrics
from kvrelay.coordinator.retries import RetryPolicy
from kvrelay.coordinator.routing import Prompt, Route, Router
from kvrelay.coordinator.timelines import Timelines, ms_since
from kvrelay.core.config import ClusterConfig, Role
from kvrelay.core.errors import BadRequest, KVRelayError, TooLarge, TransferTimeout, Unavailable
from kvrelay.core.faults import Faults

log = logging.getLogger(__name__)

_HASH_OFF_LOOP_TOKENS = 4096  # below this, hashing costs about as much as changing threads


def cache_aware_roles(config: ClusterConfig) -> set[Role]:
    """The roles whose caches decide where a request goes, which takes its tokens."""
    roles = {role for role in ROLES if config.section(role).router.type == "kv_cache_aware"}
    return roles | {"gen"} if config.conditional_disagg_config else roles


class Relay:
    def __init__(
        self, config: ClusterConfig, fleet: Fleet, faults: Faults, metrics: Metrics
    ) -> None:
        self.fleet = fleet
        self.faults = faults
        self.metrics = metrics
        self.timelines = Timelines(config.perf_metrics_max_requests)
        self.routers = {role: Router(config.section(role).router.type, role) for role in ROLES}
        self.max_retries = config.max_retries
        conditional = config.conditional_disagg_config
        self.max_local_prefill = conditional.max_local_prefill_length if conditional else None
        self.cache_aware = cache_aware_roles(config)
        self.stopping = False
        sections = [config.section(role).cache_transceiver_config for role in ROLES]
        self.transfer_timeout = max(section.timeout for section in sections)
        self.queue_timeout = max(section.queue_timeout_ms for section in sections) / 1000
        # A leg's longest silence is over T, so that a worker's account of a timeout arrives first.
        self.patience = self.transfer_timeout + config.worker_timeout_ms / 1000

    def refuse_if_stopping(self) -> None:
        if self.stopping:
            raise Unavailable("this coordinator is stopping")

    async def run(self, legs: Legs) -> None:
        """Return once a decode leg has succeeded, or raise the last attempt's error."""
        self.refuse_if_stopping()
        timeline = legs.timeline
        try:
            await _Attempts(self, legs).run()
            timeline.succeed()
        except KVRelayError as error:
            timeline.outcome = error.code
            if not timeline.failures or isinstance(error, BadRequest):  # no attempt recorded it
                timeline.fail(error)
            raise
        except Exception as error:
            if not isinstance(error, ConnectionError):  # which is the client leaving
                timeline.outcome = KVRelayError.code
            raise
        finally:
            self.timelines.add(timeline)
            self.metrics.count(timeline)
            log.info("%s", timeline)


class _Attempts:
    """One request's attempts. Each picks its workers anew, and leaves nothing behind on them."""

    def __init__(self, relay: Relay, legs: Legs) -> None:
        self._relay = relay
        self._legs = legs
        self._timeline = legs.timeline
        self._retries = RetryPolicy(relay.max_retries)
        # Of the current attempt:
        self._routes: dict[Role, Route[Member]] = {}
        self._reached: Role = "ctx"
        self._leases: Leases | None = None
        self._has_output = False

    async def run(self) -> None:
        failure = None
        await self._prepare_prompts()
        while True:
            try:
                return await self._attempt()
            except (BadRequest, TooLarge):
                raise
            except _NoWorker as error:
                raise failure or error from None
            except KVRelayError as error:
                failure = error
                self._timeline.fail(error)
                pair = [route.candidate for route in self._routes.values()]
                self._retries.blame(error, self._routes[self._reached].candidate, pair)
                if self._retries.is_exhausted or not self._legs.can_retry:
                    raise
                self._relay.metrics.retries.labels(error.code).inc()
                log.warning("attempt %d failed: %s", self._timeline.attempts, error)
            finally:
                self._end_attempt()

    async def _prepare_prompts(self) -> None:
        legs, aware = self._legs, self._relay.cache_aware
        self._prompts = dict.fromkeys(ROLES, Prompt.of_length(len(legs.tokens)))
        if aware:
            prompt = Prompt(legs.tokens, legs.salt)
            self._prompts.update(dict.fromkeys(aware, prompt))
            if prompt.length > _HASH_OFF_LOOP_TOKENS:
                await asyncio.to_thread(prompt.prepare, list(self._relay.fleet.members.values()))
        self._timeline.timings.routing_ms = self._timeline.elapsed_ms()  # each pick adds to it

    async def _attempt(self) -> None:
        ctx = self._pick_ctx()
        self._timeline.attempts += 1
        leases = await self._prefill(ctx) if ctx else None
        if ctx and "gen" not in self._routes:  # only now, when the loads are freshest
            self._pick("gen", self._relay.fleet.gens_for(ctx))
        self._reached = "gen"
        await self._legs.decode(self._routes["gen"].candidate, leases, self._note_output)
        for route in self._routes.values():
            route.finish(monotonic())

    async def _prefill(self, ctx: Member) -> Leases | None:
        relay, self._reached = self._relay, "ctx"
        leases = self._leases = Leases(ctx, self._timeline.request_id, relay.transfer_timeout)
        if not await self._legs.prefill(ctx, leases):
            leases.release()
            self._routes.pop("ctx").finish(monotonic(), ok=False)
            self._timeline.ctx = None
            return None
        if not self._legs.overlapped:
            self._routes["ctx"].finish(monotonic())
        if relay.faults.rules:
            await self._fire_handoff_fault(leases)
        return leases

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
        if self._timeline.ttft_ms is None:
            self._timeline.ttft_ms = self._timeline.elapsed_ms()
        if route := self._routes.get("ctx"):  # an overlapped prefill is now over too
            route.finish(monotonic())
        self._retries.note_output(self._routes["gen"].candidate)

    def _pick_ctx(self) -> Member | None:
        """None if gen, which then has to be picked first, has enough to do without."""
        pairing, max_local = self._relay.fleet.pairing(), self._relay.max_local_prefill
        self._timeline.ctx = self._timeline.gen = None
        if pairing.problem:
            raise _NoWorker(pairing.problem)
        if max_local is None:
            return self._pick("ctx", pairing.paired["ctx"])
        gen = self._pick("gen", pairing.paired["gen"])
        cached = self._routes["gen"].cached_tokens
        if cached and len(self._legs.tokens) - cached <= max_local:
            return None
        return self._pick("ctx", pairing.partners[gen])

    def _pick(self, role: Role, candidates: list[Member]) -> Member:
        candidates = self._retries.narrow(candidates, self._relay.fleet.pairing())
        if not candidates:
            raise _NoWorker(f"no live {role} worker can take the request")
        prompt, started = self._prompts[role], monotonic()
        route = self._routes[role] = self._relay.routers[role].pick(candidates, prompt, started)
        if role in self._relay.cache_aware:
            self._relay.metrics.count_hit(role, route.cached_tokens, prompt.length)
        setattr(self._timeline, role, route.candidate.url)
        timings = self._timeline.timings
        timings.routing_ms = round((timings.routing_ms or 0.0) + ms_since(started), 3)
        return route.candidate

    def _end_attempt(self) -> None:
        now = monotonic()
        for route in self._routes.values():
            route.finish(now, ok=False)
        self._routes.clear()
        if self._leases:
            self._leases.release()
        self._leases, self._has_output = None, False


class _NoWorker(Unavailable):
    """There is nobody left to try."""
