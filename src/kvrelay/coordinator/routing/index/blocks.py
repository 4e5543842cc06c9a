"""The keys of one worker's blocks, whoever reports them, and a prompt's overlap with them."""

from bisect import bisect_left
from collections.abc import Callable, Iterable

from kvrelay.coordinator.routing.index.directory import Directory
from kvrelay.core import events
from kvrelay.core.events import Tier


class Lookup:
    """One prompt against the indexes as they are now. It asks a directory once for all workers."""

    def __init__(self, keys_for: Callable[[int], list[int]]) -> None:
        self.keys_for = keys_for  # of a block size
        self._matches: dict[tuple[Directory, int], list[tuple[int, int]]] = {}

    def depth(self, directory: Directory, bit: int, tokens_per_block: int) -> int:
        shelf = directory, tokens_per_block
        if shelf not in self._matches:
            self._matches[shelf] = directory.match(self.keys_for(tokens_per_block))
        for depth, holders in self._matches[shelf]:
            if holders & bit:
                return depth
        return 0


class BlockIndex:
    def __init__(self, directory: Directory) -> None:
        self.tokens_per_block = 0
        self.degraded: str | None = "no events yet"  # why the cache cannot be routed by
        self.lag = 0  # events that the worker has announced and that are not applied
        self.generation = 0  # rises whenever all is forgotten
        self._directory = directory
        self._bit = 0  # none while degraded, or under a window, which evicts heads first
        self.window: int | None = None
        self.keys: set[int] = set()
        self._on_host: set[int] = set()

    def __len__(self) -> int:
        return len(self.keys)

    def restart(self, tokens_per_block: int, window: int | None = None) -> None:
        """Trust the index again, from an empty cache. `window`: if the worker keeps only tails."""
        self._leave()
        self.tokens_per_block, self.window = tokens_per_block, window
        self.degraded, self.lag = None, 0
        self._bit = 0 if window else self._directory.join()

    def degrade(self, reason: str) -> None:
        """Credit the worker with nothing until `restart`. Call it for a worker that has gone."""
        self._leave()
        self.degraded = reason

    def store(self, keys: Iterable[int], tier: Tier = Tier.DEVICE) -> None:
        keys = set(keys)
        if self._bit:
            self._directory.add(self._bit, keys - self.keys)
        self.keys |= keys
        if tier is Tier.HOST:
            self._on_host |= keys
        else:
            self._on_host -= keys

    def remove(self, keys: Iterable[int]) -> None:
        keys = self.keys.intersection(keys)
        if self._bit:
            self._directory.remove(self._bit, keys)
        self.keys -= keys
        self._on_host -= keys

    def clear(self) -> None:
        self.generation += 1
        self.remove(self.keys)

    def apply(self, event: events.Event) -> None:
        match event:
            case events.Stored():
                self.store(event.keys, event.tier)
            case events.Removed():
                self.remove(event.keys)
            case events.Cleared():
                self.clear()

    def overlap(self, lookup: Lookup) -> tuple[int, int]:
        """How many of a prompt's leading blocks are here, and how many of those are on the host."""
        size = self.tokens_per_block
        if self.window:
            return self._window_overlap(lookup.keys_for(size), self.window)
        depth = self._bit and lookup.depth(self._directory, self._bit, size)
        if depth and self._on_host and (keys := lookup.keys_for(size))[depth - 1] in self._on_host:
            return depth, depth - bisect_left(keys, True, hi=depth, key=self._on_host.__contains__)
        return depth, 0

    def _window_overlap(self, keys: list[int], window: int) -> tuple[int, int]:
        """A prefix is of use if its last window is there, whatever became of its start."""
        stop = len(keys)
        while stop:
            first = max(0, stop * self.tokens_per_block - window + 1) // self.tokens_per_block
            hole = next((i for i in range(first, stop) if keys[i] not in self.keys), None)
            if hole is None:
                return stop, len(self._on_host.intersection(keys[first:stop]))
            stop = hole
        return 0, 0

    def _leave(self) -> None:
        self.clear()
        self._directory.leave(self._bit)
        self.tokens_per_block, self._bit, self.window = 0, 0, None
