"""A test's requests and their replies.

They use http.client, since other blocking clients cannot leave a request in flight before its reply
has begun, nor walk away from it then.
"""

import contextlib
import http.client
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from email.message import Message
from typing import Any
from urllib.parse import urlsplit

import msgspec

from kvrelay.http.known_servers import context_for

Json = dict[str, Any]

UNREACHABLE = (OSError, http.client.HTTPException)  # what a dead or silent server raises


@dataclass
class Reply:
    """A whole reply, streamed or not. The properties describe its first choice."""

    status: int
    headers: Message = field(repr=False)
    body: Any = None  # JSON, or text; None for a stream
    events: list[Any] = field(default_factory=list)  # a stream's, with its "[DONE]"

    @property
    def error(self) -> Json | None:
        """The error object, from the body or from a stream's last event."""
        return next((part["error"] for part in self._parts if "error" in part), None)

    @property
    def code(self) -> str | None:
        """The error's code, such as "kv_transfer_timeout"."""
        return self.error["code"] if self.error else None

    @property
    def tokens(self) -> list[int]:
        return [token for choice in self._choices for token in choice.get("token_ids") or ()]

    @property
    def text(self) -> str:
        return "".join(map(text_of, self._choices))

    @property
    def finish_reason(self) -> str | None:
        reason: str | None = self._choices[-1].get("finish_reason")
        return reason

    @property
    def ticket(self) -> Json:
        """What a context-only request returns."""
        params = self.ok().body.get("kv_transfer_params")
        ticket: Json = params["tickets"][0] if params else self._choices[0]["disaggregated_params"]
        return ticket

    @property
    def attempts(self) -> int:
        return int(self.headers["X-Kvrelay-Attempts"])

    def ok(self) -> "Reply":
        """This reply, unless it is an error: then a failed assertion that quotes it."""
        if self.status >= 400 or self.error:
            raise AssertionError(f"the reply is an error: {self.status} {self.error or self.body}")
        return self

    @property
    def _parts(self) -> list[Json]:
        return [part for part in (self.body, *self.events) if isinstance(part, dict)]

    @property
    def _choices(self) -> list[Json]:
        choices = (choice for part in self.ok()._parts for choice in part.get("choices", ()))
        return [choice for choice in choices if not choice.get("index")]


def text_of(choice: Json) -> str:
    message = choice.get("delta") or choice.get("message") or {}
    return choice.get("text") or message.get("content") or ""


class Call:
    """A request that has been sent. `timeout` bounds each silence, and raises TimeoutError."""

    def __init__(
        self, method: str, url: str, body: Any, headers: Mapping[str, str], timeout: float
    ) -> None:
        scheme, address, path, query, _ = urlsplit(url)
        self._connection = (
            http.client.HTTPSConnection(address, timeout=timeout, context=context_for(url))
            if scheme == "https"
            else http.client.HTTPConnection(address, timeout=timeout)
        )
        self._response: http.client.HTTPResponse | None = None
        self._events: list[Any] = []
        self.abandoned = False
        if body is not None and not isinstance(body, bytes):
            body = msgspec.json.encode(body)
        headers = {"Content-Type": "application/json", **headers}
        self._connection.request(method, f"{path}?{query}" if query else path, body, headers)
        self._socket: socket.socket = self._connection.sock

    @property
    def status(self) -> int:
        """Waits for the reply to begin, and reads none of its body."""
        return self._begin().status

    def events(self) -> Iterator[Any]:
        """A stream's events as they arrive. There are none if the reply is not a stream."""
        response = self._begin()
        while self._streaming and (line := response.readline()):
            if line.startswith(b"data:") and line.endswith(b"\n"):
                data = line.removeprefix(b"data:").strip()
                self._events.append("[DONE]" if data == b"[DONE]" else msgspec.json.decode(data))
                yield self._events[-1]

    def reply(self) -> Reply:
        """Wait for the rest."""
        try:
            response = self._begin()
            if self._streaming:
                for _ in self.events():
                    pass
                return Reply(response.status, response.headers, events=self._events)
            data, is_json = response.read(), response.headers.get_content_subtype() == "json"
            body = msgspec.json.decode(data) if is_json else data.decode(errors="replace")
            return Reply(response.status, response.headers, body)
        finally:
            self.close()

    def disconnect(self) -> None:
        """Walk away. Another thread may be reading."""
        self.abandoned = True
        with contextlib.suppress(OSError):
            # TLS's own would stop decrypting.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()

    def _begin(self) -> http.client.HTTPResponse:
        self._response = self._response or self._connection.getresponse()
        return self._response

    @property
    def _streaming(self) -> bool:
        return self._begin().headers.get_content_type() == "text/event-stream"
