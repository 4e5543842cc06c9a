"""The transfer's view of a rank's pool, and its service in the ranks above 0."""

import asyncio
import socket
from collections.abc import Sequence

import uvloop

from kvrelay.builtin.cache.pool import KVPool
from kvrelay.core.config import WorkerConfig
from kvrelay.core.layout import KVLayout
from kvrelay.transfer import Pool, serve_rank


def transfer_pool(pool: KVPool) -> Pool:
    groups = pool.layout.groups
    return Pool(*pool.tensors, windows=[g.window for g in groups], heads=[g.heads for g in groups])


def second_sockets(ranks: Sequence[socket.socket], wanted: bool) -> list[socket.socket]:
    """Rank 0's first word to the others: a socket for a second transceiver, if it has one."""
    ours = []
    for rank in ranks:
        if wanted:
            mine, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(rank, [b"2"], [theirs.fileno()])
            ours.append(mine)
        else:
            rank.sendall(b"1")
    return ours


def serve_transfers(
    config: WorkerConfig, pool: KVPool, layout: KVLayout, sock: socket.socket, rank: int
) -> None:
    """Blocks until rank 0 closes `sock`, and the second socket if it has sent one."""
    _, descriptors, _, _ = socket.recv_fds(sock, 1, 1)
    sockets = [sock, *(socket.socket(fileno=descriptor) for descriptor in descriptors)]

    async def serve() -> None:
        view, settings = transfer_pool(pool), config.cache_transceiver_config
        await asyncio.gather(
            *(serve_rank(view, each, config=settings, host=config.hostname) for each in sockets)
        )

    uvloop.run(serve())
