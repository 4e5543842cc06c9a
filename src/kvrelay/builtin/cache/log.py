"""The one record of what a worker's prefix cache gains and loses."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from kvrelay.core import events
from kvrelay.core.events import Tier
from kvrelay.core.hashing import key_of


class BlocksStored(Struct, frozen=True):
    """A chain of new blocks on the device, the first of which starts at `tokens[start]`."""

    digests: list[bytes]
    parent: bytes | None
    salt: str | None
    tokens: Sequence[int]  # the sequence's own list: a listener copies the part that it keeps
    start: int


class PartStored(Struct, frozen=True):
    """A block that is not full: it starts where a window does, or ends where a sequence did.

    The event formats for other routers leave it out.
    """

    digest: bytes


class BlocksMoved(Struct, frozen=True):
    digests: list[bytes]
    tier: Tier  # where they are now


class BlocksRemoved(Struct, frozen=True):
    digests: list[bytes]
    tier: Tier  # where they were


class CacheCleared(Struct, frozen=True):
    pass


Change = BlocksStored | PartStored | BlocksMoved | BlocksRemoved | CacheCleared


class EventLog:
    """Tells the listeners of each change. They must neither block nor raise."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[Change], None]] = []

    def append(self, change: Change) -> None:
        for listener in self.listeners:
            listener(change)


def as_event(change: Change) -> events.Event:
    """A change as routers learn of it: by keys alone."""
    match change:
        case BlocksStored(digests):
            return events.Stored(list(map(key_of, digests)))
        case PartStored(digest):
            return events.Stored([key_of(digest)])
        case BlocksMoved(digests, tier):
            return events.Stored(list(map(key_of, digests)), tier)
        case BlocksRemoved(digests):
            return events.Removed(list(map(key_of, digests)))
        case CacheCleared():
            return events.Cleared()
