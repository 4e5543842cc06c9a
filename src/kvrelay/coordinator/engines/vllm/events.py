"""Keeps an index true from vLLM's batches of KV events. It does no I/O."""

import logging
from collections import Counter
from collections.abc import Set
from itertools import repeat
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from kvrelay.coordinator.engines.vllm.identity import media_token, routing_salt
from kvrelay.coordinator.routing.index.blocks import BlockIndex
from kvrelay.core.hashing import block_digests, key_of, root_digest
from kvrelay.http.token_ids import TokenId

log = logging.getLogger(__name__)

Hash = int | bytes  # vLLM's name for a block


class BlockStored(Struct, tag=True):
    block_hashes: list[Hash]
    parent_block_hash: Hash | None
    token_ids: list[TokenId]
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None  # for each block: adapter, media, salt
    group_idx: int | None = None


class BlockRemoved(Struct, tag=True):
    block_hashes: list[Hash]
    medium: str | None = None
    group_idx: int | None = None


class AllBlocksCleared(Struct, tag=True):
    pass


class _Batch(Struct, array_like=True):
    seconds: float
    events: list[Raw]


class _Block(NamedTuple):
    digest: bytes
    parent: Hash | None
    adapter: str | None


_decode_batch = msgspec.msgpack.Decoder(_Batch).decode
_decode_event = msgspec.msgpack.Decoder(BlockStored | BlockRemoved | AllBlocksCleared).decode
_UNREADABLE = msgspec.DecodeError, UnicodeDecodeError, RecursionError
_ON_DEVICE = (None, "GPU")  # which a CPU's cache is called too
_MAX_DOUBTED_BLOCKS = 1 << 20


class VllmFeed:
    """One engine's events, from its first. Our keys are derived from the tokens in them.

    An event that is lost or unreadable may be a removal, so it puts every block in doubt. Such a
    block leaves the index until a block is stored on top of it, which proves that it is there.
    """

    def __init__(self, index: BlockIndex, tokens_per_block: int, group: int = 0) -> None:
        """Each cache group tells of the same prefixes, so only `group` is followed."""
        self.next = 0  # the number of the batch that is due
        self.problem: str | None = None  # with the latest batch
        self._index, self._group = index, group
        self._blocks: dict[Hash, _Block] = {}
        self._copies: Counter[Hash] = Counter()  # of those not in doubt; vLLM may hold one twice
        index.restart(tokens_per_block)

    def receive(self, number: int, payload: bytes) -> None:
        """A repeat is skipped."""
        if number < self.next:
            return
        if number > self.next:
            self._doubt()
        self.next, was_sound, self.problem = number + 1, not self.problem, None
        try:
            events = _decode_batch(payload).events
        except _UNREADABLE as error:
            self._skip(error)
        else:
            for event in events:
                self._apply(event)
        if self.problem and was_sound:
            log.warning("vLLM sent %s", self.problem)

    def rewind(self, number: int) -> None:
        self._doubt()
        self.next = number

    def forget(self, adapters: Set[str]) -> None:
        """They have other weights now, so what is cached under their names is of no use."""
        stale = [name for name, block in self._blocks.items() if block.adapter in adapters]
        for name in stale:
            self._copies.pop(name, None)
        self._index.remove([key_of(self._blocks.pop(name).digest) for name in stale])

    def _apply(self, encoded: Raw) -> None:
        try:
            event = _decode_event(encoded)
        except _UNREADABLE as error:
            self._skip(error)
            return
        match event:
            case AllBlocksCleared():
                self._doubt()
                self._blocks.clear()
            case BlockStored() | BlockRemoved() if event.group_idx not in (None, self._group):
                pass
            case BlockStored() if event.medium in _ON_DEVICE:
                self._store(event)
            case BlockRemoved() if event.medium in _ON_DEVICE:
                self._remove(event)

    def _skip(self, error: Exception) -> None:
        self.problem = f"KV events that cannot be read: {error}"
        self._doubt()

    def _store(self, event: BlockStored) -> None:
        size, names = self._index.tokens_per_block, event.block_hashes
        if len(event.token_ids) != len(names) * size or not (read := _identify(event, size)):
            return
        tokens, salt = read
        if event.parent_block_hash is None:
            parent = root_digest(salt)
        elif known := self._blocks.get(event.parent_block_hash):
            parent = known.digest
            self._confirm(event.parent_block_hash)
        else:
            return
        digests = block_digests(parent, tokens, size)
        blocks = map(_Block, digests, [event.parent_block_hash, *names], repeat(event.lora_name))
        self._blocks.update(zip(names, blocks, strict=True))
        self._copies.update(names)
        self._index.store(map(key_of, digests))

    def _confirm(self, name: Hash | None) -> None:
        """A request is using this block, and so all that come before it."""
        keys = []
        while name is not None and name not in self._copies and (block := self._blocks.get(name)):
            self._copies[name] = 1
            keys.append(key_of(block.digest))
            name = block.parent
        self._index.store(keys)

    def _remove(self, event: BlockRemoved) -> None:
        gone = []
        for name in event.block_hashes:
            if (copies := self._copies.pop(name, 0)) > 1:
                self._copies[name] = copies - 1
            elif block := self._blocks.pop(name, None):
                gone.append(key_of(block.digest))
        self._index.remove(gone)

    def _doubt(self) -> None:
        if len(self._blocks) - len(self._copies) > _MAX_DOUBTED_BLOCKS:  # their removals were lost
            self._blocks = {name: self._blocks[name] for name in self._copies}
        self._copies.clear()
        self._index.clear()


def _identify(event: BlockStored, size: int) -> tuple[list[int], str | None] | None:
    """The tokens and salt that a router would have for these blocks; None if it can have none."""
    tokens, salt = event.token_ids, None
    for start, keys in zip(range(0, len(tokens), size), event.extra_keys or (), strict=False):
        for key in (keys or [])[bool(event.lora_name) :]:
            match key:
                case [str(identifier), int(offset)]:
                    if 0 <= offset < size:  # else it began in an earlier block
                        tokens[start + offset] = media_token(identifier)
                case str():
                    salt = key
                case _:  # such as the digest of a prompt's embeddings
                    return None
    return tokens, routing_salt(salt, event.lora_name)
