"""The sockets between rank 0, which has the state machine, and the ranks that it commands."""

import asyncio
import socket
import ssl
from collections.abc import Callable

from kvrelay.core.config import TlsConfig
from kvrelay.core.errors import TransferError
from kvrelay.core.tls import credentials, dialling, explain
from kvrelay.transfer.control.connection import ControlConnection
from kvrelay.transfer.protocol.commands import Command, RankReport, to_rank, to_rank_0


async def connect_rank(
    sock: socket.socket, report: Callable[[RankReport], None], tls: TlsConfig | None
) -> ControlConnection:
    """Rank 0's end."""
    connection = ControlConnection()
    connection.on_frame = lambda frame: report(to_rank_0(frame))
    connection.on_lost = lambda _: None
    loop, context = asyncio.get_running_loop(), credentials(tls).for_members if tls else None
    try:
        await loop.connect_accepted_socket(lambda: connection, sock, ssl=context)
    except OSError as error:
        raise TransferError(f"a rank could not join: {explain(error)}") from None
    return connection


async def obey_rank_0(
    connection: ControlConnection,
    sock: socket.socket,
    do: Callable[[Command], None],
    tls: TlsConfig | None,
) -> None:
    """Another rank's end. Returns when rank 0 has closed its own."""
    loop = asyncio.get_running_loop()
    lost = loop.create_future()
    connection.on_frame = lambda frame: do(to_rank(frame))
    connection.on_lost = lost.set_result
    try:
        host = _peer_host(sock) if tls else None
        await loop.create_connection(
            lambda: connection, sock=sock, ssl=dialling(tls), server_hostname=host
        )
        if not isinstance(cause := await asyncio.shield(lost), OSError):
            raise cause  # a command failed
    except ssl.SSLError as error:
        raise TransferError(f"cannot join rank 0: {explain(error)}") from None
    finally:
        connection.close()


def _peer_host(sock: socket.socket) -> str:
    return "localhost" if sock.family == socket.AF_UNIX else str(sock.getpeername()[0])
