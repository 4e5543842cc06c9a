"""A coordinator and scripted workers on one event loop, joined by real HTTP.

The workers have the real front and no model: each token is the one before it plus one.
"""

import asyncio
import json
from contextlib import AsyncExitStack
from dataclasses import dataclass

import aiohttp
import msgspec
from aiohttp import web

from kvrelay.builtin.openai.completions import Completions
from kvrelay.builtin.openai.replies import Delta
from kvrelay.coordinator.service import Coordinator
from kvrelay.core.config import load_config
from kvrelay.core.events import Snapshot, Update, WorkerStatus
from kvrelay.core.handoff import ContextLeg, Timings
from kvrelay.core.hashing import HASH_VERSION, block_keys
from kvrelay.core.layout import GroupLayout, KVLayout
from kvrelay.core.ticket import Ticket, new_id
from kvrelay.core.usage import Usage
from kvrelay.http.server import HttpServer, json_response
from kvrelay.http.sockets import listen
from tests.coordinator.counting_sglang import CountingSglang
from tests.coordinator.counting_vllm import CountingVllm, cut_off
from tests.coordinator.scripted_vllm import ScriptedVllm

LAYOUT = KVLayout("float32", 4, (GroupLayout(2, 2, 8),))


async def until(condition):
    async with asyncio.timeout(30):
        while not (await result if asyncio.iscoroutine(result := condition()) else result):
            await asyncio.sleep(0.005)


class ScriptedWorker:
    def __init__(self, role, cached=(), **status):
        status = {"protocol": 1, "model": "weights", "layout": LAYOUT, "max_seq_len": 99} | status
        self.status = WorkerStatus(role=role, **status)
        self.cached = block_keys(cached, None, LAYOUT.tokens_per_block)
        self.hash_version = HASH_VERSION
        self.jobs, self.released, self.cancelled = [], [], []
        self.script = {}  # by the number of tokens made: an error to raise, or a coroutine function
        self.tokenizer_errors = []
        self.padding = ""
        self.emitted = self.tokenized = self.releases_to_drop = 0
        self.may_tokenize = asyncio.Event()
        self.may_tokenize.set()
        self.silent = False
        self.port = 0

    async def start(self):
        config = load_config().section(self.status.role)
        self.server = HttpServer(config)
        Completions(self.server, self._generate, self._tokenize, max_open=9999)
        self.server.route("GET", "/events", self._events)
        self.server.route("DELETE", "/transfers/{id}", self._release)
        listener = listen(config, self.port)
        self.port = listener.getsockname()[1]
        self.url = f"127.0.0.1:{self.port}"
        await self.server.start(listener)

    async def die(self, *_):
        await cut_off(self.server)

    @property
    def transfers(self):
        """The transfer id of each leg, or None for a request that it served alone."""
        legs = (job.leg for job in self.jobs)
        return [leg and getattr(leg, "ticket", leg).transfer_id for leg in legs]

    @property
    def request_ids(self):
        return [job.request_id for job in self.jobs]

    def become(self, **status):
        self.status = msgspec.structs.replace(self.status, **status)

    async def _tokenize(self, request):
        if self.tokenizer_errors:
            raise self.tokenizer_errors.pop()
        self.tokenized += 1
        await self.may_tokenize.wait()
        text = request.messages[-1]["content"] if hasattr(request, "messages") else request.prompt
        return list(text.encode())

    async def _generate(self, job, emit):
        self.jobs.append(job)
        try:
            await self._answer(job, emit)
        except asyncio.CancelledError:
            self.cancelled.append(job)
            raise

    async def _answer(self, job, emit):
        wanted = job.sampling(1 << 30, 1 << 30).max_tokens
        for made in range(len(job.request.resume or ()), wanted):
            if isinstance(step := self.script.get(made), Exception):
                raise step
            if step:
                await step(job)
            token = job.tokens[-1] + made + 1
            delta = Delta(f"{token} {self.padding}", [token])
            if is_context := isinstance(job.leg, ContextLeg):
                delta.ticket = Ticket(job.leg.transfer_id, "epoch", "127.0.0.1", self.port, 1000)
            if is_context or made == wanted - 1:
                delta.finish_reason, delta.usage = "length", Usage.of(len(job.tokens), made + 1)
                delta.timings = Timings(prefill_ms=1) if is_context else Timings(transfer_ms=2)
                return await emit(delta)
            await emit(delta)
            self.emitted += 1
        return None

    async def _release(self, http):
        if self.releases_to_drop:
            self.releases_to_drop -= 1
            http.transport.abort()
        else:
            self.released.append(http.match_info["id"])
        return json_response({})

    async def _events(self, http):
        stream, epoch = web.StreamResponse(), new_id()
        await stream.prepare(http)
        message = Snapshot(
            epoch=epoch,
            next_id=0,
            hash_version=self.hash_version,
            tokens_per_block=LAYOUT.tokens_per_block,
            device=self.cached,
        )
        while True:
            if not self.silent:
                await stream.write(msgspec.msgpack.encode(message))
                message = Update(epoch=epoch, next_id=0, status=self.status)
            await asyncio.sleep(0.01)


COUNTING_WORKERS = {"kvrelay": ScriptedWorker, "vllm": CountingVllm, "sglang": CountingSglang}


@dataclass
class Answer:
    status: int
    headers: dict
    parts: list  # the body, or a stream's events
    text: str

    @property
    def tokens(self):
        return [t for part in self.parts for c in part.get("choices", ()) for t in c["token_ids"]]

    @property
    def error(self):
        return self.parts[-1].get("error")

    @property
    def attempts(self):
        return int(self.headers["X-Kvrelay-Attempts"])


class Stage(AsyncExitStack):
    engine = "kvrelay"

    async def start(self, ctx=({},), gen=({},), **settings):
        """With workers of `engine` that count."""
        kind = COUNTING_WORKERS[self.engine]
        self.ctx = [kind("ctx", **own) for own in ctx]
        self.gen = [kind("gen", **own) for own in gen]
        return await self._start_all(settings | {"engine": self.engine}, kind is not ScriptedWorker)

    async def start_vllm(self, ctx=({},), gen=({},), side_ports=True, **settings):
        self.ctx = [ScriptedVllm("ctx", **own) for own in ctx]
        self.gen = [ScriptedVllm("gen", **own) for own in gen]
        return await self._start_all(settings | {"engine": "vllm"}, side_ports)

    async def _start_all(self, settings, side_ports=False):
        for worker in self.ctx + self.gen:
            await worker.start()
            self.push_async_callback(lambda worker=worker: worker.server.stop())
        for name, workers in ("context_servers", self.ctx), ("generation_servers", self.gen):
            urls = [worker.url for worker in workers]
            sides = [worker.side_port for worker in workers] if side_ports else []
            settings[name] = {"urls": urls, "admin_urls": sides} | settings.get(name, {})
        defaults = {"enable_fault_injection": True, "drain_timeout_ms": 1}
        config = load_config(None, defaults | {"worker_timeout_ms": 30_000} | settings)
        listener, self.stop = listen(config, 0), asyncio.Event()
        self.port = listener.getsockname()[1]
        self.config, self.coordinator = config, Coordinator(config, [])
        self.running = asyncio.create_task(self.coordinator.run([listener], self.stop))
        self.push_async_callback(lambda: self.running)
        self.callback(self.stop.set)
        connector = aiohttp.TCPConnector(limit=0)
        session = aiohttp.ClientSession(f"http://127.0.0.1:{self.port}", connector=connector)
        self.session = await self.enter_async_context(session)
        for worker in self.ctx + self.gen:
            await self.sees(worker, "serving")
        return self

    def send(self, prompt=(10,), headers=None, **fields):
        body = {"prompt": prompt, "max_tokens": 4, "return_token_ids": True} | fields
        return self.session.post("/v1/completions", json=body, headers=headers)

    async def complete(self, *arguments, **fields):
        return await self.answer(self.send(*arguments, **fields))

    async def post(self, path, body, **options):
        return await self.answer(self.session.post(path, json=body, **options))

    async def answer(self, request):
        async with request as response:
            text = await response.text()
        events = [line[6:] for line in text.split("\n") if line.startswith("data: {")]
        return Answer(
            response.status, response.headers, list(map(json.loads, events or [text])), text
        )

    async def get(self, path):
        async with self.session.get(path) as response:
            return await (response.text() if path == "/metrics" else response.json())

    async def member(self, worker):
        workers = (await self.get("/cluster_info"))["workers"]
        return next(w for w in reversed(workers) if w["url"].partition("#")[0] == worker.url)

    async def sees(self, worker, state):
        async def agrees():
            return (await self.member(worker))["state"] == state

        await until(agrees)


async def hang(job):
    await asyncio.Event().wait()
