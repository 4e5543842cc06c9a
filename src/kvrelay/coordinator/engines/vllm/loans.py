"""Asks a vLLM server for a loan, and learns how a vLLM ctx's pull of one went."""

import asyncio
from dataclasses import replace

import msgspec

from kvrelay.coordinator.engines.vllm.reply import Reply, error_of
from kvrelay.coordinator.engines.vllm.request import COMPLETIONS, ClientRequest
from kvrelay.coordinator.fleet.members import Member, read_loan
from kvrelay.core.errors import KVRelayError, TransferCancelled
from kvrelay.core.handoff import Loan, LoanRequest, Timings


async def ask_for_loan(
    lender: Member, asked: LoanRequest, request: ClientRequest, patience: float
) -> Loan | None:
    """The connector holds a request for the prompt back, and lends once we have hung up on it."""
    params = {"lend_prefix": True, "transfer_id": asked.transfer_id, "request_id": request.id}
    body = {
        "model": request.fields.get("model"),  # which may name an adapter
        "cache_salt": request.fields.get("cache_salt"),  # the router's has the adapter folded in
        "prompt": asked.tokens[:-1],  # a ctx with windows stops a token short, and must compute one
        "max_tokens": 1,
        "kv_transfer_params": params,
    }

    async def hold() -> Loan | None:
        client, encoded = lender.client, msgspec.json.encode(body)
        with await client.request("POST", COMPLETIONS.path, patience, encoded, request.id) as reply:
            if reply.status != 200:
                refusal = replace(Reply.head_of(reply), body=await reply.read_all())
                raise error_of(refusal, client.name)
        raise KVRelayError(f"{client.name} served a request for a loan like any other")

    async def read() -> Loan | None:
        path = f"/loans/{asked.transfer_id}"
        return read_loan(lender, *await lender.admin.fetch("GET", path, patience))

    tasks = [asyncio.create_task(read()), asyncio.create_task(hold())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()  # or asyncio would log the second of two errors


async def pull_timings(ctx: Member, loan: Loan, pulled_tokens: int) -> Timings:
    """For a pull that ctx says it has tried."""
    transfer_id = loan.ticket.transfer_id
    outcome = (await ctx.loads.now([transfer_id])).get(transfer_id)
    if pulled_tokens:
        load = (outcome and outcome.timings) or Timings()
        return Timings(
            pull_ms=load.transfer_ms,
            pull_copy_ms=load.transfer_ms,
            pulled_tokens=pulled_tokens,
            pull_transport=load.transport,
        )
    if outcome and outcome.error and outcome.error.code != TransferCancelled.code:
        return Timings(pull_error=outcome.error.message)
    return Timings(pull_error=f"the loan was withdrawn, or took over {loan.patience_ms} ms to pull")
