"""OpenAI's routes, with each choice parsed here and relayed as a job."""

import logging
import random
from collections.abc import Callable

from kvrelay.api import Completions, Emit, Job, Server
from kvrelay.api.requests import Request
from kvrelay.coordinator.engines.builtin.legs import BuiltinLegs, tokenize
from kvrelay.coordinator.engines.builtin.member import BuiltinMember
from kvrelay.coordinator.engines.interface import Engine, RequestCounts
from kvrelay.coordinator.index import Directory
from kvrelay.coordinator.members import Member
from kvrelay.coordinator.relay import Relay
from kvrelay.core.config import ClusterConfig, Role
from kvrelay.core.errors import BadRequest, KVRelayError

log = logging.getLogger(__name__)


class BuiltinEngine(Engine):
    def __init__(self, config: ClusterConfig) -> None:
        self._config = config

    def member(
        self, url: str, role: Role, directory: Directory, changed: Callable[[], None]
    ) -> Member:
        return BuiltinMember(url, role, directory, self._config.worker_timeout_ms / 1000, changed)

    def add_routes(self, server: Server, relay: Relay) -> RequestCounts:
        self._relay = relay
        return Completions(
            server,
            self._generate,
            self._tokenize,
            accept_legs=False,
            max_open=self._config.max_concurrent_requests,
        )

    async def _generate(self, job: Job, emit: Emit) -> None:
        if 0 < (longest := self._relay.fleet.pairing().max_seq_len) < len(job.tokens):
            raise BadRequest(
                f"the prompt is too long: its {len(job.tokens)} tokens exceed "
                f"the maximum context length of {longest} tokens"
            )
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
        workers = relay.fleet.pairing().paired["ctx"]
        for ctx in random.sample(workers, min(len(workers), relay.max_retries + 1)):
            try:
                return await tokenize(ctx, request, relay.patience)
            except BadRequest:
                raise
            except KVRelayError as error:
                log.warning("%s did not tokenize the prompt: %s", ctx.client.name, error)
        return []
