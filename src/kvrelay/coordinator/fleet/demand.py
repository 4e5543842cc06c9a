"""How many workers each role should have now, for an autoscaler to follow.

It samples what the router knows anyway, a few times a second, so a request pays nothing for it.
"""

import math
from collections.abc import Iterable

from kvrelay.coordinator.fleet.members import Member
from kvrelay.core.config import ROLES, ClusterConfig, Role


class Demand:
    def __init__(self, config: ClusterConfig) -> None:
        # A running average of the load, counted in workers that it would keep fully busy.
        self.busy: dict[Role, float] = dict.fromkeys(ROLES, 0.0)
        self._settings = config.autoscaling
        self._weight = 0.0  # of all samples so far, so that a new coordinator does not start at 0

    def wanted(self, role: Role) -> int:
        return max(1, math.ceil(round(self.busy[role] / self._settings.target_utilization, 2)))

    def sample(self, members: Iterable[Member], elapsed: float) -> None:
        if not (live := [member for member in members if member.state != "down"]):
            return
        fresh = -math.expm1(-1000 * elapsed / self._settings.window_ms)
        self._weight += fresh * (1 - self._weight)
        for role in ROLES:
            now = sum(self._load_of(member, role) for member in live if role in member.roles)
            self.busy[role] += (now - self.busy[role]) * fresh / self._weight

    def _load_of(self, worker: Member, role: Role) -> float:
        """1 is a fully busy worker. Other coordinators' requests count too."""
        requests, status = worker.requests + worker.foreign.requests, worker.status
        if role == "ctx":  # one prompt is enough to keep a GPU busy
            return status.work.prefill_share if "gen" in worker.roles else min(1, requests)
        share = requests / (self._settings.requests_per_gen or status.max_batch_size)
        pool_is_full = 0 < status.waiting < requests
        return max(share, pool_is_full)
