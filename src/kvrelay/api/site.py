"""Accepts a server's connections, no faster than it can serve them and while it has descriptors."""

import asyncio
import resource
import socket

from aiohttp import web

_ACCEPTS_AT_ONCE = 64  # then the requests under way get a turn
_PAUSE_SECONDS = 0.01


class Site(web.BaseSite):
    """uvloop's own server accepts until descriptors run out, and then drops whoever still waits.

    Here they stay in the kernel's backlog, and a quarter of the descriptors is kept for other uses.
    """

    def __init__(self, runner: web.BaseRunner, listener: socket.socket) -> None:
        super().__init__(runner)
        assert runner.server
        self._http_server = runner.server
        self._listener = listener
        self._max_connections = resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4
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
        await asyncio.gather(*self._adopting)
        await super().stop()

    def _resume(self) -> None:
        if (descriptor := self._listener.fileno()) >= 0:
            self._loop.add_reader(descriptor, self._accept)

    def _pause(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._loop.call_later(_PAUSE_SECONDS, self._resume)

    def _accept(self) -> None:
        room = self._max_connections - len(self._http_server.connections) - len(self._adopting)
        if room <= 0:
            self._pause()
        for _ in range(min(room, _ACCEPTS_AT_ONCE)):
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                return
            except OSError:  # no descriptor after all, or a client that has already left
                self._pause()
                return
            task = asyncio.create_task(self._adopt(connection))
            self._adopting.add(task)
            task.add_done_callback(self._adopting.discard)

    async def _adopt(self, connection: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._http_server, connection)
        except OSError:
            connection.close()
