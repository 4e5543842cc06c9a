"""OpenAI's routes, with each choice parsed here and relayed as a job."""

from collections.abc import Callable

from kvrelay.api import Completions, Emit, Job, Server, Tokenizer
from kvrelay.api.requests import Request
from kvrelay.coordinator.engines.builtin.legs import BuiltinLegs
from kvrelay.coordinator.engines.builtin.member import BuiltinMember
from kvrelay.coordinator.engines.interface import Engine, RequestCounts
from kvrelay.coordinator.index import Directory
from kvrelay.coordinator.members import Member
from kvrelay.coordinator.relay import Relay
from kvrelay.core.config import ClusterConfig, Role
from kvrelay.core.errors import BadRequest


class BuiltinEngine(Engine):
    def __init__(self, config: ClusterConfig, tokenizer: Tokenizer | None) -> None:
        """Without a tokenizer, text is left for ctx to tokenize."""
        self._config = config
        self._tokenizer = tokenizer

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
        pairing = self._relay.fleet.pairing()
        if not self._tokenizer or pairing.problem:  # left to ctx, or to fail for want of one
            return []
        return await self._tokenizer.encode(request, pairing.max_seq_len)
