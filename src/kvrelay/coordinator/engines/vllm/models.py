"""Which servers a request's `model` leads to."""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from msgspec import Raw

from kvrelay.coordinator.engines.vllm.member import VllmMember
from kvrelay.coordinator.engines.vllm.request import ClientRequest
from kvrelay.coordinator.fleet.fleet import Fleet
from kvrelay.core.errors import KVRelayError


class Target(NamedTuple):
    model: str | None  # a name that the servers have given; None if none has been reached yet
    hands_off: bool = True


class Models:
    """Names outlast a server that is down or has left, so they never pass to another model."""

    def __init__(self, servers: list[VllmMember], configured: str) -> None:
        self._servers = servers
        self._configured = configured
        self._names: dict[str, str | None] | None = None
        self._former: dict[str, None] = {}  # the models of servers that have left, without adapters

    def forget(self, server: VllmMember) -> None:
        self._servers.remove(server)
        self._former |= {name: path for name, path in server.models.items() if path is None}
        self.expire()

    def expire(self) -> None:
        self._names = None

    async def resolve(self, request: ClientRequest, fleet: Fleet) -> Target:
        if not (asked := request.get("model", str)):
            return Target(self._default())
        if asked in self._known() and (not self._known()[asked] or fleet.pairing(asked).partners):
            return Target(asked)
        # It may be an adapter that is being loaded just now.
        await self.refresh([server for server in self._servers if server.takes_adapters])
        having = [server for server in self._servers if asked in server.models]
        base = having[0].base_model if having else self._default()
        if any(s.role == "gen" and s not in fleet.pairing(base).misfits for s in having):
            return Target(asked)
        return Target(base, hands_off=False)  # for a gen to load on demand, or to refuse

    async def cards(self) -> list[Raw]:
        """Of all that a live gen has."""
        gens = [server for server in self._servers if server.role == "gen"]
        await self.refresh(gens)
        cards = {name: card for g in gens if g.state != "down" for name, card in g.cards.items()}
        return list(cards.values())

    async def refresh(self, servers: list[VllmMember]) -> None:
        async def read(server: VllmMember, since: float) -> None:
            with suppress(KVRelayError):  # its polls will tell what is wrong
                await server.read_models(since)

        await asyncio.gather(*(read(s, monotonic()) for s in servers if s.state != "down"))

    def _known(self) -> dict[str, str | None]:
        if self._names is None:
            self._names = {name: path for s in self._servers for name, path in s.models.items()}
            self._names |= self._former
        return self._names

    def _default(self) -> str | None:
        known = self._known()
        return self._configured if self._configured in known else next(iter(known), None)
