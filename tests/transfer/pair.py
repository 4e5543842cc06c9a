"""A sender and a receiver in one process, on real sockets and real transports."""

import asyncio
import socket

import msgspec

from kvrelay.transfer import BlockTable, Receiver, Sender, TransceiverConfig, serve_rank
from tests.transfer.pools import Memory

CONFIG = TransceiverConfig(staging_mib=16)


def offer(sender, table, num_tokens, free=lambda: None):
    return sender.offer([table], num_tokens=num_tokens, digest=b"", free=free)


def pull(receiver, lease, table, free=lambda: None):
    claim = receiver.claim(lease.ticket)
    claim.pull([table], num_tokens=lease.num_tokens, digest=b"", free=free)
    return claim


async def start(kind, memory, config=CONFIG):
    """Rank 0, and the tasks that stand for the other ranks' processes."""
    pairs = [socket.socketpair() for _ in memory.pools[1:]]
    tasks = [
        asyncio.create_task(serve_rank(pool, far, config=config))
        for pool, (_, far) in zip(memory.pools[1:], pairs, strict=True)
    ]
    return await kind.start(memory.pools[0], config=config, ranks=[n for n, _ in pairs]), tasks


class Pair:
    def __init__(self, source=None, target=None, ctx=None, gen=None):
        self.source, self.target = source or Memory(), target or Memory()
        self.configs = [msgspec.structs.replace(CONFIG, **side or {}) for side in (ctx, gen)]

    async def __aenter__(self):
        self.sender, ranks = await start(Sender, self.source, self.configs[0])
        self.receiver, more = await start(Receiver, self.target, self.configs[1])
        self.ranks = ranks + more
        return self

    async def __aexit__(self, *_):
        await asyncio.gather(self.sender.shutdown(), self.receiver.shutdown(), *self.ranks)

    async def assert_serves(self):
        kv = self.source.kv(21)
        offered, pulled = BlockTable([9, 2, 3, 4, 0, 7]), BlockTable([5, 1, 8, 6, 7, 11, 3], 3)
        self.source.write(offered, kv)
        await pull(self.receiver, offer(self.sender, offered, 21), pulled).promise
        assert self.target.holds(pulled, kv), "the target holds other KV"
