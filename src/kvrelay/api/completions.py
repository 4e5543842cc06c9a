"""OpenAI's routes, for any process that can turn a job into deltas."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from kvrelay.api.jobs import Job, Tokenize, make_jobs
from kvrelay.api.logs import current_request_id
from kvrelay.api.replies import Delta
from kvrelay.api.requests import PATHS, Request, parse_request
from kvrelay.api.server import Server, client_has_left, json_response, read_body
from kvrelay.api.writer import ReplyWriter
from kvrelay.core.errors import Overloaded

Emit = Callable[[Delta], Awaitable[None]]
Generate = Callable[[Job, Emit], Awaitable[None]]

MAX_OPEN_BYTES = 256 << 20  # the bodies of all open requests together


class Completions:
    """Calls `generate(job, emit)` for each choice, all at once.

    It must emit a last delta, with a finish reason and usage, or raise. It is cancelled when the
    client leaves or another choice fails. `emit` waits while the client is not reading.
    """

    def __init__(
        self,
        server: Server,
        generate: Generate,
        tokenize: Tokenize,
        *,
        accept_legs: bool,
        max_open: int,
        limit_name: str = "max_concurrent_requests",
    ) -> None:
        self._config = server.config
        self._model = server.config.served_model_name or server.config.model
        self._generate = generate
        self._tokenize = tokenize
        self._accept_legs = accept_legs
        self._max_open = max_open
        self._limit_name = limit_name
        self._open_bytes = 0
        self._started = int(time.time())
        self.open = 0  # choices admitted and not yet answered
        self.refused = 0
        for shape, path in PATHS.items():
            handler = partial(self._complete, shape)
            server.route("POST", path, handler, "cluster" if accept_legs else "client")
        server.route("GET", "/v1/models", self._models, "cluster" if accept_legs else "client")

    async def _models(self, http: web.Request) -> web.Response:
        card = {"id": self._model, "object": "model", "created": self._started}
        return json_response({"object": "list", "data": [card | {"owned_by": "kvrelay"}]})

    async def _complete(self, shape: type[Request], http: web.Request) -> web.StreamResponse:
        choices = size = 0

        def admit(more_bytes: int, more_choices: int = 0) -> None:
            nonlocal choices, size
            self._admit(more_choices, more_bytes)
            choices, size = choices + more_choices, size + more_bytes

        try:
            admit(0, 1)  # before the body is read, so that a flood costs no memory
            body = await read_body(http, self._config.max_body_bytes, admit)
            request = parse_request(body, shape, accept_legs=self._accept_legs)
            del body
            jobs = await make_jobs(request, current_request_id.get(), self._tokenize)
            admit(size * ((request.n or 1) - 1), len(jobs) - 1)  # each leg has its own copy
            return await self._answer(http, request, jobs)
        finally:
            self.open -= choices
            self._open_bytes -= size

    def _admit(self, choices: int, size: int) -> None:
        if self.open + choices > self._max_open:
            reason = f"at most {self._max_open} choices may be open ({self._limit_name})"
        elif self._open_bytes + size > (most := max(MAX_OPEN_BYTES, self._config.max_body_bytes)):
            reason = f"the bodies of open requests, each times its n, may add up to {most} bytes"
        else:
            self.open += choices
            self._open_bytes += size
            return
        self.refused += 1
        raise Overloaded(f"the server is full: {reason}")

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
        async def generate(job: Job) -> None:
            await self._generate(job, partial(writer.emit, job))

        try:
            if len(jobs) == 1:
                return await generate(jobs[0])
            async with asyncio.TaskGroup() as group:
                for job in jobs:
                    group.create_task(generate(job))
        except BaseException as error:
            for job in jobs:
                job.on_abandon()
            if isinstance(error, ExceptionGroup):
                raise error.exceptions[0] from None
            raise


class _Heartbeat:
    def __init__(self, writer: ReplyWriter, jobs: list[Job], interval_ms: int) -> None:
        loop = asyncio.get_running_loop()

        def beat() -> None:
            if any(job.is_progressing() for job in jobs):
                writer.show_progress()
            self.timer = loop.call_later(interval_ms / 1000, beat)

        self.timer = loop.call_later(interval_ms / 1000, beat)
