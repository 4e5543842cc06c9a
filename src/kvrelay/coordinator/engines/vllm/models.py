"""Which servers a request's `model` leads to."""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from msgspec import Raw

from kvrelay.coordinator.engines.vllm.request import ClientRequest
from kvrelay.coordinator.fleet.fleet import Fleet
from kvrelay.coordinator.fleet.members import Member
from kvrelay.core.errors import KVRelayError


class Target(NamedTuple):
    model: str | None  # a name that the servers have given; None if none has been reached yet
    hands_off: bool = True


class Models:
    def __init__(self, fleet: Fleet, configured: str) -> None:
        self._fleet = fleet
        self._configured = configured

    async def resolve(self, request: ClientRequest) -> Target:
        fleet, servers = self._fleet, self._fleet.members.values()
        if not (asked := request.get("model", str)):
            return Target(self._default())
        if asked in fleet.models() and (not fleet.models()[asked] or fleet.pairing(asked).partners):
            return Target(asked)
        # It may be an adapter that is being loaded just now.
        await self.refresh([server for server in servers if server.status.takes_adapters])
        having = [server for server in servers if asked in server.models]
        base = having[0].base_model if having else self._default()
        if any(s.role == "gen" and s not in fleet.pairing(base).misfits for s in having):
            return Target(asked)
        return Target(base, hands_off=False)  # for a gen to load on demand, or to refuse

    async def cards(self) -> list[Raw]:
        """Of all that a live gen has."""
        gens = [server for server in self._fleet.members.values() if server.role == "gen"]
        await self.refresh(gens)
        cards = {name: card for g in gens if g.state != "down" for name, card in g.cards.items()}
        return list(cards.values())

    async def refresh(self, servers: list[Member]) -> None:
        async def read(server: Member, since: float) -> None:
            with suppress(KVRelayError):  # its polls will tell what is wrong
                await server.read_models(since)

        await asyncio.gather(*(read(s, monotonic()) for s in servers if s.state != "down"))

    def _default(self) -> str | None:
        known = self._fleet.models()
        return self._configured if self._configured in known else next(iter(known), None)
