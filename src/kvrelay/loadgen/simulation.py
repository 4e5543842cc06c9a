"""What simulated clusters are made of: a clock, and workers with the real block manager."""

import heapq
import itertools
import math
from collections.abc import Callable

from kvrelay.builtin.cache.log import as_event
from kvrelay.builtin.cache.manager import BlockManager
from kvrelay.builtin.cache.quota import PoolSize
from kvrelay.coordinator.routing.candidate import Candidate
from kvrelay.coordinator.routing.index.directory import Directory
from kvrelay.core.config import KVCacheConfig
from kvrelay.core.layout import GroupLayout, KVLayout

_GROUPS = (GroupLayout(layers=1, heads=1, head_dim=1),)


class VirtualClock:
    def __init__(self) -> None:
        self.now = -math.inf
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action))

    def run_until(self, time: float) -> None:
        while self._due and self._due[0][0] <= time:
            self.now, _, action = heapq.heappop(self._due)
            action()
        self.now = time


class SimulatedWorker(Candidate):
    def __init__(
        self, directory: Directory, clock: VirtualClock, pool_tokens: int, block_tokens: int
    ) -> None:
        super().__init__("simulated", directory)
        layout = KVLayout("float32", block_tokens, _GROUPS)
        size = PoolSize((pool_tokens // block_tokens,), (0,))
        self._clock = clock
        self._pool = BlockManager(layout, size, KVCacheConfig(), max_chunk=pool_tokens)

    def publish_cache(self) -> None:
        """Have the router's index follow the pool."""
        self._pool.log.listeners.append(lambda change: self.index.apply(as_event(change)))
        self.index.restart(self._pool.layout.tokens_per_block)
