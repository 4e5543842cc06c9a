"""A worker as the coordinator sees it, kept up to date from its event stream."""

import asyncio

from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.routing.index.feed import EventFeed
from kvrelay.core.errors import KVRelayError
from kvrelay.http.client import Disconnected

_RECONNECT_SECONDS = 0.2


class BuiltinMember(Member):
    async def follow(self) -> None:
        while True:
            feed = EventFeed(self.index)
            try:
                await self._read_events(feed)
            except Disconnected as error:
                if feed.epoch and self.state != "down":
                    # Only the stream may have ended. If the worker has, connecting says so at once.
                    await asyncio.sleep(0.01)
                    continue
                self._lose(error)
            except KVRelayError as error:
                self._lose(error)
            finally:
                feed.close()
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _read_events(self, feed: EventFeed) -> None:
        await self.admin.fetch("GET", "/live", self._timeout)  # opens the releases' connection
        with await self.client.request("GET", "/events", self._timeout) as stream:
            if stream.status == 401:
                raise KVRelayError("it has another KVRELAY_CLUSTER_SECRET")
            if stream.status == 503:
                raise Disconnected(f"{self.client.name} is starting or stopping")
            if stream.status != 200:
                raise KVRelayError(f"it answers GET /events with {stream.status}")
            while not feed.needs_snapshot:
                if not (data := await stream.read()):
                    raise Disconnected(f"{self.client.name} ended its event stream")
                if status := feed.receive(data):
                    self._hear(status, feed.epoch)
