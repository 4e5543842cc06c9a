"""A KV connection's socket, and how bytes cross it in the clear.

The kernel gathers the pieces on one side and scatters them on the other, without the GIL.
"""

import contextlib
import ctypes
import errno
import os
import socket
import threading
from collections.abc import Callable

import numpy as np

from kvrelay.transfer.transport.interface import Addresses, raise_if_stopped

MAX_FRAME_BYTES = 16 << 20

_MOST_PIECES = os.sysconf("SC_IOV_MAX")


def ignore() -> None:
    pass


class PlainStream:
    """Each call blocks until it is done or `stop` is set, and raises OSError if the peer leaves."""

    def __init__(self, sock: socket.socket, stop: threading.Event) -> None:
        self._sock, self._stop = sock, stop

    def send(self, *parts: bytes, more: bool = False) -> None:
        """The peer takes each part with a call of its own. `more` says that KV follows at once."""
        self._send(memoryview(b"".join(parts)), more)

    def send_buffer(self, buffer: memoryview) -> None:
        self._send(buffer)

    def send_pieces(self, addresses: Addresses, nbytes: Addresses) -> None:
        self._move(_libc.sendmsg, socket.MSG_NOSIGNAL, addresses, nbytes, ignore)

    def receive(self, nbytes: int) -> bytes:
        if nbytes > MAX_FRAME_BYTES:
            raise ConnectionError(f"a frame is over {MAX_FRAME_BYTES} bytes")
        self.receive_into(memoryview(data := bytearray(nbytes)), ignore)
        return bytes(data)

    def receive_into(self, buffer: memoryview, on_progress: Callable[[], None]) -> None:
        while buffer:
            raise_if_stopped(self._stop)
            with contextlib.suppress(BlockingIOError):
                if not (received := self._sock.recv_into(buffer, 0, socket.MSG_WAITALL)):
                    raise ConnectionError("the peer closed it")
                buffer = buffer[received:]
                on_progress()

    def receive_pieces(
        self, addresses: Addresses, nbytes: Addresses, on_progress: Callable[[], None]
    ) -> None:
        self._move(_libc.recvmsg, socket.MSG_WAITALL, addresses, nbytes, on_progress)

    def _send(self, data: memoryview, more: bool = False) -> None:
        while data:
            raise_if_stopped(self._stop)
            with contextlib.suppress(BlockingIOError):
                data = data[self._sock.send(data, socket.MSG_MORE * more) :]

    def _move(
        self,
        call: Callable[..., int],
        flags: int,
        addresses: Addresses,
        nbytes: Addresses,
        on_progress: Callable[[], None],
    ) -> None:
        """Send or receive all the pieces. Python's own calls would need an object for each."""
        if not len(addresses):
            return
        vectors = np.stack([addresses, nbytes], 1)
        while len(batch := vectors[:_MOST_PIECES]):
            raise_if_stopped(self._stop)
            message = _MessageHeader(iov=batch.ctypes.data, iovlen=len(batch))
            moved = call(self._sock.fileno(), ctypes.byref(message), flags)
            if moved == 0:
                raise ConnectionError("the peer closed it")
            if moved < 0 and (code := ctypes.get_errno()) not in (errno.EAGAIN, errno.EINTR):
                raise OSError(code, os.strerror(code))
            if moved > 0:
                on_progress()
            left = batch[:, 1].cumsum() - max(moved, 0)
            vectors = vectors[(whole := left.searchsorted(0, "right")) :]
            if whole < len(batch):
                vectors[0] = vectors[0].sum() - left[whole], left[whole]


class _MessageHeader(ctypes.Structure):
    """struct msghdr."""

    _fields_ = (
        ("name", ctypes.c_void_p),
        ("namelen", ctypes.c_uint32),
        ("iov", ctypes.c_void_p),
        ("iovlen", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("controllen", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


_libc = ctypes.CDLL(None, use_errno=True)
_libc.sendmsg.restype = _libc.recvmsg.restype = ctypes.c_ssize_t
