"""Drives the scheduler on the event loop. Only the step itself runs elsewhere."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from contextvars import Context
from typing import TypeVar, TypeVarTuple

from kvrelay.builtin.cache.allocation import Allocation
from kvrelay.builtin.engine.scheduler import Scheduler
from kvrelay.builtin.engine.sequence import Sequence, State
from kvrelay.builtin.model.batch import Batch
from kvrelay.core.errors import KVRelayError
from kvrelay.core.sampling import SampledToken

log = logging.getLogger(__name__)

RunStep = Callable[[Batch], Awaitable[list[SampledToken]]]
T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# One failed step may be one request's doing. This many in a row are the device's.
_MAX_FAILED_STEPS = 3
_TICK = 0.001
# Writing a batch's tokens to their clients holds the GIL. So all but first and last tokens wait
# until the model's thread has launched the next step, and are written while the device works.
_HEAD_START = 0.002


class Engine:
    """Wakes when something changes or falls due, and never polls."""

    def __init__(
        self,
        scheduler: Scheduler,
        run: RunStep,
        on_failure: Callable[[KVRelayError], None],
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        """`on_failure` is told, once, when the engine can no longer be trusted and has stopped."""
        self.scheduler = scheduler
        self._run = run
        self._on_failure = on_failure
        self._now = now  # finer than uvloop's own clock, for the sake of timings
        self._loop = asyncio.get_running_loop()
        self._step: asyncio.Future[list[SampledToken]] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._stepped = asyncio.Event()
        self._woken = False
        self._failed_steps = 0
        self._stopped: KVRelayError | None = None
        self._has_failed = False

    def add(self, sequence: Sequence) -> None:
        if self._stopped:
            raise self._stopped
        self.scheduler.add(sequence, self._now())
        self.wake()

    def remove(self, sequence: Sequence, error: KVRelayError | None = None) -> None:
        self.guarded(self.scheduler.remove, sequence, error)
        self.wake()

    def lend(self, sequence: Sequence) -> None:
        self.guarded(self.scheduler.lend, sequence)

    def reclaim(self, sequence: Sequence) -> None:
        self.guarded(self.scheduler.reclaim, sequence)
        self.wake()

    def commit(self, sequence: Sequence, first: SampledToken) -> None:
        self.guarded(self.scheduler.commit, sequence, first, self._now())
        self.wake()

    async def prepare(self, blocks: Allocation) -> None:
        """Wait for the pool ops that must run before a transfer may touch these blocks."""
        while not self.scheduler.blocks.is_ready(blocks):
            if self._stopped:
                raise self._stopped
            self._stepped.clear()
            self.wake()
            await self._stepped.wait()

    def free(self, blocks: Allocation) -> None:
        """Give up blocks that belong to no sequence."""
        self.guarded(self.scheduler.free, blocks)
        self.wake()

    def wake(self) -> None:
        """Look for work once the current callbacks are done, so that a burst makes one batch."""
        if not self._woken:
            self._woken = True
            # In an empty context, since steps are no one request's.
            self._loop.call_soon(self.guarded, self._on_wake, context=Context())

    def guarded(self, change: Callable[[*Arguments], T], *arguments: *Arguments) -> T | None:
        """Change the scheduler or the cache. An exception may leave either in any state, so it
        fails the engine, and None is returned."""
        try:
            return change(*arguments)
        except Exception as cause:
            self.fail(cause)
            return None

    def fail(self, cause: BaseException) -> None:
        """Stop for an exception that nothing expected, and so fail every request."""
        log.error("the worker cannot go on", exc_info=cause)
        self._give_up(KVRelayError(f"the worker has failed ({type(cause).__name__}): see its log"))

    @property
    def stalled_for(self) -> float:
        return self.scheduler.stalled_for(self._now())

    def stop(self, error: KVRelayError) -> None:
        """End every sequence with `error`, and begin no more steps. Repeatable."""
        self._stopped = self._stopped or error
        self._stepped.set()
        if self._timer:
            self._timer.cancel()
        for sequence in self.scheduler.sequences:
            self.guarded(self.scheduler.remove, sequence, error)

    async def settle(self, timeout: float) -> bool:
        """Wait for the step in progress. False if it is still using the pool after `timeout`."""
        if self._step:
            await asyncio.wait([self._step], timeout=timeout)
        return self._step is None

    def _on_wake(self) -> None:
        self._woken = False
        self._look_for_work()

    def _on_deadline(self) -> None:
        self._timer = None
        self.scheduler.expire(self._now())
        self._look_for_work()

    def _look_for_work(self) -> None:
        if self._stopped:
            return
        now = self._now()
        self.scheduler.admit_transfers(now)
        if batch := self.scheduler.schedule(now):
            self._step = asyncio.ensure_future(self._run(batch), loop=self._loop)
            self._step.add_done_callback(lambda step: self.guarded(self._finish, batch, step))
        # While steps follow each other the timer serves the queue alone, whose deadlines only grow.
        if self._timer and self._step:
            return
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if (delay := self.scheduler.next_deadline(now) - now) < math.inf:
            self._timer = self._loop.call_later(max(delay, _TICK), self.guarded, self._on_deadline)

    def _finish(self, batch: Batch, step: asyncio.Future[list[SampledToken]]) -> None:
        self._step = None
        self._stepped.set()
        advanced = []
        if cause := step.exception():  # a panic in a Rust library is no Exception
            self._fail_step(batch, cause)
        else:
            self._failed_steps = 0
            advanced = self.scheduler.finish(step.result(), self._now())
        self._look_for_work()
        streaming = [s for s in advanced if s.state is State.RUNNING and len(s.output) > 1]
        _tell(s for s in advanced if s.state is not State.RUNNING or len(s.output) <= 1)
        if streaming:
            self._loop.call_later(_HEAD_START if self._step else 0, _tell, streaming)

    def _fail_step(self, batch: Batch, cause: BaseException) -> None:
        log.error("a step of %d sequences failed", len(batch.rows), exc_info=cause)
        error = KVRelayError(f"the model's step failed: {type(cause).__name__}: {cause}")
        self.scheduler.fail_step(error)
        self._failed_steps += 1
        # After pool ops that may not have run, the cache could hold the wrong bytes.
        if batch.ops or self._failed_steps >= _MAX_FAILED_STEPS:
            self._give_up(error)

    def _give_up(self, error: KVRelayError) -> None:
        if not self._has_failed:
            self._has_failed = True
            self.stop(error)
            self._on_failure(error)


def _tell(sequences: Iterable[Sequence]) -> None:
    for sequence in sequences:
        sequence.on_change()
