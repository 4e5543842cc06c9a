"""Which workers a request's `model` leads to."""

import asyncio
import time
from contextlib import suppress

from msgspec.structs import replace

from kvrelay.coordinator.fleet.fleet import Fleet
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.proxy.dialect import Dialect
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.core.errors import KVRelayError


class Models:
    def __init__(self, dialect: Dialect, fleet: Fleet) -> None:
        self._fleet = fleet
        self._are_named = dialect.names_models
        self._configured = name = dialect.config.served_model_name or dialect.config.model
        self._card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "kvrelay",
        }

    async def resolve(self, request: ClientRequest) -> ClientRequest:
        """Its `model` becomes a name that the workers have given. Its fields never change."""
        if not self._are_named:
            return request
        fleet, workers, known = self._fleet, self._fleet.members.values(), self._fleet.models()
        if not (asked := request.get("model", str)):
            return replace(request, model=self._default())
        if asked in known and (not known[asked] or fleet.pairing(asked).partners):
            return replace(request, model=asked)
        # It may be an adapter that is being loaded just now.
        await _read_again([worker for worker in workers if worker.status.takes_adapters])
        having = [worker for worker in workers if asked in worker.models]
        base = having[0].base_model if having else self._default()
        if any("gen" in w.roles and w not in fleet.pairing(base).misfits for w in having):
            return replace(request, model=asked)
        # For a gen to load on demand, or to refuse.
        return replace(request, model=base, hands_off=False)

    async def cards(self) -> dict[str, object]:
        """Of all that a live gen has, by name."""
        if not self._are_named:
            return {self._configured: self._card}
        self._fleet.pairing().live_gens()  # an empty list would pass for an answer
        gens = [worker for worker in self._fleet.members.values() if "gen" in worker.roles]
        await _read_again(gens)
        return {name: card for g in gens if g.state != "down" for name, card in g.cards.items()}

    def _default(self) -> str | None:
        known = self._fleet.models()
        return self._configured if self._configured in known else next(iter(known), None)


async def _read_again(workers: list[Member]) -> None:
    async def read(worker: Member, since: float) -> None:
        with suppress(KVRelayError):  # its polls will tell what is wrong
            await worker.read_models(since)
            await worker.refresh()  # for the versions of its adapters

    await asyncio.gather(*(read(w, time.monotonic()) for w in workers if w.state != "down"))
