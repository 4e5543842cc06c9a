"""OpenAI's routes in front of vLLM servers."""

from collections.abc import Callable

from kvrelay.api import Completions, Emit, Job, Server, Tokenizer
from kvrelay.api.requests import Request
from kvrelay.coordinator.engines.interface import Engine, RequestCounts
from kvrelay.coordinator.engines.vllm.legs import VllmLegs
from kvrelay.coordinator.engines.vllm.member import VllmMember
from kvrelay.coordinator.index import Directory
from kvrelay.coordinator.members import Member
from kvrelay.coordinator.relay import Relay
from kvrelay.core.config import ClusterConfig, Role


class VllmEngine(Engine):
    def __init__(self, config: ClusterConfig, tokenizer: Tokenizer | None = None) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._timeout = config.worker_timeout_ms / 1000

    def member(
        self, url: str, role: Role, directory: Directory, changed: Callable[[], None]
    ) -> Member:
        section = self._config.section(role)
        admin_url = section.admin_urls[section.urls.index(url)] if section.admin_urls else None
        return VllmMember(url, admin_url, role, directory, self._timeout, changed)

    def add_routes(self, server: Server, relay: Relay) -> RequestCounts:
        self._relay, most = relay, self._config.max_concurrent_requests
        return Completions(server, self._generate, self._tokenize, accept_legs=False, max_open=most)

    async def _generate(self, job: Job, emit: Emit) -> None:
        # vLLM gives no sign of progress from its queue. A dead server shows in its health instead.
        patience = self._relay.patience + self._relay.queue_timeout
        await self._relay.run(legs := VllmLegs(job, emit, patience, self._timeout))
        legs.last.timings = legs.timeline.timings
        await emit(legs.last)

    async def _tokenize(self, request: Request) -> list[int]:
        if not self._tokenizer or (pairing := self._relay.fleet.pairing()).problem:
            return []
        return await self._tokenizer.encode(request, pairing.max_seq_len)
