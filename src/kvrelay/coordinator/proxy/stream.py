"""Passes a gen's events on to the client, across as many attempts as it takes."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence

from aiohttp import web

from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.observe.timelines import Timeline
from kvrelay.coordinator.proxy.reply import Aborted, ErrorReply, Measure, WorkerReply, with_timings
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.core.errors import KVRelayError, Unavailable
from kvrelay.core.relayed import LegReport
from kvrelay.http import sse
from kvrelay.http.client import Disconnected, Response
from kvrelay.http.errors import error_event
from kvrelay.http.streams import EventStream


class Answer:
    """What one client gets, whatever the choices and attempts behind it.

    A stream's status is sent with its first output, so an earlier failure keeps its own.
    """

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


class ResumableStream(ABC):
    """A dialect's subclass reads its engine's events, and remembers what the client has."""

    def __init__(self, request: ClientRequest, answer: Answer) -> None:
        self.has_output = False
        self.report = LegReport()
        self.weights: object = None  # the version of those that began the answer
        # Awaited once, between events. Unless it raises, the attempt then goes on.
        self.interlude: Callable[[], Awaitable[None]] | None = None
        self._request = request
        self._answer = answer
        # By `_examine`, until it knows that no failure follows.
        self._withheld: Sequence[bytes] = ()
        self._aborted_end = b""  # how a gen has ended what the client has, unless a retry goes on

    @property
    def can_resume(self) -> bool:
        return True

    @property
    def output_tokens(self) -> list[int] | None:
        """Those that another gen would go on from. None if it would have to generate them again."""
        return None

    def resumed(self, request: ClientRequest) -> ClientRequest:
        """The request for an attempt that goes on after what the client has."""
        return request

    async def relay(
        self,
        gen: Member,
        head: WorkerReply,
        response: Response,
        on_output: Callable[[], None],
        measure: Measure | None,
    ) -> None:
        """What is to end the client's stream is left in `head.body`."""
        self._gen, self._head = gen.client.name, head
        self._begin(gen)
        held: list[bytes] = []
        is_resuming = self.has_output

        async def flush() -> None:
            nonlocal is_resuming
            if held and (self.has_output or not self._is_preamble(held[-1])):
                self.weights = self.weights or gen.version(self._request.model)
                is_resuming = is_resuming and held[-1].startswith(b":")  # only a sign of life
                on_output()
                await self._send([await _timed(e, measure) for e in held] if measure else held)
                held.clear()

        async for events in sse.read_events(response):
            if is_resuming and gen.status.weights:
                await self._check_weights(gen)
            unread = iter(events)
            try:
                for noted in unread:
                    held += self._examine(event := self._without_note(noted))
            except ErrorReply as error:
                if self.has_output:  # else a retry can start afresh
                    await flush()
                rest = map(
                    self._without_note, [*unread, *(await response.read_all()).split(sse.END)]
                )
                head.body = sse.END.join([*held, *self._withheld, event, *rest])
                if isinstance(error, Aborted):
                    self._aborted_end = head.body
                raise
            except KVRelayError:
                await flush()  # a retry will take the client to have these
                raise
            await flush()
            if self._is_last(event):
                await response.finish()
                return
            if self.interlude:
                await self._pause_for(self.interlude)
        raise Disconnected(f"{self._gen} ended its stream early")

    def ending_for(self, error: KVRelayError) -> bytes:
        """The last events of a stream that no attempt could finish."""
        if self._aborted_end:
            return self._aborted_end
        if isinstance(error, ErrorReply) and error.reply.is_stream:
            return error.reply.body
        return self._error_event(error)

    async def _check_weights(self, gen: Member) -> None:
        """An update waits for no request that is still queued, and the heartbeat may be behind."""
        await gen.refresh()
        if gen.version(self._request.model) != self.weights:
            raise Unavailable(f"{self._gen} was given other weights than began the answer")

    async def _pause_for(self, interlude: Callable[[], Awaitable[None]]) -> None:
        """It may try another attempt. One that has sent nothing has only rebound attributes."""
        self.interlude = None
        before = vars(self).copy()
        await interlude()
        vars(self).update(before)

    async def _send(self, events: list[bytes]) -> None:
        self.has_output, self._aborted_end = True, b""
        opening = [] if self._answer.stream else self._opening()
        await self._answer.write(self._head, opening + events)

    def _begin(self, gen: Member) -> None:  # noqa: B027
        """An attempt's events will follow."""

    def _without_note(self, event: bytes) -> bytes:
        """Takes off what is for the coordinator alone, if `_examine` has no need of it."""
        return event

    @abstractmethod
    def _examine(self, event: bytes) -> list[bytes]:
        """What the client is to get of it. It raises for one that tells of a failure."""

    @abstractmethod
    def _is_preamble(self, event: bytes) -> bool:
        """Whether the latest event must wait for output, since the attempt may yet fail."""

    def _is_last(self, event: bytes) -> bool:
        return event.startswith(sse.DONE)

    def _opening(self) -> list[bytes]:
        """What goes before the first output of any of the request's choices."""
        return []

    def _error_event(self, error: KVRelayError) -> bytes:
        return error_event(error)


async def _timed(event: bytes, measure: Measure) -> bytes:
    name, separator, data = event.partition(b"data: ")
    return name + separator + await with_timings(data, measure)
