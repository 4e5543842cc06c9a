"""Reads over a plain socket. A thread of the exposing process sends what it is asked for.

The kernel gathers the pieces on one side and scatters them on the other, without the GIL. A read
can also carry a request, for the owner of the port to answer.
"""

import contextlib
import ctypes
import errno
import hmac
import logging
import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np

from kvrelay.core.errors import ConfigError, TransferError
from kvrelay.transfer.lifetime import keep_from_children
from kvrelay.transfer.transport import environment
from kvrelay.transfer.transport.interface import (
    COPYING_THREADS,
    MIB,
    NOTHING,
    STOP_POLL_SECONDS,
    Addresses,
    Connection,
    Exposure,
    Pieces,
    Region,
    Regions,
    Transport,
    raise_if_stopped,
)

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10
MAX_FRAME_BYTES = 16 << 20

_TOKEN_BYTES = 16
_ASK = struct.Struct("<II")  # the request's length and the number of pieces; then both
_ANSWER = struct.Struct("<?I")  # success and the length of the reply or error; then that, and KV
_MOST_PIECES = os.sysconf("SC_IOV_MAX")
_NEVER = threading.Event()


def _ignore() -> None:
    pass


class Address(msgspec.Struct, array_like=True, frozen=True):
    endpoints: list[tuple[str, int]]
    token: bytes  # a connection begins with it


class Session:
    """What one connection may read, and how its requests are answered."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self.regions = Regions(regions)

    def handle(self, request: bytes) -> bytes | Iterator[memoryview]:
        """A reply, or buffers to send one by one, which the peer takes with `receive_into`."""
        raise TransferError("this port takes no requests")

    def close(self) -> None:
        """The connection has ended."""


class TcpServer(Exposure):
    """Each connection has a thread, so a frozen peer holds up no other."""

    def __init__(
        self,
        new_session: Callable[[], Session],
        hosts: Sequence[str] = ("127.0.0.1",),
        ports: range = range(1),
    ) -> None:
        self._new_session = new_session
        self._threads: dict[socket.socket, threading.Thread] = {}
        self._lock = threading.Lock()
        self._closed = False
        listeners = [_listen(host, ports) for host in hosts]
        endpoints = [listener.getsockname()[:2] for listener in listeners]
        self.address = Address(endpoints, secrets.token_bytes(_TOKEN_BYTES))
        self.descriptor = msgspec.msgpack.encode(self.address)
        for listener in listeners:
            self._start(self._accept, listener)

    def stop(self) -> None:
        """Its threads end soon, and close their sockets."""
        with self._lock:
            self._closed = True
            for sock in self._threads:
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Blocks until no thread touches the exposed memory."""
        self.stop()
        for thread in list(self._threads.values()):
            thread.join()

    def _start(self, serve: Callable[[socket.socket], None], sock: socket.socket) -> None:
        def run() -> None:
            with sock:
                try:
                    with contextlib.suppress(OSError, TransferError):  # the peer has left
                        serve(sock)
                finally:
                    with self._lock:
                        del self._threads[sock]

        with self._lock, contextlib.ExitStack() as unless_served:
            keep_from_children(unless_served.enter_context(sock).fileno())
            if not self._closed:
                thread = threading.Thread(target=run, name="kvrelay-port", daemon=True)
                thread.start()
                self._threads[sock] = thread
                unless_served.pop_all()

    def _accept(self, listener: socket.socket) -> None:
        while not self._closed:
            try:
                self._start(self._serve, listener.accept()[0])
            except (OSError, RuntimeError) as error:
                if not self._closed:  # out of descriptors or threads, and that passes
                    log.warning("cannot accept a connection for KV: %s", error)
                    _NEVER.wait(1)

    def _serve(self, sock: socket.socket) -> None:
        sock.settimeout(CONNECT_SECONDS)
        if not hmac.compare_digest(_receive(sock, _TOKEN_BYTES), self.address.token):
            return
        _tune(sock)
        with contextlib.closing(self._new_session()) as session:
            while True:
                _answer(sock, session)


def _answer(sock: socket.socket, session: Session) -> None:
    length, count = _ASK.unpack(_receive(sock, _ASK.size))
    frame = _receive(sock, length + 16 * count)
    addresses, nbytes = np.frombuffer(frame, "<i8", offset=length).reshape(2, count)
    try:
        reply = session.handle(frame[:length]) if length else b""
        if count:
            session.regions.holding(addresses, nbytes)
    except Exception as error:  # whatever it was, the peer must hear of it
        cause = str(error).encode()
        sock.sendall(_ANSWER.pack(False, len(cause)) + cause)
        return
    if isinstance(reply, bytes):
        sock.sendall(_ANSWER.pack(True, len(reply)) + reply, socket.MSG_MORE * bool(count))
        _move(_libc.sendmsg, socket.MSG_NOSIGNAL, sock, addresses, nbytes, _NEVER)
    else:
        sock.sendall(_ANSWER.pack(True, 0), socket.MSG_MORE)
        for buffer in reply:
            sock.sendall(buffer)


class TcpConnection(Connection):
    name = "tcp"

    def __init__(self, endpoint: tuple[str, int], token: bytes, stop: threading.Event) -> None:
        self.on_progress: Callable[[], None] = _ignore  # called whenever bytes of a read arrive
        self._stop, self._peer = stop, "{}:{}".format(*endpoint)
        try:
            self._sock = socket.create_connection(endpoint, CONNECT_SECONDS)
            keep_from_children(self._sock.fileno())
            self._sock.sendall(token)
        except OSError as error:
            raise TransferError(f"cannot reach the KV port {self._peer}: {error}") from None
        _tune(self._sock)
        # The kernel's own timeouts, unlike Python's, leave a call free to wait for all its bytes.
        timeval = struct.pack("ll", 0, int(1e6 * STOP_POLL_SECONDS))
        for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
            self._sock.setsockopt(socket.SOL_SOCKET, option, timeval)

    def read(self, pieces: Pieces) -> None:
        self.ask(b"", pieces)

    def ask(self, request: bytes, pieces: Pieces = NOTHING) -> bytes:
        """The session's reply to `request`. The pieces are read once it has been handled."""
        places = np.stack([pieces.theirs, pieces.nbytes]).astype("<i8").tobytes()
        try:
            _send(
                self._sock, _ASK.pack(len(request), len(pieces.ours)) + request + places, self._stop
            )
            succeeded, length = _ANSWER.unpack(_receive(self._sock, _ANSWER.size, self._stop))
            reply = _receive(self._sock, length, self._stop)
            if not succeeded:
                raise TransferError(reply[:500].decode(errors="replace"))
            targets, watchers = (pieces.ours, pieces.nbytes), (self._stop, self.on_progress)
            _move(_libc.recvmsg, socket.MSG_WAITALL, self._sock, *targets, *watchers)
        except OSError as error:
            raise TransferError(f"the connection to {self._peer} failed: {error}") from None
        return reply

    def receive_into(self, buffer: memoryview) -> None:
        try:
            _receive_into(self._sock, buffer, self._stop, self.on_progress)
        except OSError as error:
            raise TransferError(f"the connection to {self._peer} failed: {error}") from None

    def close(self) -> None:
        self._sock.close()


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


def _move(
    call: Callable[..., int],
    flags: int,
    sock: socket.socket,
    addresses: Addresses,
    nbytes: Addresses,
    stop: threading.Event,
    on_progress: Callable[[], None] = _ignore,
) -> None:
    """Send or receive all the pieces. Python's own calls would need an object for each."""
    vectors = np.stack([addresses, nbytes], 1)
    while len(batch := vectors[:_MOST_PIECES]):
        raise_if_stopped(stop)
        message = _MessageHeader(iov=batch.ctypes.data, iovlen=len(batch))
        moved = call(sock.fileno(), ctypes.byref(message), flags)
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


def _send(sock: socket.socket, data: bytes, stop: threading.Event) -> None:
    while data:
        raise_if_stopped(stop)
        with contextlib.suppress(BlockingIOError):
            data = data[sock.send(data) :]


def _receive(sock: socket.socket, nbytes: int, stop: threading.Event = _NEVER) -> bytes:
    if nbytes > MAX_FRAME_BYTES:
        raise ConnectionError(f"a frame is over {MAX_FRAME_BYTES} bytes")
    _receive_into(sock, memoryview(data := bytearray(nbytes)), stop)
    return bytes(data)


def _receive_into(
    sock: socket.socket,
    buffer: memoryview,
    stop: threading.Event,
    on_progress: Callable[[], None] = _ignore,
) -> None:
    while buffer:
        raise_if_stopped(stop)
        with contextlib.suppress(BlockingIOError):
            if not (received := sock.recv_into(buffer, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the peer closed it")
            buffer = buffer[received:]
            on_progress()


def _tune(sock: socket.socket) -> None:
    sock.settimeout(None)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A host that vanishes closes nothing, and its connections would keep their buffers for ever.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
        sock.setsockopt(socket.IPPROTO_TCP, option, 30)


def _listen(host: str, ports: range) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    cause = "the range is empty"
    for port in ports:
        try:
            return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        except (OSError, OverflowError) as error:
            cause = str(error)
    raise ConfigError(f"cannot listen for KV on {host}; check ucx_port_range: {cause}")


def _connect(descriptor: bytes, ours: Sequence[Region], stop: threading.Event) -> TcpConnection:
    address = msgspec.msgpack.decode(descriptor, type=Address)
    return TcpConnection(address.endpoints[0], address.token, stop)


TRANSPORT = Transport(
    "tcp",
    lambda regions: TcpServer(lambda: Session(regions)),
    _connect,
    frozenset(["cpu"]),
    crosses_hosts=True,
    shortest_piece=2048,
    connections=COPYING_THREADS,
    read_bytes=8 * MIB,
    is_allowed=lambda: environment.is_allowed("tcp"),
    one_sided=False,
)
