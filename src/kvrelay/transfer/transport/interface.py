"""What every transport does. tests/transports holds each of them to this."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvrelay.core.errors import TransferError

Addresses = NDArray[np.int64]

STOP_POLL_SECONDS = 0.05  # every wait for a peer looks at its `stop` event this often
MIB = 1 << 20
# For transports in which the CPU copies: one core cannot fill a memory bus or a fast network.
COPYING_THREADS = min(max(len(os.sched_getaffinity(0)) // 2, 2), 8)


class Region(NamedTuple):
    """Memory that its owner keeps allocated for as long as a transport knows of it."""

    address: int
    nbytes: int
    gpu: int | None = None  # the device's index, or None for host memory

    @classmethod
    def of(cls, array: NDArray[np.generic]) -> Self:
        return cls(array.ctypes.data, array.nbytes)


class Pieces(NamedTuple):
    """Stretches of memory to copy. Each lies within one region on either side."""

    theirs: Addresses
    ours: Addresses
    nbytes: Addresses

    @classmethod
    def one(cls, theirs: int, ours: int, nbytes: int) -> Self:
        return cls(*np.array([[theirs], [ours], [nbytes]], np.int64))


NOTHING = Pieces(*np.empty((3, 0), np.int64))


class Regions:
    """Finds the region that holds each piece."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self.sorted = sorted(regions, key=lambda region: region.address)
        self._starts = np.array([region.address for region in self.sorted], np.int64)
        self._sizes = np.array([0, *(region.nbytes for region in self.sorted)], np.int64)

    def holding(self, addresses: Addresses, nbytes: Addresses) -> NDArray[np.intp]:
        """Indices into `sorted`."""
        after = np.searchsorted(self._starts, addresses, "right")
        if after.all():
            room = self._sizes[after] - (addresses - self._starts[after - 1])
            if ((nbytes > 0) & (nbytes <= room)).all():
                return after - 1
        raise TransferError("a read reaches outside the memory that was exposed")


class Exposure(ABC):
    """Regions that one peer may read, until `close`."""

    descriptor: bytes  # what that peer passes to `connect`

    @abstractmethod
    def close(self) -> None: ...


class Connection(ABC):
    """Reads one exposure. One thread at a time may use it."""

    name: str  # what carries the bytes, such as "cma" or "rc_verbs"

    @abstractmethod
    def read(self, pieces: Pieces) -> None:
        """Copy the pieces here, and block until that has ended.

        Whether it returns or raises TransferError, nothing can write to them afterwards. It raises
        soon after `stop` is set, even if the peer is frozen. After an error, only `close` is left.
        """

    @abstractmethod
    def close(self) -> None: ...


class MappedConnection(Connection):
    """The peer's memory is mapped into this process, so kernels can read it too."""

    @abstractmethod
    def locate(self, theirs: Addresses, nbytes: Addresses) -> Addresses:
        """Where they find those pieces, until `close`."""


class Transport(NamedTuple):
    """What a transport can do. Its name is for people, and for telling the peer which is meant.

    `expose` and `connect` block, and raise TransferError where the transport cannot serve.
    """

    name: str
    expose: Callable[[Sequence[Region]], Exposure]
    # Takes a descriptor, the regions here that reads will fill, and the event `stop`.
    connect: Callable[[bytes, Sequence[Region], threading.Event], Connection]
    memory: frozenset[str]  # the kinds that it reads and fills: "cpu", "cuda"
    crosses_hosts: bool
    shortest_piece: int  # bytes; shorter pieces are quicker to gather than to read one by one
    connections: int  # that are worth using side by side
    read_bytes: int  # a read that pays for its overhead, and so the longest that another waits
    is_allowed: Callable[[], bool] = lambda: True  # by this process's environment
    reaches_adapter: Callable[[], bool] = lambda: False  # one of this host's, for RDMA. It blocks
    one_sided: bool = True  # or else the peer sends the bytes, on the socket that asks for them
    maps: bool = False  # its connections are `MappedConnection`s
    backend: str | None = None  # the value of that setting which puts it first


def raise_if_stopped(stop: threading.Event) -> None:
    if stop.is_set():
        raise TransferError("the read was stopped")
