"""The cache's changes as vLLM's KV events."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvrelay.builtin.cache.group import BlockGroup
from kvrelay.builtin.cache.log import BlocksMoved, BlocksRemoved, BlocksStored, CacheCleared, Change
from kvrelay.core.events import Tier
from kvrelay.core.hashing import key_of

MEDIUM = {Tier.DEVICE: "GPU", Tier.HOST: "CPU"}


class _Block(NamedTuple):
    parent: bytes | None
    tokens: Sequence[int]
    salt: str | None


class VllmEvents:
    def __init__(self, group: BlockGroup, publish: Callable[[dict[str, Any]], None]) -> None:
        self._block_size, self._publish = group.tokens_per_block, publish
        # The format has no move: a block is stored anew in its next tier, tokens and all.
        self._blocks: dict[bytes, _Block] = {}
        group.log.listeners.append(self._record)

    def _record(self, change: Change) -> None:
        if isinstance(change, BlocksMoved | BlocksRemoved):  # parts of blocks were never announced
            change = replace(change, digests=[d for d in change.digests if d in self._blocks])
        match change:
            case BlocksStored(digests, parent, salt, tokens, start):
                for digest in digests:
                    own = array("I", tokens[start : start + self._block_size])
                    self._blocks[digest] = _Block(parent, own, salt)
                    parent, start = digest, start + self._block_size
                self._stored(digests, Tier.DEVICE)
            case BlocksMoved(digests, tier) if digests:
                # Readers want parents first, and blocks are offloaded tail first.
                for digest in reversed(digests) if tier is Tier.HOST else digests:
                    self._stored([digest], tier)
                self._removed(digests, Tier(1 - tier))
            case BlocksRemoved(digests, tier) if digests:
                self._removed(digests, tier)
                for digest in digests:
                    del self._blocks[digest]
            case CacheCleared():
                self._blocks.clear()
                self._publish({"type": "AllBlocksCleared"})

    def _stored(self, chain: list[bytes], tier: Tier) -> None:
        blocks = [self._blocks[digest] for digest in chain]
        parent, _, salt = blocks[0]
        event: dict[str, Any] = {
            "type": "BlockStored",
            "block_hashes": list(map(key_of, chain)),
            "parent_block_hash": key_of(parent) if parent else None,
            "token_ids": [token for block in blocks for token in block.tokens],
            "block_size": self._block_size,
            "lora_id": None,
            "medium": MEDIUM[tier],
            "lora_name": None,
        }
        if salt is not None:
            event["cache_salt"] = salt  # where SGLang puts it, and Dynamo looks for it
            if parent is None:
                event["extra_keys"] = [[salt]] + [None] * (len(chain) - 1)
        self._publish(event)

    def _removed(self, digests: list[bytes], tier: Tier) -> None:
        keys = list(map(key_of, digests))
        self._publish({"type": "BlockRemoved", "block_hashes": keys, "medium": MEDIUM[tier]})
