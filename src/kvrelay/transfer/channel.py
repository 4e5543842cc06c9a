"""One link's moves on one rank. Each is a generator that yields whenever it has to wait."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np
import torch

from kvrelay.core.errors import TransferError
from kvrelay.transfer import moves, ucx
from kvrelay.transfer.exposure import expose
from kvrelay.transfer.moves import Lend, Read, Receive, Send
from kvrelay.transfer.plan import is_run
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.sources import Sources
from kvrelay.transfer.staging import Slot, Staging
from kvrelay.transfer.ucx import Steps

WINDOW = 8  # moves under way at once: the most that a new transfer waits behind

AnyMove = Send | Receive | Lend | Read


@dataclass(eq=False, slots=True)
class _Task:
    move: AnyMove
    fence: torch.cuda.Event | None  # UCX ignores stream order, so the caller's kernels end first
    steps: Steps | None = None
    slot: Slot | None = None
    begun: bool = False  # it touches memory, so it can no longer be dropped


class Channel:
    def __init__(
        self,
        number: int,
        pool: Pool,
        staging: Staging,
        report: Callable[[moves.Report], None],
        wake: Callable[[], None],
    ) -> None:
        self.number = number
        self.working = False
        self.is_worth_spinning = False  # or all that it waits for happens elsewhere
        self.worker: ucx.Worker  # once `create` has returned
        self._pool, self._staging, self._report = pool, staging, report
        self._cuda = pool.device.type == "cuda"
        self._queued: dict[int, deque[_Task]] = {}  # by job, in the order of their turns
        self._running: list[_Task] = []
        self._overdue: list[_Task] = []
        self._chores: list[Steps] = []  # they touch no memory, so nobody waits for them
        self._sources = Sources(pool, staging.stream, wake)
        self._transports: dict[int, str] = {}

    @property
    def busy(self) -> bool:
        return self.working and bool(self._queued or self._running or self._chores)

    def create(self, peers: list[bytes], exposes: bool) -> moves.Opened:
        """Blocks."""
        self.worker = ucx.Worker()
        for rank, address in enumerate(peers):
            self.worker.connect(rank, address)
        address = (
            expose(self._pool, self._staging.address, self.worker)
            if exposes
            else self.worker.address
        )
        return moves.Opened(self.number, address)

    def map(self, exposures: list[bytes]) -> moves.Mapped:
        """Blocks."""
        return moves.Mapped(self.number, self._sources.connect(self.worker, exposures))

    def destroy(self) -> None:
        """Blocks until nothing that was begun can still touch memory."""
        self._sources.stop()
        if hasattr(self, "worker"):
            self.worker.destroy()
        if self._cuda and any(task.begun for task in self._running):
            torch.cuda.synchronize(self._pool.device)  # UCX's copies are on streams of its own
        self._sources.close()

    def add(self, move: AnyMove, fence: torch.cuda.Event | None) -> None:
        self._queued.setdefault(move.job, deque()).append(_Task(move, fence))

    def drain(self, tag: int, lender: int | None) -> None:
        self._chores.append(self._drain(tag) if lender is None else self.worker.signal(lender, tag))

    def cancel(self, job: int, overdue: bool) -> None:
        running = [task for task in self._running if task.move.job == job]
        for task in [*self._queued.pop(job, ()), *(t for t in running if not t.begun)]:
            match task.move:
                case Receive(tag=tag):
                    self.drain(tag, None)
                case Read(tag=tag, source=source):
                    self.drain(tag, source)
            self._end(task, ok=False)
        if overdue:
            self._overdue += running

    def fail(self, reason: str) -> None:
        self.working = False
        self._report(moves.Broken(self.number, reason))

    def abandon(self) -> None:
        """End every move, after `destroy`."""
        for task in [*self._running, *(t for tasks in self._queued.values() for t in tasks)]:
            self._end(task, ok=False)
        self._queued.clear()

    def step(self) -> bool:
        """Advance all that can advance without waiting. Returns whether anything did."""
        try:
            moved: bool = self.worker.progress()
            self.is_worth_spinning = False
            self._chores = [steps for steps in self._chores if not self._finishes(steps)]
            moved |= self._admit()
            for task in list(self._running):
                assert task.steps
                if self._finishes(task.steps):
                    self._end(task, ok=True)
                    moved = True
        except Exception as error:  # whatever it was, the memory must come back
            self.fail(f"{type(error).__name__}: {error}")
            return False
        # Not before UCX has had its say: a process that was frozen sees its timers first.
        if self._overdue and not moved:
            if any(task in self._running for task in self._overdue):
                self.fail("a UCX operation was still open at the timeout")
            self._overdue.clear()
        return moved

    def _finishes(self, steps: Steps) -> bool:
        for waits in steps:
            self.is_worth_spinning |= waits is not ucx.ELSEWHERE
            return False
        return True

    def _admit(self) -> bool:
        """Start a move of the job whose turn it is."""
        if not self._queued or len(self._running) >= WINDOW:
            return False
        job = next(iter(self._queued))
        tasks = self._queued.pop(job)
        task = tasks.popleft()
        if tasks:
            self._queued[job] = tasks
        task.steps = self._perform(task)
        self._running.append(task)
        return True

    def _end(self, task: _Task, ok: bool) -> None:
        if task.steps:
            self._running.remove(task)
            task.steps.close()
        if task.slot:
            self._staging.give_back(self.number, task.slot)
            task.slot = None
        self._report(moves.Done(task.move.job, task.move.tag, ok))

    def _perform(self, task: _Task) -> Steps:
        while task.fence and not task.fence.query():
            yield None
        match task.move:
            case Read():
                yield from self._read(task, task.move)
            case Lend():
                yield from self._lend(task, task.move)
            case Send():
                yield from self._send(task, task.move)
            case Receive():
                yield from self._receive(task, task.move)

    def _lend(self, task: _Task, move: Lend) -> Steps:
        task.begun = True
        self._report(moves.Posted(move.job, move.tag, "cuda_ipc" if self._cuda else "cma"))
        for _ in self.worker.arrival(move.tag):
            # The receiver's lanes have use for this core. Only the last answer is in a hurry.
            yield ucx.ELSEWHERE if len(self._running) > 1 and not self._cuda else None
        self.drain(move.tag, None)  # the answer is empty, so the commit need not wait for this

    def _read(self, task: _Task, move: Read) -> Steps:
        task.begun = True
        yield from self._sources.read(move)
        acknowledgement = self.worker.signal(move.source, move.tag)
        if not self._finishes(acknowledgement):
            self._chores.append(acknowledgement)

    def _send(self, task: _Task, move: Send) -> Steps:
        converts = move.tokens_per_block != self._pool.layout.tokens_per_block
        buffer = yield from self._begin(task, move, may_be_direct=not converts)
        if task.slot:
            task.slot.gather(self._pool, move)
            while task.slot.busy():
                yield None
        request = self.worker.send(move.target, buffer, move.tag)
        if move.target not in self._transports:
            self._transports[move.target] = self.worker.transport(move.target, self._cuda)
        self._report(moves.Posted(move.job, move.tag, self._transports[move.target]))
        yield from self.worker.completion(request)

    def _receive(self, task: _Task, move: Receive) -> Steps:
        # Until its message is here a receive is not posted, so it can be dropped at no cost.
        length = yield from self.worker.arrival(move.tag)
        if length != move.nbytes:  # UCX itself accepts a short message
            raise TransferError(f"a message of {length} bytes was announced as {move.nbytes}")
        buffer = yield from self._begin(task, move, may_be_direct=True)
        yield from self.worker.completion(self.worker.receive(buffer, move.tag))
        if task.slot:
            task.slot.scatter(self._pool, move)
            while task.slot.busy():
                yield None

    def _drain(self, tag: int) -> Steps:
        yield from self.worker.arrival(tag)
        with contextlib.suppress(ucx.UCXError):  # it is truncated
            yield from self.worker.completion(self.worker.receive(None, tag))

    def _begin(
        self, task: _Task, move: Send | Receive, may_be_direct: bool
    ) -> Generator[None, None, ucx.Buffer]:
        """The pool's own memory where the message is one run of it, or else a staging slot."""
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
