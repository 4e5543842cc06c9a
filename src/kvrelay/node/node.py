"""Rank 0 of a worker: its transfers, its state, and what it reports of both."""

import logging
from itertools import count
from time import monotonic

from msgspec import to_builtins

from kvrelay.core.config import ROLES
from kvrelay.core.errors import Unavailable
from kvrelay.core.events import WorkerState, WorkerStatus
from kvrelay.core.faults import Faults
from kvrelay.core.stats import WorkerStats
from kvrelay.core.ticket import PROTOCOL_VERSION
from kvrelay.node.engine import Abilities, Activity, Identity, NodeEngine
from kvrelay.node.events import EventOutlet
from kvrelay.node.handoff import Inbound, Outbound
from kvrelay.node.ranks import RankSockets
from kvrelay.node.steps import StepTimes
from kvrelay.node.transceivers import Transceivers
from kvrelay.transfer import Pool

log = logging.getLogger(__name__)


class Node:
    """Use it on the event loop that started it."""

    outbound: Outbound | None = None
    inbound: Inbound | None = None
    events: EventOutlet

    def __init__(
        self, abilities: Abilities, identity: Identity, pool: Pool, engine: NodeEngine
    ) -> None:
        self.abilities, self.identity, self.pool = abilities, identity, pool
        self.transceivers = Transceivers()
        self.steps = StepTimes()
        self.is_draining = False
        self.pauses = 0  # of the engine, so far
        self._engine = engine
        self._is_retiring = False
        self._serials = count(1)

    async def start(self, ranks: RankSockets, faults: Faults) -> None:
        """Call `shutdown` even if this raises."""
        sides = self.transceivers
        await sides.start(self.abilities, self.pool, self.identity.model, ranks, faults)
        self.outbound = Outbound(sides.sender) if sides.sender else None
        self.inbound = Inbound(sides.receiver) if sides.receiver else None
        self.events = EventOutlet(sides.epoch, self._engine.cached, self.status, faults)

    async def shutdown(self) -> None:
        """Fail the transfers that are left, and hand their blocks back. Repeatable."""
        await self.transceivers.shutdown()

    def release(self, transfer_id: str) -> None:
        for side in self.outbound, self.inbound:
            if side:
                side.release(transfer_id)

    def set_draining(self, draining: bool) -> None:
        if self._is_retiring and not draining:
            raise Unavailable("the worker is shutting down")
        if draining != self.is_draining:
            log.info("draining" if draining else "back in rotation")
        self.is_draining = draining
        self.events.publish()

    def retire(self) -> None:
        """Drain for good."""
        self._is_retiring = True
        self.set_draining(True)

    def work_left(self) -> dict[str, int]:
        """What a drain waits for."""
        requests = self._engine.activity().open_requests
        return {"requests": requests, "transfers": self.transceivers.stats.in_flight}

    def ailment(self) -> str | None:
        """Why the worker is unhealthy."""
        return self._ailment(self._engine.activity())

    def status(self) -> WorkerStatus:
        """What a coordinator pairs and routes by."""
        can, activity, weights = self.abilities, self._engine.activity(), self.identity.weights
        batch = min(can.max_batch_size, can.max_legs)
        return WorkerStatus(
            serial=next(self._serials),
            role=can.roles[0],
            has_both_roles=len(can.roles) > 1,
            state=self._state(activity),
            pauses=self.pauses,
            load=activity.load,
            work=self.steps.report(monotonic()),
            waiting=activity.waiting,
            pool_tokens=activity.pool_tokens,
            free_tokens=activity.free_tokens,
            max_seq_len=can.max_seq_len,
            max_num_tokens=can.max_num_tokens,
            max_batch_size=batch,
            max_queue_size=can.max_legs - batch,
            bounds_queue=can.bounds_queue,
            lends_prefixes=can.lends,
            borrows_prefixes=can.borrows,
            takes_adapters=can.takes_adapters,
            protocol=PROTOCOL_VERSION,
            model=self.identity.model,
            layout=self.pool.layout,
            token_bytes=self.pool.token_bytes,
            settings=self.identity.settings,
            weights=weights.version if weights else "",
            adapters=weights.adapters if weights else {},
        )

    def stats(self) -> WorkerStats:
        """What an operator is shown."""
        roles, counts, sides = self.abilities.roles, self._engine.counts(), self.transceivers
        return WorkerStats(
            role="+".join(roles),
            epoch=sides.epoch,
            state=self.state,
            blocks=counts.blocks,
            stuck_blocks=sides.stuck,
            transfers=to_builtins(sides.stats),
            failed_transfers=sides.failures(),
            links=[link for side in roles for link in sides.links(side)],
            loan_links=[link for side in ROLES if side not in roles for link in sides.links(side)],
            tokens=counts.tokens,
            sequences=counts.sequences,
            preemptions=counts.preemptions,
        )

    @property
    def state(self) -> WorkerState:
        return self._state(self._engine.activity())

    def _state(self, activity: Activity) -> WorkerState:
        if self._ailment(activity):
            return "unhealthy"
        if self.is_draining:
            return "draining"
        return "paused" if activity.is_paused else "serving"

    def _ailment(self, activity: Activity) -> str | None:
        if activity.failure:
            return activity.failure
        if 1000 * activity.stalled_for > self.abilities.config.stall_timeout_ms:
            return f"the engine has made no progress for {activity.stalled_for:.1f} s"
        if stuck := self.transceivers.stuck:
            counts = self._engine.counts()
            if 2 * stuck >= (total := counts.blocks["total"]) or counts.is_blocked:
                return f"{stuck} of {total} blocks are stuck under transfers that will not end"
        return None
