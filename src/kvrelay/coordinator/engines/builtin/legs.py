"""How a job is put to a worker, and how its answer is read."""

import asyncio
from collections.abc import Callable

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kvrelay.builtin.openai.completions import Emit
from kvrelay.builtin.openai.jobs import Job
from kvrelay.builtin.openai.replies import Choice, Delta, Usage
from kvrelay.builtin.openai.requests import PATHS, Request, StreamOptions
from kvrelay.coordinator.engines.interface import Legs
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.observe.timelines import Timeline
from kvrelay.coordinator.relay.leases import Leases
from kvrelay.core.config import ScheduleStyle
from kvrelay.core.errors import BadRequest, Overloaded, TransferError, Unavailable
from kvrelay.core.handoff import DisaggregatedParams
from kvrelay.http import sse
from kvrelay.http.client import Disconnected, Response, Unreachable
from kvrelay.http.errors import ErrorDetail
from kvrelay.http.logs import current_request_id


class _Reply(Struct):
    """A worker's reply, one event of its stream, or its error."""

    choices: list[Choice] = []
    usage: Usage | None = None
    prompt_token_ids: list[int] = []
    error: ErrorDetail | None = None


_WITH_USAGE = StreamOptions(include_usage=True)
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(_Reply).decode


class BuiltinLegs(Legs):
    last: Delta  # the job's, which is the caller's to emit
    _ticket: DisaggregatedParams

    def __init__(self, job: Job, emit: Emit, style: ScheduleStyle, patience: float) -> None:
        self.timeline = Timeline.begin(job.request_id, job.index, job.arrived)
        self.tokens, self.salt = job.tokens, job.request.cache_salt
        self.overlapped = style == "generation_first"
        self.can_borrow = job.request.prompt_alternatives is None  # a cached block has no logits
        self._job = job
        self._emit = emit
        self._style: ScheduleStyle = style
        self._patience = patience
        self._delivered: list[int] = []  # a retry resumes after these

    async def prefill(self, ctx: Member, leases: Leases) -> bool:
        """It also tokenizes the job, if nobody has yet."""
        job, params = self._job, DisaggregatedParams("context_only", self._style, leases.new())
        params.loan = self.loan
        try:
            with await self._send(ctx, params, False, not job.tokens) as response:
                choice, _ = await _read_whole(ctx, response)
        except (BadRequest, Overloaded, Unavailable, Unreachable) as refusal:
            leases.forget()
            if self._delivered and isinstance(refusal, BadRequest):
                return False  # the resumed output has outgrown ctx, which need hold only prompts
            raise
        job.tokens = job.tokens or choice.prompt_token_ids or []
        if not choice.disaggregated_params:
            raise TransferError(f"{ctx.client.name} answered without a ticket")
        self._ticket = choice.disaggregated_params
        self._ticket.request_type = "generation_only"
        if choice.timings:
            self.timeline.timings.update(choice.timings)
        return True

    async def decode(
        self, gen: Member, leases: Leases | None, on_output: Callable[[], None]
    ) -> None:
        # A retry that resumes no token tells of the prompt again, so that waits for the first.
        echo: list[Delta] = []

        async def deliver(delta: Delta) -> None:
            if not delta.token_ids:
                echo.append(delta)
                return
            on_output()
            await self._emit_all(echo)
            self._delivered += delta.token_ids
            await self._emit(delta)

        request = self._job.request
        # Of an overlapped prefill, only the first token tells when ctx has finished. And log
        # probabilities can be so many that decoding them at once would hold the event loop.
        counts = request.alternatives, request.prompt_alternatives
        stream = bool(request.stream) or self.overlapped or counts != (None, None)
        with await self._send(gen, self._ticket if leases else None, stream, True) as response:
            if stream and response.status == 200:
                last = await _read_stream(gen, response, deliver)
                await self._emit_all(echo)
            else:
                choice, usage = await _read_whole(gen, response)
                last = choice.as_delta()
                last.usage = usage
        self.last, self.timeline.usage = last, last.usage
        if last.timings:
            self.timeline.timings.update(last.timings)
            if leases and last.timings.transfer_ms is not None:  # else gen recomputed
                leases.forget()

    async def _emit_all(self, deltas: list[Delta]) -> None:
        while deltas:
            await self._emit(deltas.pop(0))
            await asyncio.sleep(0)

    async def _send(
        self,
        worker: Member,
        params: DisaggregatedParams | None,
        stream: bool,
        return_token_ids: bool,
    ) -> Response:
        job = self._job
        job.attempts = self.timeline.attempts
        # Both legs get the same tokens, even if the template holds today's date.
        leg = replace(
            job.request.tokenized(job.tokens) if job.tokens else job.request,
            stream=stream or None,
            stream_options=_WITH_USAGE if stream else None,
            return_token_ids=return_token_ids,
            return_timings=True,
            disaggregated_params=params,
            resume=self._delivered or None,
            heartbeat_ms=max(10, int(self._patience * 1000 / 4)),
        )
        path = PATHS[type(leg)]
        return await worker.client.request(
            "POST", path, self._patience, _encode(leg), job.request_id
        )


async def tokenize(worker: Member, request: Request, patience: float) -> list[int]:
    """The tokens that `worker` makes of a request's one prompt."""
    body = _encode(replace(request, n=None, tokenize_only=True))
    path, request_id = PATHS[type(request)], current_request_id.get()
    with await worker.client.request("POST", path, patience, body, request_id) as response:
        return _parse(worker, await response.read_all(), response.status).prompt_token_ids


async def _read_whole(worker: Member, response: Response) -> tuple[Choice, Usage | None]:
    reply = _parse(worker, await response.read_all(), response.status)
    if not reply.choices:
        raise TransferError(f"{worker.client.name} answered {response.status} without a choice")
    return reply.choices[0], reply.usage


async def _read_stream(gen: Member, response: Response, emit: Emit) -> Delta:
    """The last delta waits for the usage that follows it, so a stream cut there is resumed too."""
    last = None
    async for events in sse.read_events(response):
        for data in filter(sse.is_json, map(sse.data_of, events)):
            reply = _parse(gen, data, 500)
            for choice in reply.choices:
                if choice.finish_reason:
                    last = choice.as_delta()
                elif not (choice.delta and choice.delta.role):  # we open our own streams
                    await emit(choice.as_delta())
            if last and reply.usage:
                last.usage = reply.usage
    if not (last and last.usage):
        raise Disconnected(f"{gen.client.name} ended its stream early")
    return last


def _parse(worker: Member, body: bytes, status: int) -> _Reply:
    try:
        reply = _decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise TransferError(f"{worker.client.name} sent a reply that cannot be read") from None
    if not reply.error:
        return reply
    if status in (401, 404):  # about us, and not about the client
        raise TransferError(f"{worker.client.name} refused the coordinator: {reply.error.message}")
    raise reply.error.as_error(status)
