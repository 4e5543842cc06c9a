"""Answers one request from its jobs' deltas, whole or as a stream of events."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import msgspec
from aiohttp import web
from msgspec import Raw

from kvrelay.builtin.openai.jobs import Job
from kvrelay.builtin.openai.replies import ChatText, Choice, Completion, Delta, Logprobs
from kvrelay.builtin.openai.requests import ChatRequest, KVTransferParams, Request
from kvrelay.core.handoff import ContextLeg, DisaggregatedParams
from kvrelay.core.relayed import OPENING_NOTE, REPORT_HEADER, LegReport
from kvrelay.core.usage import Usage
from kvrelay.http import sse
from kvrelay.http.errors import error_event
from kvrelay.http.server import failure_response, json_response, reportable
from kvrelay.http.streams import EventStream

_INTERIM_STATUS = b"HTTP/1.1 102 Processing\r\n\r\n"
_FIRST_TOKEN_STATUS = b"HTTP/1.1 103 Early Hints\r\n\r\n"
_COMMENT_CHUNK = b"3\r\n:\n\n\r\n"

_encode = msgspec.json.Encoder().encode
_as_json: Callable[[bytes], Any] = Raw  # stands in for the value that it encodes


class ReplyWriter:
    """A stream's status is not sent before its first delta, so an early failure keeps its own."""

    def __init__(
        self, http: web.Request, request: Request, jobs: list[Job], model: str, ids_only: bool
    ) -> None:
        self._http = http
        self._request = request
        self._jobs = jobs
        self._relayed = relayed = request.relayed
        self._model = relayed.model if relayed else model
        self._created = relayed.created if relayed else int(time.time())
        self._chat = isinstance(request, ChatRequest)
        self._id = ("chatcmpl-" if self._chat else "cmpl-") + jobs[0].request_id
        self._with_ids = ids_only or request.return_token_ids
        self._with_prompt = request.return_token_ids and (relayed or not request.prompt_token_ids)
        # By choice. Of a stream, only the last is kept.
        self._pieces: dict[int, list[Delta]] = {job.index: [] for job in jobs}
        self._begun = {job.index for job in jobs if request.resume}
        # A whole reply's log probabilities, by choice and field. Left as objects until the end,
        # they would take ten times the memory, and encoding them would hold the event loop.
        self._columns: defaultdict[int, dict[str, bytearray]] = defaultdict(dict)
        self._stream: EventStream | None = None

    async def emit(self, job: Job, delta: Delta) -> None:
        pieces = self._pieces[job.index]
        if not self._request.stream:
            if not pieces and self._ends_overlapped_prefill:
                self._write_raw(_FIRST_TOKEN_STATUS)
            self._encode_logprobs(job, delta)
            pieces.append(delta)
            return
        if delta.finish_reason:
            pieces.append(delta)
        event = self._event([self._choice(job, delta)], _note(delta) if self._relayed else b"")
        if self._stream is None:
            self._stream = EventStream(self._http, {"X-Request-Id": job.request_id})
            event = self._opening() + event
        await self._stream.write(event)

    def show_progress(self) -> None:
        """Bytes that mean nothing to an HTTP client, but that restart a coordinator's deadline."""
        self._write_raw(_INTERIM_STATUS if self._stream is None else _COMMENT_CHUNK)

    async def finish(self) -> web.StreamResponse:
        deltas = [Delta.joined(pieces) for pieces in self._pieces.values()]
        usage = Usage.total([delta.usage for delta in deltas if delta.usage], self._request.n or 1)
        if self._stream is not None:
            options = self._request.stream_options
            counts = self._event([], usage=usage) if options and options.include_usage else b""
            return await self._stream.end(counts + b"data: [DONE]\n\n")
        kind = "chat.completion" if self._chat else "text_completion"
        choices: list[Raw] = []
        reply = Completion(self._id, kind, self._created, self._model, choices, usage)
        for job, delta in zip(self._jobs, deltas, strict=True):
            if choices:
                await asyncio.sleep(0)
            choice = self._whole_choice(job, delta)
            if self._chat:
                reply.prompt_logprobs, choice.prompt_logprobs = choice.prompt_logprobs, None
            choices.append(Raw(_encode(choice)))
        if self._request.kv_transfer_params and deltas[0].ticket:
            tickets = [delta.ticket for delta in deltas if delta.ticket]
            reply.kv_transfer_params = KVTransferParams(False, True, tickets)
        response = json_response(reply)
        if self._relayed:
            response.headers[REPORT_HEADER] = _note(deltas[0]).decode()
        return response

    async def fail(self, error: Exception) -> web.StreamResponse:
        if self._stream is None:
            return failure_response(error)
        return await self._stream.end(error_event(reportable(error)))

    @property
    def _ends_overlapped_prefill(self) -> bool:
        """If so, only the first token can tell a coordinator that ctx is free again."""
        params = self._request.disaggregated_params
        return bool(self._relayed and params and params.schedule_style == "generation_first")

    def _write_raw(self, data: bytes) -> None:
        transport = self._http.transport
        if transport and not transport.is_closing() and not transport.get_write_buffer_size():
            transport.write(data)

    def _opening(self) -> bytes:
        """OpenAI's client files a chat's chunks by position, so its choices begin in order."""
        if not self._chat:
            return b""
        role, note = ChatText("assistant", ""), OPENING_NOTE if self._relayed else b""
        prompt = _as_json(_encode(self._jobs[0].tokens)) if self._with_prompt else None
        choices = (
            Choice(job.index, None, None, delta=role, prompt_token_ids=prompt) for job in self._jobs
        )
        return b"".join(self._event([choice], note) for choice in choices)

    def _encode_logprobs(self, job: Job, delta: Delta) -> None:
        if not (delta.logprobs or delta.prompt_logprobs):
            return
        lists = msgspec.structs.asdict(self._logprobs(job, delta) or Logprobs())
        for name, entries in (lists | {"prompt_logprobs": delta.prompt_logprobs}).items():
            if entries:
                column = self._columns[job.index].setdefault(name, bytearray())
                column += (b"," if column else b"") + _encode(entries)[1:-1]
        delta.logprobs = delta.prompt_logprobs = None

    def _whole_choice(self, job: Job, delta: Delta) -> Choice:
        choice = self._choice(job, delta)
        encoded = self._columns.pop(job.index, {})
        columns = {name: _as_json(b"[" + column + b"]") for name, column in encoded.items()}
        choice.prompt_logprobs = columns.pop("prompt_logprobs", None)
        choice.logprobs = Logprobs(**columns) if columns else None
        return choice

    def _logprobs(self, job: Job, delta: Delta) -> Logprobs | None:
        if not delta.logprobs:
            return None
        if self._chat:
            return Logprobs(delta.logprobs)
        offset = job.text_offset
        job.text_offset += sum(len(entry.token) for entry in delta.logprobs)
        return Logprobs.in_columns(delta.logprobs, offset)

    def _choice(self, job: Job, delta: Delta) -> Choice:
        request = self._request
        first = not request.stream or not (self._chat or job.index in self._begun)
        self._begun.add(job.index)
        choice = Choice(job.index, self._logprobs(job, delta), delta.finish_reason)
        choice.prompt_logprobs = delta.prompt_logprobs
        if not self._chat:
            choice.text = delta.text
        elif request.stream:
            choice.delta = ChatText.piece(delta)
        else:
            choice.message = ChatText.whole(delta)
        if self._with_ids:
            choice.token_ids = delta.token_ids
        if first and self._with_prompt:
            choice.prompt_token_ids = job.tokens
        if request.return_timings:
            choice.timings = delta.timings
        if delta.ticket and isinstance(job.leg, ContextLeg):
            choice.disaggregated_params = DisaggregatedParams.carrying(delta.ticket, job.leg.style)
        return choice

    def _event(self, choices: list[Choice], note: bytes = b"", usage: Usage | None = None) -> bytes:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        chunk = Completion(self._id, kind, self._created, self._model, choices, usage)
        return (note and b":%b\n" % note) + sse.event(chunk) + sse.END


def _note(delta: Delta) -> bytes:
    """What a coordinator needs of it, as `core.relayed` describes."""
    if delta.finish_reason:
        return _encode(LegReport(delta.usage, delta.timings))
    return _encode(delta.token_ids)[1:-1]
