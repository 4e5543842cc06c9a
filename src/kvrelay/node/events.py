"""`GET /events`: a snapshot of the cache, then its changes, the load and a heartbeat."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

import msgspec
from aiohttp import web
from msgspec.structs import replace

from kvrelay.core import events
from kvrelay.core.events import HEARTBEAT_SECONDS, Snapshot, Update, WorkerStatus
from kvrelay.core.faults import FaultRule, Faults

# A reader that falls further behind than this gets a snapshot instead.
MAX_BACKLOG_KEYS = 1 << 16


class Reader:
    """What one connection has yet to be sent."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.due = asyncio.Event()
        self.backlog: list[events.Event] | None = None  # None: it needs a snapshot
        self.backlog_keys = 0
        self.delayed: list[tuple[float, bytes]] = []  # by an injected fault, until a loop time

    def add(self, changes: Sequence[events.Event]) -> None:
        for event in changes:
            self.backlog_keys += 1 if isinstance(event, events.Cleared) else len(event.keys)
        if self.backlog is not None and self.backlog_keys <= MAX_BACKLOG_KEYS:
            self.backlog += changes
        else:
            self.backlog = None
        self.due.set()


class EventOutlet:
    def __init__(
        self,
        epoch: str,
        cached: Callable[[], Snapshot],
        status: Callable[[], WorkerStatus],
        faults: Faults,
    ) -> None:
        self._epoch, self._cached, self._status, self._faults = epoch, cached, status, faults
        self._next_id = 0
        self._readers: set[Reader] = set()
        self._open = True

    def publish(self, *changes: events.Event) -> None:
        """They go out with the worker's status, which is sent now even if there are none."""
        self._next_id += len(changes)
        for reader in self._readers:
            reader.add(changes)

    def heartbeat(self) -> Update:
        return Update(epoch=self._epoch, next_id=self._next_id, status=self._status())

    async def serve(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "application/vnd.msgpack"})
        await response.prepare(request)
        assert request.transport is not None
        self._readers.add(reader := Reader(request.transport))
        try:
            with contextlib.suppress(ConnectionError):
                while self._open and await self._send(reader, response):
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(HEARTBEAT_SECONDS):
                            await reader.due.wait()
        finally:
            self._readers.remove(reader)
        return response

    def close(self) -> None:
        self._open = False
        self.publish()
        for reader in self._readers:
            if reader.transport.get_write_buffer_size():  # it has stopped reading
                reader.transport.abort()

    async def _send(self, reader: Reader, response: web.StreamResponse) -> bool:
        """Bring the reader up to date. False if the stream is to end."""
        reader.due.clear()
        backlog, reader.backlog, reader.backlog_keys = reader.backlog, [], 0
        heartbeat = self.heartbeat()
        messages: list[events.Message] = [heartbeat]
        if backlog is None:
            messages.insert(0, replace(self._cached(), epoch=self._epoch, next_id=self._next_id))
        elif backlog:
            messages = [replace(heartbeat, events=backlog)]
        data = b"".join(map(msgspec.msgpack.encode, messages))

        # A fault takes the news and spares the heartbeat: the worker itself is well.
        now = asyncio.get_running_loop().time()
        rule: FaultRule | None = self._faults.fire("events.publish") if backlog != [] else None
        if rule:
            if rule.action == "delay":
                reader.delayed.append((now + rule.ms / 1000, data))
            data = msgspec.msgpack.encode(heartbeat)
        while reader.delayed and reader.delayed[0][0] <= now:
            data = reader.delayed.pop(0)[1] + data
        await response.write(data)
        return not (rule and rule.action == "error")
