"""The sockets between rank 0, which has the state machine, and the ranks that it commands."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from typing import Any

from kvrelay.core.config import TlsConfig
from kvrelay.core.errors import TransferError
from kvrelay.core.tls import credentials, explain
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
        await loop.create_connection(lambda: connection, sock=sock, **_dialling_rank_0(sock, tls))
        if not isinstance(cause := await asyncio.shield(lost), OSError):
            raise cause  # a command failed
    except ssl.SSLError as error:
        raise TransferError(f"cannot join rank 0: {explain(error)}") from None
    except ConnectionError:
        pass  # it has closed its end before the handshake
    finally:
        connection.close()


def _dialling_rank_0(sock: socket.socket, tls: TlsConfig | None) -> dict[str, Any]:
    if not tls:
        return {}
    return {
        "ssl": credentials(tls).dialling,
        "server_hostname": "localhost" if sock.family == socket.AF_UNIX else sock.getpeername()[0],
        "ssl_handshake_timeout": 24 * 3600,  # it answers only once its engine has warmed up
    }
