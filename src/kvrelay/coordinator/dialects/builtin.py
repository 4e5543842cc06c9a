"""kvrelay's own workers. Each choice has its own hand-off, and a stream resumes by token ids."""

from typing import Any, TypeVar

import msgspec
from aiohttp import web
from msgspec import Raw, Struct
from msgspec.structs import replace

from kvrelay.coordinator.dialects.openai.choices import TEXT, join, split
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.proxy.dialect import Dialect, HandoffParams, Prefilled, PrefillLeg
from kvrelay.coordinator.proxy.reply import WorkerReply
from kvrelay.coordinator.proxy.request import (
    CHAT,
    COMPLETIONS,
    HANDOFF_FIELDS,
    UNREADABLE,
    ClientRequest,
)
from kvrelay.coordinator.proxy.stream import Answer, ResumableStream
from kvrelay.coordinator.tenants.tenant import Tenant
from kvrelay.core.config import LegOrder
from kvrelay.core.errors import KVRelayError, TransferError
from kvrelay.core.handoff import DisaggregatedParams, Timings
from kvrelay.core.relayed import OPENING_NOTE, LegReport, Relayed
from kvrelay.http import sse
from kvrelay.http.errors import ErrorDetail
from kvrelay.http.token_ids import read_ids

T = TypeVar("T")

_TOKENS = "prompt_token_ids"
_LEG_FIELDS = HANDOFF_FIELDS | {"relayed", "heartbeat_ms", "resume", "tokenize_only"}
_INDEX = b'"choices":[{"index":%d,'


class _PrefillChoice(Struct):
    disaggregated_params: HandoffParams
    timings: Timings
    prompt_token_ids: Raw = Raw()


class _PrefillReply(Struct):
    choices: tuple[_PrefillChoice]


class _TokenizeReply(Struct):
    prompt_token_ids: Raw


class _ErrorBody(Struct):
    error: ErrorDetail


class BuiltinDialect(Dialect):
    paths = COMPLETIONS, CHAT
    names_models = False
    shows_progress = True
    gains_from_overlap = False
    pull_delay = 0.004

    split = staticmethod(split)
    join = staticmethod(join)
    salt_field = "cache_salt"

    def check(self, request: ClientRequest, http: web.Request) -> ClientRequest:
        request.refuse(_LEG_FIELDS)
        scores_prompt = request.has("prompt_logprobs") or (
            request.get("echo", bool) and request.has("logprobs")
        )
        # A cached block has no logits.
        return replace(request, can_borrow=False) if scores_prompt else request

    def confine(self, request: ClientRequest, tenant: Tenant) -> ClientRequest:
        priority = Raw(b"%d" % request.standing.priority)
        return replace(request, fields=request.fields | {"priority": priority})

    async def tokenize(self, request: ClientRequest, worker: Member) -> ClientRequest:
        prompt = request.fields.get("prompt") if request.path == COMPLETIONS else None
        if not (tokens := prompt and await read_ids(prompt)):
            body = request.body(tokenize_only=True, relayed=self._relayed(request))
            with await request.send(worker, body, self.query_patience) as response:
                reply = await self.read_success(response, worker)
            encoded = _parse(reply, _TokenizeReply, worker.client.name).prompt_token_ids
            request, tokens = _pinned(request, encoded), await read_ids(encoded)
        return replace(request, tokens=tokens or (), salt=request.get("cache_salt", str))

    def prefill_body(self, leg: PrefillLeg) -> bytes:
        order: LegOrder = "generation_first" if leg.overlapped else "context_first"
        return self._body(
            leg.request,
            disaggregated_params=DisaggregatedParams(
                "context_only", order, leg.transfer_id, loan=leg.loan
            ),
            stream=False,
            return_token_ids=not (leg.request.tokens or _TOKENS in leg.request.fields),
            return_timings=True,
        )

    def read_ticket(self, leg: PrefillLeg, body: bytes) -> Prefilled:
        [choice] = _parse(body, _PrefillReply, leg.ctx.client.name).choices
        tokens = choice.prompt_token_ids
        params = choice.disaggregated_params | {"request_type": "generation_only"}
        return Prefilled(
            _pinned(leg.request, tokens) if tokens else leg.request, params, choice.timings
        )

    def gen_judges(self, request: ClientRequest) -> bool:
        """A resumed output may have outgrown ctx, which need hold only prompts."""
        return request.has("resume")

    def decode_body(
        self, request: ClientRequest, gen: Member, params: HandoffParams | None
    ) -> bytes:
        return self._body(request, disaggregated_params=params)

    def read_whole(self, request: ClientRequest, reply: WorkerReply, gen: Member) -> LegReport:
        return _parse(reply.report, LegReport, gen.client.name)

    def stream(self, request: ClientRequest, answer: Answer) -> ResumableStream:
        return _BuiltinStream(request, answer)

    def error_of(self, reply: WorkerReply, worker: str) -> KVRelayError:
        error = _parse(reply.body, _ErrorBody, worker).error
        if reply.status in (401, 404):  # about us, and not about the client
            return TransferError(f"{worker} refused the coordinator: {error.message}")
        return error.as_error(reply.status)

    def _body(self, request: ClientRequest, **changes: Any) -> bytes:
        heartbeat_ms = max(10, int(self.patience * 1000 / 4))
        return request.body(relayed=self._relayed(request), heartbeat_ms=heartbeat_ms, **changes)

    def _relayed(self, request: ClientRequest) -> Relayed:
        model = self.config.served_model_name or self.config.model
        return Relayed(request.choice, request.created, model)


class _BuiltinStream(ResumableStream):
    """It reads the notes that `core.relayed` describes, and no chunk."""

    _delivered: bytearray  # token ids, each with a comma

    @property
    def output_tokens(self) -> list[int]:
        return msgspec.json.decode(self._resume, type=list[int])

    @property
    def _resume(self) -> Raw:
        return Raw(b"[%b]" % bytes(self._delivered[:-1]))

    def resumed(self, request: ClientRequest) -> ClientRequest:
        if not self.has_output:
            return request
        return replace(request, fields=request.fields | {"resume": self._resume})

    def _begin(self, gen: Member) -> None:
        self._role = b""
        self._ending: list[bytes] = []  # from the last chunk on
        if not self.has_output:
            self._delivered = bytearray()

    def _examine(self, event: bytes) -> list[bytes]:
        note, chunk = b"", event
        if event.startswith(b":"):
            note, _, chunk = event[1:].partition(b"\n")
        if not chunk:  # a sign of life
            return []
        if chunk.startswith(b'data: {"error"'):
            raise _parse(sse.data_of(chunk), _ErrorBody, self._gen).error.as_error(500)
        if note == OPENING_NOTE:
            self._role = chunk
            return []
        if note.startswith(b"{"):
            report = _parse(note, LegReport, self._gen)
            self.report.usage, self.report.timings = report.usage, report.timings
        elif not self._ending:
            self._delivered += note and note + b","
            return [chunk]
        # The last chunk waits for the usage that follows it, so a stream cut there is resumed too.
        self._ending.append(chunk)
        if not self._is_last(chunk):
            return []
        self._head.body = sse.joined(self._ending[1:])
        return self._ending[:1]

    def _is_preamble(self, event: bytes) -> bool:
        """A retry that resumes no token tells of the prompt again."""
        return not (self._delivered or self._head.body)

    def _opening(self) -> list[bytes]:
        """OpenAI's client files a chat's chunks by position, so its choices begin in order."""
        own, count = _INDEX % self._request.choice, self._request.choices if self._role else 0
        return [self._role.replace(own, _INDEX % index, 1) for index in range(count)]


def _pinned(request: ClientRequest, tokens: Raw) -> ClientRequest:
    """All legs then have the same tokens, even if the template holds today's date."""
    fields = request.fields | {_TOKENS: tokens}
    fields.pop("messages", None)
    fields.pop("chat_template_kwargs", None)
    if not (request.get("echo", bool) and TEXT.match(fields.get("prompt", b""))):
        fields.pop("prompt", None)
    return replace(request, fields=fields)


def _parse(data: bytes | str, kind: type[T], worker: str) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except UNREADABLE:
        raise TransferError(f"{worker} sent a reply that cannot be read") from None
