"""A vLLM server's answer on its way to the client, and the little that is read from it."""

from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import web
from msgspec import Struct

from kvrelay.builtin.openai.replies import Usage
from kvrelay.core.errors import BadRequest, KVRelayError, Overloaded, TransferError, Unavailable
from kvrelay.http.client import Response

_OUR_HEADERS = {
    *(b"connection", b"keep-alive", b"content-length", b"transfer-encoding"),
    *(b"date", b"server", b"x-request-id"),
}


@dataclass(slots=True)
class Reply:
    status: int
    headers: dict[str, str]
    body: bytes = b""

    @classmethod
    def head_of(cls, response: Response) -> "Reply":
        headers = {
            name.decode("latin-1"): value.decode("latin-1")
            for spelt, value in response.headers
            if (name := spelt.lower()) not in _OUR_HEADERS
        }
        return cls(response.status, headers)

    @property
    def is_stream(self) -> bool:
        return self.headers.get("content-type", "").startswith("text/event-stream")

    def to_client(self) -> web.Response:
        response = web.Response(body=self.body, status=self.status, headers=self.headers)
        if self.status in (429, 503):
            response.headers.setdefault("Retry-After", "1")
        return response


class ErrorReply(KVRelayError):
    """A server's own error, which the client gets unchanged unless a retry does better."""

    def __init__(self, message: str, reply: Reply) -> None:
        super().__init__(message)
        self.reply = reply


class Aborted(ErrorReply):
    """The server has ended its answer with `abort`. `reply` is what the client lacks of it."""


class _Refused(ErrorReply, BadRequest):
    pass


class _Full(ErrorReply, Overloaded):
    pass


class _NotReady(ErrorReply, Unavailable):
    pass


def error_of(reply: Reply, server: str) -> KVRelayError:
    """Its message leaves out the server's, which may quote the prompt."""
    if reply.status == 401:  # about us, and not about the client
        return TransferError(f"{server} refused the coordinator: is its key the secret?")
    usual = _Refused if 400 <= reply.status < 500 else ErrorReply
    kind = {429: _Full, 503: _NotReady}.get(reply.status, usual)
    return kind(f"{server} answered {reply.status}", reply)


class _Details(Struct):
    cached_tokens: int | None = None


class Counts(Struct):
    """A `usage` object, in the words of any route."""

    prompt_tokens: int = 0
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    input_tokens_details: _Details | None = None
    # Anthropic's input_tokens leave these out.
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    @property
    def cached(self) -> int:
        details = self.prompt_tokens_details or self.input_tokens_details
        return (details.cached_tokens if details else self.cache_read_input_tokens) or 0

    def as_usage(self) -> Usage:
        apart = (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        prompt = self.prompt_tokens or self.input_tokens + apart
        return Usage.of(prompt, self.completion_tokens or self.output_tokens, self.cached)


def usage_of(counts: object) -> Usage | None:
    try:
        return msgspec.convert(counts, Counts).as_usage()
    except msgspec.ValidationError:
        return None


def read_object(data: bytes) -> dict[str, Any]:
    """Empty if it cannot be read, which is no reason to keep it from the client."""
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return {}
