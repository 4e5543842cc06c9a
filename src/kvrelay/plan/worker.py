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
class SimulatedLeg:
    """One leg of a request, on one worker."""

    tokens: Sequence[int]
    to_decode: int  # tokens after the first
    on_first_token: Callable[["SimulatedLeg"], None]
    on_end: Callable[[], None] | None  # None keeps the blocks, as a lease does
    is_handed_off: bool = False
    computed: int = 0
    first_step: int = 0  # of its decoding

    def __lt__(self, other: "SimulatedLeg") -> bool:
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
        self._blocks: dict[SimulatedLeg, Allocation] = {}
        self._waiting: deque[SimulatedLeg] = deque()
        self._prefilling: deque[SimulatedLeg] = deque()
        self._arrived: list[SimulatedLeg] = []  # they decode from the next step on
        self._decoding: list[
            tuple[int, SimulatedLeg]
        ] = []  # a heap, by the step at which each ends
        self._admitted = self._steps = self._context_tokens = 0
        self._link_free_at = -math.inf
        self._run: _Run | None = None
        # Each step that was longer than all since, as its number and its seconds.
        self._longest: list[tuple[int, float]] = []
        workload = self.workload  # as if a router had been told what a real worker learns
        workload.costs, workload.pool_tokens = profile, profile.pool_tokens
        workload.max_streams, workload.step_tokens = profile.max_batch_size, profile.max_num_tokens

    def submit(self, leg: SimulatedLeg) -> None:
        self._waiting.append(leg)
        self._wake()

    def release(self, leg: SimulatedLeg) -> None:
        self._pool.free(self._blocks.pop(leg))
        self._wake()

    def longest_gap(self, leg: SimulatedLeg) -> float:
        """Between the tokens of one that has just ended."""
        if not leg.to_decode:
            return 0
        return self._longest[bisect_left(self._longest, (leg.first_step,))][1]

    def close(self) -> None:
        while self._blocks:
            self._pool.free(self._blocks.popitem()[1])

    def _wake(self) -> None:
        """Take up new work: now if idle, and otherwise after the step that is under way."""
        while self._waiting and self._waiting[0].is_handed_off and (leg := self._admit()):
            moved = len(leg.tokens) - leg.computed
            start = max(self._clock.now, self._link_free_at)
            self._link_free_at = start + moved * self._profile.per_moved_token
            self._clock.after(self._link_free_at - self._clock.now, partial(self._receive, leg))
        if not (run := self._run):
            self._start_run()
        elif self._arrived or (self._waiting and not self._waiting[0].is_handed_off):
            steps = int((self._clock.now - run.start) / run.step_seconds) + 1
            if steps < run.steps:
                self._schedule(run._replace(steps=steps))

    def _admit(self) -> SimulatedLeg | None:
        leg = self._waiting[0]
        if self._admitted >= self._profile.max_batch_size:
            return None
        if not (blocks := self._pool.reserve(leg.tokens, None)):
            return None
        if not self._pool.grow(blocks, len(leg.tokens) + leg.to_decode):
            self._pool.free(blocks)
            return None
        self._blocks[leg], leg.computed = blocks, blocks.num_cached
        self._admitted += 1
        return self._waiting.popleft()

    def _receive(self, leg: SimulatedLeg) -> None:
        self._give_first_token(leg)
        self._wake()

    def _give_first_token(self, leg: SimulatedLeg) -> None:
        self._pool.advance(self._blocks[leg], leg.tokens, len(leg.tokens))
        leg.first_step = self._steps
        leg.on_first_token(leg)
        if leg.to_decode:
            self._arrived.append(leg)
        else:
            self._end(leg)

    def _end(self, leg: SimulatedLeg) -> None:
        self._admitted -= 1
        if leg.on_end:
            self._pool.free(self._blocks.pop(leg))
            leg.on_end()

    def _start_run(self) -> None:
        for leg in self._arrived:
            heapq.heappush(self._decoding, (self._steps + leg.to_decode, leg))
            self._context_tokens += len(leg.tokens)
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
        if prefill:
            seconds = max(seconds + profile.per_prefill_step, profile.least_prefill_step)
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
            leg = self._prefilling[len(chunks)]
            start, leg.computed = leg.computed, min(len(leg.tokens), leg.computed + budget)
            budget -= leg.computed - start
            chunks.append((start, leg.computed))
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
            _, leg = heapq.heappop(self._decoding)
            self._context_tokens -= len(leg.tokens) + leg.to_decode
            self._end(leg)
        while self._prefilling and self._prefilling[0].computed == len(self._prefilling[0].tokens):
            self._give_first_token(self._prefilling.popleft())
        self._run = None
        self._wake()


class _Run(NamedTuple):
    """Steps of one batch, which are simulated together."""

    start: float
    step_seconds: float
    steps: int
