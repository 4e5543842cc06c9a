"""How a leg is put to a worker and how its answer is read. vllm/legs.py has vLLM's way."""

import logging
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kvrelay.api import Delta, Emit, Job, Timings, Usage
from kvrelay.api.errors import ErrorDetail
from kvrelay.api.handoff import DisaggregatedParams
from kvrelay.api.replies import Choice
from kvrelay.api.requests import PATHS, ChatRequest, StreamOptions
from kvrelay.coordinator.client import Disconnected, Response
from kvrelay.coordinator.members import Member
from kvrelay.core.config import ClusterConfig
from kvrelay.core.errors import KVRelayError, TransferError

log = logging.getLogger(__name__)


class _Reply(Struct):
    """A worker's reply, one event of its stream, or its error."""

    choices: list[Choice] = []
    usage: Usage | None = None
    error: ErrorDetail | None = None


class Prefilled(Struct):
    """What ctx hands on to gen."""

    params: DisaggregatedParams
    timings: Timings | None


_WITH_USAGE = StreamOptions(include_usage=True)
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(_Reply).decode


class Legs:
    def __init__(self, config: ClusterConfig) -> None:
        self._style = config.schedule_style
        self.overlapped = config.schedule_style == "generation_first"
        self._margin = config.worker_timeout_ms / 1000
        sections = config.context_servers, config.generation_servers
        self.timeout = max(section.cache_transceiver_config.timeout for section in sections)
        # Longer than T, so that a worker's own account of a timeout arrives first.
        self._patience = self.timeout + self._margin
        self._heartbeat_ms = max(10, int(self._patience * 1000 / 4))

    async def prefill(
        self, ctx: Member, job: Job, transfer_id: str, resume: list[int]
    ) -> Prefilled:
        """The context leg. It also tokenizes the job, if nobody has yet."""
        params = DisaggregatedParams("context_only", self._style, transfer_id)
        with await self._send(ctx, job, params, resume, False, not job.tokens) as response:
            choice, _ = await _read_whole(ctx, response)
        job.tokens = job.tokens or choice.prompt_token_ids or []
        if not choice.disaggregated_params:
            raise TransferError(f"{ctx.client.name} answered without a ticket")
        choice.disaggregated_params.request_type = "generation_only"
        return Prefilled(choice.disaggregated_params, choice.timings)

    async def decode(
        self, gen: Member, job: Job, prefilled: Prefilled | None, resume: list[int], emit: Emit
    ) -> Delta:
        """The generation leg; with nothing prefilled, gen does it all. Returns the last delta."""
        params, stream = prefilled.params if prefilled else None, bool(job.request.stream)
        stream |= self.overlapped  # for only the first token tells when ctx has finished
        with await self._send(gen, job, params, resume, stream, True) as response:
            if stream and response.status == 200:
                return await _read_stream(gen, response, emit)
            choice, usage = await _read_whole(gen, response)
        last = choice.as_delta()
        last.usage = usage
        return last

    async def release(self, ctx: Member, transfer_id: str, request_id: str) -> None:
        try:
            path = f"/transfers/{transfer_id}"
            await ctx.admin.fetch("DELETE", path, self._margin, request_id=request_id)
        except KVRelayError as error:
            log.info("transfer %s is left to its timeout: %s", transfer_id, error)

    async def _send(
        self,
        worker: Member,
        job: Job,
        params: DisaggregatedParams | None,
        resume: list[int],
        stream: bool,
        return_token_ids: bool,
    ) -> Response:
        leg: Any = replace(
            job.request,
            stream=stream or None,
            stream_options=_WITH_USAGE if stream else None,
            return_token_ids=return_token_ids,
            return_timings=True,
            disaggregated_params=params,
            resume=resume or None,
            heartbeat_ms=self._heartbeat_ms,
        )
        if job.tokens:  # so both legs see the same prompt, even if its template holds today's date
            leg.prompt_token_ids = job.tokens
            setattr(leg, "messages" if isinstance(leg, ChatRequest) else "prompt", None)
        path = PATHS[type(leg)]
        return await worker.client.request(
            "POST", path, self._patience, _encode(leg), job.request_id
        )


async def _read_whole(worker: Member, response: Response) -> tuple[Choice, Usage | None]:
    reply = _parse(worker, await response.read_all(), response.status)
    if not reply.choices:
        raise TransferError(f"{worker.client.name} answered {response.status} without a choice")
    return reply.choices[0], reply.usage


async def _read_stream(gen: Member, response: Response, emit: Emit) -> Delta:
    """The last delta waits for the usage that follows it, so a stream cut there is resumed too."""
    last, partial = None, b""
    while data := await response.read():
        *events, partial = (partial + data).split(b"\n\n")
        for event in events:
            if not event.startswith(b"data: {"):  # a sign of progress, or the terminator
                continue
            reply = _parse(gen, event[6:], 500)
            for choice in reply.choices:
                if choice.finish_reason:
                    last = choice.as_delta()
                else:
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
