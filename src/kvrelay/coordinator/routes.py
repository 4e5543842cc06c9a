"""The clients' routes. No other route of a worker can be reached through the coordinator."""

import asyncio

from aiohttp import web
from msgspec.structs import replace

from kvrelay.coordinator.observe.timelines import Timeline
from kvrelay.coordinator.proxy.dialect import Dialect
from kvrelay.coordinator.proxy.queries import GenQueries
from kvrelay.coordinator.proxy.reply import WorkerReply, response_for
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.coordinator.proxy.stream import Answer, ResumableStream
from kvrelay.coordinator.relay.relay import Relay
from kvrelay.core.errors import NotFound
from kvrelay.core.tasks import together
from kvrelay.core.usage import Usage
from kvrelay.http.admission import Admission, Admitted
from kvrelay.http.server import (
    HttpServer,
    client_has_left,
    json_response,
    read_body,
    reportable,
)

_READ_OFF_LOOP_BYTES = 256 << 10


class ClientRoutes:
    def __init__(
        self, server: HttpServer, dialect: Dialect, relay: Relay, admission: Admission
    ) -> None:
        self._dialect = dialect
        self._relay = relay
        self._admission = admission
        self._models = relay.models
        self._queries = GenQueries(dialect, relay.fleet)
        self._reading = asyncio.Lock()
        for path in dialect.paths:
            server.route("POST", path, self._generate, "client")
        for method, path in dialect.queries:
            server.route(method, path, self._query, "client")
        server.route("GET", "/v1/models", self._list_models, "client")
        server.route("GET", "/v1/models/{id:.+}", self._get_model, "client")

    async def _generate(self, http: web.Request) -> web.StreamResponse:
        """The request's one owner, which ends it with a reply, an error or the end of a stream."""
        with self._admission.admit() as admitted:
            request = await self._models.resolve(await self._read(http, admitted))
            if request.stored_id:
                request = await self._queries.with_holder(request, request.stored_id)
            choices, n = await self._split(request, admitted)
            timelines = [Timeline.begin(each.id, each.choice, each.arrived) for each in choices]
            answer = Answer(http, timelines)
            streams = [self._dialect.stream(each, answer) for each in choices]
            try:
                reply = await self._relay_all(choices, n, timelines, streams)
            except Exception as error:
                if client_has_left(http):
                    raise
                if answer.stream:
                    return await answer.stream.end(streams[0].ending_for(reportable(error)))
                response = response_for(error)
            else:
                if answer.stream:
                    return await answer.stream.end(reply.body)
                response = reply.to_client()
            response.headers.update(answer.headers())
            return response

    async def _relay_all(
        self,
        choices: list[ClientRequest],
        n: int,
        timelines: list[Timeline],
        streams: list[ResumableStream],
    ) -> WorkerReply:
        if len(choices) == 1:
            return await self._relay.run(choices[0], timelines[0], streams[0])
        replies = await together(map(self._relay.run, choices, timelines, streams))
        usage = Usage.total([timeline.usage for timeline in timelines if timeline.usage], n)
        return self._dialect.join(replies, usage)

    async def _read(self, http: web.Request, admitted: Admitted) -> ClientRequest:
        def parse() -> ClientRequest:
            return self._dialect.check(ClientRequest.read(http, body), http)

        body = await read_body(http, self._dialect.config.max_body_bytes, admitted.add)
        if len(body) < _READ_OFF_LOOP_BYTES:
            return parse()
        async with self._reading:  # more at once would only keep the GIL from the loop
            return await asyncio.to_thread(parse)

    async def _split(
        self, request: ClientRequest, admitted: Admitted
    ) -> tuple[list[ClientRequest], int]:
        """A request for each hand-off, in the order of the choices, and how many a prompt has."""
        prompts, n = self._dialect.split(request)
        if (count := n * len(prompts)) > 1:  # each one's legs have their own copy of the fields
            size = n * sum(len(field) for prompt in prompts for field in prompt.fields.values())
            admitted.add(max(0, size - admitted.size), count - 1)
        if self._relay.picker.cache_aware or n > 1:  # else it is left to the prefill leg
            prompts = [await self._relay.tokens.find(prompt) for prompt in prompts]
        if count == 1:
            return prompts, n
        return [replace(prompts[i // n], choice=i, choices=count) for i in range(count)], n

    async def _query(self, http: web.Request) -> web.StreamResponse:
        with self._admission.admit() as admitted:
            self._relay.refuse_if_stopping()
            request = await self._read(http, admitted)
            if stored_id := http.match_info.get("id"):
                request = await self._queries.with_holder(request, stored_id)
            else:
                request = await self._models.resolve(request)
            return await self._queries.answer(request, http)

    async def _list_models(self, http: web.Request) -> web.Response:
        cards = await self._models.cards()
        return json_response({"object": "list", "data": list(cards.values())})

    async def _get_model(self, http: web.Request) -> web.Response:
        cards = await self._models.cards()
        if http.match_info["id"] not in cards:
            raise NotFound(f"no such model: this server has {', '.join(cards)}")
        return json_response(cards[http.match_info["id"]])
