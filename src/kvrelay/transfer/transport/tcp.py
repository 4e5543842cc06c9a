"""Reads over a plain socket. A thread of the exposing process sends what it is asked for.

A read can also carry a request, for the owner of the port to answer.
"""

import contextlib
import hmac
import logging
import secrets
import socket
import ssl
import struct
import threading
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np

from kvrelay.core.config import TlsConfig
from kvrelay.core.errors import ConfigError, TransferError
from kvrelay.core.tls import credentials, explain, log_refusal
from kvrelay.transfer.lifetime import keep_from_children
from kvrelay.transfer.transport import environment
from kvrelay.transfer.transport.interface import (
    COPYING_THREADS,
    MIB,
    NOTHING,
    STOP_POLL_SECONDS,
    Connection,
    Exposure,
    Pieces,
    Region,
    Regions,
    Transport,
)
from kvrelay.transfer.transport.sealed import SealedStream, exchange_keys
from kvrelay.transfer.transport.stream import PlainStream, ignore

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10

_TOKEN_BYTES = 16
_ASK = struct.Struct("<II")  # the request's length and the number of pieces; then both
_ANSWER = struct.Struct("<?I")  # success and the length of the reply or error; then that, and KV
_NEVER = threading.Event()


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
        tls: TlsConfig | None = None,
    ) -> None:
        self._new_session, self._tls = new_session, tls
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
        stream = PlainStream(sock, _NEVER)
        if self._tls:
            host, context = sock.getpeername()[0], credentials(self._tls).for_members
            try:
                stream = SealedStream(sock, _NEVER, *exchange_keys(sock, context, _NEVER))
            except ssl.SSLError as error:
                if not isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError):  # it has left
                    log_refusal(host, explain(error))
                return
        if not hmac.compare_digest(stream.receive(_TOKEN_BYTES), self.address.token):
            return
        _tune(sock)
        with contextlib.closing(self._new_session()) as session:
            while True:
                _answer(stream, session)


def _answer(stream: PlainStream, session: Session) -> None:
    length, count = _ASK.unpack(stream.receive(_ASK.size))
    frame = stream.receive(length + 16 * count)
    addresses, nbytes = np.frombuffer(frame, "<i8", offset=length).reshape(2, count)
    try:
        reply = session.handle(frame[:length]) if length else b""
        if count:
            session.regions.holding(addresses, nbytes)
    except Exception as error:  # whatever it was, the peer must hear of it
        cause = str(error).encode()
        stream.send(_ANSWER.pack(False, len(cause)), cause)
        return
    if isinstance(reply, bytes):
        stream.send(_ANSWER.pack(True, len(reply)), reply, more=bool(count))
        stream.send_pieces(addresses, nbytes)
    else:
        stream.send(_ANSWER.pack(True, 0), more=True)
        for buffer in reply:
            stream.send_buffer(buffer)


class TcpConnection(Connection):
    name = "tcp"

    def __init__(
        self,
        endpoint: tuple[str, int],
        token: bytes,
        stop: threading.Event,
        tls: TlsConfig | None = None,
    ) -> None:
        self.on_progress: Callable[[], None] = ignore  # called whenever bytes of a read arrive
        self._peer = "{}:{}".format(*endpoint)
        try:
            with contextlib.ExitStack() as on_error:
                sock = on_error.enter_context(socket.create_connection(endpoint, CONNECT_SECONDS))
                keep_from_children(sock.fileno())
                self._sock, self._stream = sock, PlainStream(sock, stop)
                if tls:
                    sock.settimeout(STOP_POLL_SECONDS)
                    keys = exchange_keys(sock, credentials(tls).dialling, stop, endpoint[0])
                    self._stream = SealedStream(sock, stop, *keys)
                self._stream.send(token)
                on_error.pop_all()
        except OSError as error:
            raise TransferError(
                f"cannot reach the KV port {self._peer}: {explain(error)}"
            ) from None
        _tune(self._sock)
        # The kernel's own timeouts, unlike Python's, leave a call free to wait for all its bytes.
        timeval = struct.pack("ll", 0, int(1e6 * STOP_POLL_SECONDS))
        for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
            self._sock.setsockopt(socket.SOL_SOCKET, option, timeval)

    def read(self, pieces: Pieces) -> None:
        self.ask(b"", pieces)

    def ask(self, request: bytes, pieces: Pieces = NOTHING) -> bytes:
        """The session's reply to `request`. The pieces are read once it has been handled."""
        places = pieces.theirs.astype("<i8").tobytes() + pieces.nbytes.astype("<i8").tobytes()
        try:
            self._stream.send(_ASK.pack(len(request), len(pieces.ours)), request + places)
            succeeded, length = _ANSWER.unpack(self._stream.receive(_ANSWER.size))
            reply = self._stream.receive(length)
            if not succeeded:
                raise TransferError(reply[:500].decode(errors="replace"))
            self._stream.receive_pieces(pieces.ours, pieces.nbytes, self.on_progress)
        except OSError as error:
            raise TransferError(f"the connection to {self._peer} failed: {error}") from None
        return reply

    def receive_into(self, buffer: memoryview) -> None:
        try:
            self._stream.receive_into(buffer, self.on_progress)
        except OSError as error:
            raise TransferError(f"the connection to {self._peer} failed: {error}") from None

    def close(self) -> None:
        self._sock.close()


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
