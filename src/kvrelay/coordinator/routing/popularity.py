"""Which prefixes are hot: so often asked for that every worker should have a copy."""

from bisect import bisect_left
from collections import deque

_PROMPTS_REMEMBERED = 64
HOT_PROMPTS = 8  # of those, so many must share a prefix


class RecentPrompts:
    def __init__(self) -> None:
        self._keys: deque[list[int]] = deque(maxlen=_PROMPTS_REMEMBERED)

    def add(self, keys: list[int]) -> None:
        self._keys.append(keys)

    def hot_blocks(self, keys: list[int]) -> int:
        """How many of a prompt's leading blocks are hot."""
        related = [other for other in self._keys if other[:1] == keys[:1]]

        def is_cold(block: int) -> bool:
            key = keys[block]
            return (
                sum(block < len(other) and other[block] == key for other in related) < HOT_PROMPTS
            )

        return (
            bisect_left(range(len(keys)), True, key=is_cold) if len(related) >= HOT_PROMPTS else 0
        )
