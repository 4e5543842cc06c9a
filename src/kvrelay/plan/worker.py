"""A simulated worker, whose steps take as long as a profile says."""

import heapq
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kvrelay.builtin.cache.allocation import Allocation
from kvrelay.coordinator.routing.index.directory import Directory
from kvrelay.loadgen.simulation import SimulatedWorker, VirtualClock
from kvrelay.plan.profile import Profile

_LONGEST_RUN = 64  # decode steps that are taken to cost the same, though their contexts grow


@dataclass(eq=False, slots=True)
class Job:
    """One leg of a request, on one worker."""

    tokens: Sequence[int]
    to_decode: int  # tokens after the first
    on_first_token: Callable[["Job"], None]
    on_end: Callable[[], None] | None  # None keeps the blocks, as a lease does
    is_handed_off: bool = False
    computed: int = 0
    first_step: int = 0  # of its decoding

    def __lt__(self, other: "Job") -> bool:
        return False


class BatchingWorker(SimulatedWorker):
    """Batches as both engines do: all decodes, and then chunks of prompts up to `max_num_tokens`.

    It reserves a reply's blocks at the start, where a real worker would preempt when they run out.
    """

    def __init__(
        self, directory: Directory, clock: VirtualClock, profile: Profile, block: int
    ) -> None:
        super().__init__(directory, clock, profile.pool_tokens, block)
        self._profile = profile
        self._blocks: dict[Job, Allocation] = {}
        self._waiting: deque[Job] = deque()
        self._prefilling: deque[Job] = deque()
        self._arrived: list[Job] = []  # they decode from the next step on
        self._decoding: list[tuple[int, Job]] = []  # a heap, by the step at which each ends
        self._admitted = self._steps = self._context_tokens = 0
        self._link_free_at = -math.inf
        self._run: _Run | None = None
        # Each step that was longer than all since, as its number and its seconds.
        self._longest: list[tuple[int, float]] = []
        workload = self.workload  # as if a router had been told what a real worker learns
        workload.costs, workload.pool_tokens = profile, profile.pool_tokens
        workload.max_streams, workload.step_tokens = profile.max_batch_size, profile.max_num_tokens

    def submit(self, job: Job) -> None:
        self._waiting.append(job)
        self._wake()

    def release(self, job: Job) -> None:
        self._pool.free(self._blocks.pop(job))
        self._wake()

    def longest_gap(self, job: Job) -> float:
        """Between the tokens of one that has just ended."""
        if not job.to_decode:
            return 0
        return self._longest[bisect_left(self._longest, (job.first_step,))][1]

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

    def _admit(self) -> Job | None:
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

    def _receive(self, job: Job) -> None:
        self._give_first_token(job)
        self._wake()

    def _give_first_token(self, job: Job) -> None:
        self._pool.advance(self._blocks[job], job.tokens, len(job.tokens))
        job.first_step = self._steps
        job.on_first_token(job)
        if job.to_decode:
            self._arrived.append(job)
        else:
            self._end(job)

    def _end(self, job: Job) -> None:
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
        while self._longest and self._longest[-1][1] <= run.step_seconds:
            self._longest.pop()
        self._longest.append((self._steps - 1, run.step_seconds))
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
