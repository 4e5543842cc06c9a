"""The two legs as vLLM takes them: the client's request twice, joined by `kv_transfer_params`."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

import msgspec
from aiohttp import web
from msgspec import UNSET, Raw, Struct, UnsetType

from kvrelay.builtin.openai.replies import Usage
from kvrelay.coordinator.engines.interface import Interrupted, Legs
from kvrelay.coordinator.engines.vllm.loans import ask_for_loan, pull_timings
from kvrelay.coordinator.engines.vllm.pauses import history_now, takes_aborts
from kvrelay.coordinator.engines.vllm.reply import (
    Aborted,
    Counts,
    ErrorReply,
    Reply,
    error_of,
    read_object,
)
from kvrelay.coordinator.engines.vllm.request import COMPLETIONS, ClientRequest, Endpoint
from kvrelay.coordinator.engines.vllm.stream import StreamRelay
from kvrelay.coordinator.engines.vllm.tokens import RoutingTokens
from kvrelay.coordinator.fleet.members import History, Member
from kvrelay.coordinator.observe.timelines import Timeline, ms_since
from kvrelay.coordinator.relay.leases import Leases
from kvrelay.core.config import ScheduleStyle
from kvrelay.core.errors import BadRequest, KVRelayError, TransferError, TransferTimeout
from kvrelay.core.handoff import LoadOutcome, Loan, LoanRequest, Timings
from kvrelay.http.client import Disconnected, Response
from kvrelay.http.errors import ErrorDetail
from kvrelay.http.server import failure_response

_PREFILLS_AT_ONCE = 8  # of one request's prompts
_ATTEMPTS = "X-Kvrelay-Attempts"
_CACHED = "remote_prefill_cached_tokens"
_FOR_EACH_PROMPT = "tickets", "digests", "cached_tokens"


class _Choice(Struct):
    finish_reason: str | None = None
    prompt_token_ids: list[int] | None = None


class _Summary(Struct):
    """All that is read of a reply. The rest is skipped over."""

    id: str | None = None
    choices: list[_Choice] = []
    usage: Counts | None = None
    prompt_token_ids: list[int] | None = None  # a chat's; a completion's are in its choice
    kv_transfer_params: dict[str, Any] | None = None
    status: str | None = None  # a response's
    stop_reason: str | UnsetType | None = UNSET  # a message's

    @property
    def is_aborted(self) -> bool:
        reasons = (choice.finish_reason for choice in self.choices)
        return "abort" in reasons or self.status == "cancelled" or self.stop_reason is None

    def prompt_tokens(self) -> list[int] | None:
        return self.prompt_token_ids or next((c.prompt_token_ids for c in self.choices), None)


_decode_summary = msgspec.json.Decoder(_Summary).decode


class VllmLegs(Legs):
    _params: dict[str, Any]  # from ctx's connector to gen's, whichever connector that is
    _prefilled: list[Usage]  # ctx's counts of each prompt
    _reply: Reply
    _gen: Member  # the one that answered

    def __init__(
        self,
        request: ClientRequest,
        endpoint: Endpoint,
        routing: RoutingTokens,
        patience: float,
        style: ScheduleStyle = "context_first",
    ) -> None:
        self.timeline = Timeline.begin(request.id, 0, request.arrived)
        self._request = request
        self._endpoint = endpoint
        self._routing = routing
        self._patience = patience
        self._style = style
        self._prefilling: asyncio.Task[dict[str, Any]] | None = None  # beside the decode leg
        self._stream: StreamRelay | None = None
        self._tokens_in_doubt = False
        self._histories: dict[Member, History] = {}  # of a hand-off's servers, at their legs

    async def find_tokens(self) -> None:
        found = await self._routing.find(self.model, self._endpoint, self._request)
        self.tokens, self.salt, self._tokens_in_doubt = found
        # A loan is for one prompt, and a lender could not find an image's blocks by their tokens.
        self.can_borrow = not (self._request.batch or self._request.media)

    async def ask_for_loan(
        self, lender: Member, asked: LoanRequest, patience: float
    ) -> Loan | None:
        return await ask_for_loan(lender, asked, self._request, patience)

    async def prefill(self, ctx: Member, leases: Leases) -> bool:
        self._histories, shares = {ctx: ctx.history}, bool(ctx.admin_url)
        batch = self._request.batch if self._endpoint is COMPLETIONS else None
        if not shares and self._request.has_siblings:
            return False  # the connector would give one ticket to several sequences
        self.overlapped = self._style == "generation_first" and shares and not batch
        started, self._prefilled = monotonic(), []
        try:
            if batch:
                self._params = await self._prefill_batch(ctx, leases, batch)
            elif self.overlapped:
                self._params = await self._begin_prefill(ctx, leases.new())
            else:
                self._params = await self._prefill_one(ctx, leases.new())
        except BadRequest:
            # It may object to the one token, or be sized for less. What gen says is what counts.
            return False
        self.timeline.timings.prefill_ms = ms_since(started)
        if self.loan and (pulled := self._params.pop("pulled_tokens", None)) is not None:
            self.timeline.timings.update(await pull_timings(ctx, self.loan, pulled))
        return True

    async def decode(
        self, gen: Member, leases: Leases | None, on_output: Callable[[], None]
    ) -> None:
        request = self._request
        body = request.body(kv_transfer_params=self._params) if leases else request.body()
        self._histories = (self._histories if leases else {}) | {gen: gen.history}
        timings = partial(self._timings_so_far, gen, leases, started := monotonic())
        try:
            with await self._send(gen, body) as response:
                reply = Reply.head_of(response)
                if reply.is_stream:
                    await self._relay_stream(gen, reply, response, on_output, timings)
                else:
                    reply.body = await response.read_all()
                    await self._keep_whole(gen, reply, timings)
        except Aborted as aborted:
            if (await history_now(gen)).pauses != self._histories[gen].pauses:
                raise Interrupted(f"{gen.client.name} was paused") from None
            if not await takes_aborts(gen):
                raise Disconnected(str(aborted)) from None
            self._reply = aborted.reply
        except (ErrorReply, Disconnected) as error:
            if isinstance(error, ErrorReply) and error.status >= 500:
                await self._raise_if_interrupted(gen)
            if leases and error.status >= 500:  # to vLLM a failed load is an error like any other
                await self._raise_if_load_failed(gen, leases)
            raise
        self.timeline.timings.decode_ms = ms_since(started)
        if leases:
            self._count_prefill()
            leases = leases.take()
            gen.loads.later(leases.ids, partial(self._note_loads, leases))
        self._gen = gen

    def when_timed(self, callback: Callable[[], None]) -> None:
        self._gen.loads.later([], lambda _: callback())

    def _note_loads(self, leases: Leases, outcomes: dict[str, LoadOutcome]) -> None:
        """Release what gen has left."""
        loaded = {id: outcome.timings for id, outcome in outcomes.items() if outcome.timings}
        leases.release(but=loaded)
        if leases.ids:
            self.timeline.timings.update(loaded[leases.ids[0]])

    def close(self) -> None:
        """Hang up on a prefill that is still running, which makes vLLM abort it."""
        if self._prefilling:
            self._prefilling.cancel()

    async def answer(self, error: KVRelayError | None) -> web.StreamResponse:
        """End the client's request, once the relay has returned or has raised `error`."""
        if self._stream and self._stream.has_begun:
            return await self._stream.end(error)
        if error is None:
            response = self._reply.to_client()
        elif isinstance(error, ErrorReply):
            response = error.reply.to_client()
        else:
            response = failure_response(error)
        if self.timeline.attempts:
            response.headers[_ATTEMPTS] = str(self.timeline.attempts)
        return response

    async def _raise_if_load_failed(self, gen: Member, leases: Leases) -> None:
        for outcome in (await gen.loads.now(leases.ids)).values():
            if outcome.error:
                if outcome.error.code != TransferTimeout.code:  # a silent server would not say
                    await self._raise_if_interrupted(*self._histories.keys() - {gen})
                raise ErrorDetail(outcome.error.message, code=outcome.error.code).as_error(
                    500
                ) from None

    async def _raise_if_interrupted(self, *servers: Member) -> None:
        """A pause aborts a leg, and vLLM 0.36 also refuses new ones. An update fails a load."""
        for server in servers:
            if await history_now(server) != self._histories[server]:
                raise Interrupted(f"{server.client.name} was paused, or given other weights")

    def _count_prefill(self) -> None:
        """The timeline tells what ctx had cached, and the client what either server had.

        Gen is never asked for counts that the client did not want, since its chunks would change.
        """
        timeline, prefilled = self.timeline, self._prefilled
        cached = sum(
            self._params.get("cached_tokens") or (each.cached_tokens for each in prefilled)
        )
        if usage := timeline.usage:
            timeline.usage = Usage.of(usage.prompt_tokens, usage.completion_tokens, cached)
        elif prefilled:
            timeline.prefilled = Usage.of(sum(each.prompt_tokens for each in prefilled), 0, cached)

    async def _begin_prefill(self, ctx: Member, transfer_id: str) -> dict[str, Any]:
        """Return once it has its blocks. If it fails later, gen learns of that from the lease."""

        def note_end(task: asyncio.Task[dict[str, Any]]) -> None:
            if not task.cancelled() and not task.exception():
                self.timeline.timings.prefill_ms = ms_since(started)

        self.close()  # an earlier attempt's
        started = monotonic()
        self._prefilling = asyncio.create_task(self._prefill_one(ctx, transfer_id))
        self._prefilling.add_done_callback(note_end)
        asking = asyncio.create_task(ctx.early_params(transfer_id, self._patience))
        try:
            await asyncio.wait([self._prefilling, asking], return_when=asyncio.FIRST_COMPLETED)
        finally:
            asking.cancel()
        return (asking if asking.done() else self._prefilling).result()

    async def _prefill_one(
        self, ctx: Member, transfer_id: str, prompt: Raw | None = None
    ) -> dict[str, Any]:
        asked: dict[str, object] = {
            "do_remote_decode": True,
            "transfer_id": transfer_id,
            "request_id": self._request.id,
        }
        if self.loan:
            asked["loan"] = self.loan
        if self.overlapped:
            asked["schedule_style"] = self._style
        changes: dict[str, object] = {
            **(self._endpoint.one_token or {}),
            "kv_transfer_params": asked,
        }
        if prompt is not None:
            changes["prompt"] = prompt
        checks, self._tokens_in_doubt = self._tokens_in_doubt, False  # of a batch, only the first
        if checks:
            changes["return_token_ids"] = True
        with await self._send(ctx, self._request.prefill_body(changes)) as response:
            reply = replace(Reply.head_of(response), body=await response.read_all())
        if reply.status == 503:
            await self._raise_if_interrupted(ctx)
        if reply.status != 200:
            raise error_of(reply, ctx.client.name)
        summary = _summarise(reply.body)
        if not (params := summary.kv_transfer_params):
            await self._raise_if_interrupted(ctx)
            raise TransferError(
                f"{ctx.client.name} answered without a ticket: has it a --kv-transfer-config?"
            )
        if checks:
            self._routing.check(self.tokens, summary.prompt_tokens())
        if summary.usage:
            self._prefilled.append(summary.usage.as_usage())
        if ctx.admin_url:  # our connector counts for each prompt, and this would override it
            params.pop(_CACHED, None)
        elif summary.usage:  # or gen would count all that it loads as cached
            params.setdefault(_CACHED, summary.usage.cached)
        return params

    async def _prefill_batch(
        self, ctx: Member, leases: Leases, prompts: list[Raw]
    ) -> dict[str, Any]:
        """The leases that it has wait for the others, which may be waiting for their blocks.

        So after a quarter of T it makes do, and gen computes the prompts that are left.
        """
        done: dict[str, dict[str, Any]] = {}
        waiting, loop = iter(prompts), asyncio.get_running_loop()

        async def prefill_in_turn() -> None:
            for prompt in waiting:
                transfer_id = leases.new()
                done[transfer_id] = await self._prefill_one(ctx, transfer_id, prompt)
                if deadline.when() is None:
                    deadline.reschedule(loop.time() + leases.timeout / 4)

        try:
            async with asyncio.timeout(None) as deadline, asyncio.TaskGroup() as group:
                for _ in prompts[:_PREFILLS_AT_ONCE]:
                    group.create_task(prefill_in_turn())
        except TimeoutError:
            leases.release(but=done)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        parts = list(done.values())
        lists = {name: [p[name][0] for p in parts] for name in _FOR_EACH_PROMPT}
        return parts[0] | lists

    async def _relay_stream(
        self,
        gen: Member,
        head: Reply,
        response: Response,
        on_output: Callable[[], None],
        timings: Callable[[], Awaitable[Timings]],
    ) -> None:
        request = self._request
        stream = self._stream = self._stream or StreamRelay(
            request.http, self._endpoint, self.timeline
        )
        head.headers |= {"X-Request-Id": request.id, _ATTEMPTS: str(self.timeline.attempts)}
        stream.timings = timings if request.wants_timings else None
        try:
            await stream.relay(gen.client.name, head, response, on_output)
        finally:
            self.can_retry = stream.can_restart

    async def _keep_whole(
        self, gen: Member, reply: Reply, timings: Callable[[], Awaitable[Timings]]
    ) -> None:
        if reply.status != 200:
            raise error_of(reply, gen.client.name)
        summary = _summarise(reply.body)
        if summary.is_aborted:
            raise Aborted(f"{gen.client.name} gave the request up", reply)
        self._reply, self.timeline.reply_id = reply, summary.id
        if summary.usage:
            self.timeline.usage = summary.usage.as_usage()
        if self._request.wants_timings and summary.choices:
            whole, measured = read_object(reply.body), await timings()
            for choice in whole["choices"]:
                choice["timings"] = measured
            reply.body = msgspec.json.encode(whole)

    async def _timings_so_far(self, gen: Member, leases: Leases | None, started: float) -> Timings:
        timings = self.timeline.timings
        timings.decode_ms = ms_since(started)
        for outcome in (await gen.loads.now(leases.ids[:1] if leases else [])).values():
            timings.update(outcome.timings or Timings())
        return timings

    def _send(self, server: Member, body: bytes) -> Awaitable[Response]:
        return self._request.send(server.client, body, self._patience)


def _summarise(body: bytes) -> _Summary:
    try:
        return _decode_summary(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return _Summary()
