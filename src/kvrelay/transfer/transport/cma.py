"""Cross-memory attach: the kernel copies from another process on this host.

That is one pass, and one system call for a thousand pieces. The other process does nothing.
"""

import ctypes
import os
import secrets
import threading
from collections.abc import Sequence

import msgspec
import numpy as np

from kvrelay.core.errors import TransferError
from kvrelay.transfer.transport.interface import (
    COPYING_THREADS,
    MIB,
    Connection,
    Exposure,
    Pieces,
    Region,
    Transport,
)

_MOST_PIECES = os.sysconf("SC_IOV_MAX")
_PR_SET_PTRACER, _PR_SET_PTRACER_ANY = 0x59616D61, ctypes.c_ulong(-1)

_libc = ctypes.CDLL(None, use_errno=True)
_read = _libc.process_vm_readv
_read.restype = ctypes.c_ssize_t
_read.argtypes = [ctypes.c_size_t] * 6


class _Descriptor(msgspec.Struct, array_like=True):
    pid: int
    mark_address: int
    mark: int  # tells the process from any other that has or gets its pid


class CmaExposure(Exposure):
    def __init__(self, regions: Sequence[Region]) -> None:
        # Under Yama only a parent could read. This fails, harmlessly, where there is no Yama.
        _libc.prctl(_PR_SET_PTRACER, _PR_SET_PTRACER_ANY, 0, 0, 0)
        mark = secrets.randbits(63)
        self._mark = np.array([mark], np.int64)
        descriptor = _Descriptor(os.getpid(), self._mark.ctypes.data, mark)
        self.descriptor = msgspec.msgpack.encode(descriptor)

    def close(self) -> None:
        self._mark[0] = 0


class CmaConnection(Connection):
    """A read never waits for the peer, and any number of threads may read at once."""

    name = "cma"

    def __init__(self, descriptor: bytes, ours: Sequence[Region], stop: threading.Event) -> None:
        self._peer = msgspec.msgpack.decode(descriptor, type=_Descriptor)
        self.read(Pieces(*np.empty((3, 0), np.int64)))

    def read(self, pieces: Pieces) -> None:
        mark = ctypes.c_int64()
        # Two arrays of iovec. The mark comes last, so it shows that the peer outlived the read.
        ours, theirs = vectors = np.empty((2, len(pieces.nbytes) + 1, 2), np.int64)
        ours[:-1, 0], theirs[:-1, 0], vectors[:, :-1, 1] = pieces.ours, pieces.theirs, pieces.nbytes
        vectors[:, -1] = (ctypes.addressof(mark), 8), (self._peer.mark_address, 8)
        start = vectors.ctypes.data
        for first in range(0, len(ours), _MOST_PIECES):
            lengths, here = ours[first : first + _MOST_PIECES, 1], start + 16 * first
            count = len(lengths)
            copied = _read(self._peer.pid, here, count, here + ours.nbytes, count, 0)
            if copied != lengths.sum():
                cause = os.strerror(ctypes.get_errno()) if copied < 0 else "a piece is not mapped"
                raise TransferError(f"cma cannot read process {self._peer.pid}: {cause}")
        if mark.value != self._peer.mark:
            raise TransferError(f"process {self._peer.pid} is not the sender, or no longer")

    def close(self) -> None:
        """It holds nothing."""


TRANSPORT = Transport(
    "cma",
    CmaExposure,
    CmaConnection,
    frozenset(["cpu"]),
    crosses_hosts=False,
    shortest_piece=4096,
    connections=COPYING_THREADS,
    read_bytes=8 * MIB,
)
