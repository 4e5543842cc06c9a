"""A client's request, whose fields stay encoded so that workers get the very bytes that it sent."""

import re
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic, time
from typing import Any

import msgspec
from aiohttp import web
from msgspec import Raw, Struct

from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.observe.tracing import current_traceparent
from kvrelay.coordinator.proxy.media import Media
from kvrelay.coordinator.tenants.tenant import ORDINARY, Standing
from kvrelay.core.errors import BadRequest
from kvrelay.core.relayed import BOOKMARKS_HEADER
from kvrelay.http import json_limits
from kvrelay.http.client import Response
from kvrelay.http.logs import current_request_id

Fields = dict[str, Raw]

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MAX_FIELDS = 1024
# No client may set these, in front of any engine. Each dialect adds its own.
HANDOFF_FIELDS = frozenset(["disaggregated_params", "kv_transfer_params", "prompt_token_ids"])
_BYTES_PER_TOKEN = 4
NULL, TRUE = Raw(b"null"), Raw(b"true")
UNREADABLE = msgspec.DecodeError, UnicodeDecodeError, RecursionError

# These say how the client reached us, and are not for the workers.
_OUR_HEADERS = {
    *(b"host", b"origin", b"connection", b"keep-alive", b"upgrade", b"expect", b"te", b"trailer"),
    *(b"content-type", b"content-length", b"content-encoding", b"transfer-encoding"),
    *(b"authorization", b"proxy-authorization", b"x-api-key", b"cookie"),
    *(b"accept-encoding", b"x-request-id", BOOKMARKS_HEADER),
}
_TRACEPARENT = re.compile(rb"^traceparent: .*\n", re.IGNORECASE | re.MULTILINE)
_LIST_OF_PROMPTS = re.compile(rb'\[\s*["\[]')

decode_fields: Callable[[bytes | Raw], Fields] = msgspec.json.Decoder(Fields).decode
_encode = msgspec.json.Encoder().encode


class ClientRequest(Struct, frozen=True, kw_only=True):
    """A step that learns something of a request returns a copy that has it."""

    id: str
    arrived: float  # by the monotonic clock
    created: int  # Unix time
    method: str
    path: str
    target: str  # the path as it was spelt, with the query
    headers: bytes
    fields: Fields
    wants_timings: bool
    batch: Sequence[Raw]  # its prompts, if it gives a list of them
    standing: Standing = ORDINARY  # its tenant and its priority

    # From the dialect.
    sends_id: bool = True  # in the legs' X-Request-Id
    hands_off: bool = True  # if not, one gen serves all of it
    can_borrow: bool = True  # whether a cached prefix would be of use to it
    media: Media = Media.NONE
    stored_id: str | None = None  # of a response that it refers to, which one gen holds
    bookmarks: Raw | None = None  # of the answer so far, if it is resumed by them
    choice: int = 0
    choices: int = 1  # into which the client's request was split

    # What routing goes by.
    model: str | None = None  # None if every worker will do
    only_gen: Member | None = None
    tokens: Sequence[int] = ()  # empty if they are not known
    salt: str | None = None
    tokenized_by: Member | None = None  # set if the tokens can stand for the prompt in a leg
    doubts_tokens: bool = False  # they are to be checked against those that ctx prefills

    @classmethod
    def read(cls, http: web.Request, body: bytes) -> "ClientRequest":
        arrived, fields = monotonic(), _split_fields(body) if body else {}
        headers = [pair for pair in http.raw_headers if pair[0].lower() not in _OUR_HEADERS]
        is_batch = http.path == COMPLETIONS and _LIST_OF_PROMPTS.match(fields.get("prompt", b""))
        return cls(
            id=current_request_id.get(),
            arrived=arrived,
            created=int(time()),
            method=http.method,
            path=http.path,
            target=http.rel_url.raw_path_qs,
            headers=b"".join([b"%b: %b\r\n" % pair for pair in headers]),
            fields=fields,
            wants_timings=fields.pop("return_timings", None) == TRUE,  # ours, and not a worker's
            batch=msgspec.json.decode(fields["prompt"], type=list[Raw]) if is_batch else (),
        )

    @property
    def field_bytes(self) -> int:
        return sum(map(len, self.fields.values()))

    def get(self, name: str, kind: Any = Any) -> Any:
        """None if it is absent or is not of this kind, which is for the worker to refuse."""
        if (field := self.fields.get(name)) is None:
            return None
        try:
            return msgspec.json.decode(field, type=kind)
        except UNREADABLE:
            return None

    def has(self, name: str) -> bool:
        return self.fields.get(name, NULL) != NULL

    def refuse(self, names: frozenset[str]) -> None:
        """A leg's fields would let a client take another's blocks, or make a worker dial out."""
        for name in names.intersection(self.fields):
            if self.has(name):
                raise not_for_clients(name)

    @property
    def most_tokens(self) -> int:
        """In its prompt. No token is shorter than a byte."""
        return len(self.tokens) or self.field_bytes

    @property
    def likely_tokens(self) -> int:
        return len(self.tokens) or self.most_tokens // _BYTES_PER_TOKEN

    def body(self, **changes: object) -> bytes:
        return _encode(self.fields | changes)

    def send(
        self,
        worker: Member,
        body: bytes,
        patience: float,
        on_hint: Callable[[], None] | None = None,
    ) -> Awaitable[Response]:
        """To the route that the client asked for, with its query and its headers."""
        headers, request_id = self.headers, self.id if self.sends_id else ""
        if parent := current_traceparent.get():
            headers = _TRACEPARENT.sub(b"", headers) + b"traceparent: %b\r\n" % parent.encode()
        return worker.client.request(
            self.method, self.target, patience, body, request_id, headers, on_hint
        )


def not_for_clients(field: str) -> BadRequest:
    return BadRequest(f"{field} is for the coordinator to set, not for clients")


def _split_fields(body: bytes) -> Fields:
    """The limits also spare the workers, whose event loops may decode all of it."""
    if not json_limits.is_surely_small(body):
        json_limits.count_values(body, json_limits.MAX_VALUES + json_limits.MAX_TOKEN_IDS)
    try:
        fields = decode_fields(body)
    except UNREADABLE as error:
        reason = json_limits.why_invalid(body, error)
        raise BadRequest(f"the body is not a valid JSON object: {reason}") from None
    if len(fields) > MAX_FIELDS:
        raise BadRequest(f"the body has more than the limit of {MAX_FIELDS} fields")
    return fields
