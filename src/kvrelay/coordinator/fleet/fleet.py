"""Which workers there are, which of them serve, and which can be paired."""

import asyncio
import logging
from collections import defaultdict
from itertools import chain
from time import monotonic

from kvrelay.coordinator.fleet.demand import Demand
from kvrelay.coordinator.fleet.discovery import Discovery
from kvrelay.coordinator.fleet.follow import follow
from kvrelay.coordinator.fleet.members import Member, workers_at
from kvrelay.coordinator.fleet.pairing import Pairing
from kvrelay.coordinator.fleet.queues import RequestQueue
from kvrelay.coordinator.routing.index.directory import Directory
from kvrelay.coordinator.routing.links import PullCosts
from kvrelay.core.config import ClusterConfig, Role
from kvrelay.discovery.etcd import Listing

log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, config: ClusterConfig, pull_delay: float) -> None:
        """`pull_delay` is the engine's usual one."""
        self._pull_delay = pull_delay
        self.members: dict[tuple[Role, str], Member] = {}
        self.discovery = Discovery(config, self._list)
        self.demand = Demand(config)
        self._linger = config.worker_timeout_ms / 1000
        self._config, self._is_flexible = config, config.roles == "flexible"
        # The models of workers that have left, without their adapters.
        self._former_models: dict[str, None] = {}
        self._models: dict[str, str | None] = {}
        self._directory = Directory()
        self._listed: Listing = {}
        self._following: dict[Member, asyncio.Task[None]] = {}
        self._pairings: dict[str | None, Pairing] = {None: Pairing.of([])}  # by model
        # By base model.
        self.queues = defaultdict[str, RequestQueue](lambda: RequestQueue(config.num_workers))
        self._stale = False
        self._changed = asyncio.Event()

    def pairing(self, model: str | None = None) -> Pairing:
        """Of the workers that have `model`, which must be a name that some worker has given."""
        self._refresh()
        if model not in self._pairings:
            self._pairings[model] = self._pair(model)
        return self._pairings[model]

    def models(self) -> dict[str, str | None]:
        """As `Member.models`. A name outlasts its worker, so that it never passes to another."""
        self._refresh()
        return self._models

    def gens_for(self, ctx: Member, model: str | None) -> list[Member]:
        """Also for a ctx that has left the rotation, as one that drains honours its leases."""
        pairing = self.pairing(model)
        return pairing.partners.get(ctx) or [g for g in pairing.gens if not g.mismatch(ctx, model)]

    def queue_for(self, model: str | None) -> RequestQueue:
        pairing = self.pairing(model)
        workers = pairing.gens
        if not workers and pairing.expects_worker:
            workers = [m for m in self.members.values() if model is None or model in m.models]
        return self.queues[workers[0].base_model] if workers else RequestQueue()

    async def next_change(self) -> None:
        """Return once the workers may have to be paired anew."""
        await self._changed.wait()

    async def run(self) -> None:
        """Follow the workers until cancelled."""
        async with asyncio.TaskGroup() as self._tasks:
            try:
                await self.discovery.run()
            finally:
                for member in self.members.values():
                    member.abort("the coordinator is stopping")

    def _list(self, listed: Listing, dismissed: set[tuple[Role, str]]) -> None:
        self._listed = listed = self._workers_of(listed)
        for key in self._workers_of(dict.fromkeys(dismissed)).keys() & self.members.keys():
            self.members[key].dismiss()
        for (role, url), admin_url in listed.items():
            known = self.members.get((role, url))
            if known and admin_url not in (None, known.admin_url):
                self._forget(known)  # it has restarted, with another side port
            elif known:
                known.dismissed_at = None
                continue
            member = self._new_member(role, url, admin_url)
            self.members[role, url] = member
            self._following[member] = self._tasks.create_task(follow(member))
            self._expire()

    def _new_member(self, role: Role, url: str, admin_url: str | None) -> Member:
        section, timeout = self._config.section(role), self._config.worker_timeout_ms / 1000
        node = url if section.is_builtin else admin_url
        member = Member(
            url,
            node,
            role,
            self._directory,
            timeout,
            self._expire,
            section.max_queue_size,
            self._is_flexible,
            self._config.tls,
        )
        member.pull_costs = PullCosts(self._pull_delay, are_ignored=self._config.always_pulls)
        return member

    def _workers_of(self, servers: Listing) -> Listing:
        workers: Listing = {}
        for (role, url), admin_url in servers.items():
            ranks = workers_at(url, admin_url, self._config.section(role).data_parallel_size)
            workers |= {(role, name): side_port for name, side_port in ranks.items()}
        return workers

    def _forget(self, member: Member) -> None:
        log.info("%s has left", member.client.name)
        self._following.pop(member).cancel()
        member.has_left = True
        member.abort(f"{member.client.name} has left")
        del self.members[member.role, member.url]
        self._former_models |= {name: path for name, path in member.models.items() if path is None}
        self._expire()

    def _expire(self) -> None:
        self._stale = True
        self._changed.set()
        self._changed.clear()

    def _refresh(self) -> None:
        """Not at each change, since hundreds of workers may change at once."""
        if self._stale:
            before, self._stale = self._pairings[None], False
            self._pairings = {None: (after := self._pair(None))}
            known = (member.models.items() for member in self.members.values())
            self._models = dict(chain(*known)) | self._former_models
            for member in after.unpaired.keys() - before.unpaired.keys():
                log.warning("%s", after.unpaired[member])
            self._fit_queues()

    def _pair(self, model: str | None) -> Pairing:
        """Having an adapter that the others lack makes no misfit fit to answer."""
        members = list(self.members.values())
        bases = {member.base_model for member in members if member.models.get(model or "")}
        misfits = [m for b in bases for m in Pairing.of(members, b, self._is_flexible).misfits]
        return Pairing.of([m for m in members if m not in misfits], model, self._is_flexible)

    def _fit_queues(self) -> None:
        serving: dict[str, list[Member]] = {model: [] for model in self.queues}
        for member in self.members.values():
            if member.state == "serving":
                serving.setdefault(member.base_model, []).append(member)
        for model, workers in serving.items():
            # While a gen is on its way, the queue keeps its requests and its limits.
            if any("gen" in w.roles for w in workers) or not self._pairings[None].expects_worker:
                self.queues[model].fit(workers)

    def sweep(self, elapsed: float) -> None:
        """Expire deadlines, and forget the workers that have left."""
        self._refresh()
        self._fit_queues()
        self.demand.sample(self.members.values(), elapsed)
        for key, member in list(self.members.items()):
            member.sweep(elapsed)
            if key not in self._listed and self._is_done(member):
                self._forget(member)

    def _is_done(self, unlisted: Member) -> bool:
        """One that was not dismissed stays while it answers: etcd or DNS may be what is broken."""
        since = unlisted.dismissed_at
        # A ctx's leases outlast its legs, and may yet have to be released.
        has_lingered = since is not None and monotonic() > since + self._linger
        is_idle = not unlisted.requests and not unlisted.releases
        return is_idle and (unlisted.state == "down" or has_lingered)
