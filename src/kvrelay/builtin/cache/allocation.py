"""One sequence's share of the pool."""

import logging
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvrelay.core.layout import BlockTable

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Span:
    """A sequence's blocks in one group. `first` and `published` count blocks from its start."""

    blocks: list[int]
    first: int
    published: int  # the blocks before this one need no publishing
    head: bytes | None = None  # a name to publish the first block under, which is not whole

    @property
    def stop(self) -> int:
        return self.first + len(self.blocks)


@dataclass(eq=False, repr=False, kw_only=True)
class Allocation:
    """Made by a BlockManager, which alone changes it."""

    num_cached: int  # prompt tokens that were found in the cache
    missing: list[BlockTable] = field(default_factory=list)  # what a transfer must fill

    spans: list[Span]  # one for each group; none once freed
    tokens_per_block: int
    num_reserved: int  # tokens up to here can be computed without asking for more blocks
    salt: str | None
    digests: list[bytes]
    tail: tuple[int, Sequence[int]] = 0, ()  # a partly filled last block's index, and its tokens
    generation: int | None  # of the cache that it may publish to
    ready_after: int  # pool ops
    orphanage: "deque[list[Span]]"

    @property
    def tables(self) -> list[BlockTable]:
        return [BlockTable(s.blocks.copy(), s.first * self.tokens_per_block) for s in self.spans]

    def __del__(self) -> None:
        # This can run on any thread, and inside any manager call, so it only leaves word.
        if self.spans and not sys.is_finalizing():
            self.orphanage.append(self.spans)
            log.warning("a sequence was collected without BlockManager.free(); freeing its blocks")
