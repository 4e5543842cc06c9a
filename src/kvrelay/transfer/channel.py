"""One link's moves on one rank. Each is a generator that yields whenever it has to wait."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np
import torch

from kvrelay.core.errors import TransferError
from kvrelay.transfer import ucx
from kvrelay.transfer.moves import Broken, Done, Posted, Receive, Report, Send
from kvrelay.transfer.plan import is_run
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.staging import Slot, Staging

WINDOW = 8  # moves under way at once: the most that a new transfer waits behind

Steps = Generator[None, None, None]


@dataclass(eq=False, slots=True)
class _Task:
    move: Send | Receive
    fence: torch.cuda.Event | None  # UCX ignores stream order, so the caller's kernels end first
    steps: Steps | None = None
    slot: Slot | None = None
    begun: bool = False  # it touches memory, so it can no longer be dropped


class Channel:
    def __init__(
        self, number: int, pool: Pool, staging: Staging, report: Callable[[Report], None]
    ) -> None:
        self.number = number
        self.working = False
        self.worker: ucx.Worker  # once `create` has returned
        self._pool, self._staging, self._report = pool, staging, report
        self._cuda = pool.device.type == "cuda"
        self._queued: dict[int, deque[_Task]] = {}  # by job, in the order of their turns
        self._running: list[_Task] = []
        self._drains: list[Steps] = []
        self._transports: dict[int, str] = {}

    @property
    def busy(self) -> bool:
        return self.working and bool(self._queued or self._running or self._drains)

    def create(self, peers: list[bytes]) -> None:
        """Blocks."""
        self.worker = ucx.Worker(peers)

    def destroy(self) -> None:
        """Blocks until nothing that was begun can still touch memory."""
        if hasattr(self, "worker"):
            self.worker.destroy()
        if self._cuda and any(task.begun for task in self._running):
            torch.cuda.synchronize(self._pool.device)  # UCX's copies are on streams of its own

    def add(self, move: Send | Receive, fence: torch.cuda.Event | None) -> None:
        self._queued.setdefault(move.job, deque()).append(_Task(move, fence))

    def drain(self, tag: int) -> None:
        self._drains.append(self._drain(tag))

    def cancel(self, job: int, overdue: bool) -> None:
        running = [task for task in self._running if task.move.job == job]
        for task in [*self._queued.pop(job, ()), *(t for t in running if not t.begun)]:
            if isinstance(task.move, Receive):
                self.drain(task.move.tag)
            self._end(task, ok=False)
        if overdue and any(task.begun for task in running):
            self.fail("a UCX operation was still open at the timeout")

    def fail(self, reason: str) -> None:
        self.working = False
        self._report(Broken(self.number, reason))

    def abandon(self) -> None:
        """End every move, after `destroy`."""
        for task in [*self._running, *(t for tasks in self._queued.values() for t in tasks)]:
            self._end(task, ok=False)
        self._queued.clear()

    def step(self) -> bool:
        """Advance all that can advance without waiting. Returns whether anything did."""
        try:
            moved: bool = self.worker.progress()
            self._drains = [steps for steps in self._drains if not _finished(steps)]
            moved |= self._admit()
            for task in list(self._running):
                assert task.steps
                if _finished(task.steps):
                    self._end(task, ok=True)
                    moved = True
        except Exception as error:  # whatever it was, the memory must come back
            self.fail(f"{type(error).__name__}: {error}")
            return False
        return moved

    def _admit(self) -> bool:
        """Start a move of the job whose turn it is."""
        if not self._queued or len(self._running) >= WINDOW:
            return False
        job = next(iter(self._queued))
        tasks = self._queued.pop(job)
        task = tasks.popleft()
        if tasks:
            self._queued[job] = tasks
        move = task.move
        task.steps = self._send(task, move) if isinstance(move, Send) else self._receive(task, move)
        self._running.append(task)
        return True

    def _end(self, task: _Task, ok: bool) -> None:
        if task.steps:
            self._running.remove(task)
            task.steps.close()
        if task.slot:
            self._staging.give_back(self.number, task.slot)
            task.slot = None
        self._report(Done(task.move.job, task.move.tag, ok))

    def _send(self, task: _Task, move: Send) -> Steps:
        converts = move.tokens_per_block != self._pool.layout.tokens_per_block
        buffer = yield from self._begin(task, may_be_direct=not converts)
        if task.slot:
            task.slot.gather(self._pool, move)
            while task.slot.busy():
                yield
        request = self.worker.send(move.target, buffer, move.tag)
        if move.target not in self._transports:
            self._transports[move.target] = self.worker.transport(move.target, self._cuda)
        self._report(Posted(move.job, move.tag, self._transports[move.target]))
        while not request.completed:
            yield
        self.worker.finish(request)

    def _receive(self, task: _Task, move: Receive) -> Steps:
        # Until its message is here a receive is not posted, so it can be dropped at no cost.
        while (length := self.worker.arrived(move.tag)) is None:
            yield
        if length != move.nbytes:  # UCX itself accepts a short message
            raise TransferError(f"a message of {length} bytes was announced as {move.nbytes}")
        buffer = yield from self._begin(task, may_be_direct=True)
        request = self.worker.receive(buffer, move.tag)
        while not request.completed:
            yield
        self.worker.finish(request)
        if task.slot:
            task.slot.scatter(self._pool, move)
            while task.slot.busy():
                yield

    def _drain(self, tag: int) -> Steps:
        while self.worker.arrived(tag) is None:
            yield
        request = self.worker.receive(None, tag)
        while not request.completed:
            yield
        with contextlib.suppress(ucx.UCXError):
            self.worker.finish(request)

    def _begin(self, task: _Task, may_be_direct: bool) -> Generator[None, None, ucx.Buffer]:
        """The pool's own memory where the message is one run of it, or else a staging slot."""
        while task.fence and not task.fence.query():
            yield
        move = task.move
        paged, blocks = self._pool.groups[move.group], np.frombuffer(move.blocks, np.int32)
        if may_be_direct and paged.block_major and move.heads == paged.heads and is_run(blocks):
            address = paged.address + int(blocks[0]) * (move.nbytes // len(blocks))
        elif move.nbytes > self._staging.slot_bytes:
            raise TransferError(f"a packed message of {move.nbytes} bytes fits no staging slot")
        else:
            while not (slot := self._staging.take(self.number)):
                yield
            task.slot, address = slot, slot.address
        task.begun = True
        return ucx.Buffer(address, move.nbytes, self._cuda)


def _finished(steps: Steps) -> bool:
    return next(steps, True) is not None
