"""Turns a budget in bytes into a pool size in tokens, and tokens into blocks."""

import logging
import math
from bisect import bisect_right
from collections.abc import Sequence

from msgspec import Struct

from kvrelay.core.config import WorkerConfig
from kvrelay.core.errors import ConfigError
from kvrelay.core.layout import KVLayout, blocks_for

log = logging.getLogger(__name__)

ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


class PoolSize(Struct, frozen=True):
    """Blocks in each group of a layout."""

    blocks: tuple[int, ...]
    host_blocks: tuple[int, ...]


class Quota:
    """One rank's price list. Ranks agree on the least `tokens_within` of any of them.

    The widest group holds all of a pool's tokens. A narrower window stops growing at its floor,
    the blocks that a full batch needs. Bytes rise with tokens, so fewer tokens never cost more.
    """

    def __init__(
        self, config: WorkerConfig, layout: KVLayout, heads: Sequence[int], max_seq_len: int
    ) -> None:
        self._cache, self._max_batch_size = config.kv_cache_config, config.max_batch_size
        self._block_size = size = layout.tokens_per_block
        self._block_bytes = [
            group.token_elements(count) * size * ELEMENT_BYTES[layout.dtype]
            for group, count in zip(layout.groups, heads, strict=True)
        ]
        widest = widest_group(layout)
        self._windows = {
            index: min(group.window, max_seq_len)
            for index, group in enumerate(layout.groups)
            if group.window and index != widest
        }
        chunk = blocks_for(config.max_num_tokens, size)
        self._floors = {
            index: config.max_batch_size * most_blocks(window + 1, size) + chunk
            for index, window in self._windows.items()
        }

    def tokens_within(self, budget: int) -> int:
        """The most tokens that cost no more than `budget` bytes, and `max_tokens` allows."""
        size = self._block_size
        wanted = (self._cache.max_tokens or 2**40) // size
        if not wanted:
            raise ConfigError(f"max_tokens is less than one block of {size} tokens")
        depth = self._depth_within(budget, wanted)
        one_sequence = max((blocks_for(w, size) for w in self._windows.values()), default=1)
        if depth < (least := min(one_sequence, wanted)):
            raise ConfigError(
                f"the KV cache may use {budget:,} bytes, but one sequence needs "
                f"{self.nbytes(least * size):,}: free memory, or raise free_gpu_memory_fraction"
            )
        if depth < min(wanted, max(self._floors.values(), default=0)):
            log.warning(
                "the KV cache may use %s bytes, but the window layers want %s for a batch of %d; "
                "keeping to the budget, with %s tokens and room for about %d full windows at once",
                f"{budget:,}",
                f"{sum(n * self._block_bytes[index] for index, n in self._floors.items()):,}",
                self._max_batch_size,
                f"{depth * size:,}",
                depth // one_sequence,
            )
        return depth * size

    def nbytes(self, tokens: int) -> int:
        blocks = self._blocks(tokens // self._block_size)
        return sum(n * each for n, each in zip(blocks, self._block_bytes, strict=True))

    def size(self, tokens: int) -> PoolSize:
        host_depth = self._depth_within(self._cache.host_cache_size or 0, 2**40)
        return PoolSize(self._blocks(tokens // self._block_size), self._blocks(host_depth))

    def _blocks(self, depth: int) -> tuple[int, ...]:
        """Each group's blocks in a pool whose widest group has `depth`."""
        return tuple(min(depth, self._floors.get(i, depth)) for i in range(len(self._block_bytes)))

    def _depth_within(self, budget: int, most: int) -> int:
        return bisect_right(
            range(1, most + 1), budget, key=lambda depth: self.nbytes(depth * self._block_size)
        )


def widest_group(layout: KVLayout) -> int:
    return max(range(len(layout.groups)), key=lambda i: layout.groups[i].window or math.inf)


def most_blocks(tokens: int, tokens_per_block: int) -> int:
    """How many blocks so many tokens in a row can touch."""
    return blocks_for(tokens - 1, tokens_per_block) + 1
