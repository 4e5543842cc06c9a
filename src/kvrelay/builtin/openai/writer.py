"""Answers one request from its jobs' deltas, whole or as a stream of events."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import msgspec
from aiohttp import web

from kvrelay.builtin.openai.jobs import Job
from kvrelay.builtin.openai.replies import ChatText, Choice, Completion, Delta, Logprobs, Usage
from kvrelay.builtin.openai.requests import ChatRequest, Request
from kvrelay.core.handoff import ContextLeg, DisaggregatedParams, KVTransferParams
from kvrelay.http.errors import error_body
from kvrelay.http.server import failure_response, reportable
from kvrelay.http.streams import EventStream

_INTERIM_STATUS = b"HTTP/1.1 102 Processing\r\n\r\n"
_COMMENT_CHUNK = b"3\r\n:\n\n\r\n"

_encode = msgspec.json.Encoder().encode
_as_json: Callable[[bytes], Any] = msgspec.Raw  # stands in for the value that it encodes


class ReplyWriter:
    """A stream's status is not sent before its first delta, so an early failure keeps its own."""

    def __init__(
        self, http: web.Request, request: Request, jobs: list[Job], model: str, ids_only: bool
    ) -> None:
        self._http = http
        self._request = request
        self._jobs = jobs
        self._model = model
        self._chat = isinstance(request, ChatRequest)
        self._with_ids = ids_only or request.return_token_ids
        self._with_prompt = request.return_token_ids and not request.prompt_token_ids
        self._id = ("chatcmpl-" if self._chat else "cmpl-") + jobs[0].request_id
        self._created = int(time.time())
        self._pieces: list[list[Delta]] = [[] for _ in jobs]  # of a stream, only the last
        self._offsets: dict[int, int] = {}  # for each choice that has begun, its next text_offset
        # A whole reply's log probabilities, by choice and field. Left as objects until the end,
        # they would take ten times the memory, and encoding them would hold the event loop.
        self._columns: defaultdict[int, dict[str, bytearray]] = defaultdict(dict)
        self._stream: EventStream | None = None

    async def emit(self, job: Job, delta: Delta) -> None:
        if delta.finish_reason or not self._request.stream:
            self._pieces[job.index].append(delta)
        if not self._request.stream:
            self._encode_logprobs(job, delta)
            return
        opening = self._opening() if self._chat and not self._offsets else b""
        await self._write(opening + self._event([self._choice(job, delta)]))

    def show_progress(self) -> None:
        """Bytes that mean nothing to an HTTP client, but that restart a coordinator's deadline."""
        transport = self._http.transport
        if transport and not transport.is_closing() and not transport.get_write_buffer_size():
            transport.write(_INTERIM_STATUS if self._stream is None else _COMMENT_CHUNK)

    async def finish(self) -> web.StreamResponse:
        deltas = [Delta.joined(pieces) for pieces in self._pieces]
        if self._stream is not None:
            options = self._request.stream_options
            usage = (
                self._event([], self._usage(deltas)) if options and options.include_usage else b""
            )
            return await self._stream.end(usage + b"data: [DONE]\n\n")
        kind = "chat.completion" if self._chat else "text_completion"
        reply = Completion(self._id, kind, self._created, self._model, [], self._usage(deltas))
        for job, delta in zip(self._jobs, deltas, strict=True):
            if job.index:
                await asyncio.sleep(0)
            choice = self._whole_choice(job, delta)
            if self._chat:
                reply.prompt_logprobs, choice.prompt_logprobs = choice.prompt_logprobs, None
            reply.choices.append(_as_json(_encode(choice)))
        if self._request.kv_transfer_params and deltas[0].ticket:
            tickets = [delta.ticket for delta in deltas if delta.ticket]
            reply.kv_transfer_params = KVTransferParams(False, True, tickets)
        response = web.Response(body=_encode(reply), content_type="application/json")
        response.headers.update(self._attempts())
        return response

    async def fail(self, error: Exception) -> web.StreamResponse:
        if self._stream is None:
            response = failure_response(error)
            response.headers.update(self._attempts())
            return response
        failure = reportable(error)
        body = error_body(str(failure), failure.status, failure.code)
        return await self._stream.end(b"data: %b\n\n" % body)

    def _opening(self) -> bytes:
        """OpenAI's client files chunks by position, so every choice must begin in index order."""
        role = ChatText("assistant", "")
        prompt = _as_json(_encode(self._jobs[0].tokens)) if self._with_prompt else None
        choices = (
            Choice(job.index, None, None, delta=role, prompt_token_ids=prompt) for job in self._jobs
        )
        return b"".join(self._event([choice]) for choice in choices)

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
        offset = self._offsets.setdefault(job.index, 0)
        if not delta.logprobs:
            return None
        if self._chat:
            return Logprobs(delta.logprobs)
        self._offsets[job.index] += sum(len(entry.token) for entry in delta.logprobs)
        return Logprobs.in_columns(delta.logprobs, offset)

    def _choice(self, job: Job, delta: Delta) -> Choice:
        request = self._request
        first = not request.stream or not (self._chat or job.index in self._offsets)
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

    def _usage(self, deltas: list[Delta]) -> Usage | None:
        if len(deltas) == 1:
            return deltas[0].usage
        counts = [delta.usage for delta in deltas if delta.usage]
        prompts = counts[:: self._request.n or 1]  # a prompt counts once, whatever n is
        return Usage.of(
            sum(usage.prompt_tokens for usage in prompts),
            sum(usage.completion_tokens for usage in counts),
            sum(usage.cached_tokens for usage in prompts),
        )

    def _event(self, choices: list[Choice], usage: Usage | None = None) -> bytes:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        chunk = Completion(self._id, kind, self._created, self._model, choices, usage)
        return b"data: %b\n\n" % _encode(chunk)

    def _attempts(self) -> dict[str, str]:
        attempts = max(job.attempts for job in self._jobs)
        return {"X-Kvrelay-Attempts": str(attempts)} if attempts else {}

    async def _write(self, event: bytes) -> None:
        if self._stream is None:
            headers = {"X-Request-Id": self._jobs[0].request_id} | self._attempts()
            self._stream = EventStream(self._http, headers)
        await self._stream.write(event)
