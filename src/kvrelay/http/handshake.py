"""A server's side of a new TLS connection. A peer that begins in the clear is told why not."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import ExitStack

from kvrelay.core.tls import explain, log_refusal

_SECONDS = 30
_HANDSHAKE = b"\x16"  # how TLS begins


async def accept_tls(
    connection: socket.socket,
    new_protocol: Callable[[], asyncio.BaseProtocol],
    context: ssl.SSLContext,
    refusal: bytes,
) -> None:
    """Hand the connection to a new protocol, or else close it. `refusal` goes out in the clear."""
    loop, host = asyncio.get_running_loop(), ""
    with ExitStack() as unless_served:
        unless_served.enter_context(connection).setblocking(False)
        try:
            async with asyncio.timeout(_SECONDS):
                host, first = connection.getpeername()[0], await _peek(connection)
                if first == _HANDSHAKE:
                    unless_served.pop_all()  # the loop closes it, even if the handshake fails
                    await loop.connect_accepted_socket(new_protocol, connection, ssl=context)
                elif first:
                    log_refusal(host, "it does not speak TLS")
                    await loop.sock_sendall(connection, refusal)
                    connection.shutdown(socket.SHUT_WR)
                    # Closing with bytes unread would reset it, and lose the refusal.
                    while await loop.sock_recv(connection, 1 << 16):
                        await asyncio.sleep(0)  # such a read need not yield by itself
        except ssl.SSLError as error:
            log_refusal(host, explain(error))
        except OSError:
            pass  # it has left, or stayed silent


async def _peek(connection: socket.socket) -> bytes:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(connection.fileno())
    return connection.recv(1, socket.MSG_PEEK)
