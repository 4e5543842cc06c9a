"""Moves three KV blocks from one process's tensor into another's, which has a different layout.

Run it with `python examples/hand_off.py`.
"""

import asyncio
import multiprocessing

import torch

from kvrelay.transfer import BlockTable, Pool, Receiver, Sender

TOKENS, DIGEST = 48, b"a hash of the prompt"


def prompt_kv():
    """[blocks, layers, K and V, heads, tokens, dim]: both sides can tell what should arrive."""
    return torch.randn(3, 4, 2, 8, 16, 64, generator=torch.Generator().manual_seed(0))


async def send(tickets):
    cache = torch.zeros(32, 4, 2, 8, 16, 64)
    blocks = [7, 2, 19]
    cache[blocks] = prompt_kv()

    async with await Sender.start(Pool(cache)) as sender:
        lease = sender.offer(
            [BlockTable(blocks)],
            num_tokens=TOKENS,
            digest=DIGEST,
            payload=b"first token",
            free=lambda: print(f"sender: blocks {blocks} are free again", flush=True),
        )
        tickets.put(lease.ticket)
        await lease.promise


async def receive(ticket):
    # One tensor for each layer, with tokens before heads. A permuted view describes that.
    layers = [torch.zeros(32, 2, 16, 8, 64).transpose(2, 3) for _ in range(4)]
    blocks = [0, 1, 2]

    async with await Receiver.start(Pool(layers)) as receiver:
        claim = receiver.claim(ticket)
        await claim.connected()
        claim.pull(
            [BlockTable(blocks)],
            num_tokens=TOKENS,
            digest=DIGEST,
            free=lambda: print("receiver: it failed, and the blocks are safe to reuse"),
        )
        receipt = await claim.promise

    intact = torch.equal(torch.stack(layers, dim=1)[blocks], prompt_kv())
    print(f"receiver: {receipt.nbytes} bytes over {receipt.transport}, with {receipt.payload}")
    print(f"receiver: intact: {intact}")


def run_sender(tickets):
    asyncio.run(send(tickets))


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    tickets = context.Queue()
    sender = context.Process(target=run_sender, args=(tickets,))
    sender.start()
    asyncio.run(receive(tickets.get()))
    sender.join()
