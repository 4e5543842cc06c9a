"""Turns vLLM's and SGLang's KV events, which hold prompts, into events that name our keys."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from kvrelay.core.events import Cleared, Event, Removed, Snapshot, Stored
from kvrelay.core.hashing import block_digests, key_of, media_token, root_digest, routing_salt

Name = int | bytes  # the engine's, for a block


class _Cached(NamedTuple):
    digest: bytes
    adapter: str | None


class CacheKeys:
    """Each cache group tells of the same prefixes, so only one is followed."""

    def __init__(self, size: int, reuses: bool, group: int | None = None) -> None:
        self._size, self._reuses, self._group = size, reuses, group
        self._blocks: dict[Name, _Cached] = {}
        self._copies = Counter[Name]()  # vLLM may hold a block twice
        self._names = Counter[int]()  # by key, which blocks share if their events omit the salt
        self.adapters: Mapping[str, str] = {}

    def snapshot(self) -> Snapshot:
        return Snapshot(tokens_per_block=self._size, reuse=self._reuses, device=list(self._names))

    def follow(self, events: Iterable[Any], adapters: Mapping[str, str]) -> Iterator[Event]:
        """`adapters` has each one's version now."""
        if stale := self._forget_replaced(adapters):
            yield Removed(stale)
        gone: list[int] = []  # vLLM has an event for each
        for event in events:
            kind, is_ours = type(event).__name__, getattr(event, "group_idx", None) == self._group
            if kind == "BlockRemoved" and is_ours:
                gone += self._remove(event.block_hashes)
            elif kind == "BlockStored" and is_ours:
                if gone:
                    yield Removed(gone)
                gone = []
                yield Stored(self._store(event))
            elif kind == "AllBlocksCleared":
                self._blocks, self._copies, self._names = {}, Counter(), Counter()
                yield Cleared()
        if gone:
            yield Removed(gone)

    def _forget_replaced(self, adapters: Mapping[str, str]) -> list[int]:
        """What is cached under the name of an adapter that has other weights now is of no use."""
        before, self.adapters = self.adapters, adapters
        replaced = {name for name, old in before.items() if adapters.get(name, old) != old}
        if not replaced:
            return []
        stale = [name for name, block in self._blocks.items() if block.adapter in replaced]
        for name in stale:
            self._copies[name] = 1
        return self._remove(stale)

    def _store(self, event: Any) -> list[int]:
        names, parent_name = event.block_hashes, event.parent_block_hash
        is_whole = len(event.token_ids) == len(names) * self._size
        if not (is_whole and (routed := _as_routed(event, self._size))):
            return []
        tokens, salt = routed
        if parent_name is None:
            parent = root_digest(salt)
        elif parent_name in self._blocks:
            parent = self._blocks[parent_name].digest
        else:
            return []
        digests = block_digests(parent, tokens, self._size)
        for name, digest in zip(names, digests, strict=True):
            self._names[key_of(digest)] += name not in self._blocks
            self._blocks[name] = _Cached(digest, getattr(event, "lora_name", None))
        self._copies.update(names)
        return list(map(key_of, digests))

    def _remove(self, names: Iterable[Name]) -> list[int]:
        gone = []
        for name in names:
            if (copies := self._copies.pop(name, 0)) > 1:
                self._copies[name] = copies - 1
            elif copies:
                self._names[key := key_of(self._blocks.pop(name).digest)] -= 1
                if not self._names[key]:
                    del self._names[key]
                    gone.append(key)
        return gone


def _as_routed(event: Any, size: int) -> tuple[list[int], str | None] | None:
    """The tokens and salt that a router would have for these blocks; None if it can have none."""
    tokens, salt = list(event.token_ids), None
    adapter, extra_keys = getattr(event, "lora_name", None), getattr(event, "extra_keys", None)
    if min(tokens, default=0) < 0:  # placeholders
        return None
    for start, keys in zip(range(0, len(tokens), size), extra_keys or (), strict=False):
        for key in (keys or [])[bool(adapter) :]:
            match key:
                case [str(identifier), int(offset)]:
                    if 0 <= offset < size:  # else it began in an earlier block
                        tokens[start + offset] = media_token(identifier)
                case str():
                    salt = key
                case _:  # such as the digest of a prompt's embeddings
                    return None
    return tokens, routing_salt(salt, adapter)
