"""Passes a server's events on to the client, across as many attempts as it takes."""

import re
from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web

from kvrelay.coordinator.engines.vllm.reply import Aborted, ErrorReply, Reply, read_object, usage_of
from kvrelay.coordinator.engines.vllm.request import Endpoint
from kvrelay.coordinator.engines.vllm.resume import Transcript
from kvrelay.coordinator.observe.timelines import Timeline
from kvrelay.core.errors import KVRelayError
from kvrelay.core.handoff import Timings
from kvrelay.http import sse
from kvrelay.http.client import Disconnected, Response
from kvrelay.http.errors import error_body
from kvrelay.http.streams import EventStream

# vLLM sends these even if it could not load the prompt, so they wait for what follows.
_OPENING = re.compile(
    rb"event: (message_start|response\.created|response\.in_progress)\n"
    rb'|data: [^[]*\[\{"index":\d+,"delta":\{"role":"\w+","content":""\}'
)
_ENDINGS = (
    b"data: [DONE]",
    b"event: message_stop\n",
    b"event: response.completed\n",
    b"event: response.incomplete\n",
    b"event: response.failed\n",
)


class StreamRelay:
    """The client's status is sent with the first output, so an earlier failure keeps its own."""

    def __init__(self, http: web.Request, endpoint: Endpoint, timeline: Timeline) -> None:
        self._timeline = timeline
        self.timings: Callable[[], Awaitable[Timings]] | None = None  # for each choice's last chunk
        self._http = http
        self._names_events = endpoint.names_events
        self._out: EventStream | None = None
        self._events_sent = 0
        self._transcript = Transcript()
        self._created: object = None  # as the client first saw it
        self._resuming = False
        self._aborted_end = (
            b""  # how a server has ended what the client has, unless a retry goes on
        )

    @property
    def has_begun(self) -> bool:
        return self._out is not None

    @property
    def can_restart(self) -> bool:
        """Named events carry random ids, so a retry could not repeat them."""
        return not (self._names_events and self.has_begun)

    async def relay(
        self, server: str, head: Reply, response: Response, on_output: Callable[[], None]
    ) -> None:
        self._resuming = self.has_begun
        if self._resuming:
            self._transcript.rewind()
        else:
            self._transcript, self._created = Transcript(), None
        held: list[bytes] = []
        async for events in sse.read_events(response):
            try:
                for event in events:
                    if passed := await self._examine(event):
                        held.append(passed)
            except _Ending as ending:
                if held and self.has_begun:  # a retry will take the client to have these
                    await self._send(head, held)
                unsent = [*held, *events[events.index(event) :], b""]
                head.body = sse.END.join(unsent) + await response.read_all()
                if isinstance(ending, _ErrorEvent):
                    raise ErrorReply(f"{server} ended its stream with an error", head) from None
                self._aborted_end = head.body
                raise Aborted(f"{server} gave the request up", head) from None
            if held and (self.has_begun or not _OPENING.match(held[-1])):
                on_output()
                await self._send(head, held)
            if events[-1].startswith(_ENDINGS):
                await response.finish()
                return
        raise Disconnected(f"{server} ended its stream early")

    async def end(self, error: KVRelayError | None = None) -> web.StreamResponse:
        assert self._out
        return await self._out.end(
            self._aborted_end or (self._error_event(error) if error else b"")
        )

    async def _send(self, head: Reply, events: list[bytes]) -> None:
        self._out = self._out or EventStream(self._http, head.headers)
        self._events_sent, self._aborted_end = self._events_sent + len(events), b""
        data = sse.END.join([*events, b""])
        events.clear()
        await self._out.write(data)

    async def _examine(self, event: bytes) -> bytes | None:
        """What the client is to get of it."""
        if self._names_events:
            return self._examine_named(event)
        if not (chunk := read_object(sse.data_of(event))):
            if event.startswith(_ENDINGS):
                self._transcript.check_repeated()
            return event
        if "error" in chunk and (self._resuming or not _blames_request(chunk["error"])):
            raise _ErrorEvent
        if counts := chunk.get("usage"):
            self._timeline.usage = usage_of(counts)
        choices = chunk.get("choices") or []
        if any(choice.get("finish_reason") == "abort" for choice in choices):
            if self._transcript.is_repeating:
                raise Disconnected("the decoder gave the request up")
            raise _AbortEvent
        news = list(filter(self._transcript.add, choices))
        if choices and not news:
            return None
        self._timeline.reply_id = self._timeline.reply_id or chunk.get("id")
        self._created = self._created or chunk.get("created")
        if not (self._resuming or self.timings):
            return event
        for choice in news:
            if self.timings and choice.get("finish_reason"):
                choice["timings"] = await self.timings()
        first = {"created": self._created} if "created" in chunk else {}
        return b"data: " + msgspec.json.encode(chunk | first | {"choices": news})

    def _examine_named(self, event: bytes) -> bytes:
        if event.startswith(b"event: error\n"):
            raise _ErrorEvent
        if event.startswith((b"event: message_delta\n", *_ENDINGS)):
            data = read_object(sse.data_of(event))
            if usage := usage_of(data.get("response", data).get("usage")):
                self._timeline.usage = usage
        elif event.startswith((b"event: message_start\n", b"event: response.created\n")):
            data = read_object(sse.data_of(event))
            self._timeline.reply_id = (data.get("message") or data.get("response") or {}).get("id")
        return event

    def _error_event(self, error: KVRelayError) -> bytes:
        if isinstance(error, ErrorReply) and error.reply.is_stream:
            return error.reply.body
        if self._names_events:
            return named_error_event(error, self._events_sent)
        return b"data: %b\n\n" % error_body(str(error), error.status, error.code)


def named_error_event(error: KVRelayError, number: int) -> bytes:
    """Anthropic's clients read its `error`, and those of the Responses API read the rest."""
    event = read_object(error_body(str(error), error.status, error.code))
    event |= {"type": "error", "code": error.code, "message": str(error), "param": None}
    return b"event: error\ndata: %b\n\n" % msgspec.json.encode(event | {"sequence_number": number})


def _blames_request(error: object) -> bool:
    return isinstance(error, dict) and error.get("code") in range(400, 500)


class _Ending(Exception):
    """The stream will not reach its proper end."""


class _AbortEvent(_Ending):
    pass


class _ErrorEvent(_Ending):
    """The server reports a failure of its own, which another might not have."""
