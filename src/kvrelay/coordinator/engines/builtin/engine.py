"""OpenAI's routes, with each choice parsed here and relayed as a job."""

import asyncio
import logging
import random

from kvrelay.builtin.openai.completions import Completions, Emit
from kvrelay.builtin.openai.jobs import Job
from kvrelay.builtin.openai.requests import Request
from kvrelay.coordinator.engines.builtin.legs import BuiltinLegs, tokenize
from kvrelay.coordinator.engines.interface import Engine, RequestCounts
from kvrelay.coordinator.relay.relay import Relay
from kvrelay.core.config import ClusterConfig
from kvrelay.core.errors import BadRequest, KVRelayError
from kvrelay.http.server import Server
from kvrelay.http.sockets import max_open_requests

log = logging.getLogger(__name__)

_TOKENIZING_AT_ONCE = 64  # it comes before the queue, so the queue does not bound its connections


class BuiltinEngine(Engine):
    def __init__(self, config: ClusterConfig) -> None:
        self._config = config
        self._tokenizing = asyncio.Semaphore(_TOKENIZING_AT_ONCE)

    def add_routes(self, server: Server, relay: Relay) -> RequestCounts:
        self._relay = relay
        most, limit_name = max_open_requests(self._config)
        return Completions(
            server,
            self._generate,
            self._tokenize,
            accept_legs=False,
            max_open=most,
            limit_name=limit_name,
        )

    async def _generate(self, job: Job, emit: Emit) -> None:
        if 0 < (longest := self._relay.fleet.pairing().max_seq_len) < len(job.tokens):
            too_long = BadRequest(
                f"the prompt is too long: its {len(job.tokens)} tokens exceed "
                f"the maximum context length of {longest} tokens"
            )
            self._relay.note_turned_away(too_long)
            raise too_long
        legs = BuiltinLegs(job, emit, self._config.schedule_style, self._relay.patience)
        await self._relay.run(legs)
        legs.last.timings = legs.timeline.timings
        await emit(legs.last)

    async def _tokenize(self, request: Request) -> list[int]:
        """Only workers tokenize, so no routing policy can change a prompt.

        One is asked ahead if routing needs the tokens, or if several choices share them.
        Otherwise, or if none answers, it is left to the context leg.
        """
        relay = self._relay
        if not relay.cache_aware and (request.n or 1) == 1:
            return []
        async with self._tokenizing:
            relay.fleet.queue_for(None).refuse_if_full()
            return await self._ask_for_tokens(request)

    async def _ask_for_tokens(self, request: Request) -> list[int]:
        relay = self._relay
        workers = relay.fleet.pairing().paired["ctx"]
        for ctx in random.sample(workers, min(len(workers), relay.max_retries + 1)):
            try:
                return await tokenize(ctx, request, relay.patience)
            except BadRequest:
                raise
            except KVRelayError as error:
                log.warning("%s did not tokenize the prompt: %s", ctx.client.name, error)
        return []
