"""The movers of ranks above 0, each at the far end of a socket from rank 0's state machine."""

import asyncio
import socket
from collections.abc import Callable

from kvrelay.core.config import TransceiverConfig
from kvrelay.transfer.control import Connection
from kvrelay.transfer.mover import Mover
from kvrelay.transfer.moves import Report, to_mover, to_rank_0
from kvrelay.transfer.pool import Pool


async def serve_rank(
    pool: Pool, sock: socket.socket, *, config: TransceiverConfig, host: str = "127.0.0.1"
) -> None:
    """Move this rank's share of each transfer, until rank 0 closes its end of `sock`."""
    mover = await Mover.start(pool, config, host)
    connection, lost = Connection(), asyncio.Event()
    mover.report = connection.send
    connection.on_frame = lambda frame: mover.do(to_mover(frame))
    connection.on_lost = lambda _: lost.set()
    try:
        await asyncio.get_running_loop().create_unix_connection(lambda: connection, sock=sock)
        await lost.wait()
    finally:
        connection.close()
        await mover.shutdown()


async def connect_rank(sock: socket.socket, report: Callable[[Report], None]) -> Connection:
    """Rank 0's end. A dead rank reports nothing more, and its worker is about to end with it."""
    connection = Connection()
    connection.on_frame = lambda frame: report(to_rank_0(frame))
    connection.on_lost = lambda _: None
    await asyncio.get_running_loop().create_unix_connection(lambda: connection, sock=sock)
    return connection
