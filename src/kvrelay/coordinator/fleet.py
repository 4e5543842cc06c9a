"""Which workers there are, which of them serve, and which can be paired."""

import asyncio
import logging
from collections import defaultdict

from kvrelay.api.etcd import Members, watch_members
from kvrelay.coordinator.engines.interface import Engine
from kvrelay.coordinator.index import Directory
from kvrelay.coordinator.members import ROLES, Member
from kvrelay.coordinator.pairing import Pairing
from kvrelay.coordinator.queues import RequestQueue
from kvrelay.core.config import ClusterConfig, Role

log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, config: ClusterConfig, engine: Engine) -> None:
        self.members: dict[tuple[Role, str], Member] = {}
        self.etcd_reachable: bool | None = False if config.disagg_cluster else None
        self._config = config
        self._engine = engine
        self._directory = Directory()
        self._listed: Members = set()
        self._following: dict[Member, asyncio.Task[None]] = {}
        self._pairings: dict[str | None, Pairing] = {None: Pairing.of([])}  # by model
        self.queues: defaultdict[str, RequestQueue] = defaultdict(RequestQueue)  # by base model
        self._stale = False

    def pairing(self, model: str | None = None) -> Pairing:
        """Of the workers that have `model`, which must be a name that some worker has given."""
        self._refresh()
        if model not in self._pairings:
            self._pairings[model] = Pairing.of(list(self.members.values()), model)
        return self._pairings[model]

    def gens_for(self, ctx: Member, model: str | None) -> list[Member]:
        """Also for a ctx that has left the rotation, as one that drains honours its leases."""
        pairing = self.pairing(model)
        return pairing.partners.get(ctx) or [g for g in pairing.gens if not g.mismatch(ctx, model)]

    def queue_for(self, model: str | None) -> RequestQueue:
        gens = self.pairing(model).gens
        return self.queues[gens[0].base_model] if gens else RequestQueue()

    async def run(self) -> None:
        """Follow the workers until cancelled."""
        config = self._config
        async with asyncio.TaskGroup() as self._tasks:
            if config.disagg_cluster:
                self._tasks.create_task(watch_members(config.disagg_cluster, self._hear_from_etcd))
            else:
                self._list([(role, url) for role in ROLES for url in config.section(role).urls])
            try:
                await asyncio.Event().wait()
            finally:
                for member in self.members.values():
                    member.abort("the coordinator is stopping")

    def _hear_from_etcd(self, listed: Members | None) -> None:
        self.etcd_reachable = listed is not None
        if listed is not None:
            self._list(sorted(listed))

    def _list(self, listed: list[tuple[Role, str]]) -> None:
        self._listed = set(listed)
        for role, url in listed:
            if (role, url) not in self.members:
                member = self._engine.member(url, role, self._directory, self._expire)
                self.members[role, url] = member
                self._following[member] = self._tasks.create_task(member.follow())

    def _expire(self) -> None:
        self._stale = True

    def _refresh(self) -> None:
        """Not at each change, since hundreds of workers may change at once."""
        if self._stale:
            before, self._stale = self._pairings[None], False
            self._pairings = {None: (after := Pairing.of(list(self.members.values())))}
            for member in after.unpaired.keys() - before.unpaired.keys():
                log.warning("%s", after.unpaired[member])
            self._fit_queues()

    def _fit_queues(self) -> None:
        serving: dict[str, list[Member]] = {model: [] for model in self.queues}
        for member in self.members.values():
            if member.state == "serving":
                serving.setdefault(member.base_model, []).append(member)
        for model, workers in serving.items():
            self.queues[model].fit(workers)

    def sweep(self, elapsed: float) -> None:
        """Expire deadlines, and forget the workers that have left."""
        self._refresh()
        self._fit_queues()
        for key, member in list(self.members.items()):
            member.sweep(elapsed)
            # A worker that etcd has lost stays while it answers: etcd may be what is broken.
            if key not in self._listed and member.state == "down" and not member.requests:
                log.info("%s has left", member.client.name)
                self._following.pop(member).cancel()
                member.has_left = True
                member.abort(f"{member.client.name} has left")
                del self.members[key]
