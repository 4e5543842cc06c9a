"""A client's request to vLLM: the few fields that are read, and the legs' bodies made from it."""

import re
from collections.abc import Awaitable
from dataclasses import dataclass
from time import monotonic
from typing import Any

import msgspec
from aiohttp import web
from msgspec import Raw

from kvrelay.builtin.openai.requests import MAX_CHOICES
from kvrelay.coordinator.engines.vllm.media import Media, media_in
from kvrelay.coordinator.observe.tracing import current_traceparent
from kvrelay.core.errors import BadRequest
from kvrelay.http import json_limits
from kvrelay.http.client import Client, Response
from kvrelay.http.logs import current_request_id


@dataclass(frozen=True)
class Endpoint:
    """A route on which vLLM generates."""

    path: str
    one_token: dict[str, object] | None  # makes a request a prefill leg, if it takes hand-offs
    names_events: bool = False  # its streams have `event:` lines, in place of OpenAI's choices


COMPLETIONS = Endpoint("/v1/completions", {"max_tokens": 1})
CHAT = Endpoint("/v1/chat/completions", {"max_tokens": 1})
MESSAGES = Endpoint("/v1/messages", {"max_tokens": 1}, names_events=True)
RESPONSES = Endpoint("/v1/responses", {"max_output_tokens": 1, "store": False}, names_events=True)
GENERATE = Endpoint("/inference/v1/generate", {"sampling_params": {"max_tokens": 1}})
BATCH = Endpoint("/v1/chat/completions/batch", None)
ENDPOINTS = COMPLETIONS, CHAT, MESSAGES, RESPONSES, GENERATE, BATCH

MAX_FIELDS = 1024

# They would let a client take another's blocks, or make a server dial an address of its choice.
_HANDOFF_FIELDS = frozenset(
    ["kv_transfer_params", "ec_transfer_params", "disaggregated_params", "prompt_token_ids"]
)
_MAY_SET_HANDOFF = _HANDOFF_FIELDS | {"vllm_xargs"}
# These cannot change the prompt. The one token that ctx samples is thrown away.
_DECODE_ONLY = {
    *("stream", "stream_options", "n", "max_completion_tokens", "min_tokens"),
    *("stop", "structured_outputs", "logprobs", "top_logprobs", "logprob_token_ids"),
}
_MAY_KEEP_FROM_PREFILL = {
    *("previous_response_id", "background", "truncation", "truncate_prompt_tokens"),
    *("prompt_logprobs", "echo", "prompt_embeds", "use_beam_search"),
}
_READ_NO_CACHE = "prompt_logprobs", "prompt_logprob_token_ids", "skip_reading_prefix_cache"
# These say how the client reached us, and are not for the servers.
_OUR_HEADERS = {
    *(b"host", b"origin", b"connection", b"keep-alive", b"upgrade", b"expect", b"te", b"trailer"),
    *(b"content-type", b"content-length", b"content-encoding", b"transfer-encoding"),
    *(b"authorization", b"proxy-authorization", b"x-api-key", b"cookie"),
    *(b"accept-encoding", b"x-request-id"),
}
_TRACEPARENT = re.compile(rb"^traceparent: .*\n", re.IGNORECASE | re.MULTILINE)
_NULL, _TRUE, _FALSE, _ONE = map(Raw, (b"null", b"true", b"false", b"1"))
_LIST_OF_PROMPTS = re.compile(rb'\[\s*["\[]')

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_encode = msgspec.json.Encoder().encode
_UNREADABLE = msgspec.DecodeError, UnicodeDecodeError


class ClientRequest:
    """Its fields stay encoded, so the servers get the very bytes that the client sent."""

    def __init__(self, http: web.Request, body: bytes) -> None:
        self.http = http
        self.arrived = monotonic()
        self.id = current_request_id.get()
        self._headers = b"".join(
            [
                b"%b: %b\r\n" % pair
                for pair in http.raw_headers
                if pair[0].lower() not in _OUR_HEADERS
            ]
        )
        self.fields = _split_fields(body) if body else {}
        self._sampling = (
            _object_in(self.fields, "sampling_params") if http.path == GENERATE.path else {}
        )
        if self._sampling or not _MAY_SET_HANDOFF.isdisjoint(self.fields):
            self._refuse_handoff_fields()
        self.media = media_in(self.fields)
        self.wants_timings = self.fields.pop("return_timings", None) == _TRUE  # ours, not vLLM's
        is_batch = _LIST_OF_PROMPTS.match(self.fields.get("prompt", b""))
        self.batch: list[Raw] | None = self.get("prompt", list[Raw]) if is_batch else None

    def get(self, name: str, kind: Any = Any) -> Any:
        """None if it is absent or is not of this kind, which is for the server to refuse."""
        if (field := self.fields.get(name)) is None:
            return None
        try:
            return msgspec.json.decode(field, type=kind)
        except _UNREADABLE:
            return None

    def has(self, name: str) -> bool:
        return self.fields.get(name, _NULL) != _NULL

    @property
    def has_siblings(self) -> bool:
        """Whether it has several prompts or choices."""
        choices = self._sampling.get("n") or self.fields.get("n", _NULL)
        return bool(self.batch) or choices not in (_NULL, _ONE)

    def body(self, **changes: object) -> bytes:
        return _encode(self.fields | changes)

    def prefill_body(self, changes: dict[str, object]) -> bytes:
        kept = {name: field for name, field in self.fields.items() if name not in _DECODE_ONLY}
        return _encode(kept | changes)

    def send(self, client: Client, body: bytes, patience: float) -> Awaitable[Response]:
        """To the route that the client asked for, with its query and its headers."""
        method, target = self.http.method, self.http.rel_url.raw_path_qs
        headers = self._headers
        if parent := current_traceparent.get():
            headers = _TRACEPARENT.sub(b"", headers) + b"traceparent: %b\r\n" % parent.encode()
        # To vLLM the header would override the body's id, which a client may later abort by.
        has_own_id = "request_id" in self.fields and "X-Request-Id" not in self.http.headers
        return client.request(
            method, target, patience, body, "" if has_own_id else self.id, headers
        )

    def gains_from_prefill(self, endpoint: Endpoint) -> bool:
        """False where gen would compute the prompt anyway, or where ctx would see another."""
        if endpoint.one_token is None or len(self.batch or ()) > MAX_CHOICES:
            return False
        if self.media is Media.REMOTE:
            return False
        if endpoint is GENERATE:
            return all(
                self._sampling.get(name, _NULL) in (_NULL, _FALSE) for name in _READ_NO_CACHE
            )
        if _MAY_KEEP_FROM_PREFILL.isdisjoint(self.fields):
            return True
        if endpoint is RESPONSES:
            # The first two keep state on gen. The last cuts the prompt to fit the output's length.
            stateful = self.has("previous_response_id") or self.get("background", bool)
            return not (stateful or self.get("truncation", str) == "auto")
        scores_prompt = self.has("prompt_logprobs") or (
            self.get("echo", bool) and (endpoint is CHAT or self.has("logprobs"))
        )
        return not (
            scores_prompt
            or self.has("prompt_embeds")
            or self.get("use_beam_search", bool)
            or self.get("truncate_prompt_tokens", int) == -1  # to fit the output's length
        )

    def _refuse_handoff_fields(self) -> None:
        given = [name for name in _HANDOFF_FIELDS.intersection(self.fields) if self.has(name)]
        # vLLM keeps these beside the hand-off's parameters.
        for extras in (
            _object_in(self.fields, "vllm_xargs"),
            _object_in(self._sampling, "extra_args"),
        ):
            given += _HANDOFF_FIELDS.intersection(extras)
        if given:
            raise BadRequest(f"{given[0]} is for the coordinator to set, not for clients")


def _object_in(fields: dict[str, Raw], name: str) -> dict[str, Raw]:
    try:
        return _decode_fields(fields[name]) if fields.get(name, _NULL) != _NULL else {}
    except _UNREADABLE:
        raise BadRequest(f"{name} must be an object") from None


def _split_fields(body: bytes) -> dict[str, Raw]:
    """The limits also spare the servers, whose event loops decode all of it."""
    if not json_limits.is_surely_small(body):
        json_limits.count_values(body, json_limits.MAX_VALUES + json_limits.MAX_TOKEN_IDS)
    try:
        fields: dict[str, Raw] = _decode_fields(body)
    except _UNREADABLE as error:
        reason = json_limits.why_invalid(body, error)
        raise BadRequest(f"the body is not a valid JSON object: {reason}") from None
    if len(fields) > MAX_FIELDS:
        raise BadRequest(f"the body has more than the limit of {MAX_FIELDS} fields")
    return fields
