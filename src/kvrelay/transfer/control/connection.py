"""A stream of MessagePack frames on a socket."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Any, cast

import msgpack
import msgspec

from kvrelay.transfer.lifetime import keep_from_children
from kvrelay.transfer.protocol.messages import ProtocolError

MAX_FRAME_BYTES = 32 << 20  # block numbers make a frame long
MAX_INBOUND_FRAME_BYTES = 1 << 20  # on a sender's port, which anybody may reach
MAX_UNREAD_BYTES = 64 << 20
MAX_ARRAY_ITEMS = 8192

_encode = msgspec.msgpack.Encoder().encode


class ControlConnection(asyncio.Protocol):
    """Usable before it connects: what is sent until then waits.

    `on_frame` gets each frame, and may raise ProtocolError. `on_lost` gets the cause, once, unless
    this side closed first.
    """

    on_frame: Callable[[Any], None]
    on_lost: Callable[[Exception], None]

    def __init__(self, max_frame_bytes: int = MAX_FRAME_BYTES) -> None:
        self.closed = False
        self._max_frame_bytes = max_frame_bytes
        self._transport: asyncio.Transport | None = None
        self._unsent: list[bytes] = []
        self._unpacker = msgpack.Unpacker(
            max_buffer_size=2 * max_frame_bytes, max_array_len=MAX_ARRAY_ITEMS, max_map_len=64
        )
        self._received = self._parsed = 0

    def send(self, message: msgspec.Struct) -> None:
        if self._transport is None:
            self._unsent.append(_encode(message))
        elif not self._transport.is_closing():
            self._transport.write(_encode(message))

    def close(self) -> None:
        self.closed = True
        if self._transport is not None and not self._transport.is_closing():
            # A frozen peer would keep a graceful close waiting for ever.
            stalled = self._transport.get_write_buffer_size() > MAX_INBOUND_FRAME_BYTES
            (self._transport.abort if stalled else self._transport.close)()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        sock = transport.get_extra_info("socket")
        keep_from_children(sock.fileno())
        if sock.family != socket.AF_UNIX:  # asyncio sets this only for sockets that it has made
            with contextlib.suppress(OSError):  # the peer has left already
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._transport.set_write_buffer_limits(high=MAX_UNREAD_BYTES)
        self._transport.writelines(self._unsent)
        self._unsent.clear()
        if self.closed:
            self.close()

    def data_received(self, data: bytes) -> None:
        try:
            for frame in self._frames(data):
                if not self.closed:
                    self.on_frame(frame)
        except ProtocolError as error:
            self.connection_lost(error)

    def pause_writing(self) -> None:
        # Not from inside `send`, whose caller is in the middle of a change of state.
        error = ConnectionError("it has stopped reading")
        asyncio.get_running_loop().call_soon(self.connection_lost, error)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.closed:
            self.on_lost(exc or ConnectionError("it closed the connection"))
            self.close()

    def _frames(self, data: bytes) -> list[Any]:
        frames = []
        self._received += len(data)
        try:
            self._unpacker.feed(data)
            for frame in self._unpacker:
                frames.append(frame)
                self._parsed = self._unpacker.tell()
        except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
            # Only its kind: it quotes the bytes, which may be a request sent to the wrong port.
            raise ProtocolError(f"malformed control frame ({type(error).__name__})") from None
        if self._received - self._parsed > self._max_frame_bytes:
            raise ProtocolError(f"a control frame is over {self._max_frame_bytes} bytes")
        return frames
