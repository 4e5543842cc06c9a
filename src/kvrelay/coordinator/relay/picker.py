"""Decides which ctx, if any, and which gen each attempt gets."""

import asyncio
from collections.abc import Sequence
from time import monotonic

from kvrelay.coordinator.fleet.fleet import Fleet
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.fleet.pairing import Pairing
from kvrelay.coordinator.observe.metrics import Metrics
from kvrelay.coordinator.observe.timelines import Timeline, to_microsecond
from kvrelay.coordinator.proxy.dialect import Interrupted
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.coordinator.relay.retries import RetryPolicy
from kvrelay.coordinator.routing.flexible.harm import Aims
from kvrelay.coordinator.routing.flexible.router import FlexibleRouter
from kvrelay.coordinator.routing.prompt import Prompt
from kvrelay.coordinator.routing.router import RoutedLeg, Router
from kvrelay.core.config import ROLES, ClusterConfig, Role
from kvrelay.core.errors import Overloaded, Unavailable
from kvrelay.core.handoff import Timings

_HASH_OFF_LOOP_TOKENS = 4096  # below this, hashing costs about as much as changing threads
_UNKNOWN_PROMPTS = dict.fromkeys(ROLES, Prompt(()))


class Picker:
    """What all requests' picks share."""

    def __init__(self, config: ClusterConfig, fleet: Fleet, metrics: Metrics) -> None:
        self.fleet, self.metrics = fleet, metrics
        self.routers = {role: Router(config.section(role).router.type, role) for role in ROLES}
        conditional = config.conditional_disagg_config
        self.max_local_prefill = conditional.max_local_prefill_length if conditional else None
        self.cache_aware = config.routed_by_cache
        self.flexible: FlexibleRouter | None = None  # which then takes the others' place
        if config.roles == "flexible":
            targets = config.ttft_ms, config.tpot_ms, config.gap_ms
            self.flexible = FlexibleRouter(Aims(*(ms and ms / 1000 for ms in targets)))
        self.pulls_prefixes = config.pulls_prefixes

    def note_load(self, ctx: Member, gen: Member, tokens: int, timings: Timings) -> None:
        """Of a prompt that was handed off."""
        if self.pulls_prefixes and timings.transfer_ms and (size := ctx.status.token_bytes):
            moved = (timings.transfer_bytes or 0) / size
            ctx.pull_costs.note_hand_off(moved, timings.transfer_ms / 1000)
        ms = timings.transfer_ms if timings.after_prefill_ms is None else timings.after_prefill_ms
        if self.flexible and tokens and ms is not None:
            self.flexible.note_copy(gen, tokens, ms / 1000, monotonic())


class Picks:
    """One request's."""

    def __init__(
        self, picker: Picker, request: ClientRequest, timeline: Timeline, retries: RetryPolicy
    ) -> None:
        self.routes: dict[Role, RoutedLeg[Member]] = {}  # of the current attempt
        self._prompts = _UNKNOWN_PROMPTS
        self.picker, self.request = picker, request
        self._timeline, self._retries = timeline, retries

    async def prepare(self) -> None:
        request, aware = self.request, self.picker.cache_aware
        started, prompt = monotonic(), Prompt(request.tokens, request.salt)
        opaque = Prompt.of_length(prompt.length)
        self._prompts = {role: prompt if role in aware else opaque for role in ROLES}
        if aware and prompt.length > _HASH_OFF_LOOP_TOKENS:
            await asyncio.to_thread(prompt.prepare, list(self.picker.fleet.members.values()))
        self._count_routing(started)

    def pick_ctx(self, pairing: Pairing) -> Member | None:
        """None if gen, which then has to be picked first, does without."""
        request, max_local = self.request, self.picker.max_local_prefill
        if pairing.gens and not request.hands_off:
            self.pick("gen", [gen for gen in pairing.gens if request.only_gen in (None, gen)])
            return None
        if pairing.problem:
            raise NoWorker(pairing.problem)
        if pairing.loners and not self._retries.narrow(pairing.paired["ctx"], pairing):
            self.pick("gen", pairing.loners)
            return None
        if max_local is None:
            return self.pick("ctx", pairing.paired["ctx"])
        gen = self.pick("gen", pairing.paired["gen"])
        cached = self.routes["gen"].cached_tokens
        if cached and len(self.request.tokens) - cached <= max_local:
            return None
        return self.pick("ctx", pairing.partners[gen])

    def drop_ctx(self) -> None:
        """Gen will compute the prompt after all."""
        self.routes.pop("ctx").finish(monotonic(), ok=False)
        self._timeline.ctx = None

    def gen_for(self, ctx: Member) -> Member:
        """It is picked when it is first asked for, since the loads are then freshest."""
        gens = self.gens_for(ctx)
        if route := self.routes.get("gen"):
            if route.candidate in gens:
                return route.candidate
            self.routes.pop("gen").finish(monotonic(), ok=False)  # it left during the prefill
        return self._pick_gen(ctx, gens)

    def pick_successor(self) -> RoutedLeg[Member] | None:
        """A gen to which the stream can move, and which would run it at once."""
        old, model = self.routes["gen"], self.request.model
        gens = [
            gen
            for gen in self.picker.fleet.pairing(model).gens
            if gen.requests < gen.status.max_batch_size and not gen.status.waiting
            if not gen.mismatch(old.candidate, model)
        ]
        try:
            self._pick_gen(old.candidate, gens)
        except (AllFull, NoWorker, Interrupted):
            return None
        route, self.routes["gen"], self._timeline.gen = self.routes["gen"], old, old.candidate.url
        return route

    def change_gen(self, route: RoutedLeg[Member]) -> None:
        self.routes["gen"].finish(monotonic())
        self.routes["gen"], self._timeline.gen = route, route.candidate.url
        route.note_prefilled(monotonic())

    def gens_for(self, ctx: Member) -> list[Member]:
        return self.picker.fleet.gens_for(ctx, self.request.model)

    def _pick_gen(self, ctx: Member, gens: list[Member]) -> Member:
        return self.pick("gen", gens)

    def pick(self, role: Role, candidates: list[Member]) -> Member:
        started, able = monotonic(), self._able(role, candidates)
        if role == "gen" and len(able) > 1:  # those that can start it soon are preferred
            able = [gen for gen in able if not gen.requests or gen.requests < gen.room] or able
        lenders = self._lenders() if role == "ctx" else ()
        route = self.picker.routers[role].pick(able, self._prompts[role], started, lenders)
        return self._take(role, route, started)

    def _able(self, role: Role, candidates: list[Member]) -> list[Member]:
        """Those that can queue another leg, and that this request has no reason to avoid."""
        pairing = self.picker.fleet.pairing(self.request.model)
        if not (preferred := self._retries.narrow(candidates, pairing)):
            raise NoWorker(f"no live {role} worker can take the request")
        if not (able := with_room(preferred)):  # one that failed this request is better than none
            others = [worker for worker in candidates if worker not in preferred]
            able = with_room(self._retries.narrow(others, pairing))
        if not able:
            raise AllFull(f"every {role} has all that it takes (max_batch_size + max_queue_size)")
        return able

    def _lenders(self) -> Sequence[Member]:
        pulls = self.picker.pulls_prefixes and self.request.can_borrow
        return self.picker.fleet.pairing(self.request.model).lenders if pulls else ()

    def _take(self, role: Role, route: RoutedLeg[Member], started: float) -> Member:
        self.routes[role] = route
        if role in self.picker.cache_aware:
            self.picker.metrics.count_hit(role, route.cached_tokens, self._prompts[role].length)
        setattr(self._timeline, role, route.candidate.url)
        self._count_routing(started)
        return route.candidate

    def _count_routing(self, started: float) -> None:
        timings = self._timeline.timings
        timings.routing_ms = to_microsecond(
            (timings.routing_ms or 0) + (monotonic() - started) * 1000
        )

    def finish(self, ok: bool) -> None:
        """The attempt is over, so its legs no longer count as load."""
        for route in self.routes.values():
            route.finish(monotonic(), ok)
        self.routes.clear()


def with_room(workers: list[Member]) -> list[Member]:
    return [w for w in workers if not w.requests or w.requests < w.capacity]


class AllFull(Overloaded):
    """Another leg would only be refused."""


class NoWorker(Unavailable):
    """There is nobody left to try."""
