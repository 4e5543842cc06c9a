"""The sockets between rank 0, which has the state machine, and the ranks that it commands."""

import asyncio
import socket
from collections.abc import Callable

from kvrelay.transfer.control.connection import ControlConnection
from kvrelay.transfer.protocol.commands import Command, RankReport, to_rank, to_rank_0


async def connect_rank(
    sock: socket.socket, report: Callable[[RankReport], None]
) -> ControlConnection:
    """Rank 0's end."""
    connection = ControlConnection()
    connection.on_frame = lambda frame: report(to_rank_0(frame))
    connection.on_lost = lambda _: None
    await asyncio.get_running_loop().create_connection(lambda: connection, sock=sock)
    return connection


async def obey_rank_0(
    connection: ControlConnection, sock: socket.socket, do: Callable[[Command], None]
) -> None:
    """Another rank's end. Returns when rank 0 has closed its own."""
    loop = asyncio.get_running_loop()
    lost = loop.create_future()
    connection.on_frame = lambda frame: do(to_rank(frame))
    connection.on_lost = lost.set_result
    try:
        await loop.create_connection(lambda: connection, sock=sock)
        if not isinstance(cause := await asyncio.shield(lost), OSError):
            raise cause  # a command failed
    finally:
        connection.close()
