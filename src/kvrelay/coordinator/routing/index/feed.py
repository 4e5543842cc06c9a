"""Keeps a worker's index true from the bytes of its event stream."""

import msgpack
import msgspec

from kvrelay.coordinator.routing.index.blocks import BlockIndex
from kvrelay.core import events
from kvrelay.core.errors import KVRelayError
from kvrelay.core.events import Snapshot, Tier, Update, WorkerStatus
from kvrelay.core.hashing import HASH_VERSION

MAX_MESSAGE_BYTES = 256 << 20  # a snapshot of 29 million blocks


class StreamError(KVRelayError):
    """A worker's event stream is not what it should be."""


class EventFeed:
    """Applies one connection's bytes to an index. It does no I/O."""

    def __init__(self, index: BlockIndex) -> None:
        self.epoch: str | None = None
        self.needs_snapshot = False  # the caller gets one by connecting again
        self._index = index
        self._next_id: int | None = None
        self._routable = True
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
        self._routable = snapshot.hash_version == HASH_VERSION and snapshot.reuse
        if self._routable:
            self._index.restart(snapshot.tokens_per_block, snapshot.window)
            self._index.store(snapshot.device)
            self._index.store(snapshot.host, Tier.HOST)
        elif snapshot.reuse:
            self._index.degrade(f"hash version differs: {snapshot.hash_version} and {HASH_VERSION}")
        else:
            self._index.degrade("enable_block_reuse is off")

    def _update(self, update: Update) -> None:
        if not self._routable:
            return
        first_id = update.next_id - len(update.events)
        if self._next_id is None or first_id > self._next_id or self.needs_snapshot:
            self.needs_snapshot = True
            self._index.lag = update.next_id - (self._next_id or 0)
            self._index.degrade("events were lost; waiting for a snapshot")
            return
        for event in update.events[self._next_id - first_id :]:  # repeats are skipped
            self._index.apply(event)
        self._next_id = max(self._next_id, update.next_id)
