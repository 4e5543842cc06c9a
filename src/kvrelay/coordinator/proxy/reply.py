"""A worker's reply on its way to the client."""

from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web
from msgspec import Struct

from kvrelay.coordinator.proxy.request import NULL, UNREADABLE, Fields, decode_fields
from kvrelay.core.errors import KVRelayError
from kvrelay.core.handoff import Timings
from kvrelay.core.relayed import REPORT_HEADER
from kvrelay.http.client import Response
from kvrelay.http.server import failure_response

Measure = Callable[[], Awaitable[Timings]]

_OUR_HEADERS = {
    *(b"connection", b"keep-alive", b"content-length", b"transfer-encoding"),
    *(b"date", b"server", b"x-request-id"),
}


class WorkerReply(Struct):
    status: int
    headers: dict[str, str]
    body: bytes = b""  # of a stream, what the client does not have yet
    report: str = ""  # its REPORT_HEADER

    @classmethod
    def head_of(cls, response: Response) -> "WorkerReply":
        headers = {
            name.decode("latin-1"): value.decode("latin-1")
            for spelt, value in response.headers
            if (name := spelt.lower()) not in _OUR_HEADERS
        }
        return cls(response.status, headers, report=headers.pop(REPORT_HEADER, ""))

    @classmethod
    async def read(cls, response: Response) -> "WorkerReply":
        reply = cls.head_of(response)
        reply.body = await response.read_all()
        return reply

    @property
    def is_stream(self) -> bool:
        return self.headers.get("content-type", "").startswith("text/event-stream")

    def to_client(self) -> web.Response:
        response = web.Response(body=self.body, status=self.status, headers=self.headers)
        if self.status in (429, 503):
            response.headers.setdefault("Retry-After", "1")
        return response


class ErrorReply(KVRelayError):
    """A worker's own error, which the client gets unchanged unless a retry does better."""

    def __init__(self, message: str, reply: WorkerReply) -> None:
        super().__init__(message)
        self.reply = reply


class Aborted(ErrorReply):
    """The worker has ended its answer early, which somebody may have asked it to do."""

    def __init__(self, worker: str, reply: WorkerReply) -> None:
        super().__init__(f"{worker} gave the request up", reply)


def response_for(error: Exception) -> web.Response:
    return error.reply.to_client() if isinstance(error, ErrorReply) else failure_response(error)


async def with_timings(data: bytes, measure: Measure) -> bytes:
    """A reply or a chunk, with `timings` in each choice that it finishes."""
    try:
        fields = decode_fields(data)
        choices = msgspec.json.decode(fields.get("choices", b"[]"), type=list[Fields])
    except UNREADABLE:
        return data
    if not (finished := [c for c in choices if c.get("finish_reason", NULL) != NULL]):
        return data
    timings = msgspec.Raw(msgspec.json.encode(await measure()))
    for choice in finished:
        choice["timings"] = timings
    return msgspec.json.encode(fields | {"choices": choices})
