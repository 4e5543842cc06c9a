"""The router's picture of one worker's cache, and the reader of the stream that keeps it true."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

import msgpack
import msgspec

from kvrelay.core import events
from kvrelay.core.errors import KVRelayError
from kvrelay.core.events import Snapshot, Tier, Update, WorkerStatus
from kvrelay.core.hashing import HASH_VERSION

__all__ = ["BlockIndex", "Chain", "EventFeed", "Overlap", "StreamError"]

MAX_MESSAGE_BYTES = 256 << 20  # a snapshot of 29 million blocks


class StreamError(KVRelayError):
    """A worker's event stream is not what it should be."""


class Chain:
    """A prompt's block keys, ready to be looked up in many indexes."""

    def __init__(self, keys: list[int]) -> None:
        self.keys = keys
        self._tail_first = keys[::-1]

    def depth_in(self, blocks: "set[int] | dict[int, int]") -> int:
        """How many of the keys lead `blocks`, in which every block must have its parent."""
        if not self.keys or self.keys[0] not in blocks:
            return 0
        return len(self.keys) - bisect_left(self._tail_first, True, key=blocks.__contains__)


class Overlap(NamedTuple):
    """How many of a prompt's leading blocks a worker has, and how many of those are on its host."""

    blocks: int
    on_host: int


class BlockIndex:
    """The keys of one worker's blocks, whoever reports them.

    A key stands for a whole prefix, and workers evict tails first. So a set is enough, and a
    look-up is a bisection.
    """

    def __init__(self) -> None:
        self.tokens_per_block = 0
        self.degraded: str | None = "no events yet"  # why the cache cannot be routed by
        self.lag = 0  # events that the worker has announced and that are not applied
        self._window: int | None = None
        self._blocks: set[int] = set()
        self._on_host: set[int] = set()

    def __len__(self) -> int:
        return len(self._blocks)

    def restart(self, tokens_per_block: int, window: int | None = None) -> None:
        """Trust the index again, from an empty cache. `window`: if the worker keeps only tails."""
        self.clear()
        self.tokens_per_block, self._window = tokens_per_block, window
        self.degraded, self.lag = None, 0

    def degrade(self, reason: str) -> None:
        """Credit the worker with nothing until `restart`."""
        self.clear()
        self.degraded = reason

    def store(self, keys: Iterable[int], tier: Tier = Tier.DEVICE) -> None:
        keys = list(keys)
        self._blocks.update(keys)
        if tier is Tier.HOST:
            self._on_host.update(keys)
        elif self._on_host:
            self._on_host.difference_update(keys)

    def remove(self, keys: Iterable[int]) -> None:
        keys = list(keys)
        self._blocks.difference_update(keys)
        self._on_host.difference_update(keys)

    def clear(self) -> None:
        self._blocks.clear()
        self._on_host.clear()

    def overlap(self, chain: Chain) -> Overlap:
        if self._window is not None:
            return self._window_overlap(chain.keys, self._window)
        depth = chain.depth_in(self._blocks)
        if not depth or chain.keys[depth - 1] not in self._on_host:
            return Overlap(depth, 0)
        on_device = bisect_left(chain.keys, True, hi=depth, key=self._on_host.__contains__)
        return Overlap(depth, depth - on_device)

    def _window_overlap(self, keys: list[int], window: int) -> Overlap:
        """A prefix is of use if its last window is there, whatever became of its start."""
        stop = len(keys)
        while stop:
            first = max(0, stop * self.tokens_per_block - window + 1) // self.tokens_per_block
            hole = next((i for i in range(first, stop) if keys[i] not in self._blocks), None)
            if hole is None:
                return Overlap(stop, len(self._on_host.intersection(keys[first:stop])))
            stop = hole
        return Overlap(0, 0)


class EventFeed:
    """Applies one connection's bytes to an index. It does no I/O."""

    def __init__(self, index: BlockIndex) -> None:
        self.epoch: str | None = None
        self.needs_snapshot = False  # the caller gets one by connecting again
        self._index = index
        self._next_id: int | None = None
        self._compatible = True
        self._unpacker = msgpack.Unpacker(max_buffer_size=MAX_MESSAGE_BYTES)

    def receive(self, data: bytes) -> WorkerStatus | None:
        """The newest status that `data` completes, if any."""
        try:
            self._unpacker.feed(data)
            messages = msgspec.convert(list(self._unpacker), list[events.Message])
        except (ValueError, msgpack.UnpackException, msgspec.ValidationError) as error:
            raise StreamError(f"unreadable event stream: {error!r}") from None
        status = None
        for message in messages:
            # A connection is to one process, so another epoch's messages can only be stale.
            self.epoch = self.epoch or message.epoch
            if message.epoch != self.epoch:
                continue
            if isinstance(message, Snapshot):
                self._load(message)
            else:
                self._update(message)
                status = message.status
        return status

    def close(self) -> None:
        if not self._index.degraded:
            self._index.degrade("the event stream is closed")

    def _load(self, snapshot: Snapshot) -> None:
        self.needs_snapshot, self._next_id = False, snapshot.next_id
        self._compatible = snapshot.hash_version == HASH_VERSION
        if not self._compatible:
            self._index.degrade(f"hash version differs: {snapshot.hash_version} and {HASH_VERSION}")
            return
        self._index.restart(snapshot.tokens_per_block, snapshot.window)
        self._index.store(snapshot.device)
        self._index.store(snapshot.host, Tier.HOST)

    def _update(self, update: Update) -> None:
        if not self._compatible:
            return
        first_id = update.next_id - len(update.events)
        if self._next_id is None or first_id > self._next_id or self.needs_snapshot:
            self.needs_snapshot = True
            self._index.lag = update.next_id - (self._next_id or 0)
            self._index.degrade("events were lost; waiting for a snapshot")
            return
        for event in update.events[self._next_id - first_id :]:  # repeats are skipped
            match event:
                case events.Stored():
                    self._index.store(event.keys, event.tier)
                case events.Removed():
                    self._index.remove(event.keys)
                case events.Cleared():
                    self._index.clear()
        self._next_id = max(self._next_id, update.next_id)
