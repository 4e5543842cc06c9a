"""A server that speaks as vLLM and its side port do, and answers from a script."""

import asyncio
import itertools
import json
from dataclasses import dataclass

import msgspec
from aiohttp import web

from kvrelay.core.config import load_config
from kvrelay.core.events import Snapshot, Update, WorkerStatus
from kvrelay.http.server import HttpServer, json_response
from kvrelay.http.sockets import listen

WHOLE = {"choices": [{"index": 0, "text": "abcd", "finish_reason": "length"}]}
DONE = b"data: [DONE]\n\n"


@dataclass
class Received:
    target: str
    headers: dict
    body: bytes

    def __getitem__(self, name):
        return json.loads(self.body)[name]


class ScriptedVllm:
    """Each of `answers` is a response, a stream's events, or a coroutine function for either."""

    def __init__(self, role, models=("base",), adapters=(), renders=True, settings=(), **engine):
        self.settings, self.engine = dict(settings), engine
        self.role, self.renders, self.state = role, renders, "serving"
        self.cards = [{"id": name, "root": name} for name in models]
        for name in adapters:
            self.load_adapter(name)
        self.answers, self.received, self.released = [], [], []
        self.weights, self.pauses, self.takes_aborts = "v1", 0, False
        self.serials = itertools.count()
        self.offers = True  # a prefill's ticket can be had before its end
        self.outcome = {"timings": {"transfer_ms": 2}}  # of every load
        self.tokens = {"/tokenize": [1, 2], "prefill": [1, 2]}
        self.may_render = asyncio.Event()
        self.may_render.set()

    @property
    def legs(self):
        return [r for r in self.received if not r.target.endswith(("/render", "/tokenize"))]

    def pause(self):
        self.state, self.pauses = "paused", self.pauses + 1

    def resume(self, weights):
        self.state, self.weights = "serving", weights

    def load_adapter(self, name, path=None):
        self.cards.append({"id": name, "root": path or f"/{name}", "parent": self.cards[0]["id"]})

    async def start(self):
        self.server = server = HttpServer(load_config())
        for path, handler in {
            "GET /v1/models": lambda http: {"data": self.cards},
            "GET /status": self._status,
            "GET /is_paused": lambda http: {"is_paused": self.state == "paused"},
            "DELETE /transfers/{id}": lambda http: self.released.append(http.match_info["id"]),
        }.items():
            server.route(*path.split(), _as_json(handler), "open")
        server.route("GET", "/health", lambda http: self.health(http), "open")
        server.route("GET", "/events", self._events, "open")
        server.route("POST", "/outcomes", self._outcomes, "open")
        server.route("GET", "/tickets/{id}", self._ticket, "open")
        server.route("GET", "/abort_requests", self._probe_aborts, "open")
        server.route("*", "/{other:.+}", self._serve, "open")
        await server.start(*(listeners := [listen(server.config, 0) for _ in range(2)]))
        self.url, self.side_port = (f"127.0.0.1:{each.getsockname()[1]}" for each in listeners)

    async def health(self, http):
        return json_response({})

    def _status(self, http):
        identity = {"model": self.cards[0]["root"], "weights": self.weights}
        status = WorkerStatus(
            serial=next(self.serials),
            role=self.role,
            state=self.state,
            pauses=self.pauses,
            settings=self.settings,
            bounds_queue=False,
            takes_adapters=True,
            **identity | self.engine,
        )
        return Update(epoch="epoch", next_id=0, status=status)

    async def _events(self, http):
        await (stream := web.StreamResponse()).prepare(http)
        await stream.write(msgspec.msgpack.encode(Snapshot(epoch="epoch", tokens_per_block=16)))
        while True:
            await stream.write(msgspec.msgpack.encode(self._status(http)))
            await asyncio.sleep(0.05)

    async def _probe_aborts(self, http):
        return json_response({}, 405 if self.takes_aborts else 404)

    async def _ticket(self, http):
        while not (self.offers and self.legs):
            await asyncio.sleep(0.001)
        return json_response({"tickets": [http.match_info["id"]]})

    async def _outcomes(self, http):
        return json_response(dict.fromkeys(await http.json() if self.outcome else [], self.outcome))

    async def _serve(self, http):
        self.received.append(request := Received(http.raw_path, http.headers, await http.read()))
        if http.path.endswith("/render"):
            await self.may_render.wait()
            return json_response({"token_ids": [1, 2]}, 200 if self.renders else 403)
        if http.path == "/tokenize":
            return json_response({"tokens": self.tokens["/tokenize"]})
        answer = self.answers.pop(0) if self.answers else None
        if asyncio.iscoroutinefunction(answer):
            answer = await answer(request)
        if isinstance(answer, list):
            return await _stream(http, answer)
        if answer is not None:
            return answer
        if b"do_remote_decode" not in request.body:
            return json_response(WHOLE)
        ticket = request["kv_transfer_params"]["transfer_id"]
        params = {
            "tickets": [ticket],
            "digests": [f"of {ticket}"],
            "cached_tokens": [0],
            "theirs": 1,
        }
        prompt = {"prompt_token_ids": self.tokens["prefill"]}
        return json_response(WHOLE | prompt | {"kv_transfer_params": params})


def _as_json(function):
    async def handler(http):
        return json_response(function(http))

    return handler


async def _stream(http, events):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(http)
    for event in events:
        is_raw = isinstance(event, bytes)
        await response.write(event if is_raw else b"data: %b\n\n" % json.dumps(event).encode())
        await asyncio.sleep(0.001)  # so that it is likely to arrive by itself
    return response
