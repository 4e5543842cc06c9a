"""The routes of vLLM that clients may use. No other route of a server can be reached through us."""

import asyncio
import contextlib
import re
from functools import partial

from aiohttp import web

from kvrelay.coordinator.engines.interface import Engine, RequestCounts
from kvrelay.coordinator.engines.vllm.legs import VllmLegs
from kvrelay.coordinator.engines.vllm.models import Models
from kvrelay.coordinator.engines.vllm.reply import Reply, error_of
from kvrelay.coordinator.engines.vllm.request import ENDPOINTS, RESPONSES, ClientRequest, Endpoint
from kvrelay.coordinator.engines.vllm.stream import named_error_event
from kvrelay.coordinator.engines.vllm.tokens import RoutingTokens
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.relay.relay import Relay
from kvrelay.core.config import ClusterConfig
from kvrelay.core.errors import KVRelayError, TransferError, Unavailable
from kvrelay.http import sse
from kvrelay.http.admission import Admission, Admitted
from kvrelay.http.client import Response
from kvrelay.http.server import Server, client_has_left, json_response, read_body, reportable
from kvrelay.http.sockets import max_open_requests
from kvrelay.http.streams import EventStream

_RESPONSE_ID = "[A-Za-z0-9_-]{1,256}"  # nothing that could lead to another route
_RESPONSE = f"/v1/responses/{{id:{_RESPONSE_ID}}}"
# These generate nothing, and any gen of the model can answer them.
_QUERIES = (
    ("POST", "/tokenize"),
    ("POST", "/detokenize"),
    ("POST", "/v1/messages/count_tokens"),
    ("GET", "/version"),
    ("GET", _RESPONSE),
    ("POST", f"{_RESPONSE}/cancel"),
)
_QUERIES_AT_ONCE = 64
_READ_OFF_LOOP_BYTES = 256 << 10


class VllmEngine(Engine):
    def __init__(self, config: ClusterConfig) -> None:
        self._config = config
        self._timeout = config.worker_timeout_ms / 1000
        self._admission = Admission(*max_open_requests(config), config.max_body_bytes)
        self._query_turns = asyncio.Semaphore(_QUERIES_AT_ONCE)
        self._reading = asyncio.Lock()

    def add_routes(self, server: Server, relay: Relay) -> RequestCounts:
        self._relay = relay
        self._models = Models(relay.fleet, self._config.served_model_name or self._config.model)
        # vLLM gives no sign of progress from its queue. A dead server shows in its health instead.
        self._patience = relay.patience + relay.queue_timeout
        self._routing = RoutingTokens(relay.fleet, relay.patience)
        for endpoint in ENDPOINTS:
            server.route("POST", endpoint.path, partial(self._generate, endpoint), "client")
        for method, path in _QUERIES:
            server.route(method, path, self._query, "client")
        server.route("GET", "/v1/models", self._list_models, "client")
        return self._admission

    def routing_problem(self) -> str | None:
        return self._routing.problem

    async def _generate(self, endpoint: Endpoint, http: web.Request) -> web.StreamResponse:
        with self._admission.admit() as admitted:
            request = await self._read(http, admitted)
            style = self._config.schedule_style
            legs = VllmLegs(request, endpoint, self._routing, self._patience, style)
            legs.model, hands_off = await self._models.resolve(request)
            legs.hands_off = hands_off and request.gains_from_prefill(endpoint)
            if endpoint is RESPONSES and (previous := request.get("previous_response_id", str)):
                legs.only_gen = await self._holder_of(previous, legs.model)
            try:
                with contextlib.closing(legs):
                    await self._relay.run(legs)
            except Exception as error:
                if client_has_left(http):
                    raise
                return await legs.answer(reportable(error))
            return await legs.answer(None)

    async def _query(self, http: web.Request) -> web.StreamResponse:
        with self._admission.admit() as admitted:
            request = await self._read(http, admitted)
            if stored := http.match_info.get("id"):
                holder = await self._holder_of(stored, None)
                gens = [holder] if holder else self._gens(None)
            else:
                gens = self._gens((await self._models.resolve(request)).model)
            body = request.body() if request.fields else b""
            for gen in gens[:-1]:
                with contextlib.suppress(TransferError):
                    return await self._ask(gen, request, body)
            return await self._ask(gens[-1], request, body)

    async def _ask(self, gen: Member, request: ClientRequest, body: bytes) -> web.StreamResponse:
        async with self._query_turns:
            response = await request.send(gen.client, body, self._relay.patience)
        with response:
            reply = Reply.head_of(response)
            if reply.is_stream:  # a background response that is being followed
                return await _copy_stream(response, EventStream(request.http, reply.headers))
            reply.body = await response.read_all()
        if reply.status == 401:
            raise error_of(reply, gen.client.name)
        return reply.to_client()

    async def _list_models(self, http: web.Request) -> web.Response:
        self._gens(None)
        return json_response({"object": "list", "data": await self._models.cards()})

    async def _read(self, http: web.Request, admitted: Admitted) -> ClientRequest:
        body = await read_body(http, self._config.max_body_bytes, admitted.add)
        if len(body) < _READ_OFF_LOOP_BYTES:
            return ClientRequest(http, body)
        async with self._reading:  # more at once would only keep the GIL from the loop
            return await asyncio.to_thread(ClientRequest, http, body)

    def _gens(self, model: str | None) -> list[Member]:
        """The least busy first."""
        self._relay.refuse_if_stopping()
        pairing = self._relay.fleet.pairing(model)
        if not (pairing.gens or pairing.paused_gens):
            raise Unavailable(pairing.problem)
        return sorted(pairing.gens, key=lambda gen: gen.requests) + pairing.paused_gens

    async def _holder_of(self, response_id: str, model: str | None) -> Member | None:
        """The gen that has stored a response. They are asked, so any coordinator can find it."""

        async def holds(gen: Member) -> bool:
            with contextlib.suppress(KVRelayError):
                async with self._query_turns:
                    path = f"/v1/responses/{response_id}"
                    return (await gen.client.fetch("GET", path, self._timeout))[0] == 200
            return False

        gens = self._gens(model)
        if len(gens) == 1 or not re.fullmatch(_RESPONSE_ID, response_id):
            return None
        answers = await asyncio.gather(*map(holds, gens))
        return next((gen for gen, found in zip(gens, answers, strict=True) if found), None)


async def _copy_stream(response: Response, stream: EventStream) -> web.StreamResponse:
    try:
        async for events in sse.read_events(response):
            await stream.write(sse.END.join([*events, b""]))
    except TransferError as error:
        return await stream.end(named_error_event(error, 0))
    return await stream.end()
