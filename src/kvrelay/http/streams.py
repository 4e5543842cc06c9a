"""Writes server-sent events to a client."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from aiohttp import web

STALLED_READER_SECONDS = 60
_NEVER_WAITS_BYTES = 8192  # well under a transport's high-water mark


class EventStream:
    """A write waits for a slow reader, which is what bounds memory; but not for ever."""

    def __init__(self, http: web.Request, headers: Mapping[str, str]) -> None:
        self._http = http
        self._response = web.StreamResponse(headers=headers)
        self._response.headers.setdefault("Content-Type", "text/event-stream")
        self._response.headers.setdefault("Cache-Control", "no-cache")
        self._response.headers.setdefault("X-Accel-Buffering", "no")

    async def write(self, events: bytes) -> None:
        await self._patiently(self._response.write, events)

    async def end(self, events: bytes = b"") -> web.StreamResponse:
        await self._patiently(self._response.write_eof, events)
        return self._response

    async def _patiently(self, write: Callable[[bytes], Awaitable[None]], data: bytes) -> None:
        if not self._response.prepared:
            await self._response.prepare(self._http)
        transport = self._http.transport
        if not transport or transport.get_write_buffer_size() + len(data) < _NEVER_WAITS_BYTES:
            return await write(data)
        give_up = asyncio.get_running_loop().call_later(STALLED_READER_SECONDS, transport.abort)
        try:
            await write(data)
        finally:
            give_up.cancel()
