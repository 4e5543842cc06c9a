"""A failed send waits for all others from the same memory, and then calls into its UCX worker."""

import os
import subprocess
import sys

PROGRAM = """
import asyncio, torch
from kvrelay.transfer import BlockTable, Pool, Receiver, Sender

BLOCKS = {"tables": [BlockTable(range(8))], "num_tokens": 128, "digest": b"", "free": lambda: None}

def pool():
    return Pool(torch.zeros(8, 2, 2, 4, 16, 64))

async def main():
    sender = await Sender.start(pool())
    receivers = [await Receiver.start(pool()) for _ in range(2)]
    for receiver in receivers:
        claim = receiver.claim(sender.offer(**BLOCKS).ticket)
        claim.pull(**BLOCKS)
        await claim.promise
        receiver._parts.mover._pump = lambda: None  # from here on it receives nothing
        claim = receiver.claim(sender.offer(**BLOCKS).ticket)
        claim.pull(**BLOCKS)
        while not claim.open_moves:
            await asyncio.sleep(0)
    for receiver in receivers:
        await receiver.shutdown()
        while len(sender.links()) + len(sender._parts.mover._closing) > (receiver is receivers[0]):
            await asyncio.sleep(0)
    await sender.shutdown()

asyncio.run(main())
"""


def test_links_that_send_the_same_blocks_can_fail_one_after_the_other():
    environment = {"UCX_TLS": "tcp", "MALLOC_PERTURB_": "165"}  # so that freed memory is garbage
    command = [sys.executable, "-c", PROGRAM]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=120)
