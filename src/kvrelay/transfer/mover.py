"""One rank's data plane: it does what rank 0's state machine commands, and decides nothing.

UCX is driven on the event loop, in slices short enough that timers and `/health` stay prompt. That
spares each message two hops between threads, and an idle mover does nothing at all.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch

from kvrelay.core.config import TransceiverConfig
from kvrelay.transfer import cuda_ipc, moves, ucx
from kvrelay.transfer.channel import Channel
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.staging import Staging

log = logging.getLogger(__name__)

SLICE_SECONDS = 0.001
SPIN_SECONDS = 0.003  # after this long without progress, poll on a timer instead
LONGEST_POLL_SECONDS = 0.02
ANSWER_SECONDS = 0.0004  # what a peer on this host needs to answer a message


class Mover:
    report: Callable[[moves.Report], None]

    def __init__(self, pool: Pool, staging: Staging) -> None:
        self._pool, self._staging = pool, staging
        self.can_map = pool.device.type == "cpu" or cuda_ipc.SUPPORTED
        self._loop = asyncio.get_running_loop()
        self._channels: dict[int, Channel] = {}
        # A thread for each channel, so that one which blocks holds up no other.
        self._threads: dict[int, ThreadPoolExecutor] = {}
        self._closing: dict[Channel, Future[None]] = {}
        self._reports: deque[moves.Report] = deque()
        self._fence: torch.cuda.Event | None = None
        self._poll: asyncio.TimerHandle | None = None
        self._pump_is_due = False
        self._unseen = False  # something has changed since the last step
        self._last_progress = self._answer_due = 0.0

    @classmethod
    async def start(cls, pool: Pool, config: TransceiverConfig, host: str) -> "Mover":
        def prepare() -> Staging:
            _enter(pool.device)  # UCX must find a CUDA context when it starts
            ucx.configure(host, config.ucx_port_range)
            return Staging(pool, config)

        _enter(pool.device)
        return cls(pool, await asyncio.to_thread(prepare))

    def fence(self) -> None:
        """Make later moves wait for the kernels that are now queued on the caller's stream."""
        if self._pool.device.type == "cuda":
            stream = torch.cuda.current_stream(self._pool.device)
            if not stream.query():
                self._fence = stream.record_event()
            elif self._fence and self._fence.query():
                self._fence = None

    def expect_answer(self) -> None:
        """Keep the event loop awake for a moment: a core that has slept is slow at first."""
        self._answer_due = time.monotonic() + ANSWER_SECONDS
        self._wake()

    def do(self, command: moves.Command) -> None:
        """Reports follow later, never from inside this call."""
        match command:
            case moves.Send() | moves.Receive() | moves.Lend() | moves.Read():
                self._channels[command.channel].add(command, self._fence)
            case moves.Drain():
                self._channels[command.channel].drain(command.tag, command.lender)
            case moves.Cancel():
                self._channels[command.channel].cancel(command.job, command.overdue)
            case moves.Open():
                self._open(command.channel, command.peers)
            case moves.Map():
                channel = self._channels[command.channel]
                self._off_loop(channel, lambda: channel.map(command.exposures))
            case moves.Close():
                self._close(command.channel)
        self._wake()

    async def shutdown(self) -> None:
        for number in list(self._channels):
            self._close(number)
        closing = map(asyncio.wrap_future, self._closing.values())
        await asyncio.gather(*closing, return_exceptions=True)  # `_closed` reports those
        self.finish()

    def finish(self) -> None:
        """Block until the closed channels are quiet, and free the staging ring. Needs no loop."""
        for channel in list(self._closing):
            self._closed(channel)
        self._deliver()
        self._staging.release()

    def _open(self, number: int, peers: list[bytes]) -> None:
        wake = partial(self._on_loop, self._wake)
        channel = Channel(number, self._pool, self._staging, self._reports.append, wake)
        thread = ThreadPoolExecutor(1, "kvrelay-link", _enter, (self._pool.device,))
        self._channels[number], self._threads[number] = channel, thread
        self._off_loop(channel, lambda: channel.create(peers, exposes=bool(peers) and self.can_map))

    def _off_loop(self, channel: Channel, work: Callable[[], moves.Report]) -> None:
        def done(outcome: asyncio.Future[moves.Report]) -> None:
            if error := outcome.exception():
                channel.fail(f"cannot set UCX up: {error}")
            else:
                channel.working = True
                self._reports.append(outcome.result())
            self._wake()

        channel.working = False
        self._loop.run_in_executor(self._threads[channel.number], work).add_done_callback(done)

    def _close(self, number: int) -> None:
        channel, thread = self._channels.pop(number), self._threads.pop(number)
        destroyed = self._closing[channel] = thread.submit(channel.destroy)
        thread.shutdown(wait=False)
        destroyed.add_done_callback(lambda _: self._on_loop(partial(self._closed, channel)))

    def _closed(self, channel: Channel) -> None:
        if destroyed := self._closing.pop(channel, None):
            if error := destroyed.exception():
                log.error("a UCX worker was not destroyed; its memory stays out of use: %s", error)
            else:
                channel.abandon()
                self._wake()

    def _on_loop(self, callback: Callable[[], None]) -> None:
        """For other threads."""
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(callback)

    def _wake(self) -> None:
        self._last_progress, self._unseen = time.monotonic(), True
        if not self._loop.is_closed():
            self._pump_soon()

    def _pump_soon(self) -> None:
        if self._poll:
            self._poll.cancel()
            self._poll = None
        if not self._pump_is_due:
            self._pump_is_due = True
            self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        try:
            slice_ends = time.monotonic() + SLICE_SECONDS
            while self._step() and self._last_progress < slice_ends:
                pass
        finally:
            self._pump_is_due = False
            self._pump_again()

    def _step(self) -> bool:
        moved = False
        for channel in self._channels.values():
            if channel.busy:
                moved |= channel.step()
        if moved := self._deliver() or moved:
            self._last_progress = time.monotonic()
        self._unseen = moved
        return moved

    def _pump_again(self) -> None:
        busy = [channel for channel in self._channels.values() if channel.busy]
        now = time.monotonic()
        waited, expecting = now - self._last_progress, now < self._answer_due
        if not (busy or self._reports or expecting):
            return
        copying = waited < SPIN_SECONDS and any(c.is_worth_spinning for c in busy)
        if self._unseen or copying or expecting:
            os.sched_yield()  # the peer may be waiting for this very core
            self._pump_soon()
        else:
            delay = min(max(waited / 8, 0.001), LONGEST_POLL_SECONDS)
            self._poll = self._loop.call_later(delay, self._pump_soon)

    def _deliver(self) -> bool:
        any_reports = bool(self._reports)
        while self._reports:
            self.report(self._reports.popleft())
        return any_reports


def _enter(device: torch.device) -> None:
    """Make the device's CUDA context current on this thread, as UCX and CuPy expect."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.mem_get_info(device)
