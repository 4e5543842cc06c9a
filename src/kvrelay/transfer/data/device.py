"""Waiting for the GPU without blocking the event loop."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from kvrelay.transfer.geometry.overlap import Alias
from kvrelay.transfer.lifetime import Home
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.protocol.ports import Event

SPIN_SECONDS = 0.003  # after this long, poll on a timer instead
POLL_SECONDS = 0.001


def enter_device(device: torch.device) -> None:
    """Make the device's CUDA context current on this thread, as the driver and CuPy expect."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.mem_get_info(device)


def side_stream(device: torch.device) -> torch.cuda.Stream | None:
    """High priority, so that a copy runs between the engine's kernels and not after them."""
    return torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None


@contextlib.contextmanager
def on_side_stream(device: torch.device) -> Iterator[None]:
    """What torch does inside waits for none of the engine's kernels, and has ended afterwards."""
    if (stream := side_stream(device)) is None:
        yield
        return
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()


def when_done(
    loop: asyncio.AbstractEventLoop,
    work: Event,
    then: Callable[[], None],
    on_error: Callable[[Exception], None],
) -> None:
    """Call one of the two on the loop, and never from inside this call."""
    spin_until = time.monotonic() + SPIN_SECONDS

    def poll() -> None:
        try:
            is_done = work.query()
        except Exception as error:  # a kernel has failed, most likely
            on_error(error)
            return
        if is_done:
            then()
        elif time.monotonic() < spin_until:
            loop.call_soon(poll)
        else:
            loop.call_later(POLL_SECONDS, poll)

    loop.call_soon(poll)


class CallerMemory:
    """Rank 0's pool, as the state machines see it."""

    def __init__(self, pool: Pool, on_error: Callable[[int, Exception], None]) -> None:
        """`on_error` is told of a job whose fence, or what follows it, has raised."""
        self._on_error, self._home = on_error, Home()
        self.layout, self.check_unmoved = pool.layout, pool.check_unmoved
        self.itemsizes = [group.dtype.itemsize for group in pool.groups]
        self.aliases: Sequence[Alias] = pool.aliases
        self.capacities = [group.blocks for group in pool.groups]
        self._gpu, self._loop = pool.gpu, asyncio.get_running_loop()
        self._fences: dict[int, deque[tuple[Event | None, Callable[[], None]]]] = {}

    def check_thread(self) -> None:
        self._home.check()
        try:
            is_elsewhere = asyncio.get_running_loop() is not self._loop
        except RuntimeError:
            is_elsewhere = self._loop.is_running()
        if is_elsewhere:
            raise RuntimeError(
                "this must be called on the event loop that started the sender or receiver; "
                "BlockingSender and BlockingReceiver are for other threads"
            )

    def after_kernels(self, job: int, event: Event | None, then: Callable[[], None]) -> None:
        if event is None and self._gpu is not None:
            stream = torch.accelerator.current_stream(self._gpu)  # quicker than torch.cuda's
            try:
                event = None if stream.query() else stream.record_event()
            except RuntimeError:
                event = stream  # it raises again, as a fence
        if job in self._fences:
            self._fences[job].append((event, then))
        elif _has_passed(event):
            self._call(job, then)
        else:
            self._fences[job] = deque([(event, then)])
            self._pass_fences(job)

    def _pass_fences(self, job: int) -> None:
        fences = self._fences[job]
        while fences:
            event, then = fences[0]
            if event is not None and not _has_passed(event):
                resume, fail = partial(self._pass_fences, job), partial(self._fail, job)
                when_done(self._loop, event, resume, fail)
                return
            fences.popleft()
            self._call(job, then)
        del self._fences[job]

    def _call(self, job: int, then: Callable[[], None]) -> None:
        try:
            then()
        except Exception as error:
            self._loop.call_soon(self._on_error, job, error)

    def _fail(self, job: int, error: Exception) -> None:
        del self._fences[job]
        self._on_error(job, error)


def _has_passed(event: Event | None) -> bool:
    """One that raises is asked again by `when_done`, outside the call that brought it."""
    with contextlib.suppress(Exception):
        return event is None or event.query()
    return False


def event_for(pool: Pool, event: Event | None = None) -> Event | None:
    """For a call that goes to another thread, whose current stream is not the caller's."""
    if event is None and pool.gpu is not None:
        event = torch.cuda.current_stream(pool.gpu).record_event()
    return event
