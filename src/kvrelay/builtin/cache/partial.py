"""Finds the cached block that shares the most tokens with the start of a prompt's next block."""

from array import array
from bisect import bisect_left, insort
from collections.abc import Sequence
from hashlib import sha256
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from kvrelay.builtin.cache.log import BlocksRemoved, BlocksStored, CacheCleared, Change
from kvrelay.core.hashing import root_digest


class _IndexedBlock(NamedTuple):
    tokens: "array[int]"
    digest: bytes


def tail_digest(parent: bytes, tokens: Sequence[int]) -> bytes:
    """The name of a partly filled block. No full block has it, as it hashes fewer tokens."""
    return sha256(parent + array("I", tokens).tobytes()).digest()


class PartialIndex:
    """The tokens of each cached block, by its parent's digest, which covers the prefix and salt.

    A parent's children are sorted, so the best match for any tokens is next to where they would go.
    """

    def __init__(self, tokens_per_block: int) -> None:
        self._block_size = tokens_per_block
        self._children: dict[bytes, list[_IndexedBlock]] = {}
        self._blocks: dict[bytes, tuple[bytes, _IndexedBlock]] = {}  # by digest, with the parent

    def best_match(self, parent: bytes, tokens: Sequence[int]) -> tuple[int, bytes]:
        """How many of `tokens` a block after `parent` begins with, and that block's digest."""
        children, wanted = self._children.get(parent, []), array("I", tokens)
        place = bisect_left(children, _IndexedBlock(wanted, b""))
        neighbours = children[max(0, place - 1) : place + 1]
        matches = ((sum(takewhile(bool, map(eq, b.tokens, wanted))), b.digest) for b in neighbours)
        return max(matches, default=(0, b""))

    def add(self, parent: bytes, tokens: Sequence[int], digest: bytes) -> None:
        block = _IndexedBlock(array("I", tokens), digest)
        insort(self._children.setdefault(parent, []), block)
        self._blocks[digest] = parent, block

    def follow(self, change: Change) -> None:
        """Listens to the cache's log. Partly filled blocks, whose tokens it lacks, are `add`ed."""
        match change:
            case BlocksStored(digests, parent, salt, tokens, start):
                parent = parent or root_digest(salt)
                for digest in digests:
                    self.add(parent, tokens[start : start + self._block_size], digest)
                    parent, start = digest, start + self._block_size
            case BlocksRemoved(digests):
                for digest in filter(self._blocks.__contains__, digests):
                    self._remove(digest)
            case CacheCleared():
                self._children.clear()
                self._blocks.clear()

    def _remove(self, digest: bytes) -> None:
        parent, block = self._blocks.pop(digest)
        children = self._children[parent]
        del children[bisect_left(children, block)]
        if not children:
            del self._children[parent]
