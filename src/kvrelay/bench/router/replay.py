"""Replays a trace through the real router, index and block manager. Only time is simulated."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.bench.router.request import Request
from kvrelay.cache import Allocation, BlockManager, PoolSize
from kvrelay.cache.log import as_event
from kvrelay.coordinator.index import Directory
from kvrelay.coordinator.routing import Candidate, Prompt, Route, Router
from kvrelay.core.config import KVCacheConfig
from kvrelay.core.events import HEARTBEAT_SECONDS, Load
from kvrelay.core.layout import GroupLayout, KVLayout

_GROUPS = (GroupLayout(layers=1, heads=1, head_dim=1),)


class Outcome(NamedTuple):
    hit_rate: float  # of prompt tokens
    ttft_mean_s: float
    ttft_p99_s: float


@dataclass
class Job:
    tokens: Sequence[int]
    arrival: float
    route: "Route[Worker]"


class Worker(Candidate):
    """A ctx that prefills one prompt at a time, in order of arrival, at a fixed rate."""

    def __init__(
        self,
        directory: Directory,
        capacity_tokens: int,
        block_tokens: int,
        tokens_per_second: float,
    ) -> None:
        super().__init__("simulated", directory)
        layout = KVLayout("float32", block_tokens, _GROUPS)
        size = PoolSize((capacity_tokens // block_tokens,), (0,))
        self._manager = BlockManager(layout, size, KVCacheConfig(), max_chunk=capacity_tokens)
        self._manager.log.listeners.append(lambda change: self.index.apply(as_event(change)))
        self.index.restart(block_tokens)
        self._rate = tokens_per_second
        self._queue: deque[Job] = deque()
        self._running: Allocation | None = None
        self._busy_until = 0.0
        self.cached_tokens = 0
        self.ttfts: list[float] = []

    def submit(self, job: Job) -> None:
        self._queue.append(job)
        if self._running is None:
            self._start(job.arrival)

    def run_until(self, now: float) -> None:
        while self._running and self._busy_until <= now:
            job = self._queue.popleft()
            self._manager.advance(self._running, job.tokens, len(job.tokens))
            self._manager.free(self._running)
            self._running = None
            job.route.finish(self._busy_until)
            self.ttfts.append(self._busy_until - job.arrival)
            if self._queue:
                self._start(self._busy_until)

    def heartbeat(self, now: float) -> None:
        """Report as a real worker does, which cannot know what a queued prompt will reuse."""
        self.run_until(now)
        left = int((self._busy_until - now) * self._rate) if self._running else 0
        waiting = sum(len(job.tokens) for job in list(self._queue)[1:])
        self.report(Load(len(self._queue), left + waiting))

    def _start(self, now: float) -> None:
        tokens = self._queue[0].tokens
        self._running = self._manager.reserve(tokens, None)
        assert self._running is not None
        self.cached_tokens += self._running.num_cached
        self._busy_until = now + (len(tokens) - self._running.num_cached) / self._rate


def replay(
    trace: list[Request], router: Router, workers: int, capacity_tokens: int, rate: float
) -> Outcome:
    """The workers' blocks are as long as the trace's, which is the finest that it can show."""
    directory, block_tokens = Directory(), trace[0].block_tokens
    cluster = [Worker(directory, capacity_tokens, block_tokens, rate) for _ in range(workers)]
    last_beat = -math.inf
    for request in trace:
        now, tokens = request.timestamp / 1000, request.tokens()
        beat = now - now % HEARTBEAT_SECONDS
        for worker in cluster:
            if beat > last_beat:
                worker.heartbeat(beat)
            worker.run_until(now)
        last_beat = beat
        route = router.pick(cluster, Prompt(tokens), now)
        route.candidate.submit(Job(tokens, now, route))
    for worker in cluster:
        worker.run_until(math.inf)
    ttfts = [ttft for worker in cluster for ttft in worker.ttfts]
    return Outcome(
        sum(worker.cached_tokens for worker in cluster) / sum(r.input_length for r in trace),
        statistics.fmean(ttfts),
        statistics.quantiles(ttfts, n=100, method="inclusive")[-1],
    )


def rate_for_load(trace: list[Request], workers: int, capacity_tokens: int, load: float) -> float:
    """The tokens a second at which round robin, whose hits no rate changes, has that load."""
    hit_rate = replay(trace, Router("round_robin", "ctx"), workers, capacity_tokens, 1e9).hit_rate
    computed = (1 - hit_rate) * sum(request.input_length for request in trace)
    seconds = (trace[-1].timestamp - trace[0].timestamp) / 1000
    return computed / (workers * seconds * load)
