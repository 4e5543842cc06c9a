"""The threads that read from one sending rank. Transfers take turns, step by step.

A lane opens when there is work for it. One that fails or is stopped is closed, and fails only the
transfer that it was serving.

Waiting behind others is no silence: while any lane moves bytes, all the work that waits for a lane
is reported to make progress.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

from kvrelay.transfer.data.device import enter_device
from kvrelay.transfer.data.lane import Lane

Step = Callable[[Lane], None]


class Work:
    """Steps that may run side by side. The callbacks come on any thread, and must not block."""

    def __init__(
        self,
        job: int,
        steps: Iterable[Step],
        on_progress: Callable[[], None],
        on_end: Callable[[str | None], None],
    ) -> None:
        self.job, self.steps, self.on_progress, self.on_end = job, deque(steps), on_progress, on_end
        self.running = 0
        self.error: str | None = None
        self.reported = time.monotonic()


class Lanes:
    def __init__(
        self,
        device: torch.device,
        open_lane: Callable[[threading.Event], Lane],
        most: int,
        report_seconds: float,
        *,
        apart: bool = False,
    ) -> None:
        """Progress is reported at most once in `report_seconds`.

        With `apart`, and no core to spare, each lane keeps to one. Linux would otherwise wake them
        on the core that has woken them, where they copy one after the other.
        """
        cores = os.sched_getaffinity(0)
        self._cores = list(cores) if apart and len(cores) == most else []
        self._device, self._open_lane, self._most = device, open_lane, most
        self._report_seconds, self._next_report = report_seconds, 0.0
        self._lock = threading.RLock()
        self._sleeping: list[threading.Condition] = []  # the last has the warmest core and caches
        self._queue: deque[Work] = deque()
        # Each lane goes by the event that stops it.
        self._threads: dict[threading.Event, threading.Thread] = {}
        self._running: dict[threading.Event, Work] = {}

    def start(self, stop: threading.Event, lane: Lane | None = None) -> None:
        """Add this lane, or else one that its thread opens."""
        with self._lock:
            thread = threading.Thread(
                target=self._run, args=[stop, lane], name="kvrelay-lane", daemon=True
            )
            self._threads[stop] = thread
            try:
                thread.start()
            except RuntimeError as error:
                if lane:
                    lane.close()
                self._on_unopened(stop, str(error))

    @property
    def is_idle(self) -> bool:
        with self._lock:
            return not (self._queue or self._running)

    def submit(self, work: Work, *, first: bool = False) -> None:
        """With `first`, it goes ahead of all that waits."""
        with self._lock:
            if not self._most:
                work.on_end("the link was closed")
                return
            self._queue.insert(0 if first else len(self._queue), work)
            self._wake(len(work.steps))
            self._add_lanes()

    def cancel(self, job: int | None) -> bool:
        """Drop the steps of that job, or of all, that have not begun. True if some have."""
        with self._lock:
            for work in {*self._queue, *self._running.values()}:
                if job in (None, work.job):
                    self._fail(work, "it was cancelled")
            return any(job in (None, work.job) for work in self._running.values())

    def interrupt(self, job: int) -> None:
        """End the job's steps that are running, at the cost of their lanes."""
        with self._lock:
            for stop, work in self._running.items():
                if work.job == job:
                    stop.set()

    def close(self) -> None:
        """Blocks."""
        with self._lock:
            self._most = 0
            self.cancel(None)
            threads = list(self._threads.values())
            for stop in self._threads:
                stop.set()
            self._wake(len(threads))
        for thread in threads:
            thread.join()

    def _wake(self, lanes: int) -> None:
        for _ in range(min(lanes, len(self._sleeping))):
            self._sleeping.pop().notify()

    def _add_lanes(self) -> None:
        wanted = len(self._running) + sum(len(work.steps) for work in self._queue)
        for _ in range(min(wanted, self._most) - len(self._threads)):
            self.start(threading.Event())

    def _run(self, stop: threading.Event, lane: Lane | None) -> None:
        try:
            enter_device(self._device)
            lane = lane or self._open_lane(stop)
        except Exception as error:
            self._on_unopened(stop, cause_of(error))
            return
        try:
            with contextlib.closing(lane), self._on_own_core():
                while step := self._next_step(stop):
                    on_progress = partial(self._note_progress, self._running[stop])
                    self._finish_step(stop, _outcome(step, lane, on_progress))
        finally:
            with self._lock:
                del self._threads[stop]
                self._add_lanes()

    @contextlib.contextmanager
    def _on_own_core(self) -> Iterator[None]:
        if not self._cores:
            yield
            return
        core = self._cores.pop()
        with contextlib.suppress(OSError):  # it has been taken from the process
            os.sched_setaffinity(0, {core})
        try:
            yield
        finally:
            self._cores.append(core)

    def _on_unopened(self, stop: threading.Event, error: str) -> None:
        with self._lock:
            del self._threads[stop]
            if not self._threads:  # otherwise the others do the work
                for work in list(self._queue):
                    self._fail(work, error)

    def _next_step(self, stop: threading.Event) -> Step | None:
        with self._lock:
            while not (self._queue or stop.is_set()):
                self._sleeping.append(woken := threading.Condition(self._lock))
                woken.wait()
            if stop.is_set():
                return None
            self._running[stop] = work = self._queue.popleft()
            work.running += 1
            if len(work.steps) > 1:
                self._queue.append(work)
            return work.steps.popleft()

    def _finish_step(self, stop: threading.Event, error: str | None) -> None:
        with self._lock:
            work = self._running.pop(stop)
            work.running -= 1
            if error is not None:
                stop.set()
                self._fail(work, error)
            elif not (work.steps or work.running):
                work.on_end(work.error)

    def _note_progress(self, work: Work) -> None:
        now, moved = time.monotonic(), [work]
        if now > self._next_report:
            with self._lock:
                self._next_report = now + self._report_seconds
                moved += self._queue
        for each in moved:
            if now > each.reported + self._report_seconds:
                each.reported = now
                each.on_progress()

    def _fail(self, work: Work, error: str) -> None:
        work.error = work.error or error
        if work.steps:
            work.steps.clear()
            self._queue.remove(work)
        if not work.running:
            work.on_end(work.error)


def _outcome(step: Step, lane: Lane, on_progress: Callable[[], None]) -> str | None:
    try:
        lane.watch(on_progress)
        step(lane)
        on_progress()
    except Exception as error:  # whatever it was, the blocks must come back
        return cause_of(error)
    return None


def cause_of(error: Exception) -> str:
    return str(error) or type(error).__name__
