"""`POST /kv_cache_events`: the cache's changes in TensorRT-LLM's JSON, kept until polled."""

import asyncio
import itertools
from array import array
from collections import deque
from collections.abc import Sequence
from typing import Any

import msgspec

from kvrelay.builtin.cache.group import BlockGroup
from kvrelay.builtin.cache.log import BlocksMoved, BlocksRemoved, BlocksStored, CacheCleared, Change
from kvrelay.core.config import KVCacheConfig
from kvrelay.core.events import Tier
from kvrelay.core.hashing import key_of, v1_block_hashes

DEFAULT_PRIORITY = 35
BlockHash = int | str


class TrtllmEvents:
    def __init__(self, group: BlockGroup, config: KVCacheConfig, max_seq_len: int) -> None:
        algorithm = config.kv_cache_event_hash_algo
        self._algorithm = "v1_block_key" if algorithm == "auto" else algorithm
        self._block_size = group.tokens_per_block
        self._window = group.layout.window or max_seq_len
        self._ids = itertools.count()
        self._buffer: deque[dict[str, Any]] = deque(maxlen=config.event_buffer_max_size)
        # A v1 hash comes from tokens, which are gone by the time that its block is removed.
        self._hashes: dict[bytes, BlockHash] = {}
        levels = [count for count in (group.num_blocks, group.num_host_blocks) if count]
        self._add("created", num_blocks_per_cache_level=levels)
        group.log.listeners.append(self._record)

    async def drain(self) -> bytes:
        """The buffered events, as a JSON list. If the buffer overflowed, the oldest are missing."""
        events = list(self._buffer)
        self._buffer.clear()
        # An object for each token makes this slow, and it must not hold up the worker.
        return await asyncio.to_thread(_ENCODER.encode, events)

    def _record(self, change: Change) -> None:
        match change:
            case BlocksStored():
                self._store(change)
            case BlocksMoved(digests, tier):
                level = {"type": "event_diff", "old_value": 1 - tier, "new_value": tier}
                for block_hash in [self._hashes[d] for d in digests if d in self._hashes]:
                    self._add("updated", block_hash=block_hash, cache_level=level, priority=None)
            case BlocksRemoved(digests):
                if hashes := [self._hashes.pop(d) for d in digests if d in self._hashes]:
                    self._add("removed", block_hashes=hashes)
            case CacheCleared() if self._hashes:  # the format has no word for it
                self._add("removed", block_hashes=list(self._hashes.values())[::-1])
                self._hashes.clear()

    def _store(self, change: BlocksStored) -> None:
        size = self._block_size
        blocks = _cut(change.tokens, change.start, change.start + len(change.digests) * size, size)
        parent, hashes = self._name(change, blocks)
        self._hashes.update(zip(change.digests, hashes, strict=True))
        stored = [
            {
                "type": "stored_block",
                "block_hash": block_hash,
                "tokens": tokens,
                "cache_salt": change.salt,
                "cache_level": Tier.DEVICE,
                "priority": DEFAULT_PRIORITY,
                "mm_keys": [],
            }
            for block_hash, tokens in zip(hashes, blocks, strict=True)
        ]
        self._add("stored", parent_hash=parent, blocks=stored)

    def _name(
        self, change: BlocksStored, blocks: Sequence[Sequence[int]]
    ) -> tuple[BlockHash | None, Sequence[BlockHash]]:
        """The hashes of a chain's parent and of its blocks."""
        if self._algorithm != "v1_block_key":
            name = bytes.hex if self._algorithm == "v2_sha256" else key_of
            return name(change.parent) if change.parent else None, [name(d) for d in change.digests]
        parent = self._hashes.get(change.parent) if change.parent else None
        if change.parent and parent is None:  # it has left a sliding window, and been evicted
            earlier = _cut(change.tokens, 0, change.start, self._block_size)
            parent = v1_block_hashes(earlier, change.salt)[-1]
        return parent, v1_block_hashes(blocks, change.salt, int(parent or 0))

    def _add(self, kind: str, **fields: Any) -> None:
        self._buffer.append(
            {
                "event_id": next(self._ids),
                "data": {"type": kind, **fields},
                "window_size": self._window,
                "hash_algo": self._algorithm,
                "attention_dp_rank": 0,  # tensor-parallel ranks share one cache, which rank 0 keeps
            }
        )


def _cut(tokens: Sequence[int], start: int, stop: int, size: int) -> list[Sequence[int]]:
    return [array("I", tokens[first : first + size]) for first in range(start, stop, size)]


def _spell_out(tokens: Sequence[int]) -> list[dict[str, Any]]:
    return [{"type": "unique_token", "token_id": token, "token_extra_id": 0} for token in tokens]


_ENCODER = msgspec.json.Encoder(enc_hook=_spell_out)
