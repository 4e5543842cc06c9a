"""Where requests wait until a gen has room. Here they hold no blocks and no worker's connection."""

import asyncio
from collections import OrderedDict
from time import monotonic

from kvrelay.coordinator.fleet.members import Member
from kvrelay.core.errors import Overloaded

_PREFILLS_PER_CTX = 2  # one that runs and one behind it, however small the gens' batches are


class RequestQueue:
    """One model's requests, first come first served."""

    def __init__(self) -> None:
        self.active = 0  # those that have left the queue and are not yet over
        self._max_active = self._max_total = 0
        self._waiting: OrderedDict[asyncio.Future[None], None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._waiting)

    def fit(self, workers: list[Member]) -> None:
        """Take the limits from the model's serving workers."""
        gens = [worker for worker in workers if "gen" in worker.roles]
        prefills = _PREFILLS_PER_CTX * (len(workers) - len(gens))
        self._max_total = sum(gen.capacity for gen in gens)
        self._max_active = min(self._max_total, sum(gen.room for gen in gens) + prefills)
        self._advance()

    def enter_at_once(self) -> bool:
        """Whether it could. A request that has entered calls `leave` at its end."""
        is_its_turn = not self._waiting and self._has_room
        self.active += is_its_turn
        return is_its_turn

    async def enter(self, timeout: float) -> float:
        """For one that could not enter at once. Returns the milliseconds waited."""
        self.refuse_if_full()
        turn, since = asyncio.get_running_loop().create_future(), monotonic()
        self._waiting[turn] = None
        try:
            async with asyncio.timeout(timeout):
                await turn
        except BaseException as error:
            self._waiting.pop(turn, None)
            if not turn.cancelled():  # its turn came in the same instant
                self.leave()
            if isinstance(error, TimeoutError):
                raise Overloaded(
                    f"no gen had room within {timeout:g} s (queue_timeout_ms)"
                ) from None
            raise
        return round(1000 * (monotonic() - since), 3)

    def refuse_if_full(self) -> None:
        if 0 < self._max_total <= self.active + len(self._waiting):
            raise Overloaded(
                f"the queue is full: the gens take {self._max_total} requests "
                "(max_batch_size + max_queue_size of each)"
            )

    def leave(self) -> None:
        self.active -= 1
        self._advance()

    @property
    def _has_room(self) -> bool:
        """With no gen left there is nothing to wait for, and requests go on to fail at once."""
        return self.active < self._max_active or not self._max_total

    def _advance(self) -> None:
        while self._waiting and self._has_room:
            turn, _ = self._waiting.popitem(last=False)
            if not turn.cancelled():
                self.active += 1
                turn.set_result(None)
