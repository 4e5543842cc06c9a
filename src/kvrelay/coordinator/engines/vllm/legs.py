"""The two legs as vLLM takes them: OpenAI's requests, joined by `kv_transfer_params`."""

import contextlib
from collections.abc import AsyncIterator, Callable
from time import monotonic
from typing import Any

import msgspec
from msgspec import Struct

from kvrelay.api import Delta, Emit, Job, Usage
from kvrelay.api.errors import ErrorDetail
from kvrelay.api.replies import Choice, Logprobs
from kvrelay.api.requests import PATHS, ChatRequest
from kvrelay.api.vllm import Outcome
from kvrelay.coordinator.client import Disconnected, Response
from kvrelay.coordinator.engines.interface import Legs
from kvrelay.coordinator.leases import Leases
from kvrelay.coordinator.members import Member
from kvrelay.coordinator.timelines import Timeline
from kvrelay.core.errors import KVRelayError, TransferError

# One token with none of these is all that the prefill server samples, and it is thrown away.
_DECODE_ONLY = ("min_tokens", "stop", "logprobs", "top_logprobs")


class _Choice(Choice, kw_only=True):
    logprobs: Logprobs | None = None
    finish_reason: str | None = None


class _Reply(Struct):
    """A reply, one event of a stream, or an error."""

    choices: list[_Choice] = []
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None  # a chat's; a completion's are in its choice
    kv_transfer_params: dict[str, Any] | None = None
    error: ErrorDetail | str | None = None


_decode = msgspec.json.Decoder(_Reply).decode


class VllmLegs(Legs):
    last: Delta

    def __init__(self, job: Job, emit: Emit, patience: float, margin: float) -> None:
        self.timeline = Timeline.begin(job.request_id, job.index, job.arrived)
        self.tokens, self.salt = job.tokens, job.request.cache_salt
        self._job, self._emit, self._patience, self._margin = job, emit, patience, margin
        self._delivered: list[int] = []

    async def prefill(self, ctx: Member, leases: Leases) -> bool:
        job, transfer_id = self._job, leases.new()
        params = {
            "do_remote_decode": True,
            "transfer_id": transfer_id,
            "request_id": job.request_id,
        }
        leg = {k: v for k, v in _leg(job, params).items() if k not in _DECODE_ONLY}
        leg |= {"max_tokens": 1, "stream": False, "return_token_ids": not job.tokens}
        started = monotonic()
        with await self._post(ctx, job, leg) as response:
            reply = _parse(ctx, await response.read_all(), response.status)
        if not (reply.choices and reply.kv_transfer_params):
            raise TransferError(
                f"{ctx.client.name} answered without a ticket: has it a --kv-transfer-config?"
            )
        job.tokens = job.tokens or reply.prompt_token_ids or reply.choices[0].prompt_token_ids or []
        self.timeline.timings.prefill_ms = round(1000 * (monotonic() - started), 3)
        self._params = reply.kv_transfer_params
        return True

    async def decode(
        self, gen: Member, leases: Leases | None, on_output: Callable[[], None]
    ) -> None:
        """Always as a stream, whose tokens are the only sign of progress."""
        job, resume = self._job, self._delivered
        params, transfer_id = (self._params, leases.ids[0]) if leases else ({}, None)
        leg = _leg(job, params)
        leg |= {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
        pieces: list[Delta] = []  # those not yet emitted
        repeat, usage, began = _Repeat(resume, job.characters_sent), None, None
        try:
            with await self._post(gen, job, leg) as response:
                async for reply in _events(gen, response):
                    usage = reply.usage or usage
                    for delta in filter(None, map(repeat.news, reply.choices)):
                        began = began or monotonic()
                        if delta.finish_reason or not job.request.stream:
                            pieces.append(delta)
                        else:
                            job.characters_sent += len(delta.text)
                            self._delivered += delta.token_ids
                            on_output()
                            await self._emit(delta)
        except KVRelayError as error:
            # To vLLM a failed load is an internal error like any other.
            unexplained = type(error) is KVRelayError and not began
            if unexplained and (cause := (await self._outcome(gen, transfer_id)).error):
                raise cause.as_error(500) from None
            raise
        if not (began and usage and pieces and pieces[-1].finish_reason in ("stop", "length")):
            raise Disconnected(f"{gen.client.name} ended its stream early")
        last, decode_ms = Delta.joined(pieces), round(1000 * (monotonic() - began), 3)
        last.usage = Usage.of(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens)
        self.last, self.timeline.usage = last, last.usage
        self.timeline.timings.decode_ms = decode_ms
        if leases and (timings := (await self._outcome(gen, transfer_id)).timings):
            self.timeline.timings.update(timings)
            leases.forget()

    async def _post(self, worker: Member, job: Job, leg: dict[str, Any]) -> Response:
        job.attempts = self.timeline.attempts
        path, body = PATHS[type(job.request)], msgspec.json.encode(leg)
        return await worker.client.request("POST", path, self._patience, body, job.request_id)

    async def _outcome(self, gen: Member, transfer_id: str | None) -> Outcome:
        if gen.admin_url and transfer_id:
            with contextlib.suppress(KVRelayError, msgspec.DecodeError):
                path = f"/transfers/{transfer_id}"
                status, body = await gen.admin.fetch("GET", path, self._margin)
                if status == 200:
                    return msgspec.json.decode(body, type=Outcome)
        return Outcome()


class _Repeat:
    """vLLM cannot resume an answer. A retry starts it again, and must say what the client has."""

    def __init__(self, tokens: list[int], characters: int) -> None:
        self._tokens, self._characters = list(tokens), characters

    def news(self, choice: Choice) -> Delta | None:
        delta = choice.as_delta()
        if self._tokens or self._characters:
            known = min(len(self._tokens), len(delta.token_ids))
            cut_short = delta.finish_reason and known < len(self._tokens)
            if cut_short or delta.token_ids[:known] != self._tokens[:known]:
                raise TransferError("the decoder was lost mid-stream, and the retry's text differs")
            del self._tokens[:known]
            self._characters, delta.text = (
                max(0, self._characters - len(delta.text)),
                delta.text[self._characters :],
            )
            delta.token_ids = delta.token_ids[known:]
            delta.logprobs = delta.logprobs and delta.logprobs[known:]
        return delta if delta.token_ids or delta.text or delta.finish_reason else None


def _leg(job: Job, params: dict[str, Any]) -> dict[str, Any]:
    leg: dict[str, Any] = msgspec.to_builtins(job.request, str_keys=True)
    for name in "model", "stream_options", "return_timings":  # the coordinator's own business
        leg.pop(name, None)
    if longest := leg.pop("max_completion_tokens", None):
        leg["max_tokens"] = longest
    # So both legs see the same prompt, even if its template holds today's date.
    if job.tokens and isinstance(job.request, ChatRequest):
        params = params | {"prompt_token_ids": job.tokens}
    elif job.tokens:
        leg["prompt"] = job.tokens
    return leg | {"kv_transfer_params": params}


async def _events(gen: Member, response: Response) -> AsyncIterator[_Reply]:
    if response.status != 200:
        _parse(gen, await response.read_all(), response.status)
    partial = b""
    while data := await response.read():
        *events, partial = (partial + data).split(b"\n\n")
        for event in events:
            if event.startswith(b"data: {"):
                yield _parse(gen, event[6:], 200)


def _parse(worker: Member, body: bytes, status: int) -> _Reply:
    name = worker.client.name
    try:
        reply = _decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise TransferError(f"{name} sent a reply that cannot be read ({status})") from None
    if status in (401, 404):  # about us, and not about the client
        raise TransferError(f"{name} refused the coordinator with {status}: is its key the secret?")
    if isinstance(error := reply.error, ErrorDetail):
        raise error.as_error(error.code if isinstance(error.code, int) else status)
    if error or status != 200:
        raise KVRelayError(f"{name} answered {status}: {error or 'no reason given'}")
    return reply
