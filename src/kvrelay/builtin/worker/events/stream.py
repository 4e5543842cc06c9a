"""`GET /events`: a snapshot of the cache, then its changes, the load and a heartbeat."""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec
from aiohttp import web

from kvrelay.builtin.cache.log import Change, as_event
from kvrelay.builtin.cache.manager import BlockManager
from kvrelay.core import events
from kvrelay.core.events import HEARTBEAT_SECONDS, Snapshot, Update, WorkerStatus
from kvrelay.core.faults import FaultRule, Faults
from kvrelay.core.hashing import HASH_VERSION, key_of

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

    def add(self, event: events.Event) -> None:
        self.backlog_keys += 1 if isinstance(event, events.Cleared) else len(event.keys)
        if self.backlog is not None and self.backlog_keys <= MAX_BACKLOG_KEYS:
            self.backlog.append(event)
        else:
            self.backlog = None
        self.due.set()


class EventStream:
    def __init__(
        self, manager: BlockManager, epoch: str, status: Callable[[], WorkerStatus], faults: Faults
    ) -> None:
        self._manager, self._epoch, self._status, self._faults = manager, epoch, status, faults
        self._readers: set[Reader] = set()
        self._open = True
        manager.log.listeners.append(self._record)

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

    def wake(self) -> None:
        for reader in self._readers:
            reader.due.set()

    def close(self) -> None:
        self._open = False
        self.wake()
        for reader in self._readers:
            if reader.transport.get_write_buffer_size():  # it has stopped reading
                reader.transport.abort()

    def _record(self, change: Change) -> None:
        if self._readers:
            event = as_event(change)
            for reader in self._readers:
                reader.add(event)

    async def _send(self, reader: Reader, response: web.StreamResponse) -> bool:
        """Bring the reader up to date. False if the stream is to end."""
        reader.due.clear()
        backlog, reader.backlog, reader.backlog_keys = reader.backlog, [], 0
        heartbeat = Update(
            epoch=self._epoch, next_id=self._manager.log.next_id, status=self._status()
        )
        messages: list[events.Message] = [heartbeat]
        if backlog is None:
            messages.insert(0, snapshot_of(self._manager, self._epoch))
        elif backlog:
            messages = [msgspec.structs.replace(heartbeat, events=backlog)]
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


def snapshot_of(manager: BlockManager, epoch: str) -> Snapshot:
    group = manager.logged_group
    return Snapshot(
        epoch=epoch,
        next_id=group.log.next_id,
        hash_version=HASH_VERSION,
        tokens_per_block=group.tokens_per_block,
        reuse=manager.reuse,
        window=group.layout.window,
        device=list(map(key_of, group.on_device)),
        host=list(map(key_of, group.on_host)),
    )
