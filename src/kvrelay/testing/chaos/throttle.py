"""Slows a process's TCP connections from outside it. Traffic shaping would need root."""

import contextlib
import ctypes
import os
import socket

import psutil

_PIDFD_GETFD = 438  # the system call's number, on every architecture
_SO_MAX_PACING_RATE = 47
_libc = ctypes.CDLL(None, use_errno=True)


def throttle(pid: int, bytes_per_second: int) -> None:
    """The kernel then paces what each connection sends, for as long as the process lives."""
    parent = psutil.Process(pid)
    # A listener hands its rate on. The second pass is for what it accepted before it had one.
    for process in 2 * [parent, *parent.children(recursive=True)]:
        for connection in process.net_connections("tcp"):
            with (
                contextlib.suppress(OSError),  # it has been closed since
                socket.socket(fileno=_borrow(process.pid, connection.fd)) as borrowed,
            ):
                borrowed.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, bytes_per_second)


def check_throttling(pid: int) -> None:
    """Raises OSError unless this process may debug that one, which containers often forbid."""
    os.close(_borrow(pid, 1))


def _borrow(pid: int, descriptor: int) -> int:
    process = os.pidfd_open(pid)
    try:
        if (copy := int(_libc.syscall(_PIDFD_GETFD, process, descriptor, 0))) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return copy
    finally:
        os.close(process)
