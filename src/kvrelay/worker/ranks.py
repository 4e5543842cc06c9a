"""The transfer's view of a rank's pool, and its service in the ranks above 0."""

import socket

import uvloop

from kvrelay.cache.pool import KVPool
from kvrelay.core.config import WorkerConfig
from kvrelay.core.layout import KVLayout
from kvrelay.transfer import Pool, serve_rank


def transfer_pool(pool: KVPool) -> Pool:
    groups = pool.layout.groups
    return Pool(*pool.tensors, windows=[g.window for g in groups], heads=[g.heads for g in groups])


def serve_transfers(
    config: WorkerConfig, pool: KVPool, layout: KVLayout, sock: socket.socket, rank: int
) -> None:
    """Blocks until rank 0 closes `sock`."""
    transceiver = config.cache_transceiver_config
    uvloop.run(serve_rank(transfer_pool(pool), sock, config=transceiver, host=config.hostname))
