"""The coordinator's HTTP client: pooled connections over llhttp, and no timer for a request.

A hand-off is two requests to a worker, so a general client's overhead would be most of its cost.
"""

import asyncio
import errno
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from time import monotonic
from typing import Any, Self
from urllib.parse import urlsplit

import httptools

from kvrelay.core.config import TlsConfig
from kvrelay.core.errors import Overloaded, TransferError, TransferTimeout
from kvrelay.core.tls import dialling, explain

_BUFFER_BYTES = 64 * 1024  # with more than this unread, the worker has to wait
_IDLE_SECONDS = 4  # under the shortest common keep-alive, uvicorn's 5 s
_OUR_OWN_LACK = errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM


class Disconnected(TransferError):
    """The connection ended before its response did."""


class CannotConnect(Disconnected):
    """The connection was never made, so the worker knows nothing of the request."""


class Silent(TransferTimeout):
    """A response made no progress for as long as its caller would wait."""


class OutOfSockets(Overloaded):
    """This process could not open a connection, which says nothing about the server."""


class Client:
    """Requests to one server. Deadlines and idle connections expire in `sweep`."""

    def __init__(
        self,
        url: str,
        name: str,
        headers: dict[str, str],
        connect_timeout: float,
        idle_seconds: float = _IDLE_SECONDS,
        tls: TlsConfig | None = None,
    ) -> None:
        self.unread = 0  # responses that nobody was reading at the last two sweeps
        self.name = name
        self.tls = tls
        self._address = urlsplit(f"//{url}")
        self._connect_timeout = connect_timeout
        self._idle_seconds = idle_seconds
        fixed = {"Host": url, "Content-Type": "application/json"} | headers
        self._headers = "".join(f"{key}: {value}\r\n" for key, value in fixed.items())
        self._connections: set[Response] = set()
        self._connecting: dict[asyncio.Timeout, float] = {}  # and for how long
        self._idle: dict[Response, float] = {}  # and until when; the freshest is last

    async def request(
        self,
        method: str,
        path: str,
        patience: float,
        body: bytes = b"",
        request_id: str = "",
        headers: bytes = b"",
        on_hint: Callable[[], None] | None = None,
    ) -> "Response":
        """Return at the status line. `patience` is the longest silence from here to the end.

        `headers` are whole lines, to send as they are. `on_hint` hears of a 103 before the status.
        """
        response = self._reuse() or await self._connect()
        head = f"{method} {path} HTTP/1.1\r\n{self._headers}Content-Length: {len(body)}\r\n"
        if request_id:
            head += f"X-Request-Id: {request_id}\r\n"
        response._begin(b"%b%b\r\n%b" % (head.encode(), headers, body), patience, on_hint)
        try:
            while not response.status:
                await response._wait()
        except BaseException:
            response.close()
            raise
        return response

    async def fetch(
        self, method: str, path: str, patience: float, body: bytes = b"", request_id: str = ""
    ) -> tuple[int, bytes]:
        with await self.request(method, path, patience, body, request_id) as response:
            return response.status, await response.read_all()

    def sweep(self, elapsed: float) -> None:
        """Silence is counted in sweeps, so a stall of our own is not blamed on the server."""
        now = monotonic()
        for connection in [c for c, until in self._idle.items() if until < now]:
            connection._fail(Disconnected("idle"))
        self.unread = sum(c._age(elapsed) for c in self._connections.difference(self._idle))
        for deadline in self._connecting:
            self._connecting[deadline] += elapsed
            if self._connecting[deadline] > self._connect_timeout and not deadline.expired():
                deadline.reschedule(0)

    def note_progress(self) -> None:
        """The server is known to be at work, so responses that have yet to begin get more time."""
        for connection in self._connections:
            if not connection.status:
                connection._silence = 0.0

    def abort(self, reason: str) -> None:
        """Fail every request under way."""
        for connection in list(self._connections):
            connection._fail(Silent(reason))

    def _reuse(self) -> "Response | None":
        """Idleness goes by the clock, as the server's does: we may have been stalled."""
        while self._idle:
            connection, until = self._idle.popitem()
            if monotonic() < until:
                return connection
            connection._fail(Disconnected("idle"))
        return None

    async def _connect(self) -> "Response":
        loop, address = asyncio.get_running_loop(), self._address
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._connecting[deadline] = 0.0
                _, response = await loop.create_connection(
                    lambda: Response(self),
                    address.hostname or "",
                    address.port or 80,
                    ssl=dialling(self.tls),
                )
        except TimeoutError:
            raise Silent(f"{self.name} did not accept a connection in time") from None
        except (OSError, ValueError) as error:
            cause = explain(error)
            if getattr(error, "errno", None) in _OUR_OWN_LACK:
                raise OutOfSockets(f"the coordinator cannot open a connection: {cause}") from None
            raise CannotConnect(f"cannot connect to {self.name}: {cause}") from None
        finally:
            del self._connecting[deadline]
        return response


class Response(asyncio.Protocol):
    """A connection, and the response now arriving on it. Closing it early hangs up on the server,
    which is how a worker learns that nobody waits for its answer."""

    def __init__(self, client: Client) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self._client = client
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._chunks: list[bytes] = []
        self._buffered = 0
        self._complete = self._reusable = self._was_unread = False
        self._error: TransferError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._silence = self._patience = 0.0

    async def read(self) -> bytes:
        """The body's next bytes, or none at its end."""
        while not (self._chunks or self._complete):
            await self._wait()
        return self._take()

    async def read_all(self) -> bytes:
        parts = []
        while not self._complete:
            parts.append(await self.read())
        return b"".join([*parts, self._take()])

    async def finish(self) -> None:
        """Wait out a body that has said all that matters, so that the connection can be reused."""
        with suppress(TransferError):
            await self.read_all()

    def close(self) -> None:
        if self._reusable and not self._chunks and not self._error:
            self._client._idle[self] = monotonic() + self._client._idle_seconds
        else:
            self._fail(Disconnected("closed"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(self, request: bytes, patience: float, on_hint: Callable[[], None] | None) -> None:
        self._on_hint = on_hint
        self.status, self.headers, self._silence, self._patience = 0, [], 0.0, patience
        self._complete = self._reusable = self._was_unread = False
        # A turn's requests go out together: waking a reader for each would cost more than writing.
        self._loop.call_soon(self._write, request)

    def _write(self, request: bytes) -> None:
        if not self._transport.is_closing():  # else `connection_lost` is on its way
            self._transport.write(request)

    def _take(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        if self._buffered > _BUFFER_BYTES and not self._transport.is_closing():
            self._transport.resume_reading()
        self._buffered = 0
        return data

    def _wait(self) -> "asyncio.Future[None]":
        if self._error:
            raise self._error
        self._waiter, self._was_unread = self._loop.create_future(), False
        return self._waiter

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)

    def _age(self, elapsed: float) -> bool:
        """True if it is still unread. Time spent on a slow reader is not the server's."""
        if self._waiter:
            self._silence += elapsed
            if self._silence > self._patience:
                self._fail(Silent(f"{self._client.name} was silent for {self._patience:g} s"))
            return False
        was_unread, self._was_unread = self._was_unread, True
        return was_unread

    def _fail(self, error: TransferError) -> None:
        if self._error:
            return
        self._error = error
        self._client._connections.discard(self)
        self._client._idle.pop(self, None)
        self._transport.abort()
        self._wake()

    # Called by asyncio.

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._client._connections.add(self)

    def data_received(self, data: bytes) -> None:
        self._silence = 0.0
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(Disconnected(f"{self._client.name} does not speak HTTP"))
        if self._buffered > _BUFFER_BYTES and not self._transport.is_closing():
            self._transport.pause_reading()
        self._wake()

    def eof_received(self) -> None:
        self.connection_lost(None)  # now, or the pool could hand this out in between

    def connection_lost(self, error: Exception | None) -> None:
        self._fail(Disconnected(f"{self._client.name} closed the connection"))

    # Called by the parser.

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # 102 is only a sign of progress
            self.status = status
        elif status == HTTPStatus.EARLY_HINTS and self._on_hint:
            self._on_hint()

    def on_body(self, data: bytes) -> None:
        self._chunks.append(data)
        self._buffered += len(data)

    def on_message_complete(self) -> None:
        if self.status:
            self._complete, self._reusable = True, self._parser.should_keep_alive()
