"""One rank's part in transfers: it carries out the commands of rank 0's state machine."""

import asyncio
import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable

import torch

from kvrelay.core.config import TlsConfig, TransceiverConfig
from kvrelay.core.network import check_bind
from kvrelay.core.tls import credentials
from kvrelay.kernels import copy_cuda
from kvrelay.kernels.cuda import keeping_context
from kvrelay.transfer.data import requests
from kvrelay.transfer.data.choice import choose_backend
from kvrelay.transfer.data.device import enter_device
from kvrelay.transfer.data.server import PoolServer
from kvrelay.transfer.data.source import Source
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.protocol import commands
from kvrelay.transfer.protocol.messages import Backend
from kvrelay.transfer.transport import TRANSPORTS
from kvrelay.transfer.transport.interface import Region

log = logging.getLogger(__name__)


class Rank:
    report: Callable[[commands.RankReport], None]
    backend: Backend

    def __init__(
        self,
        pool: Pool,
        config: TransceiverConfig,
        host: str,
        words: Region | None,
        tls: TlsConfig | None,
    ) -> None:
        self._tls = tls
        self._pool, self._config, self._host, self._words = pool, config, host, words
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._server: PoolServer | None = None
        self._links: dict[int, _Link] = {}
        self._closing: list[_Link] = []
        self._reports: deque[commands.RankReport] = deque()
        self._is_idle = True  # not in the middle of a command
        self._is_stopped = False

    @classmethod
    async def start(
        cls,
        pool: Pool,
        config: TransceiverConfig,
        host: str,
        words: Region | None = None,
        tls: TlsConfig | None = None,
    ) -> "Rank":
        """`words` is the lease table, on a sender's rank 0."""
        enter_device(pool.device)
        rank = cls(pool, config, host, words, tls)
        await _off_the_loop(rank._prepare)
        return rank

    def do(self, command: commands.Command) -> None:
        """Reports follow later, never from inside this call."""
        if self._is_stopped:
            return
        was_idle, self._is_idle = self._is_idle, False
        try:
            self._do(command)
        finally:
            self._is_idle = was_idle

    def _do(self, command: commands.Command) -> None:
        match command:
            case commands.Read():
                self._links[command.link].sources[command.source].read(command)
            case commands.Check():
                self._links[command.link].sources[0].check(command)
            case commands.Cancel():
                self._links[command.link].cancel(command.job)
            case commands.Open():
                self._links[command.link] = _Link(command, self._open_source, self._report)
            case commands.Close():
                self._close(command.link)
            case commands.Listen(terms, beyond_loopback):
                check_bind(self._host, is_allowed=beyond_loopback, credential="rank 0's `secret`")
                first, _, last = (self._config.ucx_port_range or "0-0").partition("-")
                ports = range(int(first), int(last) + 1)
                self._server = PoolServer(
                    self._pool, terms, self._host, ports, self._words, self._tls
                )
                self._report(commands.Listening(requests.encode(self._server.description)))

    def stop(self) -> None:
        """Its threads end soon, whatever becomes of the event loop."""
        self._is_stopped = True
        if self._server:
            self._server.stop()
        for number in list(self._links):
            self._close(number)

    async def shutdown(self) -> None:
        self.stop()
        await _off_the_loop(self._join)
        self._finish()

    def abort(self) -> None:
        """The same, for when the event loop cannot be counted on. It blocks."""
        with keeping_context():
            self.stop()
            self._join()
            self._finish()

    def _prepare(self) -> None:
        enter_device(self._pool.device)
        if self._tls:
            credentials(self._tls)  # so that bad files fail the start
        self.backend = choose_backend(self._config.backend)
        for transport in TRANSPORTS.values():
            transport.reaches_adapter()  # so that it loads its library now, and not on the loop
        if self._pool.gpu is not None:
            for group in self._pool.groups:
                copy_cuda.prepare(group.pages)
            torch.cuda.current_stream().synchronize()

    def _open_source(self, link: commands.Open, rank: int, stop: threading.Event) -> Source:
        enter_device(self._pool.device)
        return Source(self._pool, link, rank, self._loop, self._report, stop, self._tls)

    def _close(self, number: int) -> None:
        self._closing = [link for link in self._closing if link.thread.is_alive()]
        self._closing.append(link := self._links.pop(number))
        link.close()

    def _join(self) -> None:
        if self._server:
            self._server.close()
        for link in self._closing:
            if link.thread.is_alive():
                link.thread.join()

    def _finish(self) -> None:
        while self._closing:
            for source in self._closing.pop().sources.values():
                source.finish()
        self._deliver()

    def _report(self, report: commands.RankReport) -> None:
        """For any thread."""
        self._reports.append(report)
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            if threading.get_ident() != self._thread:
                self._loop.call_soon_threadsafe(self._deliver)
            elif self._is_idle:
                self._deliver()
            else:
                self._loop.call_soon(self._deliver)

    def _deliver(self) -> None:
        while self._reports:
            self.report(self._reports.popleft())


async def _off_the_loop(work: Callable[[], None]) -> None:
    try:
        done = asyncio.get_running_loop().run_in_executor(None, work)
    except RuntimeError:  # once the main thread has ended, no executor takes work
        work()
    else:
        await done


class _Link:
    """Its thread opens and closes its sources, so that one which blocks holds up no other link."""

    def __init__(
        self,
        command: commands.Open,
        open_source: Callable[[commands.Open, int, threading.Event], Source],
        report: Callable[[commands.RankReport], None],
    ) -> None:
        self.sources: dict[int, Source] = {}
        self._command, self._open_source, self._report = command, open_source, report
        self._stops = {route.source: threading.Event() for route in command.routes}
        self._closed = threading.Event()
        self.thread = threading.Thread(target=self._run, name="kvrelay-link", daemon=True)
        try:
            self.thread.start()
        except RuntimeError as error:
            report(commands.Unreachable(command.link, str(error)))

    def cancel(self, job: int | None) -> None:
        for source in self.sources.values():
            source.cancel(job)

    def close(self) -> None:
        self.cancel(None)
        for event in *self._stops.values(), self._closed:
            event.set()

    def _run(self) -> None:
        try:
            with contextlib.ExitStack() as held:
                self._report(self._open(held))
                self._closed.wait()
        except Exception:
            log.exception("a link was not closed cleanly")

    def _open(self, held: contextlib.ExitStack) -> commands.RankReport:
        sources = {}
        try:
            for rank, stop in self._stops.items():
                source = self._open_source(self._command, rank, stop)
                sources[rank] = held.enter_context(contextlib.closing(source))
        except Exception as error:  # whatever it was, the claims must hear of it
            return commands.Unreachable(self._command.link, str(error))
        self.sources, found = sources, sources.values()
        return commands.Opened(
            self._command.link,
            transports=[source.transport for source in found],
            mapped=all(source.is_mapped for source in found),
            shares_memory=all(source.shares_memory for source in found),
        )
