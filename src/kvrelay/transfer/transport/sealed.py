"""A KV connection under TLS. Python's `ssl` is too slow for KV, so it carries only the keys.

After the handshake each side draws a key, and sends it. Both then leave TLS, and all that follows
is in records of AES-GCM, whose nonces count them. Both sides know every length, so none is sent.
"""

import contextlib
import ctypes
import itertools
import secrets
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvrelay.transfer.lifetime import keep_from_children
from kvrelay.transfer.transport.interface import MIB, Addresses, raise_if_stopped
from kvrelay.transfer.transport.stream import PlainStream

T = TypeVar("T")

RECORD_BYTES = MIB  # it stays in a core's cache between the cipher and the kernel
TAG_BYTES = 16
_KEY_BYTES = 32
_NONCE_BYTES = 12


class SealedStream(PlainStream):
    """A record that is altered, repeated or out of order raises ConnectionError."""

    def __init__(
        self, sock: socket.socket, stop: threading.Event, our_key: bytes, their_key: bytes
    ) -> None:
        super().__init__(sock, stop)
        self._ours, self._theirs = AESGCM(our_key), AESGCM(their_key)
        self._sent, self._received = _nonces(), _nonces()
        self._record = np.empty(RECORD_BYTES + TAG_BYTES, np.uint8).data  # paged in as it is used

    def send(self, *parts: bytes, more: bool = False) -> None:
        records = itertools.chain.from_iterable(_records(memoryview(part)) for part in parts)
        sealed = (self._ours.encrypt(next(self._sent), plain, None) for plain in records)
        super().send(*sealed, more=more)

    def send_buffer(self, buffer: memoryview) -> None:
        for plain in _records(buffer):
            record = self._record[: len(plain) + TAG_BYTES]
            self._ours.encrypt_into(next(self._sent), plain, None, record)
            super().send_buffer(record)

    def send_pieces(self, addresses: Addresses, nbytes: Addresses) -> None:
        for piece in _pieces(addresses, nbytes):
            self.send_buffer(piece)

    def receive_into(self, buffer: memoryview, on_progress: Callable[[], None]) -> None:
        for plain in _records(buffer):
            super().receive_into(record := self._record[: len(plain) + TAG_BYTES], on_progress)
            try:
                self._theirs.decrypt_into(next(self._received), record, None, plain)
            except InvalidTag:
                raise ConnectionError("a chunk was altered, repeated or out of order") from None

    def receive_pieces(
        self, addresses: Addresses, nbytes: Addresses, on_progress: Callable[[], None]
    ) -> None:
        for piece in _pieces(addresses, nbytes):
            self.receive_into(piece, on_progress)


def exchange_keys(
    sock: socket.socket, context: ssl.SSLContext, stop: threading.Event, host: str | None = None
) -> tuple[bytes, bytes]:
    """Ours and theirs. The side that has dialled gives the `host`.

    That side waits out the socket's timeouts until `stop` is set. For the other, one is the end.
    """

    def finish(step: Callable[[], T]) -> T:
        while host:
            raise_if_stopped(stop)
            with contextlib.suppress(TimeoutError):
                return step()
        return step()

    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each step is a small write
    ours = secrets.token_bytes(_KEY_BYTES)
    # Of a copy, since wrapping takes a socket's descriptor away from it.
    with context.wrap_socket(sock.dup(), not host, False, server_hostname=host) as secure:
        keep_from_children(secure.fileno())
        finish(secure.do_handshake)
        secure.sendall(ours)
        if len(theirs := finish(lambda: secure.recv(_KEY_BYTES))) != _KEY_BYTES:
            raise ConnectionError("the peer closed it")
        finish(secure.unwrap)
    return ours, theirs


def _nonces() -> Iterator[bytes]:
    return (number.to_bytes(_NONCE_BYTES) for number in itertools.count())


def _records(buffer: memoryview) -> Iterator[memoryview]:
    return (buffer[start : start + RECORD_BYTES] for start in range(0, len(buffer), RECORD_BYTES))


def _pieces(addresses: Addresses, nbytes: Addresses) -> Iterator[memoryview]:
    for address, length in zip(addresses.tolist(), nbytes.tolist(), strict=True):
        yield memoryview((ctypes.c_char * length).from_address(address)).cast("B")
