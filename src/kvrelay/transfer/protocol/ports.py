"""What the state machines need from outside, besides a clock. A simulation has its own of each."""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from kvrelay.core.layout import KVLayout
from kvrelay.transfer.geometry.overlap import Alias
from kvrelay.transfer.protocol.messages import Word


class Wire(Protocol):
    """A control connection."""

    def send(self, message: Struct, /) -> None: ...

    def close(self) -> None: ...


class Event(Protocol):
    """Such as a `torch.cuda.Event` that has been recorded."""

    def query(self) -> bool: ...


class Memory(Protocol):
    """Rank 0's pool."""

    layout: KVLayout
    itemsizes: Sequence[int]  # bytes of a number, for each group
    capacities: Sequence[int]  # blocks, for each group
    aliases: Sequence[Alias]  # between groups that share memory

    def check_thread(self) -> None:
        """Raises RuntimeError if the caller is not on the event loop."""

    def check_unmoved(self) -> None:
        """Raises ValueError if a tensor is no longer where it was."""

    def after_kernels(self, job: int, event: Event | None, then: Callable[[], None]) -> None:
        """Call `then`, perhaps at once, when `event` or the caller's queued kernels have ended.

        The calls for one job keep their order.
        """


class OwnWords(Protocol):
    """The sender's lease table. See transport/lease_table.py."""

    descriptor: bytes

    def add(self) -> Word: ...

    def clear(self, word: Word) -> None: ...


class PeerWords(Protocol):
    """A sender's lease table, in a receiver on the same host."""

    def holds(self, word: Word) -> bool: ...

    def close(self) -> None: ...
