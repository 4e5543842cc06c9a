"""Which workers there are, which of them serve, and which can be paired."""

import asyncio
import logging
from dataclasses import dataclass, field

from kvrelay.api.etcd import Members, watch_members
from kvrelay.coordinator.index import Directory
from kvrelay.coordinator.members import Member
from kvrelay.coordinator.vllm import VllmMember
from kvrelay.core.config import ClusterConfig, Role

log = logging.getLogger(__name__)

ROLES: tuple[Role, Role] = ("ctx", "gen")


@dataclass
class Rotation:
    """The serving workers that have a partner, at one moment."""

    paired: dict[Role, list[Member]] = field(default_factory=lambda: {"ctx": [], "gen": []})
    partners: dict[Member, list[Member]] = field(default_factory=dict)
    unpaired: dict[Member, str] = field(default_factory=dict)  # and the field that differs
    problem: str | None = None  # why nothing can be served
    max_seq_len: int = 0

    @classmethod
    def of(cls, members: list[Member]) -> "Rotation":
        serving = [member for member in members if member.state == "serving"]
        kinds: dict[Member, dict[Role, list[Member]]] = {}  # by the first of each kind
        for member in serving:
            first = next((other for other in kinds if not member.mismatch(other)), member)
            kinds.setdefault(first, {"ctx": [], "gen": []})[member.role].append(member)

        rotation = cls(max_seq_len=max((m.status.max_seq_len for m in serving), default=0))
        for kind in kinds.values():
            for member in kind["ctx"] + kind["gen"]:
                if partners := kind["gen" if member.role == "ctx" else "ctx"]:
                    rotation.paired[member.role].append(member)
                    rotation.partners[member] = partners
                elif other := next((m for m in serving if m.role != member.role), None):
                    rotation.unpaired[member] = (
                        f"{member.client.name} cannot pair with {other.client.name}: "
                        f"{member.mismatch(other)}"
                    )
        if not rotation.partners:
            missing = [role for role in ROLES if all(m.role != role for m in serving)]
            mismatch = next(iter(rotation.unpaired.values()), None)
            rotation.problem = mismatch or f"no live {' or '.join(missing)} worker"
        return rotation


class Fleet:
    def __init__(self, config: ClusterConfig) -> None:
        self.members: dict[tuple[Role, str], Member] = {}
        self.etcd_reachable: bool | None = False if config.disagg_cluster else None
        self._config = config
        self._timeout = config.worker_timeout_ms / 1000
        self._directory = Directory()
        self._listed: Members = set()
        self._followers: dict[Member, asyncio.Task[None]] = {}
        self._rotation = Rotation.of([])
        self._stale = False

    @property
    def rotation(self) -> Rotation:
        self._refresh()
        return self._rotation

    def gens_for(self, ctx: Member) -> list[Member]:
        """Also for a ctx that has left the rotation, as one that drains honours its leases."""
        if partners := self.rotation.partners.get(ctx):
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
                member = self.members[role, url] = self._meet(role, url)
                self._followers[member] = self._tasks.create_task(member.follow())

    def _meet(self, role: Role, url: str) -> Member:
        section, shared = self._config.section(role), (self._directory, self._timeout, self._expire)
        if section.engine == "kvrelay":
            return Member(url, role, *shared)
        admin_url = section.admin_urls[section.urls.index(url)] if section.admin_urls else None
        return VllmMember(url, admin_url, role, *shared)

    def _expire(self) -> None:
        self._stale = True

    def _refresh(self) -> None:
        """Not at each change, since hundreds of workers may change at once."""
        if self._stale:
            before, self._stale = self._rotation, False
            self._rotation = Rotation.of(list(self.members.values()))
            for member in self._rotation.unpaired.keys() - before.unpaired.keys():
                log.warning("%s", self._rotation.unpaired[member])

    def sweep(self, elapsed: float) -> None:
        """Expire deadlines, and forget the workers that have left."""
        self._refresh()
        for key, member in list(self.members.items()):
            member.sweep(elapsed)
            # A worker that etcd has lost stays while it answers: etcd may be what is broken.
            if key not in self._listed and member.state == "down" and not member.requests:
                log.info("%s has left", member.client.name)
                self._followers.pop(member).cancel()
                member.abort(f"{member.client.name} has left")
                del self.members[key]
