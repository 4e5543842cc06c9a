"""Which workers hold each block, so that one look-up answers for all of them."""

from collections.abc import Iterable, Sequence

# One dict of millions of keys would stall the loop each time that it is rebuilt.
_SHARD_MASK = 63


class Directory:
    """Each worker is a bit, and each key has a mask of its holders.

    A key stands for a whole prefix, and workers evict tails first. So along a prompt the masks
    only lose bits, and bisection finds where: no tree is needed.
    """

    def __init__(self) -> None:
        self._shards: list[dict[int, int]] = [{} for _ in range(_SHARD_MASK + 1)]
        self._members = 0

    def join(self) -> int:
        """The lowest bit that is not in use."""
        bit = ~self._members & (self._members + 1)
        self._members |= bit
        return bit

    def leave(self, bit: int) -> None:
        self._members &= ~bit

    def add(self, bit: int, keys: Iterable[int]) -> None:
        shards = self._shards
        for key in keys:
            shard = shards[key & _SHARD_MASK]
            # Most keys have one holder, and then share its bit rather than own a number each.
            if (holders := shard.setdefault(key, bit)) is not bit:
                shard[key] = holders | bit

    def remove(self, bit: int, keys: Iterable[int]) -> None:
        """Every key must have been added with this bit."""
        shards = self._shards
        for key in keys:
            shard = shards[key & _SHARD_MASK]
            if (holders := shard.pop(key)) != bit:
                shard[key] = holders ^ bit

    def match(self, keys: Sequence[int]) -> list[tuple[int, int]]:
        """Each depth at which workers leave the prompt, with their mask. Shallowest first."""
        shards, matches, low = self._shards, [], 0
        holders = shards[keys[0] & _SHARD_MASK].get(keys[0], 0) if keys else 0
        while holders:
            low, high, deeper = low + 1, len(keys), 0
            while low < high:
                key = keys[middle := (low + high) // 2]
                if (still := shards[key & _SHARD_MASK].get(key, 0) & holders) == holders:
                    low = middle + 1
                else:
                    high, deeper = middle, still
            matches.append((low, holders ^ deeper))
            holders = deeper
        return matches
