"""Which workers there are, which of them serve, and which can be paired."""

import asyncio
import logging

from kvrelay.api.etcd import Members, watch_members
from kvrelay.coordinator.engines.interface import Engine
from kvrelay.coordinator.index import Directory
from kvrelay.coordinator.members import ROLES, Member
from kvrelay.coordinator.pairing import Pairing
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
        self._pairing = Pairing.of([])
        self._stale = False

    def pairing(self) -> Pairing:
        self._refresh()
        return self._pairing

    def gens_for(self, ctx: Member) -> list[Member]:
        """Also for a ctx that has left the rotation, as one that drains honours its leases."""
        if partners := self.pairing().partners.get(ctx):
            return partners
        serving = (m for m in self.members.values() if m.role == "gen" and m.state == "serving")
        return [gen for gen in serving if not gen.mismatch(ctx)]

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
            before, self._stale = self._pairing, False
            self._pairing = Pairing.of(list(self.members.values()))
            for member in self._pairing.unpaired.keys() - before.unpaired.keys():
                log.warning("%s", self._pairing.unpaired[member])

    def sweep(self, elapsed: float) -> None:
        """Expire deadlines, and forget the workers that have left."""
        self._refresh()
        for key, member in list(self.members.items()):
            member.sweep(elapsed)
            # A worker that etcd has lost stays while it answers: etcd may be what is broken.
            if key not in self._listed and member.state == "down" and not member.requests:
                log.info("%s has left", member.client.name)
                self._following.pop(member).cancel()
                member.abort(f"{member.client.name} has left")
                del self.members[key]
