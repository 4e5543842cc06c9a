"""Replays a trace through the real router, index and block manager. Only time is simulated."""

import heapq
import itertools
import math
import statistics
from bisect import insort
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kvrelay.bench.router.request import Request
from kvrelay.builtin.cache.allocation import Allocation
from kvrelay.builtin.cache.log import as_event
from kvrelay.builtin.cache.manager import BlockManager
from kvrelay.builtin.cache.quota import PoolSize
from kvrelay.coordinator.routing.candidate import Candidate
from kvrelay.coordinator.routing.index.directory import Directory
from kvrelay.coordinator.routing.prompt import Prompt
from kvrelay.coordinator.routing.router import Route, Router
from kvrelay.core.config import KVCacheConfig
from kvrelay.core.events import HEARTBEAT_SECONDS, Load
from kvrelay.core.layout import GroupLayout, KVLayout

_GROUPS = (GroupLayout(layers=1, heads=1, head_dim=1),)


class Outcome(NamedTuple):
    hit_rate: float  # the share of prompt tokens that were not computed
    ttft_mean_s: float
    ttft_p99_s: float
    pulled: float  # the share that was moved between workers


class Prefill(NamedTuple):
    """What became of one request. `seconds` is from its arrival to the end of its prefill."""

    seconds: float
    cached: int  # tokens that it did not compute
    pulled: int


@dataclass
class Job:
    number: int  # in order of arrival
    tokens: Sequence[int]
    arrival: float
    route: "Route[Worker]"
    pulled: int = 0
    result: Prefill | None = None


class Clock:
    def __init__(self) -> None:
        self.now = -math.inf
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action))

    def run_until(self, time: float) -> None:
        while self._due and self._due[0][0] <= time:
            self.now, _, action = heapq.heappop(self._due)
            action()
        self.now = time


class Worker(Candidate):
    """A ctx that prefills one prompt at a time, in order, and beside that pulls one at a time.

    As on a real one, a prompt holds nobody up during its pull, and then joins the queue ahead of
    those that arrived after it. The pulled blocks are merely cached until its turn.
    """

    def __init__(
        self,
        directory: Directory,
        clock: Clock,
        blocks: BlockManager,
        rate: float,
        pull_rate: float,
    ) -> None:
        """The rates are in tokens a second."""
        super().__init__("simulated", directory)
        self._clock, self._blocks, self._rate, self._pull_rate = clock, blocks, rate, pull_rate
        blocks.log.listeners.append(lambda change: self.index.apply(as_event(change)))
        self.index.restart(blocks.layout.tokens_per_block)
        self._pulls: deque[tuple[Job, Worker, Allocation]] = deque()
        self._queue: deque[Job] = deque()
        self._busy_until: float | None = None

    def submit(self, job: Job) -> None:
        lender = job.route.pull and job.route.pull.lender
        if isinstance(lender, Worker) and (
            loan := lender._blocks.reserve_to_lend(job.tokens, None)
        ):
            self._pulls.append((job, lender, loan))
            if len(self._pulls) == 1:
                self._start_pull()
        else:
            self._queue.append(job)
            self._start_prefill()

    def heartbeat(self) -> None:
        """Report as a real worker does, which cannot know what a queued prompt will reuse."""
        tokens = sum(len(job.tokens) for job in self._queue)
        if self._busy_until is not None:
            left = int((self._busy_until - self._clock.now) * self._rate)
            tokens += left - len(self._queue[0].tokens)
        self.report(Load(len(self._queue), tokens))

    def _start_pull(self) -> None:
        job, _, loan = self._pulls[0]
        if room := self._blocks.reserve_to_borrow(job.tokens[: loan.num_cached], None):
            job.pulled = loan.num_cached - room.num_cached
        self._clock.after(job.pulled / self._pull_rate, partial(self._end_pull, room))

    def _end_pull(self, room: Allocation | None) -> None:
        job, lender, loan = self._pulls.popleft()
        if room:
            self._blocks.advance(room, job.tokens, loan.num_cached)
            self._blocks.free(room)
            job.route.note_pull(job.pulled, job.pulled / self._pull_rate, self._clock.now)
        lender._blocks.free(loan)
        if room:
            lender._blocks.demote(job.tokens[: loan.num_cached], None)
        insort(self._queue, job, lo=self._busy_until is not None, key=lambda job: job.number)
        for worker in self, lender:  # which may have been waiting for the lent blocks
            worker._start_prefill()
        if self._pulls:
            self._start_pull()

    def _start_prefill(self) -> None:
        if self._busy_until is not None or not self._queue:
            return
        tokens = self._queue[0].tokens
        if blocks := self._blocks.reserve(tokens, None):
            seconds = (len(tokens) - blocks.num_cached) / self._rate
            self._busy_until = self._clock.now + seconds
            self._clock.after(seconds, partial(self._end_prefill, blocks))

    def _end_prefill(self, blocks: Allocation) -> None:
        job, now = self._queue.popleft(), self._clock.now
        self._blocks.advance(blocks, job.tokens, len(job.tokens))
        self._blocks.free(blocks)
        job.route.finish(now)
        job.result, job.tokens = Prefill(now - job.arrival, blocks.num_cached, job.pulled), ()
        self._busy_until = None
        self._start_prefill()


def simulate(
    trace: list[Request],
    router: Router,
    workers: int,
    capacity_tokens: int,
    rate: float,
    pull_rate: float = 0,
) -> list[Prefill]:
    """Each request's prefill, in the trace's order. With no `pull_rate`, nothing is pulled.

    The workers' blocks are as long as the trace's, which is the finest that it can show.
    """
    directory, clock = Directory(), Clock()
    jobs: list[Job] = []
    cluster = [
        Worker(
            directory,
            clock,
            simulated_pool(capacity_tokens, trace[0].block_tokens),
            rate,
            pull_rate,
        )
        for _ in range(workers)
    ]
    for request in trace:
        now, tokens = request.timestamp / 1000, request.tokens()
        if (beat := now - now % HEARTBEAT_SECONDS) > clock.now:
            clock.run_until(beat)
            for worker in cluster:
                worker.heartbeat()
        clock.run_until(now)
        route = router.pick(cluster, Prompt(tokens), now, cluster if pull_rate else ())
        jobs.append(job := Job(len(jobs), tokens, now, route))
        route.candidate.submit(job)
    clock.run_until(math.inf)
    results = [job.result for job in jobs if job.result]
    assert len(results) == len(trace), "a prompt does not fit in a worker's pool"
    return results


def replay(
    trace: list[Request],
    router: Router,
    workers: int,
    capacity_tokens: int,
    rate: float,
    pull_rate: float = 0,
) -> Outcome:
    """`simulate`, summed up."""
    prefills = simulate(trace, router, workers, capacity_tokens, rate, pull_rate)
    ttfts, total = [p.seconds for p in prefills], sum(r.input_length for r in trace)
    return Outcome(
        sum(prefill.cached for prefill in prefills) / total,
        statistics.fmean(ttfts),
        statistics.quantiles(ttfts, n=100, method="inclusive")[-1],
        sum(prefill.pulled for prefill in prefills) / total,
    )


def round_robin_hit_rate(trace: list[Request], workers: int, capacity_tokens: int) -> float:
    """No rate changes it. With one worker it is the hit rate of a pooled cache of that size."""
    return replay(trace, Router("round_robin", "ctx"), workers, capacity_tokens, 1e9).hit_rate


def rate_for_load(trace: list[Request], workers: int, capacity_tokens: int, load: float) -> float:
    """The tokens a second at which round robin, without pulls, has that load."""
    missed = 1 - round_robin_hit_rate(trace, workers, capacity_tokens)
    computed = missed * sum(request.input_length for request in trace)
    seconds = (trace[-1].timestamp - trace[0].timestamp) / 1000
    return computed / (workers * seconds * load)


def simulated_pool(capacity_tokens: int, block_tokens: int) -> BlockManager:
    layout = KVLayout("float32", block_tokens, _GROUPS)
    size = PoolSize((capacity_tokens // block_tokens,), (0,))
    return BlockManager(layout, size, KVCacheConfig(), max_chunk=capacity_tokens)
