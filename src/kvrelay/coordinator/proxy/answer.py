"""What one client gets, whatever the choices and attempts behind it."""

from aiohttp import web

from kvrelay.coordinator.observe.timelines import Timeline
from kvrelay.coordinator.proxy.reply import WorkerReply
from kvrelay.http import sse
from kvrelay.http.streams import EventStream


class Answer:
    """A stream's status is sent with its first output, so an earlier failure keeps its own."""

    def __init__(self, http: web.Request, timelines: list[Timeline]) -> None:
        self.stream: EventStream | None = None
        self.events_sent = 0
        self._http = http
        self._timelines = timelines

    async def write(self, head: WorkerReply, events: list[bytes]) -> None:
        if not self.stream:
            ours = {"X-Request-Id": self._timelines[0].request_id} | self.headers()
            self.stream = EventStream(self._http, head.headers | ours)
        self.events_sent += len(events)
        await self.stream.write(sse.joined(events))

    def headers(self) -> dict[str, str]:
        attempts = max([timeline.attempts for timeline in self._timelines])
        return {"X-Kvrelay-Attempts": str(attempts)} if attempts else {}
