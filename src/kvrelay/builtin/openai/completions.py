"""OpenAI's routes on a worker, which turn a request into jobs and their deltas into a reply."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from kvrelay.builtin.openai.jobs import Job, Tokenize, make_jobs
from kvrelay.builtin.openai.replies import Delta
from kvrelay.builtin.openai.requests import PATHS, Request, parse_request
from kvrelay.builtin.openai.writer import ReplyWriter
from kvrelay.core.errors import NotFound
from kvrelay.core.tasks import together
from kvrelay.http.admission import Admission
from kvrelay.http.logs import current_request_id
from kvrelay.http.server import HttpServer, client_has_left, json_response, read_body

Emit = Callable[[Delta], Awaitable[None]]
Generate = Callable[[Job, Emit], Awaitable[None]]

_PARSE_ON_THREAD_BYTES = 32 << 10


class Completions:
    """Calls `generate(job, emit)` for each choice, all at once.

    It must emit a last delta, with a finish reason and usage, or raise. It is cancelled when the
    client leaves or another choice fails. `emit` waits while the client is not reading.
    A choice whose request failed before its turn came goes to `on_skipped`.
    """

    def __init__(
        self,
        server: HttpServer,
        generate: Generate,
        tokenize: Tokenize,
        *,
        max_open: int,
        limit_name: str = "max_concurrent_requests",
        on_skipped: Callable[[Job], None] = lambda job: None,
    ) -> None:
        self._config = server.config
        self._model = server.config.served_model_name or server.config.model
        self._generate = generate
        self._tokenize = tokenize
        self._admission = Admission(max_open, limit_name, server.config.max_body_bytes)
        self._on_skipped = on_skipped
        self._parsing = asyncio.Lock()
        self._card = {
            "id": self._model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "kvrelay",
        }
        for shape, path in PATHS.items():
            server.route("POST", path, partial(self._complete, shape))
        server.route("GET", "/v1/models", self._list_models)
        server.route("GET", "/v1/models/{id:.+}", self._get_model)

    @property
    def open(self) -> int:
        """Choices admitted and not yet answered."""
        return self._admission.open

    async def _list_models(self, http: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._card]})

    async def _get_model(self, http: web.Request) -> web.Response:
        if http.match_info["id"] != self._model:
            raise NotFound(f"no such model: this server has {self._model}")
        return json_response(self._card)

    async def _complete(self, shape: type[Request], http: web.Request) -> web.StreamResponse:
        with self._admission.admit() as admitted:
            body = await read_body(http, self._config.max_body_bytes, admitted.add)
            request = await self._parse(body, shape)
            del body
            jobs = await make_jobs(request, current_request_id.get(), self._tokenize)
            if request.tokenize_only:
                return json_response({"prompt_token_ids": jobs[0].tokens})
            admitted.add(0, len(jobs) - 1)
            return await self._answer(http, request, jobs)

    async def _parse(self, body: bytes, shape: type[Request]) -> Request:
        if len(body) < _PARSE_ON_THREAD_BYTES:
            return parse_request(body, shape)
        # A thread with a queue of bodies would take the GIL at each of the loop's system calls.
        async with self._parsing:
            return await asyncio.to_thread(parse_request, body, shape)

    async def _answer(
        self, http: web.Request, request: Request, jobs: list[Job]
    ) -> web.StreamResponse:
        writer = ReplyWriter(http, request, jobs, self._model, self._config.skip_tokenizer_init)
        heartbeat = _Heartbeat(writer, jobs, request.heartbeat_ms) if request.heartbeat_ms else None
        try:
            await self._generate_all(jobs, writer)
        except Exception as error:
            if client_has_left(http):
                raise
            return await writer.fail(error)
        finally:
            if heartbeat:
                heartbeat.timer.cancel()
        return await writer.finish()

    async def _generate_all(self, jobs: list[Job], writer: ReplyWriter) -> None:
        started = 0

        async def generate(job: Job) -> None:
            nonlocal started
            started += 1
            await self._generate(job, partial(writer.emit, job))

        try:
            if len(jobs) == 1:
                return await generate(jobs[0])
            await together(map(generate, jobs))
        except BaseException:
            for job in jobs[:started]:
                job.on_abandon()
            for job in jobs[started:]:
                self._on_skipped(job)
            raise


class _Heartbeat:
    def __init__(self, writer: ReplyWriter, jobs: list[Job], interval_ms: int) -> None:
        loop = asyncio.get_running_loop()

        def beat() -> None:
            if any(job.is_progressing() for job in jobs):
                writer.show_progress()
            self.timer = loop.call_later(interval_ms / 1000, beat)

        self.timer = loop.call_later(interval_ms / 1000, beat)
