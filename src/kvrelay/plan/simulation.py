"""Serves traffic on simulated workers, through the real routers, index and block manager."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

from kvrelay.coordinator.routing.flexible.harm import Aims
from kvrelay.coordinator.routing.flexible.router import FlexibleRouter
from kvrelay.coordinator.routing.index.directory import Directory
from kvrelay.coordinator.routing.prompt import Prompt
from kvrelay.coordinator.routing.router import RoutedLeg, Router
from kvrelay.loadgen.latency import Latency
from kvrelay.loadgen.simulation import VirtualClock
from kvrelay.plan.profile import Profile
from kvrelay.plan.traffic import Arrival, TrafficSample
from kvrelay.plan.worker import BatchingWorker, SimulatedLeg

Leg = RoutedLeg[BatchingWorker]


class Layout(NamedTuple):
    """Without ctx workers, the gens are plain servers, unless their roles are flexible."""

    ctx: int
    gen: int
    is_flexible: bool = False

    @classmethod
    def flexible(cls, workers: int) -> "Layout":
        return cls(0, workers, is_flexible=True)

    @property
    def workers(self) -> int:
        return self.ctx + self.gen

    def __str__(self) -> str:
        if self.ctx:
            return f"{self.ctx} ctx + {self.gen} gen"
        return f"{self.gen} {'flexible' if self.is_flexible else 'plain'}"


class Policies(NamedTuple):
    ctx: str = "kv_cache_aware"
    gen: str = "load_balancing"
    plain: str = "kv_cache_aware"
    aims: Aims = Aims()  # of flexible roles


class _Cluster(ABC):
    def __init__(self, workers: int, profile: Profile, block: int) -> None:
        self.clock, directory = VirtualClock(), Directory()
        self.finished: list[Latency] = []
        self._profile = profile
        self._workers = [
            BatchingWorker(directory, self.clock, profile, block) for _ in range(workers)
        ]

    @abstractmethod
    def serve(self, request: Arrival) -> None: ...

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _serve_whole(self, request: Arrival, pick: Callable[[], Leg]) -> None:
        self.clock.after(
            self._profile.request, partial(self._decode, request, self.clock.now, pick)
        )

    def _serve_split(self, request: Arrival, leg: Leg, pick_gen: Callable[[], Leg]) -> None:
        decode = partial(self._decode, request, self.clock.now, pick_gen)

        def hand_off(prefill: SimulatedLeg) -> None:
            leg.finish(self.clock.now)
            release = partial(leg.candidate.release, prefill)
            self.clock.after(self._profile.hand_off, partial(decode, release))

        leg.candidate.submit(SimulatedLeg(request.tokens, 0, hand_off, None))

    def _decode(
        self,
        request: Arrival,
        arrived: float,
        pick: Callable[[], Leg],
        release: Callable[[], None] | None = None,
    ) -> None:
        leg, first_at, gaps = pick(), math.nan, request.output_tokens - 1

        def begin(_: SimulatedLeg) -> None:
            nonlocal first_at
            leg.note_prefilled(first_at := self.clock.now)
            if release:
                release()

        def end() -> None:
            leg.finish(now := self.clock.now)
            tpot = (now - first_at) / max(1, gaps)
            self._end(request, Latency(first_at - arrived, tpot, leg.candidate.longest_gap(sent)))

        sent = SimulatedLeg(request.tokens, gaps, begin, end, release is not None)
        leg.candidate.submit(sent)

    def _end(self, request: Arrival, latency: Latency) -> None:
        self.finished.append(latency)


class _FixedCluster(_Cluster):
    def __init__(self, layout: Layout, profile: Profile, block: int, policies: Policies) -> None:
        super().__init__(layout.workers, profile, block)
        self._ctx, self._gen = self._workers[: layout.ctx], self._workers[layout.ctx :]
        self._ctx_router = Router(policies.ctx, "ctx")
        self._gen_router = Router(policies.gen if layout.ctx else policies.plain, "gen")
        for router, own in (self._ctx_router, self._ctx), (self._gen_router, self._gen):
            for worker in own if router.policy == "kv_cache_aware" else ():
                worker.publish_cache()

    def serve(self, request: Arrival) -> None:
        pick_gen = partial(self._pick, self._gen_router, self._gen, request)
        if self._ctx:
            self._serve_split(request, self._pick(self._ctx_router, self._ctx, request), pick_gen)
        else:
            self._serve_whole(request, pick_gen)

    def _pick(self, router: Router, workers: list[BatchingWorker], request: Arrival) -> Leg:
        by_cache = router.policy == "kv_cache_aware"
        prompt = request.prompt if by_cache else Prompt.of_length(len(request.tokens))
        return router.pick(workers, prompt, self.clock.now)


class _FlexibleCluster(_Cluster):
    def __init__(self, layout: Layout, profile: Profile, block: int, policies: Policies) -> None:
        super().__init__(layout.workers, profile, block)
        self._router = FlexibleRouter(policies.aims)
        for worker in self._workers:
            worker.publish_cache()

    def serve(self, request: Arrival) -> None:
        line = self._workers
        leg, is_split, _ = self._router.place([line], {*line}, request.prompt, self.clock.now)
        if is_split:
            self._serve_split(request, leg, partial(self._pick_gen, leg.candidate, request))
        else:
            self._serve_whole(request, lambda: leg)

    def _pick_gen(self, ctx: BatchingWorker, request: Arrival) -> Leg:
        line, now, tokens = self._workers, self.clock.now, len(request.tokens)
        leg = self._router.pick_gen(line, line[line.index(ctx) + 1 :], request.prompt, now)
        self._router.note_copy(leg.candidate, tokens, tokens * self._profile.per_moved_token, now)
        return leg

    def _end(self, request: Arrival, latency: Latency) -> None:
        self._router.note_reply(request.output_tokens)
        super()._end(request, latency)


def simulate(
    traffic: TrafficSample, rate: float, layout: Layout, profile: Profile, policies: Policies
) -> Iterator[Latency]:
    """Each request's latency as it ends, when the traffic comes at `rate` requests a second."""
    kind = _FlexibleCluster if layout.is_flexible else _FixedCluster
    with closing(kind(layout, profile, traffic.block_tokens, policies)) as cluster:
        for request in traffic.arrivals:
            cluster.clock.run_until(request.seconds * traffic.rate / rate)
            cluster.serve(request)
            yield from cluster.finished
            cluster.finished.clear()
        cluster.clock.run_until(math.inf)
        yield from cluster.finished
