"""The two legs as vLLM takes them."""

from collections.abc import Coroutine
from typing import Any

import msgspec
from aiohttp import web

from kvrelay.coordinator.dialects.openai.failures import error_of
from kvrelay.coordinator.dialects.openai.replies import summarise
from kvrelay.coordinator.dialects.vllm import (
    bookmarks,
    confirmation,
    failures,
    loans,
    requests,
    tenants,
    tokens,
)
from kvrelay.coordinator.dialects.vllm.requests import MESSAGES, ONE_TOKEN, RESPONSES
from kvrelay.coordinator.dialects.vllm.stream import NamedEventStream, VllmChunkStream
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.proxy.dialect import Dialect, HandoffParams, Prefilled, PrefillLeg
from kvrelay.coordinator.proxy.queries import RESPONSE_ID
from kvrelay.coordinator.proxy.reply import Aborted, WorkerReply
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.coordinator.proxy.stream import Answer, ResumableStream
from kvrelay.core.handoff import Timings
from kvrelay.core.relayed import LegReport
from kvrelay.core.transfer_params import FOR_EACH_PROMPT, TransferParams
from kvrelay.core.usage import Usage

_RESPONSE = f"{RESPONSES}/{{id:{RESPONSE_ID}}}"
_CACHED = "remote_prefill_cached_tokens"  # which vLLM itself reads


class VllmDialect(Dialect):
    """A server without an `admin_url` has another connector, whose parameters pass unread."""

    paths = *ONE_TOKEN, requests.CHAT_BATCH
    queries = (
        ("POST", "/tokenize"),
        ("POST", "/detokenize"),
        ("POST", f"{MESSAGES}/count_tokens"),
        ("GET", "/version"),
        ("GET", _RESPONSE),
        ("POST", f"{_RESPONSE}/cancel"),
    )
    names_models = True
    shows_progress = False  # a dead server shows in its health instead
    gains_from_overlap = True
    pull_delay = 0.03  # a loan is a request that passes through the lender's scheduler twice
    salt_field = "cache_salt"
    priority_header = tenants.PRIORITY_HEADER

    confine = staticmethod(tenants.confine)
    ask_for_loan = staticmethod(loans.ask_for_loan)
    stock_cache = staticmethod(loans.stock_cache)
    error_of = staticmethod(error_of)
    diagnose = staticmethod(failures.diagnose)

    def check(self, request: ClientRequest, http: web.Request) -> ClientRequest:
        return bookmarks.asking(requests.check(request, http))

    async def tokenize(self, request: ClientRequest, worker: Member) -> ClientRequest:
        return await tokens.find(request, worker, self.query_patience)

    async def tokenize_on_gen(
        self, request: ClientRequest, gens: list[Member]
    ) -> ClientRequest | None:
        return await tokens.find_on_gen(request, gens, self.query_patience)

    def can_hand_off(self, request: ClientRequest, ctx: Member) -> bool:
        """Another connector would give one ticket to several sequences."""
        return bool(ctx.admin_url) or not requests.has_siblings(request)

    def can_overlap(self, request: ClientRequest, ctx: Member) -> bool:
        return bool(ctx.admin_url) and not request.batch

    def prefill_body(self, leg: PrefillLeg) -> bytes:
        request = leg.request
        asked = TransferParams(
            do_remote_decode=True, transfer_id=leg.transfer_id, request_id=request.id
        )
        if leg.loan:
            asked["loan"] = leg.loan
        if leg.overlapped:
            asked["schedule_style"] = "generation_first"
        kept = {
            name: raw for name, raw in request.fields.items() if name not in requests.DECODE_ONLY
        }
        body = kept | ONE_TOKEN[request.path] | tokens.leg_fields(request, leg.ctx, asked)
        if request.get("min_tokens", int):  # or gen could not take ctx's token for its first
            body["min_tokens"] = 1
        if request.doubts_tokens:
            body["return_token_ids"] = True
        return msgspec.json.encode(body)

    def early_ticket(self, leg: PrefillLeg) -> Coroutine[Any, Any, Prefilled]:
        async def once_it_has_blocks() -> Prefilled:
            return _prefilled(leg, await leg.ctx.early_params(leg.transfer_id, self.patience))

        return once_it_has_blocks()

    def read_ticket(self, leg: PrefillLeg, body: bytes) -> Prefilled:
        summary = summarise(body)
        if not (params := summary.kv_transfer_params):
            raise failures.NoTicket(
                f"{leg.ctx.client.name} answered without a ticket: has it a --kv-transfer-config?"
            )
        usage = summary.counted()
        if leg.ctx.admin_url:  # our connector counts for each prompt, and this would override it
            params.pop(_CACHED, None)
        elif usage:  # or gen would count all that it loads as cached
            params.setdefault(_CACHED, usage.cached_tokens)
        is_wrong = leg.request.doubts_tokens and leg.request.tokens != summary.prompt_tokens()
        return _prefilled(leg, params, usage, tokens.WRONG_TOKENS if is_wrong else None)

    def join_tickets(self, parts: list[HandoffParams]) -> HandoffParams:
        return parts[0] | {name: [part[name][0] for part in parts] for name in FOR_EACH_PROMPT}

    def decode_body(
        self, request: ClientRequest, gen: Member, params: HandoffParams | None
    ) -> bytes:
        """Gen is never asked for counts that the client did not want: its chunks would change."""
        added = TransferParams(bookmarks=request.bookmarks) if request.bookmarks else {}
        if confirmation.is_needed(request, gen):
            added["confirm_finish"] = True
        params = {**(params or {}), **added}
        if not (params or request.tokenized_by):
            return request.body()
        return request.body(**tokens.leg_fields(request, gen, params))

    def read_whole(self, request: ClientRequest, reply: WorkerReply, gen: Member) -> LegReport:
        summary = summarise(reply.body)
        if summary.is_aborted:
            raise Aborted(gen.client.name, reply)
        if summary.has_ended and confirmation.is_needed(request, gen):
            reply.body = confirmation.checked(reply.body, gen.client.name, reply)
        return LegReport(summary.counted(), reply_id=summary.id)

    def stream(self, request: ClientRequest, answer: Answer) -> ResumableStream:
        if request.path in (MESSAGES, RESPONSES):
            return NamedEventStream(request, answer)
        return VllmChunkStream(request, answer, requests.least_choices(request))


def _prefilled(
    leg: PrefillLeg, reply: Any, usage: Usage | None = None, problem: str | None = None
) -> Prefilled:
    """`reply` is ctx's `kv_transfer_params`. It loses those that are not for gen."""
    params: TransferParams = reply
    return Prefilled(
        leg.request,
        reply,
        prompt_tokens=usage.prompt_tokens if usage else None,
        cached_tokens=sum(params.get("cached_tokens") or [usage.cached_tokens if usage else 0]),
        pull=msgspec.convert(params.pop("pull", None), Timings | None) if leg.loan else None,
        was_preempted=params.pop("preempted", False),
        problem=problem,
    )
