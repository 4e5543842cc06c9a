"""A sender and a receiver for engines that have no event loop. Any thread may call them.

Each has a thread that runs its loop, so leases end on time whatever the engine is doing.
"""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, ParamSpec, Self, TypeVar

import msgspec
import uvloop

from kvrelay.core.errors import TransferError
from kvrelay.core.layout import BlockTable
from kvrelay.core.stats import LinkStats, LiveTransfer
from kvrelay.core.ticket import Ticket
from kvrelay.transfer.data.device import event_for
from kvrelay.transfer.lifetime import Home, join_at_exit
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.protocol.base import Receipt, Stats
from kvrelay.transfer.protocol.ports import Event
from kvrelay.transfer.protocol.receiver import Claim
from kvrelay.transfer.protocol.sender import Lease
from kvrelay.transfer.transceiver import Receiver, Sender

log = logging.getLogger(__name__)

A = ParamSpec("A")
R = TypeVar("R")
T = TypeVar("T", Sender, Receiver)
H = TypeVar("H", Lease, Claim)


class LoopThread:
    """An event loop on a thread of its own."""

    def __init__(self) -> None:
        self.loop, self.home = uvloop.new_event_loop(), Home()
        self._stopping = threading.Lock()
        self._stopped, self._ended = False, self.loop.create_future()
        self._thread = threading.Thread(target=self._run, name="kvrelay", daemon=True)
        self._thread.start()
        join_at_exit(self)

    def run(self, work: Coroutine[Any, Any, R], timeout: float | None = None) -> R:
        """Wait for its result."""
        with contextlib.ExitStack() as on_error:
            on_error.callback(work.close)
            self.home.check()
            with self._stopping:
                if self._stopped:
                    raise TransferError("the sender or receiver has been shut down")
                if threading.current_thread() is self._thread:
                    raise RuntimeError(
                        "`free` and a promise's callbacks must not wait for a transfer"
                    )
                result = asyncio.run_coroutine_threadsafe(work, self.loop)
            on_error.pop_all()
        return result.result(timeout)

    def call(self, function: Callable[A, R], *args: A.args, **kwargs: A.kwargs) -> R:
        async def on_loop() -> R:
            return function(*args, **kwargs)

        if threading.current_thread() is self._thread:
            return function(*args, **kwargs)
        return self.run(on_loop())

    def stop(self) -> None:
        if self.home.is_here:
            with self._stopping:
                if not self._stopped:
                    self._stopped = True
                    self.loop.call_soon_threadsafe(self._ended.set_result, None)

    def join(self, timeout: float | None = None) -> None:
        """After `stop`."""
        self._thread.join(timeout)

    def _run(self) -> None:
        while not self._ended.done():
            try:
                self.loop.run_until_complete(self._ended)
            except (KeyboardInterrupt, SystemExit):  # it would end this thread, and not the program
                log.exception("a callback on kvrelay's thread asked to exit, which is ignored")
        # Calls that were on their way in still get their answers.
        if tasks := asyncio.all_tasks(self.loop):
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=1))
        with contextlib.suppress(RuntimeError):  # at exit, Python 3.12 starts no thread for this
            self.loop.run_until_complete(self.loop.shutdown_default_executor())
        self.loop.close()


class _Promise(concurrent.futures.Future[Receipt]):
    """In a forked child nothing would settle it, so waiting for it there raises."""

    def __init__(self, home: Home) -> None:
        super().__init__()
        self._home = home

    def result(self, timeout: float | None = None) -> Receipt:
        self._home.check()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._home.check()
        return super().exception(timeout)


class _Handle(Generic[H]):
    """Made on the loop's thread."""

    def __init__(self, transfer: H, thread: LoopThread, pool: Pool) -> None:
        self._transfer: H = transfer
        self._thread, self._pool = thread, pool
        self.promise: concurrent.futures.Future[Receipt] = _Promise(thread.home)
        # Only `release` gives a transfer up: `cancel` could lose a race with the receipt.
        self.promise.set_running_or_notify_cancel()
        transfer.promise.add_done_callback(self._settle)

    def release(self) -> None:
        """Give the transfer up, unless it has ended."""
        if not self.promise.done():
            self._thread.call(self._transfer.release)

    def _settle(self, promise: asyncio.Future[Receipt]) -> None:
        if error := promise.exception():
            self.promise.set_exception(error)
        else:
            self.promise.set_result(promise.result())


class BlockingLease(_Handle[Lease]):
    """A `Lease` whose `promise` is a `concurrent.futures.Future`."""

    @property
    def ticket(self) -> Ticket:
        return self._transfer.ticket

    def advance(
        self, tables: Sequence[BlockTable] | None, ready_tokens: int, *, event: Event | None = None
    ) -> None:
        event = event_for(self._pool, event)
        self._thread.call(self._transfer.advance, tables, ready_tokens, event=event)

    def finish(
        self, tables: Sequence[BlockTable], payload: bytes = b"", *, event: Event | None = None
    ) -> None:
        event = event_for(self._pool, event)
        self._thread.call(self._transfer.finish, tables, payload, event=event)


class BlockingClaim(_Handle[Claim]):
    """A `Claim` whose `promise` is a `concurrent.futures.Future`."""

    def connected(self) -> None:
        """Wait until a pull could start. Raises if the claim has failed."""
        self._thread.run(self._transfer.connected())

    def pull(
        self,
        tables: Sequence[BlockTable],
        *,
        num_tokens: int,
        digest: bytes,
        free: Callable[[], object],
        event: Event | None = None,
    ) -> None:
        """Start the copy, and return."""
        event, pull = event_for(self._pool, event), self._transfer.pull
        self._thread.call(
            pull, tables, num_tokens=num_tokens, digest=digest, free=free, event=event
        )


class _Blocking(Generic[T]):
    def __init__(self, pool: Pool, starting: Coroutine[Any, Any, T]) -> None:
        self._pool, self._thread = pool, LoopThread()
        try:
            self._transceiver: T = self._thread.run(starting)
        except BaseException:
            self._thread.stop()
            raise
        self._finalizer: weakref.finalize[..., _Blocking[T]] = weakref.finalize(
            self, _on_collected, self._transceiver, self._thread
        )
        self._finalizer.atexit = False

    @property
    def stats(self) -> Stats:
        return msgspec.structs.replace(self._transceiver.stats)

    def links(self) -> list[LinkStats]:
        return self._thread.call(self._transceiver.links)

    def transfers(self) -> list[LiveTransfer]:
        return self._thread.call(self._transceiver.transfers)

    def release(self, transfer_id: str) -> None:
        self._thread.call(self._transceiver.release, transfer_id)

    def shutdown(self) -> None:
        """Fail what is in flight, and return once its blocks have been handed back. Repeatable."""
        if not self._thread.home.is_here:
            return
        with contextlib.suppress(TransferError):  # it has been shut down already
            self._thread.run(self._transceiver.shutdown())
        if self._finalizer.detach():
            self._thread.stop()
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def _on_collected(transceiver: Sender | Receiver, thread: LoopThread) -> None:
    """The collector may run on any thread and under any lock, so this waits for nothing."""

    async def end() -> None:
        await transceiver.shutdown()
        thread.stop()

    if thread.home.is_here:
        log.warning("a Blocking%s was collected without `shutdown()`", type(transceiver).__name__)
        with contextlib.suppress(RuntimeError):  # the program's exit has closed the loop already
            thread.loop.call_soon_threadsafe(lambda: thread.loop.create_task(end()))


class BlockingSender(_Blocking[Sender]):
    """Takes `Sender.start`'s arguments. `free` is called on the sender's own thread."""

    def __init__(self, pool: Pool, **options: Any) -> None:
        super().__init__(pool, Sender.start(pool, **options))

    def offer(
        self,
        tables: Sequence[BlockTable] | None,
        *,
        num_tokens: int,
        digest: bytes,
        free: Callable[[], object],
        payload: bytes = b"",
        transfer_id: str | None = None,
        request_id: str = "",
        event: Event | None = None,
    ) -> BlockingLease:
        """As `Sender.offer`."""
        fence = event_for(self._pool, event)

        def offer() -> BlockingLease:
            lease = self._transceiver.offer(
                tables,
                num_tokens=num_tokens,
                digest=digest,
                free=free,
                payload=payload,
                transfer_id=transfer_id,
                request_id=request_id,
                event=fence,
            )
            return BlockingLease(lease, self._thread, self._pool)

        return self._thread.call(offer)

    def ticket_for(self, transfer_id: str) -> Ticket:
        return self._transceiver.ticket_for(transfer_id)


class BlockingReceiver(_Blocking[Receiver]):
    """Takes `Receiver.start`'s arguments. `free` is called on the receiver's own thread."""

    def __init__(self, pool: Pool, **options: Any) -> None:
        super().__init__(pool, Receiver.start(pool, **options))

    def claim(self, ticket: Ticket, request_id: str = "") -> BlockingClaim:
        """As `Receiver.claim`."""

        def claim() -> BlockingClaim:
            return BlockingClaim(
                self._transceiver.claim(ticket, request_id), self._thread, self._pool
            )

        return self._thread.call(claim)
