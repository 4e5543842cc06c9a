"""Asks a vLLM server for a loan."""

import msgspec

from kvrelay.coordinator.dialects.openai.failures import error_of
from kvrelay.coordinator.fleet.members import Member, check_status, decode_reply
from kvrelay.coordinator.proxy.reply import WorkerReply
from kvrelay.coordinator.proxy.request import COMPLETIONS, ClientRequest
from kvrelay.core.errors import KVRelayError
from kvrelay.core.handoff import Loan, LoanReply, LoanRequest
from kvrelay.core.tasks import first_of


async def ask_for_loan(
    request: ClientRequest, lender: Member, asked: LoanRequest, patience: float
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
        with await client.request("POST", COMPLETIONS, patience, encoded, request.id) as response:
            if response.status != 200:
                raise error_of(await WorkerReply.read(response), client.name)
        raise KVRelayError(f"{client.name} served a request for a loan like any other")

    async def read() -> Loan | None:
        path = f"/loans/{asked.transfer_id}"
        status, body = await lender.admin.fetch("GET", path, patience)
        check_status(lender.admin, path, status)
        return decode_reply(lender.admin, body, LoanReply).loan

    return await first_of(read(), hold())
