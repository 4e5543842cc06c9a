"""Accepts a server's connections, no faster than it can serve them and while it has descriptors."""

import asyncio
import socket
from contextlib import suppress
from itertools import islice
from time import monotonic
from weakref import WeakKeyDictionary

from aiohttp import web

from kvrelay.core.config import ClusterConfig, ProcessConfig
from kvrelay.core.tls import credentials
from kvrelay.http.errors import error_body
from kvrelay.http.handshake import accept_tls
from kvrelay.http.sockets import max_connections

_ACCEPTS_AT_ONCE = 64  # then the requests under way get a turn
_PAUSE_SECONDS = 0.01
_SPARE_AFTER_SECONDS = 1  # a connection that has been idle for less may be about to be used
_ONLY_TLS = (
    b"HTTP/1.1 426 Upgrade Required\r\nUpgrade: TLS/1.3\r\nConnection: Upgrade, close\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
)
_WHY = error_body("this port speaks only TLS: use https://", 426, "tls_required")


class KeepAlives:
    """The connections between two requests. They give way when others wait to be accepted."""

    def __init__(self) -> None:
        self.others_wait = False
        # The oldest is first. By their tasks: uvloop's TLS transports take no weak reference.
        self._idle = WeakKeyDictionary[asyncio.Task[None], tuple[asyncio.Transport, float]]()

    def begin(self, http: web.Request) -> None:
        self._idle.pop(http.task, None)

    def end(self, http: web.Request, response: web.StreamResponse) -> None:
        if self.others_wait and not response.prepared:
            response.force_close()
        elif transport := http.transport:
            self._idle[http.task] = transport, monotonic()

    def close_spare(self) -> None:
        for task, (transport, since) in list(islice(self._idle.items(), _ACCEPTS_AT_ONCE)):
            if monotonic() - since > _SPARE_AFTER_SECONDS:
                del self._idle[task]
                _hang_up(transport)


def _hang_up(transport: asyncio.Transport) -> None:
    """TLS would keep the descriptor until the peer has said goodbye, which an idle one does not."""
    if not transport.is_closing():
        borrowed = socket.socket(fileno=transport.get_extra_info("socket").fileno())
        transport.close()
        with suppress(OSError):
            borrowed.shutdown(socket.SHUT_RD)
        borrowed.detach()


class Site(web.BaseSite):
    """uvloop's own server accepts until descriptors run out, and then drops whoever still waits.

    Here they stay in the kernel's backlog until there is room.
    """

    def __init__(
        self,
        runner: web.BaseRunner,
        listener: socket.socket,
        keep_alives: KeepAlives,
        config: ProcessConfig,
    ) -> None:
        super().__init__(runner)
        assert runner.server
        self._http_server = runner.server
        self._listener, self._config = listener, config
        self._keep_alives = keep_alives
        self._max_connections = max_connections()
        self._adopting: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()

    @property
    def name(self) -> str:
        return str(self._listener.getsockname())

    async def start(self) -> None:
        await super().start()
        self._listener.setblocking(False)
        self._resume()

    async def stop(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for task in self._adopting if self._config.tls else ():  # a handshake waits for its peer
            task.cancel()
        await asyncio.gather(*self._adopting, return_exceptions=True)
        await super().stop()

    def _resume(self) -> None:
        if (descriptor := self._listener.fileno()) >= 0:
            self._loop.add_reader(descriptor, self._accept)

    def _make_room(self) -> None:
        self._keep_alives.others_wait = True
        self._keep_alives.close_spare()
        self._loop.remove_reader(self._listener.fileno())
        self._loop.call_later(_PAUSE_SECONDS, self._resume)

    def _accept(self) -> None:
        room = self._max_connections - len(self._http_server.connections) - len(self._adopting)
        self._keep_alives.others_wait = False
        if room <= 0:
            self._make_room()
        for _ in range(min(room, _ACCEPTS_AT_ONCE)):
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                return
            except OSError:  # links have taken the descriptors, or the client has already left
                self._make_room()
                return
            task = asyncio.create_task(self._adopt(connection))
            self._adopting.add(task)
            task.add_done_callback(self._adopting.discard)

    async def _adopt(self, connection: socket.socket) -> None:
        if self._config.tls:
            ours, has_clients = (
                credentials(self._config.tls),
                isinstance(self._config, ClusterConfig),
            )
            context = ours.for_clients if has_clients else ours.for_members
            await accept_tls(connection, self._http_server, context, _ONLY_TLS % (len(_WHY), _WHY))
            return
        try:
            await self._loop.connect_accepted_socket(self._http_server, connection)
        except OSError:
            connection.close()
