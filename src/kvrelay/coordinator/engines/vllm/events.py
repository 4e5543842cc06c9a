"""Keeps an index true from vLLM's batches of KV events. It does no I/O."""

from collections import Counter
from typing import Any

import msgspec
from msgspec import Struct

from kvrelay.api.requests import TokenId
from kvrelay.coordinator.index import BlockIndex, StreamError
from kvrelay.core.hashing import block_digests, key_of, root_digest

Hash = int | bytes  # vLLM's name for a block


class BlockStored(Struct, tag=True):
    block_hashes: list[Hash]
    parent_block_hash: Hash | None
    token_ids: list[TokenId]
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None  # for each block


class BlockRemoved(Struct, tag=True):
    block_hashes: list[Hash]
    medium: str | None = None


class AllBlocksCleared(Struct, tag=True):
    pass


class _Batch(Struct, array_like=True):
    seconds: float
    events: list[BlockStored | BlockRemoved | AllBlocksCleared]


_decode = msgspec.msgpack.Decoder(_Batch).decode
_ON_DEVICE = (None, "GPU")  # which a CPU's cache is called too


class VllmFeed:
    """One engine's events, from its first. Our keys are derived from the tokens in them."""

    def __init__(self, index: BlockIndex, tokens_per_block: int) -> None:
        self.next = 0  # the number of the batch that is due
        self._index = index
        self._digests: dict[Hash, bytes] = {}
        self._copies: Counter[Hash] = Counter()  # vLLM may hold the same block twice
        index.restart(tokens_per_block)

    def receive(self, number: int, payload: bytes) -> None:
        """A repeat is skipped. After a gap only what follows is trusted: a removal may be in it."""
        if number < self.next:
            return
        if number > self.next:
            self._clear()
        self.next = number + 1
        try:
            batch = _decode(payload)
        except msgspec.DecodeError as error:
            raise StreamError(f"unreadable KV events: {error}") from None
        for event in batch.events:
            match event:
                case AllBlocksCleared():
                    self._clear()
                case BlockStored() if event.medium in _ON_DEVICE:
                    self._store(event)
                case BlockRemoved() if event.medium in _ON_DEVICE:
                    self._remove(event)

    def _store(self, event: BlockStored) -> None:
        size = self._index.tokens_per_block
        extras = list(event.extra_keys or [None])
        if event.parent_block_hash is not None:
            parent = self._digests.get(event.parent_block_hash)
        elif (first := extras[0]) and isinstance(first[-1], str):  # the salt follows any media
            parent, extras[0] = root_digest(first[-1]), first[:-1]
        else:
            parent = root_digest(None)
        # No prompt of ours has an adapter or media, so none can hit blocks that do.
        if parent is None or event.lora_name or any(extras):
            return
        if len(event.token_ids) != len(event.block_hashes) * size:
            return
        digests = block_digests(parent, event.token_ids, size)
        self._digests.update(zip(event.block_hashes, digests, strict=True))
        self._copies.update(event.block_hashes)
        self._index.store(map(key_of, digests))

    def _remove(self, event: BlockRemoved) -> None:
        gone = []
        for name in event.block_hashes:
            if (copies := self._copies.pop(name, 0)) > 1:
                self._copies[name] = copies - 1
            elif copies:
                gone.append(key_of(self._digests.pop(name)))
        self._index.remove(gone)

    def _clear(self) -> None:
        self._digests.clear()
        self._copies.clear()
        self._index.clear()
