"""A receiver freezes in the middle of a hand-off. The sender gets its blocks back on time, and the
receiver, once it wakes, gets an error and not whatever those blocks hold by then.

Run it with `python examples/timeout.py`.
"""

import asyncio
import multiprocessing
import time

import torch

from kvrelay.transfer import (
    BlockTable,
    Pool,
    Receiver,
    Sender,
    TransceiverConfig,
    TransferError,
    TransferTimeout,
)

CONFIG = TransceiverConfig(kv_transfer_timeout_ms=1000)
SHAPE = 8, 4, 2, 8, 16, 64  # [blocks, layers, K and V, heads, tokens, dim]
TABLES = [BlockTable([0, 1])]


async def send(peer):
    cache = torch.ones(SHAPE)
    async with await Sender.start(Pool(cache), config=CONFIG) as sender:
        peer.recv()  # the receiver is up
        offered = time.monotonic()
        # The blocks' next owner overwrites them at once.
        lease = sender.offer(TABLES, num_tokens=32, digest=b"", free=cache.zero_)
        peer.send(lease.ticket)
        try:
            await lease.promise
        except TransferTimeout as error:
            print(
                f"sender: timed out after {time.monotonic() - offered:.1f} s: {error}", flush=True
            )
        peer.send("wake up")


async def receive(peer):
    async with await Receiver.start(Pool(torch.zeros(SHAPE)), config=CONFIG) as receiver:
        peer.send("ready")
        claim = receiver.claim(peer.recv())
        await claim.connected()
        quiet = asyncio.Event()
        claim.pull(TABLES, num_tokens=32, digest=b"", free=quiet.set)
        peer.recv()  # this blocks the event loop, as a freeze would
        try:
            await claim.promise
        except TransferError as error:
            await quiet.wait()
            print(f"receiver: {type(error).__name__}, and its blocks are safe to reuse")


def run_receiver(peer):
    asyncio.run(receive(peer))


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    receiver = context.Process(target=run_receiver, args=(theirs,))
    receiver.start()
    asyncio.run(send(ours))
    receiver.join()
