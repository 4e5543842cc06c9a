"""A sender's or a receiver's state machine and ranks: how they start, and how they end."""

import asyncio
import contextlib
import functools
import logging
import socket
import threading
import weakref
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, TypeVar

from kvrelay.core.config import TlsConfig, TransceiverConfig
from kvrelay.core.errors import TransferError
from kvrelay.transfer.control.connection import ControlConnection
from kvrelay.transfer.control.ranks import connect_rank
from kvrelay.transfer.data.device import CallerMemory
from kvrelay.transfer.data.rank import Rank
from kvrelay.transfer.lifetime import Home, abort_at_exit
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.protocol import commands
from kvrelay.transfer.protocol.base import SHUTTING_DOWN
from kvrelay.transfer.protocol.receiver import ReceiverProtocol
from kvrelay.transfer.protocol.sender import SenderProtocol
from kvrelay.transfer.transport.lease_table import LeaseTable

log = logging.getLogger(__name__)

P = TypeVar("P", SenderProtocol, ReceiverProtocol)

_RANK_POLL_SECONDS = 0.005


class Parts(Generic[P]):
    """All that the event loop refers to. The handle in front of it can so be collected."""

    protocol: P
    _rank: Rank
    _timeout: float

    def __init__(self, tls: TlsConfig | None, table: LeaseTable | None = None) -> None:
        self.tls = tls
        self.loop, self.home = asyncio.get_running_loop(), Home()
        self.server: asyncio.Server | None = None
        self._connecting: set[asyncio.Task[None]] = set()
        self._table = table
        self._other_ranks: list[ControlConnection] = []
        self._shutdown: asyncio.Task[None] | None = None

    async def start(
        self,
        make_protocol: Callable[..., P],
        pool: Pool,
        config: TransceiverConfig,
        host: str,
        ranks: Sequence[socket.socket],
    ) -> None:
        pool.check_unmoved()
        pool.check_first_rank(1 + len(ranks))
        self._timeout, words = config.timeout, self._table.region if self._table else None
        self._rank = await Rank.start(pool, config, host, words, self.tls)
        self._rank.report = functools.partial(self._on_report, 0)
        with contextlib.ExitStack() as on_error:
            for number, sock in enumerate(ranks, 1):
                report = functools.partial(self._on_report, number)
                self._other_ranks.append(rank := await connect_rank(sock, report, self.tls))
                on_error.callback(rank.close)
            for number, rank in enumerate(self._other_ranks, 1):
                if rank.closed:
                    raise TransferError(f"rank {number} has ended")
                rank.on_lost = functools.partial(self._on_rank_lost, number)
            memory = CallerMemory(pool, lambda job, error: self.protocol.on_error(job, error))
            all_ranks = [self._rank.do, *(rank.send for rank in self._other_ranks)]
            self.protocol = make_protocol(
                memory, all_ranks, self.loop, config=config, backend=self._rank.backend
            )
            on_error.pop_all()
        abort_at_exit(self)

    def connect(self, work: Coroutine[Any, Any, None]) -> None:
        """In a task that a shutdown cancels."""
        self._connecting.add(task := self.loop.create_task(work))
        task.add_done_callback(self._connecting.discard)

    def begin_shutdown(self, reason: str = SHUTTING_DOWN) -> asyncio.Task[None]:
        if self._shutdown is None:
            self._stop(reason)
            self._shutdown = self.loop.create_task(self._finish_shutdown())
            # `asyncio.run` cancels what is left when its main task returns.
            self._shutdown.add_done_callback(
                lambda task: self.abort() if task.cancelled() else None
            )
        return self._shutdown

    def shut_down_soon(self) -> None:
        """For any thread, and whether or not the event loop ever runs again."""
        begin = functools.partial(self.begin_shutdown)
        weakref.finalize(begin, self._on_unreachable_loop).atexit = False
        with contextlib.suppress(RuntimeError):  # it is closed, and one that closes drops `begin`
            self.loop.call_soon_threadsafe(begin)

    def abort(self) -> None:
        """Shut down on this thread, because the event loop cannot be counted on."""
        if self.loop.is_closed():  # the sockets have gone with it
            self._other_ranks = []
            for link in self.protocol.links:
                link.wire = ControlConnection()
        self._stop(SHUTTING_DOWN)
        self._rank.abort()
        self._close()

    def _stop(self, reason: str) -> None:
        if self.server:
            self.server.close()
        self.protocol.close(reason)
        self._rank.stop()

    async def _finish_shutdown(self) -> None:
        for task in self._connecting:
            task.cancel()
        await self._rank.shutdown()
        # Blocks go back once the other ranks are quiet too, which a frozen one never says.
        give_up = self.loop.time() + self._timeout
        while self.protocol.stats.in_flight and self.loop.time() < give_up:
            if all(rank.closed for rank in self._other_ranks):
                break
            await asyncio.sleep(_RANK_POLL_SECONDS)
        self._close()

    def _close(self) -> None:
        if self._table:
            self._table.close()
        for rank in self._other_ranks:
            rank.close()

    def _on_unreachable_loop(self) -> None:
        if self._shutdown or not self.home.is_here:
            return
        if threading.current_thread().name.startswith("kvrelay-"):  # which `abort` may wait for
            threading.Thread(target=self.abort).start()
        else:
            self.abort()

    def _on_report(self, rank: int, report: commands.RankReport) -> None:
        try:
            self.protocol.on_report(rank, report)
        except Exception as error:
            self.protocol.on_error(getattr(report, "job", 0) or getattr(report, "link", 0), error)

    def _on_rank_lost(self, number: int, cause: Exception) -> None:
        """No transfer can succeed without it."""
        self.begin_shutdown(f"rank {number} has ended: {cause}")
