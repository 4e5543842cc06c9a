"""Replays a trace through the real router, index and block manager. Only time is simulated."""

import math
import statistics
from bisect import insort
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from kvrelay.builtin.cache.allocation import Allocation
from kvrelay.coordinator.routing.index.directory import Directory
from kvrelay.coordinator.routing.prompt import Prompt
from kvrelay.coordinator.routing.router import RoutedLeg, Router
from kvrelay.core.costs import USUAL_COSTS
from kvrelay.core.events import HEARTBEAT_SECONDS, Load
from kvrelay.loadgen.latency import percentile
from kvrelay.loadgen.request import TraceRequest
from kvrelay.loadgen.simulation import SimulatedWorker, VirtualClock


class ReplayResult(NamedTuple):
    hit_rate: float  # the share of prompt tokens that were not computed
    ttft_mean_s: float
    ttft_p99_s: float
    pulled: float  # the share that was moved between workers


@dataclass
class _Prefill:
    number: int  # in order of arrival
    tokens: Sequence[int]
    arrival: float
    route: "RoutedLeg[_PullingWorker]"
    pulled: int = 0
    cached: int = 0  # tokens that it did not compute
    ttft: float | None = None  # from its arrival to the end of its prefill


class _PullingWorker(SimulatedWorker):
    """A ctx that prefills one prompt at a time, in order, and beside that pulls one at a time.

    As on a real one, a prompt holds nobody up during its pull, and then joins the queue ahead of
    those that arrived after it. The pulled blocks are merely cached until its turn.
    """

    def __init__(
        self,
        directory: Directory,
        clock: VirtualClock,
        pool_tokens: int,
        block_tokens: int,
        rate: float,
        pull_rate: float,
    ) -> None:
        """The rates are in tokens a second."""
        super().__init__(directory, clock, pool_tokens, block_tokens)
        self.publish_cache()
        self._rate, self._pull_rate = rate, pull_rate
        self.workload.costs = replace(USUAL_COSTS, per_prompt_token=1 / rate, per_token_pair=0)
        self._pulls: deque[tuple[_Prefill, _PullingWorker, Allocation]] = deque()
        self._queue: deque[_Prefill] = deque()
        self._busy_until: float | None = None

    def submit(self, job: _Prefill) -> None:
        lender = job.route.pull and job.route.pull.lender
        if isinstance(lender, _PullingWorker) and (
            loan := lender._pool.reserve_to_lend(job.tokens, None)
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
        if room := self._pool.reserve_to_borrow(job.tokens[: loan.num_cached], None):
            job.pulled = loan.num_cached - room.num_cached
        self._clock.after(job.pulled / self._pull_rate, partial(self._end_pull, room))

    def _end_pull(self, room: Allocation | None) -> None:
        job, lender, loan = self._pulls.popleft()
        if room:
            self._pool.advance(room, job.tokens, loan.num_cached)
            self._pool.free(room)
            self.note_wait(job.route, self._clock.now)
            job.route.note_pull(job.pulled, job.pulled / self._pull_rate, 0, self._clock.now)
        lender._pool.free(loan)
        if room:
            lender._pool.demote(job.tokens[: loan.num_cached], None)
        insort(self._queue, job, lo=self._busy_until is not None, key=lambda job: job.number)
        for worker in self, lender:  # which may have been waiting for the lent blocks
            worker._start_prefill()
        if self._pulls:
            self._start_pull()

    def _start_prefill(self) -> None:
        if self._busy_until is not None or not self._queue:
            return
        tokens = self._queue[0].tokens
        if blocks := self._pool.reserve(tokens, None):
            seconds = (len(tokens) - blocks.num_cached) / self._rate
            self._busy_until = self._clock.now + seconds
            self._clock.after(seconds, partial(self._end_prefill, blocks))

    def _end_prefill(self, blocks: Allocation) -> None:
        job, now = self._queue.popleft(), self._clock.now
        self._pool.advance(blocks, job.tokens, len(job.tokens))
        self._pool.free(blocks)
        job.route.finish(now)
        job.ttft, job.cached, job.tokens = now - job.arrival, blocks.num_cached, ()
        self._busy_until = None
        self._start_prefill()


def replay(
    trace: list[TraceRequest],
    router: Router,
    workers: int,
    capacity_tokens: int,
    rate: float,
    pull_rate: float = 0,
) -> ReplayResult:
    """With no `pull_rate`, nothing is pulled.

    The workers' blocks are as long as the trace's, which is the finest that it can show.
    """
    directory, clock = Directory(), VirtualClock()
    jobs: list[_Prefill] = []
    sizes = capacity_tokens, trace[0].block_tokens
    cluster = [_PullingWorker(directory, clock, *sizes, rate, pull_rate) for _ in range(workers)]
    for request in trace:
        now, tokens = request.timestamp / 1000, request.tokens()
        if (beat := now - now % HEARTBEAT_SECONDS) > clock.now:
            clock.run_until(beat)
            for worker in cluster:
                worker.heartbeat()
        clock.run_until(now)
        route = router.pick(cluster, Prompt(tokens), now, cluster if pull_rate else ())
        jobs.append(job := _Prefill(len(jobs), tokens, now, route))
        route.candidate.submit(job)
    clock.run_until(math.inf)
    ttfts = [job.ttft for job in jobs if job.ttft is not None]
    assert len(ttfts) == len(trace), "a prompt does not fit in a worker's pool"
    total = sum(request.input_length for request in trace)
    return ReplayResult(
        sum(job.cached for job in jobs) / total,
        statistics.fmean(ttfts),
        percentile(ttfts, 99),
        sum(job.pulled for job in jobs) / total,
    )


def round_robin_hit_rate(trace: list[TraceRequest], workers: int, capacity_tokens: int) -> float:
    """No rate changes it. With one worker it is the hit rate of a pooled cache of that size."""
    return replay(trace, Router("round_robin", "ctx"), workers, capacity_tokens, 1e9).hit_rate


def rate_for_load(
    trace: list[TraceRequest], workers: int, capacity_tokens: int, load: float
) -> float:
    """The tokens a second at which round robin, without pulls, has that load."""
    missed = 1 - round_robin_hit_rate(trace, workers, capacity_tokens)
    computed = missed * sum(request.input_length for request in trace)
    seconds = (trace[-1].timestamp - trace[0].timestamp) / 1000
    return computed / (workers * seconds * load)
