"""`GET /loans/{id}` on the side port: what the scheduler has offered under a transfer id."""

import asyncio

from aiohttp import web

from kvrelay.core.errors import NotFound
from kvrelay.core.handoff import Loan, LoanReply
from kvrelay.core.recent import Recent
from kvrelay.http.server import Server, json_response
from kvrelay.integrations.vllm.orders import Order, Quote
from kvrelay.transfer import Sender


class LoanDesk:
    def __init__(self, server: Server, sender: Sender, timeout: float) -> None:
        self._sender, self._timeout = sender, timeout
        self._tokens = Recent[str, int]()  # by transfer id
        self._quoted = asyncio.Event()
        server.route("GET", "/loans/{id}", self._get_loan)

    def obey(self, order: Order) -> None:
        if isinstance(order, Quote):
            self._tokens[order.transfer_id] = order.num_tokens
            self._quoted.set()
            self._quoted.clear()

    async def _get_loan(self, http: web.Request) -> web.Response:
        """It may come before the request that asks for the loan, and then waits for that."""
        transfer_id = http.match_info["id"]
        try:
            async with asyncio.timeout(self._timeout):
                while transfer_id not in self._tokens:
                    await self._quoted.wait()
        except TimeoutError:
            raise NotFound("no request has asked for a loan with this transfer id") from None
        num_tokens = self._tokens.pop(transfer_id)
        loan = Loan(self._sender.ticket_for(transfer_id), num_tokens) if num_tokens else None
        return json_response(LoanReply(loan))
