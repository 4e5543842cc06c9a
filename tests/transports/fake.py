"""The simulation's transport: it reads within one process, from a peer that a test controls."""

import ctypes
import itertools
import weakref

from kvrelay.core.errors import TransferError
from kvrelay.transfer.transport.interface import (
    STOP_POLL_SECONDS,
    Connection,
    Exposure,
    Regions,
    Transport,
    raise_if_stopped,
)

_exposures = weakref.WeakValueDictionary()
_numbers = itertools.count()


class FakeExposure(Exposure):
    def __init__(self, regions):
        self.regions, self.descriptor = Regions(regions), b"%d" % next(_numbers)
        self.frozen = self.closed = False
        _exposures[self.descriptor] = self

    def close(self):
        self.closed = True


class FakeConnection(Connection):
    name = "fake"

    def __init__(self, descriptor, ours, stop):
        self._peer, self._ours, self._stop = _exposures[descriptor], Regions(ours), stop

    def read(self, pieces):
        while self._peer.frozen:
            self._stop.wait(STOP_POLL_SECONDS)
            raise_if_stopped(self._stop)
        if self._peer.closed:
            raise TransferError("the peer is gone")
        self._peer.regions.holding(pieces.theirs, pieces.nbytes)
        self._ours.holding(pieces.ours, pieces.nbytes)
        for theirs, ours, nbytes in zip(*(column.tolist() for column in pieces), strict=True):
            ctypes.memmove(ours, theirs, nbytes)

    def close(self):
        pass


TRANSPORT = Transport("fake", FakeExposure, FakeConnection, frozenset(["cpu"]), True, 0, 1, 1 << 20)
