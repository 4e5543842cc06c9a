"""The order of waiting requests: by priority, then fairly among tenants, then by arrival."""

from bisect import bisect_left, insort
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from kvrelay.coordinator.tenants.tenant import Account, Standing, Tenant

T = TypeVar("T")


@dataclass
class _PriorityLevel(Generic[T]):
    """It lasts while any request of its priority waits. So only contested tokens count."""

    lines: dict[Tenant | None, OrderedDict[T, Standing]] = field(default_factory=dict)  # none empty
    accounts: dict[Tenant | None, Account] = field(default_factory=lambda: defaultdict(Account))
    clock: float = 0  # the most that a tenant had been served when its turn came


class Waiting(Generic[T]):
    """Start-time fair queueing at each priority: the tenant that has had the least goes next."""

    def __init__(self) -> None:
        self.count = 0
        self.priorities: list[int] = []  # the most urgent is first
        self._levels: dict[int, _PriorityLevel[T]] = {}

    def add(self, waiter: T, standing: Standing) -> None:
        if not (level := self._levels.get(standing.priority)):
            level = self._levels[standing.priority] = _PriorityLevel()
            insort(self.priorities, standing.priority)
        if standing.tenant not in level.lines:
            level.lines[standing.tenant] = OrderedDict()
            account = level.accounts[standing.tenant]
            account.served = max(account.served, level.clock)  # an idle tenant saves nothing up
        level.lines[standing.tenant][waiter] = standing
        self.count += 1

    def discard(self, waiter: T, standing: Standing) -> None:
        level = self._levels.get(standing.priority)
        if not (level and (line := level.lines.get(standing.tenant)) and line.pop(waiter, None)):
            return
        self.count -= 1
        if not line:
            del level.lines[standing.tenant]
        if not level.lines:
            del self._levels[standing.priority]
            del self.priorities[bisect_left(self.priorities, standing.priority)]

    def pop_next(self) -> T:
        level = self._levels[self.priorities[0]]
        tenant = min(level.lines, key=lambda tenant: level.accounts[tenant].served)
        waiter, standing = next(iter(level.lines[tenant].items()))
        level.clock = max(level.clock, level.accounts[tenant].served)
        standing.charge(level.accounts[tenant])
        self.discard(waiter, standing)
        return waiter

    def least_urgent(self, rival: Standing) -> tuple[T, Standing] | None:
        """The one that should give way to `rival`, unless that is the least urgent itself.

        At one priority, it is the latest of the tenant that has the most waiting for its weight.
        """
        if not self.count or (priority := self.priorities[-1]) < rival.priority:
            return None
        lines = self._levels[priority].lines

        def crowding(tenant: Tenant | None) -> float:
            """Leaves its first out, or a tenant of little weight could never wait at all."""
            return (len(lines[tenant]) - 1) / (tenant.weight if tenant else 1)

        tenant, own = max(lines, key=crowding), len(lines.get(rival.tenant, ()))
        if priority == rival.priority and crowding(tenant) <= own / rival.weight:
            return None
        return next(reversed(lines[tenant].items()))

    def least_urgent_own(self, rival: Standing) -> tuple[T, Standing] | None:
        """The same, among those of its own tenant."""
        for priority in reversed(self.priorities):
            if priority <= rival.priority:
                break
            if line := self._levels[priority].lines.get(rival.tenant):
                return next(reversed(line.items()))
        return None

    def count_of(self, tenant: Tenant) -> int:
        return sum(len(level.lines.get(tenant, ())) for level in self._levels.values())
