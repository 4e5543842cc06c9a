"""Where requests wait until a gen has room. Here they hold no blocks and no worker's connection."""

import asyncio
from math import ceil
from time import monotonic

from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.tenants.tenant import ORDINARY, Standing
from kvrelay.coordinator.tenants.waiting import Waiting
from kvrelay.core.errors import Overloaded

_PREFILLS_PER_CTX = 2  # one that runs and one behind it, however small the gens' batches are


class RequestQueue:
    """One model's requests, in one of the coordinator's `processes`."""

    def __init__(self, processes: int = 1) -> None:
        self.active = 0  # those that have left the queue and are not yet over
        self.waiting = Waiting[asyncio.Future[bool]]()  # True for its turn, False if displaced
        self._processes = processes
        self._max_active = self._max_total = 0
        self._reserve = 0  # places past `_max_active`, for requests that go before others

    def __len__(self) -> int:
        return self.waiting.count

    def fit(self, workers: list[Member]) -> None:
        """Take the limits from the model's serving workers."""
        gens = [worker for worker in workers if "gen" in worker.roles]
        prefills = _PREFILLS_PER_CTX * (len(workers) - len(gens))
        self._max_total = sum(gen.capacity for gen in gens)
        room = min(self._max_total, sum(gen.room for gen in gens) + prefills)
        # If each process filled it, requests would wait on the gens, where nobody ranks them.
        unused = room - sum(gen.foreign.requests for gen in gens)
        self._max_active = max(unused, ceil(room / self._processes))
        self._reserve = min(ceil(room / 3), (self._max_total - room) // self._processes)
        self._advance()

    def enter_at_once(self) -> bool:
        """Whether it could. A request that has entered calls `leave` at its end."""
        is_its_turn = not self.waiting.count and self._has_room
        self.active += is_its_turn
        return is_its_turn

    async def enter(self, timeout: float, standing: Standing = ORDINARY) -> float:
        """For one that could not enter at once. Returns the milliseconds waited."""
        if self._is_full(standing) and not self.displace(standing):
            raise self._full()
        turn, since = asyncio.get_running_loop().create_future(), monotonic()
        self.waiting.add(turn, standing)
        self._advance()
        try:
            async with asyncio.timeout(timeout):
                await turn
        except BaseException as error:
            self.waiting.discard(turn, standing)
            if not turn.cancelled() and turn.result():  # its turn came in the same instant
                self.leave(standing)
            if isinstance(error, TimeoutError):
                raise Overloaded(
                    f"no gen had room within {timeout:g} s (queue_timeout_ms)"
                ) from None
            raise
        if not turn.result():
            raise Overloaded(
                "there was no room, and the request gave way to one that was more urgent, or whose "
                "tenant had less than its share"
            )
        return round(1000 * (monotonic() - since), 3)

    def refuse_if_full(self, standing: Standing = ORDINARY) -> None:
        if self._is_full(standing) and not self.waiting.least_urgent(standing):
            raise self._full()

    def displace(self, rival: Standing, *, only_own: bool = False) -> bool:
        """Whether a less urgent request waited, which now gets 429. `only_own` is of its tenant."""
        find = self.waiting.least_urgent_own if only_own else self.waiting.least_urgent
        if not (found := find(rival)):
            return False
        turn, standing = found
        self.waiting.discard(turn, standing)
        if not turn.cancelled():
            turn.set_result(False)
        return True

    def leave(self, standing: Standing = ORDINARY) -> None:
        self.active -= 1
        if self.waiting.count:
            # A more urgent one takes over its place, even if the gens' room has shrunk since.
            if self.waiting.priorities[0] < standing.priority:
                self._start_next()
            self._advance()

    @property
    def _has_room(self) -> bool:
        """With no gen left there is nothing to wait for, and requests go on to fail at once."""
        return self.active < self._max_active or not self._max_total

    @property
    def _may_use_reserve(self) -> bool:
        """An urgent request is then prefilled at once, and is at hand when a gen has a seat."""
        return len(self.waiting.priorities) > 1 and self.active < self._max_active + self._reserve

    def _is_full(self, standing: Standing) -> bool:
        """However short the gens' queues are, some must wait here for there to be any order."""
        waiting = self.waiting.count
        is_ranked_and_few = standing is not ORDINARY and waiting < self._max_active
        return 0 < self._max_total <= self.active + waiting and not is_ranked_and_few

    def _full(self) -> Overloaded:
        return Overloaded(
            f"the queue is full: the gens take {self._max_total} requests "
            "(max_batch_size + max_queue_size of each)"
        )

    def _advance(self) -> None:
        while self.waiting.count and (self._has_room or self._may_use_reserve):
            self._start_next()

    def _start_next(self) -> None:
        if not (turn := self.waiting.pop_next()).cancelled():
            self.active += 1
            turn.set_result(True)
