"""Requests that generate nothing, and that a gen answers outside the queue."""

import asyncio
import re
from contextlib import suppress
from itertools import compress

from aiohttp import web
from msgspec.structs import replace

from kvrelay.coordinator.fleet.fleet import Fleet
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.proxy.dialect import Dialect
from kvrelay.coordinator.proxy.reply import WorkerReply
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.core.errors import KVRelayError, TransferError
from kvrelay.http import sse
from kvrelay.http.client import Response
from kvrelay.http.errors import named_error_event
from kvrelay.http.streams import EventStream

RESPONSE_ID = "[A-Za-z0-9_-]{1,256}"  # nothing that could lead to another route
_AT_ONCE = 64


class GenQueries:
    def __init__(self, dialect: Dialect, fleet: Fleet) -> None:
        self._dialect = dialect
        self._fleet = fleet
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def with_holder(self, request: ClientRequest, response_id: str) -> ClientRequest:
        """It must go to the gen that stored a response. Any coordinator can find that by asking."""

        async def holds(gen: Member) -> bool:
            path = f"/v1/responses/{response_id}"
            with suppress(KVRelayError):
                async with self._turns:
                    return (await gen.client.fetch("GET", path, gen.timeout))[0] == 200
            return False

        gens = self._fleet.pairing(request.model).live_gens()
        if len(gens) == 1 or not re.fullmatch(RESPONSE_ID, response_id):
            return request
        answers = await asyncio.gather(*map(holds, gens))
        return replace(request, only_gen=next(compress(gens, answers), None))

    async def answer(self, request: ClientRequest, http: web.Request) -> web.StreamResponse:
        *first, last = (
            [request.only_gen]
            if request.only_gen
            else self._fleet.pairing(request.model).live_gens()
        )
        for gen in first:
            with suppress(TransferError):
                return await self._ask(gen, request, http)
        return await self._ask(last, request, http)

    async def _ask(
        self, gen: Member, request: ClientRequest, http: web.Request
    ) -> web.StreamResponse:
        body = request.body() if request.fields else b""
        async with self._turns:
            response = await request.send(gen, body, self._dialect.query_patience)
        with response:
            reply = WorkerReply.head_of(response)
            if reply.is_stream:  # a background response that is being followed
                return await _copy_stream(response, EventStream(http, reply.headers))
            reply.body = await response.read_all()
        if reply.status == 401:
            raise self._dialect.error_of(reply, gen.client.name)
        return reply.to_client()


async def _copy_stream(response: Response, stream: EventStream) -> web.StreamResponse:
    try:
        async for events in sse.read_events(response):
            await stream.write(sse.joined(events))
    except TransferError as error:
        return await stream.end(named_error_event(error, 0))
    return await stream.end()
