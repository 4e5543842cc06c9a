"""The clients' routes. No other route of a worker can be reached through the coordinator."""

import asyncio

from aiohttp import web
from msgspec.structs import replace

from kvrelay.coordinator.observe.timelines import Timeline
from kvrelay.coordinator.proxy.dialect import Dialect
from kvrelay.coordinator.proxy.metering import count_tokens
from kvrelay.coordinator.proxy.queries import GenQueries
from kvrelay.coordinator.proxy.reply import WorkerReply, response_for
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.coordinator.proxy.stream import Answer, ResumableStream
from kvrelay.coordinator.proxy.tenancy import for_tenant, with_priority
from kvrelay.coordinator.relay.relay import Relay
from kvrelay.coordinator.tenants.registry import Tenants
from kvrelay.core.errors import NotFound, Overloaded
from kvrelay.core.tasks import together
from kvrelay.core.usage import Usage
from kvrelay.http.admission import Admission, Admitted
from kvrelay.http.logs import current_tenant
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
        self,
        server: HttpServer,
        dialect: Dialect,
        relay: Relay,
        admission: Admission,
        tenants: Tenants,
    ) -> None:
        self._dialect = dialect
        self._relay = relay
        self._admission = admission
        self._tenants = tenants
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
            request = await self._read(http, admitted)
            if not (tenant := request.standing.tenant):
                return await self._answer(request, http, admitted)
            self._tenants.open.add(tenant.name, 1)
            try:
                is_over_limit = self._tenants.is_over_limit(tenant)
                if is_over_limit and not self._displace(request, only_own=True):
                    raise Overloaded(
                        f"the tenant {tenant.name} may have {tenant.max_concurrent_requests} "
                        "requests open (its max_concurrent_requests)"
                    )
                return await self._answer(request, http, admitted)
            finally:
                self._tenants.open.add(tenant.name, -1)

    async def _answer(
        self, request: ClientRequest, http: web.Request, admitted: Admitted
    ) -> web.StreamResponse:
        request = await self._models.resolve(request)
        if request.stored_id:
            request = await self._queries.with_holder(request, request.stored_id)
        choices, n = await self._split(request, admitted)
        priority = request.standing.priority
        timelines = [Timeline.begin(c.id, c.choice, c.arrived, priority) for c in choices]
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
        finally:
            if request.standing.tenant:
                count_tokens(choices, n, timelines, answer, self._relay.metrics.tenants)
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
            request = dialect.check(ClientRequest.read(http, body), http)
            if name := current_tenant.get():
                return for_tenant(request, http, dialect, self._tenants.by_name[name])
            if "priority" in request.fields or dialect.priority_header in http.headers:
                return with_priority(request, http, dialect)
            return request

        dialect = self._dialect
        body = await read_body(http, dialect.config.max_body_bytes, admitted.add)
        if len(body) < _READ_OFF_LOOP_BYTES:
            request = parse()
        else:
            async with self._reading:  # more at once would only keep the GIL from the loop
                request = await asyncio.to_thread(parse)
        if admitted.excess:
            self._make_room(request, admitted)
        return request

    def _make_room(self, request: ClientRequest, admitted: Admitted) -> None:
        """For one that was admitted past the process's limits, until its priority was known."""
        excess, admitted.excess = admitted.excess, None
        if excess and not self._displace(request):
            self._admission.refuse(excess)

    def _displace(self, request: ClientRequest, *, only_own: bool = False) -> bool:
        queues = self._relay.fleet.queues.values()
        return any(queue.displace(request.standing, only_own=only_own) for queue in queues)

    async def _split(
        self, request: ClientRequest, admitted: Admitted
    ) -> tuple[list[ClientRequest], int]:
        """A request for each hand-off, in the order of the choices, and how many a prompt has."""
        prompts, n = self._dialect.split(request)
        if (count := n * len(prompts)) > 1:  # each one's legs have their own copy of the fields
            size = n * sum(prompt.field_bytes for prompt in prompts)
            admitted.add(max(0, size - admitted.size), count - 1)
            self._make_room(request, admitted)
        if self._relay.picker.cache_aware or n > 1:  # else it is left to the prefill leg
            prompts = [await self._relay.tokens.find(prompt) for prompt in prompts]
        if count == 1:
            return prompts, n
        return [replace(prompts[i // n], choice=i, choices=count) for i in range(count)], n

    async def _query(self, http: web.Request) -> web.StreamResponse:
        with self._admission.admit() as admitted:
            self._relay.refuse_if_stopping()
            request = await self._read(http, admitted)
            if stored_id := request.stored_id or http.match_info.get("id"):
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
