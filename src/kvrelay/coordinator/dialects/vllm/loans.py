"""Asks one vLLM server for a loan, and another to pull it."""

from collections.abc import Sequence

import msgspec

from kvrelay.coordinator.dialects.openai.failures import error_of
from kvrelay.coordinator.fleet.members import Member, check_status, decode_reply
from kvrelay.coordinator.proxy.reply import WorkerReply
from kvrelay.coordinator.proxy.request import COMPLETIONS, ClientRequest
from kvrelay.core.errors import KVRelayError
from kvrelay.core.handoff import Loan, LoanReply, LoanRequest
from kvrelay.core.tasks import first_of
from kvrelay.core.transfer_params import TransferParams


async def ask_for_loan(
    request: ClientRequest, lender: Member, asked: LoanRequest, patience: float
) -> Loan | None:
    """The connector holds a request for the prompt back, and lends once we have hung up on it."""
    assert asked.transfer_id
    params = TransferParams(lend_prefix=True, transfer_id=asked.transfer_id, request_id=request.id)

    async def hold() -> Loan | None:
        # A ctx with windows stops a token short, and must compute one.
        await _complete(request, lender, asked.tokens[:-1], params, patience)
        raise KVRelayError(f"{lender.client.name} served a request for a loan like any other")

    async def read() -> Loan | None:
        path = f"/loans/{asked.transfer_id}"
        status, body = await lender.admin.fetch("GET", path, patience)
        check_status(lender.admin, path, status)
        return decode_reply(lender.admin, body, LoanReply).loan

    return await first_of(read(), hold())


async def stock_cache(
    request: ClientRequest, gen: Member, loan: Loan | None, patience: float
) -> None:
    """By a request for one token. With a loan, its step is as short as any of a decoder's."""
    tokens, params = request.tokens, TransferParams(request_id=request.id)
    if loan:
        tokens, params["loan"] = tokens[: loan.num_tokens + 1], loan
    await _complete(request, gen, tokens, params, patience)


async def _complete(
    request: ClientRequest,
    server: Member,
    tokens: Sequence[int],
    params: TransferParams,
    patience: float,
) -> None:
    body = {
        "model": request.fields.get("model"),  # which may name an adapter
        "cache_salt": request.fields.get("cache_salt"),  # the router's has the adapter folded in
        "prompt": tokens,
        "max_tokens": 1,
        "kv_transfer_params": params,
    }
    client, encoded = server.client, msgspec.json.encode(body)
    with await client.request("POST", COMPLETIONS, patience, encoded, request.id) as response:
        if (reply := await WorkerReply.read(response)).status != 200:
            raise error_of(reply, client.name)
