"""Serves traffic on simulated workers, through the real router, index and block manager."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kvrelay.builtin.cache.allocation import Allocation
from kvrelay.coordinator.routing.index.directory import Directory
from kvrelay.coordinator.routing.prompt import Prompt
from kvrelay.coordinator.routing.router import RoutedLeg, Router
from kvrelay.loadgen.latency import Latency
from kvrelay.loadgen.simulation import SimulatedWorker, VirtualClock
from kvrelay.plan.profile import Profile
from kvrelay.plan.traffic import Arrival, TrafficSample

_LONGEST_RUN = 64  # decode steps that are taken to cost the same, though their contexts grow


class Layout(NamedTuple):
    """Without ctx workers, the gens are plain servers: each prefills what it decodes."""

    ctx: int
    gen: int

    @property
    def workers(self) -> int:
        return self.ctx + self.gen

    def __str__(self) -> str:
        return f"{self.ctx} ctx + {self.gen} gen" if self.ctx else f"{self.gen} plain"


class Policies(NamedTuple):
    ctx: str = "kv_cache_aware"
    gen: str = "load_balancing"
    plain: str = "kv_cache_aware"


@dataclass(eq=False, slots=True)
class _Job:
    """One leg of a request, on one worker."""

    tokens: Sequence[int]
    to_decode: int  # tokens after the first
    on_first_token: Callable[["_Job"], None]
    on_end: Callable[[], None] | None  # None keeps the blocks, as a lease does
    is_handed_off: bool = False
    computed: int = 0

    def __lt__(self, other: "_Job") -> bool:
        return False


class _Worker(SimulatedWorker):
    """Batches as both engines do: all decodes, and then chunks of prompts up to `max_num_tokens`.

    It reserves a reply's blocks at the start, where a real worker would preempt when they run out.
    """

    def __init__(
        self, directory: Directory, clock: VirtualClock, profile: Profile, block: int
    ) -> None:
        super().__init__(directory, clock, profile.pool_tokens, block)
        self._profile = profile
        self._blocks: dict[_Job, Allocation] = {}
        self._waiting: deque[_Job] = deque()
        self._prefilling: deque[_Job] = deque()
        self._arrived: list[_Job] = []  # they decode from the next step on
        self._decoding: list[tuple[int, _Job]] = []  # a heap, by the step at which each ends
        self._admitted = self._steps = self._context_tokens = 0
        self._link_free_at = -math.inf
        self._run: _Run | None = None

    def submit(self, job: _Job) -> None:
        self._waiting.append(job)
        self._wake()

    def release(self, job: _Job) -> None:
        self._pool.free(self._blocks.pop(job))
        self._wake()

    def close(self) -> None:
        while self._blocks:
            self._pool.free(self._blocks.popitem()[1])

    def _wake(self) -> None:
        """Take up new work: now if idle, and otherwise after the step that is under way."""
        while self._waiting and self._waiting[0].is_handed_off and (job := self._admit()):
            moved = len(job.tokens) - job.computed
            start = max(self._clock.now, self._link_free_at)
            self._link_free_at = start + moved * self._profile.per_moved_token
            self._clock.after(self._link_free_at - self._clock.now, partial(self._receive, job))
        if not (run := self._run):
            self._start_run()
        elif self._arrived or (self._waiting and not self._waiting[0].is_handed_off):
            steps = int((self._clock.now - run.start) / run.step_seconds) + 1
            if steps < run.steps:
                self._schedule(run._replace(steps=steps))

    def _admit(self) -> _Job | None:
        job = self._waiting[0]
        if self._admitted >= self._profile.max_batch_size:
            return None
        if not (blocks := self._pool.reserve(job.tokens, None)):
            return None
        if not self._pool.grow(blocks, len(job.tokens) + job.to_decode):
            self._pool.free(blocks)
            return None
        self._blocks[job], job.computed = blocks, blocks.num_cached
        self._admitted += 1
        return self._waiting.popleft()

    def _receive(self, job: _Job) -> None:
        self._give_first_token(job)
        self._wake()

    def _give_first_token(self, job: _Job) -> None:
        self._pool.advance(self._blocks[job], job.tokens, len(job.tokens))
        job.on_first_token(job)
        if job.to_decode:
            self._arrived.append(job)
        else:
            self._end(job)

    def _end(self, job: _Job) -> None:
        self._admitted -= 1
        if job.on_end:
            self._pool.free(self._blocks.pop(job))
            job.on_end()

    def _start_run(self) -> None:
        for job in self._arrived:
            heapq.heappush(self._decoding, (self._steps + job.to_decode, job))
            self._context_tokens += len(job.tokens)
        self._arrived.clear()
        profile, batch = self._profile, len(self._decoding)
        if prefill := self._take_chunks(profile.max_num_tokens - batch):
            steps = 1
        elif batch:
            steps = min(_LONGEST_RUN, self._decoding[0][0] - self._steps)
        else:
            return
        decode = profile.decode(batch, self._context_tokens + batch * steps // 2)
        seconds = profile.step + decode + sum(profile.prefill(*chunk) for chunk in prefill)
        self._schedule(_Run(self._clock.now, max(seconds, 1e-9), steps))

    def _take_chunks(self, budget: int) -> list[tuple[int, int]]:
        chunks: list[tuple[int, int]] = []
        while budget > 0:
            if len(chunks) == len(self._prefilling):
                if not self._waiting or self._waiting[0].is_handed_off:
                    break
                if not (admitted := self._admit()):
                    break
                self._prefilling.append(admitted)
            job = self._prefilling[len(chunks)]
            start, job.computed = job.computed, min(len(job.tokens), job.computed + budget)
            budget -= job.computed - start
            chunks.append((start, job.computed))
        return chunks

    def _schedule(self, run: "_Run") -> None:
        self._run = run
        left = run.start + run.steps * run.step_seconds - self._clock.now
        self._clock.after(max(0, left), partial(self._end_run, run))

    def _end_run(self, run: "_Run") -> None:
        if run is not self._run:  # it was cut short
            return
        self._steps += run.steps
        self._context_tokens += run.steps * len(self._decoding)
        while self._decoding and self._decoding[0][0] == self._steps:
            _, job = heapq.heappop(self._decoding)
            self._context_tokens -= len(job.tokens) + job.to_decode
            self._end(job)
        while self._prefilling and self._prefilling[0].computed == len(self._prefilling[0].tokens):
            self._give_first_token(self._prefilling.popleft())
        self._run = None
        self._wake()


class _Run(NamedTuple):
    """Steps of one batch, which are simulated together."""

    start: float
    step_seconds: float
    steps: int


class _Cluster:
    def __init__(self, layout: Layout, profile: Profile, block: int, policies: Policies) -> None:
        self.clock, directory = VirtualClock(), Directory()
        self.finished: list[Latency] = []
        self._profile = profile
        workers = [_Worker(directory, self.clock, profile, block) for _ in range(layout.workers)]
        self._ctx, self._gen = workers[: layout.ctx], workers[layout.ctx :]
        self._ctx_router = Router(policies.ctx, "ctx")
        self._gen_router = Router(policies.gen if layout.ctx else policies.plain, "gen")
        for router, own in (self._ctx_router, self._ctx), (self._gen_router, self._gen):
            for worker in own if router.policy == "kv_cache_aware" else ():
                worker.publish_cache()

    def close(self) -> None:
        for worker in *self._ctx, *self._gen:
            worker.close()

    def serve(self, request: Arrival) -> None:
        arrived = self.clock.now
        if not self._ctx:
            self.clock.after(self._profile.request, partial(self._decode, request, arrived))
            return
        route = self._pick(self._ctx_router, self._ctx, request)

        def hand_off(prefill: _Job) -> None:
            route.finish(self.clock.now)
            release = partial(route.candidate.release, prefill)
            self.clock.after(
                self._profile.hand_off, partial(self._decode, request, arrived, release)
            )

        route.candidate.submit(_Job(request.tokens, 0, hand_off, None))

    def _decode(
        self, request: Arrival, arrived: float, release: Callable[[], None] | None = None
    ) -> None:
        route = self._pick(self._gen_router, self._gen, request)
        first_at, gaps = math.nan, request.output_tokens - 1

        def begin(_: _Job) -> None:
            nonlocal first_at
            first_at = self.clock.now
            if release:
                release()

        def end() -> None:
            route.finish(now := self.clock.now)
            self.finished.append(Latency(first_at - arrived, (now - first_at) / max(1, gaps)))

        route.candidate.submit(_Job(request.tokens, gaps, begin, end, release is not None))

    def _pick(self, router: Router, workers: list[_Worker], request: Arrival) -> RoutedLeg[_Worker]:
        by_cache = router.policy == "kv_cache_aware"
        prompt = request.prompt if by_cache else Prompt.of_length(len(request.tokens))
        return router.pick(workers, prompt, self.clock.now)


def simulate(
    traffic: TrafficSample, rate: float, layout: Layout, profile: Profile, policies: Policies
) -> Iterator[Latency]:
    """Each request's latency as it ends, when the traffic comes at `rate` requests a second."""
    with closing(_Cluster(layout, profile, traffic.block_tokens, policies)) as cluster:
        for request in traffic.arrivals:
            cluster.clock.run_until(request.seconds * traffic.rate / rate)
            cluster.serve(request)
            yield from cluster.finished
            cluster.finished.clear()
        cluster.clock.run_until(math.inf)
        yield from cluster.finished
