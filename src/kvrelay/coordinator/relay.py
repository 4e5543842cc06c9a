"""Takes one job through its two legs, and through as many attempts as it is allowed."""

import asyncio
import logging
from time import monotonic

from kvrelay.api import Delta, Emit, Job
from kvrelay.coordinator.client import Unreachable
from kvrelay.coordinator.fleet import ROLES, Fleet
from kvrelay.coordinator.legs import Legs, Prefilled
from kvrelay.coordinator.members import Member
from kvrelay.coordinator.metrics import Metrics
from kvrelay.coordinator.routing import Prompt, Route, Router
from kvrelay.coordinator.suspects import Suspects
from kvrelay.coordinator.timelines import Timeline, Timelines
from kvrelay.coordinator.vllm import VllmLegs
from kvrelay.core.config import ClusterConfig, Role
from kvrelay.core.errors import (
    BadRequest,
    KVRelayError,
    Overloaded,
    TooLarge,
    TransferTimeout,
    Unavailable,
)
from kvrelay.core.faults import Faults
from kvrelay.core.ticket import new_id

log = logging.getLogger(__name__)

_HASH_OFF_LOOP_TOKENS = 4096  # below this, hashing costs about as much as changing threads


def cache_aware_roles(config: ClusterConfig) -> set[Role]:
    """The roles whose caches decide where a job goes, which takes its tokens."""
    roles = {role for role in ROLES if config.section(role).router.type == "kv_cache_aware"}
    return roles | {"gen"} if config.conditional_disagg_config else roles


class Relay:
    def __init__(
        self, config: ClusterConfig, fleet: Fleet, faults: Faults, metrics: Metrics
    ) -> None:
        self.fleet = fleet
        self.faults = faults
        self.metrics = metrics
        self.legs = (VllmLegs if config.context_servers.engine == "vllm" else Legs)(config)
        self.timelines = Timelines(config.perf_metrics_max_requests)
        self.routers = {role: Router(config.section(role).router.type, role) for role in ROLES}
        self.max_retries = config.max_retries
        conditional = config.conditional_disagg_config
        self.max_local_prefill = conditional.max_local_prefill_length if conditional else None
        self.cache_aware = cache_aware_roles(config)
        self.releases: set[asyncio.Task[None]] = set()

    async def generate(self, job: Job, emit: Emit) -> None:
        timeline = Timeline(job.request_id, job.index)
        try:
            await _Passage(self, job, emit, timeline).run()
            timeline.outcome = "ok"
        except KVRelayError as error:
            timeline.outcome = error.code
            if not timeline.failures or isinstance(error, BadRequest):  # no attempt recorded it
                timeline.fail(error, _ms_since(job.arrived))
            raise
        except Exception as error:
            if not isinstance(error, ConnectionError):  # which is the client leaving
                timeline.outcome = KVRelayError.code
            raise
        finally:
            timeline.attempts, timeline.total_ms = job.attempts, _ms_since(job.arrived)
            self.timelines.add(timeline)
            self.metrics.count(timeline)
            log.info("%s", timeline)

    def release(self, ctx: Member, transfer_id: str, request_id: str) -> None:
        """In a task of its own, since the request's may be the one being cancelled."""
        task = asyncio.create_task(self.legs.release(ctx, transfer_id, request_id))
        self.releases.add(task)
        task.add_done_callback(self.releases.discard)


class _Passage:
    """One job's way through the cluster."""

    def __init__(self, relay: Relay, job: Job, emit: Emit, timeline: Timeline) -> None:
        self._relay = relay
        self._job = job
        self._emit = emit
        self._timeline = timeline
        self._delivered: list[int] = []
        self._suspects = Suspects()
        self._routes: dict[Role, Route[Member]] = {}  # the current attempt's
        self._leg: Role = "ctx"  # the one that it has reached
        self._lease: tuple[Member, str] | None = None  # one that may be left behind

    async def run(self) -> None:
        relay, failure = self._relay, None
        await self._prepare_prompts()
        while True:
            try:
                last = await self._attempt()
                break
            except (BadRequest, TooLarge):
                raise
            except _NoWorker as error:
                raise failure or error from None
            except KVRelayError as error:
                failure = error
                self._timeline.fail(error, _ms_since(self._job.arrived))
                pair = [route.candidate for route in self._routes.values()]
                self._suspects.blame(error, self._routes[self._leg].candidate, pair)
                if self._suspects.retries > relay.max_retries:
                    raise
                relay.metrics.retries.labels(error.code).inc()
                log.warning("attempt %d failed: %s", self._job.attempts, error)
            finally:
                self._end_attempt()
        self._timeline.finish(last, _ms_since(self._job.arrived))
        await self._emit(last)

    async def _prepare_prompts(self) -> None:
        job, aware = self._job, self._relay.cache_aware
        length = len(job.tokens)  # 0 for text, unless a router needs it tokenized
        if 0 < (longest := self._relay.fleet.rotation.max_seq_len) < length:
            raise BadRequest(
                f"the prompt is too long: its {length} tokens exceed "
                f"the maximum context length of {longest} tokens"
            )
        self._prompts = dict.fromkeys(ROLES, Prompt.of_length(length))
        if aware:
            prompt = Prompt(job.tokens, job.request.cache_salt)
            self._prompts.update(dict.fromkeys(aware, prompt))
            if length > _HASH_OFF_LOOP_TOKENS:
                await asyncio.to_thread(prompt.prepare, list(self._relay.fleet.members.values()))
        self._timeline.timings.routing_ms = _ms_since(job.arrived)  # each pick adds to it

    async def _attempt(self) -> Delta:
        relay, job = self._relay, self._job
        ctx = self._pick_ctx()
        job.attempts += 1
        prefilled = await self._prefill(ctx) if ctx else None
        if ctx and "gen" not in self._routes:  # only now, when the loads are freshest
            self._pick("gen", relay.fleet.gens_for(ctx))
        self._leg, gen = "gen", self._routes["gen"].candidate
        last = await relay.legs.decode(gen, job, prefilled, self._delivered, self._deliver)
        if last.timings and last.timings.transfer_ms is not None:  # else gen recomputed
            self._lease = None
        for route in self._routes.values():
            route.finish(monotonic())
        return last

    async def _prefill(self, ctx: Member) -> Prefilled | None:
        relay, job, transfer_id = self._relay, self._job, new_id()
        self._leg, self._lease = "ctx", (ctx, transfer_id)
        try:
            prefilled = await relay.legs.prefill(ctx, job, transfer_id, self._delivered)
        except (BadRequest, Overloaded, Unavailable, Unreachable) as refusal:
            self._lease = None  # ctx never took it on
            if not (self._delivered and isinstance(refusal, BadRequest)):
                raise
            # The resumed output has outgrown ctx, which need hold only prompts. Gen does it all.
            self._routes.pop("ctx").finish(monotonic(), ok=False)
            self._timeline.ctx = None
            return None
        if not relay.legs.overlapped:
            self._routes["ctx"].finish(monotonic())
        if prefilled.timings:
            self._timeline.timings.update(prefilled.timings)
        if relay.faults.rules:
            await self._reach_handoff()
        return prefilled

    async def _reach_handoff(self) -> None:
        rule = self._relay.faults.fire("coordinator.handoff", self._job.request_id)
        if rule and rule.action == "delay":
            await asyncio.sleep(rule.ms / 1000)
        elif rule and rule.action == "error":
            raise rule.error()
        elif rule:  # as if lost on the way: nobody tells ctx, and the leg's silence ends it
            self._lease = None
            await asyncio.sleep(self._relay.legs.timeout)
            raise TransferTimeout("the hand-off was dropped between its legs (injected fault)")

    async def _deliver(self, delta: Delta) -> None:
        if self._timeline.ttft_ms is None:
            self._timeline.ttft_ms = _ms_since(self._job.arrived)
        if route := self._routes.get("ctx"):  # an overlapped prefill is now over too
            route.finish(monotonic())
        self._suspects.note_output(self._routes["gen"].candidate)
        self._delivered += delta.token_ids
        await self._emit(delta)

    def _pick_ctx(self) -> Member | None:
        """None if gen, which then has to be picked first, has enough to do without."""
        rotation, max_local = self._relay.fleet.rotation, self._relay.max_local_prefill
        self._timeline.ctx = self._timeline.gen = None
        if rotation.problem:
            raise _NoWorker(rotation.problem)
        if max_local is None:
            return self._pick("ctx", rotation.paired["ctx"])
        gen = self._pick("gen", rotation.paired["gen"])
        cached = self._routes["gen"].cached_tokens
        if cached and len(self._job.tokens) - cached <= max_local:
            return None
        return self._pick("ctx", rotation.partners[gen])

    def _pick(self, role: Role, candidates: list[Member]) -> Member:
        candidates = self._suspects.narrow(candidates, self._relay.fleet.rotation)
        if not candidates:
            raise _NoWorker(f"no live {role} worker can take the request")
        prompt, started = self._prompts[role], monotonic()
        route = self._routes[role] = self._relay.routers[role].pick(candidates, prompt, started)
        if role in self._relay.cache_aware:
            self._relay.metrics.count_hit(role, route.cached_tokens, prompt.length)
        setattr(self._timeline, role, route.candidate.url)
        timings = self._timeline.timings
        timings.routing_ms = round((timings.routing_ms or 0.0) + _ms_since(started), 3)
        return route.candidate

    def _end_attempt(self) -> None:
        now = monotonic()
        for route in self._routes.values():
            route.finish(now, ok=False)
        self._routes.clear()
        if self._lease:
            self._relay.release(*self._lease, self._job.request_id)
            self._lease = None


class _NoWorker(Unavailable):
    """There is nobody left to try."""


def _ms_since(start: float) -> float:
    return round((monotonic() - start) * 1000, 3)
