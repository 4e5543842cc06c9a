"""The two requests that answer a client: prefill on a ctx, then decode on a gen."""

import asyncio
from collections.abc import Callable, Mapping
from copy import copy
from time import monotonic

from msgspec import Struct
from msgspec.structs import replace

from kvrelay.coordinator.fleet.leases import Leases
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.observe.timelines import ms_since
from kvrelay.coordinator.proxy.dialect import Dialect, HandoffParams, Prefilled, PrefillLeg
from kvrelay.coordinator.proxy.reply import Aborted, WorkerReply, with_timings
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.coordinator.proxy.stream import ResumableStream
from kvrelay.core.errors import BadRequest, KVRelayError
from kvrelay.core.events import WorkerStatus
from kvrelay.core.handoff import Loan, Timings
from kvrelay.core.relayed import LegReport
from kvrelay.core.tasks import first_of, together

_PREFILLS_AT_ONCE = 8  # of one request's prompts


class DecodeLeg(Struct, frozen=True):
    request: ClientRequest
    gen: Member
    params: HandoffParams | None  # with None, gen computes the prompt too
    transfer_ids: list[str]
    before: Mapping[Member, WorkerStatus]  # the attempt's workers, as their legs began
    timings: Timings  # of the request so far, for a client that wants them
    stream: ResumableStream
    on_prefilled: Callable[[], None] | None  # for gen's sign that an overlapped prefill is over
    on_output: Callable[[], None]  # before each piece of a stream goes to the client


class Decoded(Struct, frozen=True):
    reply: WorkerReply
    report: LegReport
    timings: Timings  # the report's, or else what is known without them


async def prefill(
    dialect: Dialect,
    request: ClientRequest,
    ctx: Member,
    leases: Leases,
    loan: Loan | None,
    overlapped: bool,
) -> Prefilled | None:
    """Each transfer id is taken from `leases`. None if gen has to compute the prompt after all."""
    try:
        if request.batch:
            return await _prefill_batch(dialect, request, ctx, leases)
        leg = PrefillLeg(request, ctx, leases.new(), loan, overlapped)
        if leg.overlapped and (early_ticket := dialect.early_ticket(leg)):
            running = asyncio.create_task(_prefill_one(dialect, leg))
            try:
                prefilled = await first_of(early_ticket, asyncio.shield(running))
            except BaseException:
                running.cancel()
                raise
            return replace(prefilled, running=running)
        return await _prefill_one(dialect, leg)
    except BadRequest:
        if dialect.gen_judges(request):
            return None
        raise


async def _prefill_one(dialect: Dialect, leg: PrefillLeg) -> Prefilled:
    ctx, before = leg.ctx, leg.ctx.status
    try:
        with await leg.request.send(ctx, dialect.prefill_body(leg), dialect.patience) as response:
            body = await dialect.read_success(response, ctx)
        return dialect.read_ticket(leg, body)
    except KVRelayError as error:
        raise await dialect.diagnose(error, ctx, {ctx: before}, []) from None


async def _prefill_batch(
    dialect: Dialect, request: ClientRequest, ctx: Member, leases: Leases
) -> Prefilled:
    """The leases that it has wait for the others, which may be waiting for their blocks.

    So after a quarter of T it makes do, and gen computes the prompts that are left.
    """
    done: dict[str, Prefilled] = {}
    waiting, loop = enumerate(request.batch), asyncio.get_running_loop()

    async def prefill_in_turn() -> None:
        for number, prompt in waiting:
            fields, was_routed_by = request.fields | {"prompt": prompt}, number == 0
            one = replace(
                request, fields=fields, doubts_tokens=request.doubts_tokens and was_routed_by
            )
            leg = PrefillLeg(one, ctx, leases.new(), loan=None, overlapped=False)
            done[leg.transfer_id] = await _prefill_one(dialect, leg)
            if deadline.when() is None:
                deadline.reschedule(loop.time() + leases.timeout / 4)

    try:
        async with asyncio.timeout(None) as deadline:
            await together(prefill_in_turn() for _ in request.batch[:_PREFILLS_AT_ONCE])
    except TimeoutError:
        leases.release(but=done)
    parts = done.values()
    return Prefilled(
        request,
        dialect.join_tickets([part.params for part in parts]),
        prompt_tokens=sum(part.prompt_tokens or 0 for part in parts),
        cached_tokens=sum(part.cached_tokens or 0 for part in parts),
        problem=next((part.problem for part in parts if part.problem), None),
    )


async def decode(dialect: Dialect, leg: DecodeLeg) -> Decoded:
    request, gen, report = leg.request, leg.gen, LegReport()
    name, started, measured = gen.client.name, monotonic(), Timings()

    async def measure() -> Timings:
        """For the client, so it cannot wait for the next time that the gen's loads are read."""
        if not report.timings:
            measured.decode_ms = ms_since(started)
            for outcome in (await gen.loads.now(leg.transfer_ids[:1])).values():
                measured.update(outcome.timings or Timings())
        timings = copy(leg.timings)
        timings.update(report.timings or measured)
        return timings

    body = dialect.decode_body(request, gen, leg.params)
    try:
        with await request.send(gen, body, dialect.patience, leg.on_prefilled) as response:
            reply = WorkerReply.head_of(response)
            if is_stream := reply.is_stream:
                report, wanted = leg.stream.report, measure if request.wants_timings else None
                await leg.stream.relay(gen, reply, response, leg.on_output, wanted)
            else:
                reply.body = await response.read_all()
        if reply.status != 200:
            raise dialect.error_of(reply, name)
        if not is_stream:
            report = dialect.read_whole(request, reply, gen)
            if request.wants_timings:
                reply.body = await with_timings(reply.body, measure)
    except KVRelayError as error:
        cause = await dialect.diagnose(error, gen, leg.before, leg.transfer_ids)
        if not isinstance(cause, Aborted):
            raise cause from None
        reply = cause.reply
    measured.decode_ms = ms_since(started)
    return Decoded(reply, report, report.timings or measured)
