"""A sender in a process of its own, so that a test can freeze or kill it."""

import asyncio
import multiprocessing
import os
import signal

import torch

from kvrelay.transfer import BlockTable, Pool, Sender, TransceiverConfig

SHAPE = 128, 4, 2, 4, 32, 128  # blocks of 512 KiB
TOKENS = SHAPE[4]
GPU_ALLOCATION = 4 << 30  # around the pool, so that its return cannot be mistaken for a context's


def contents(device):
    return torch.arange(torch.Size(SHAPE).numel(), dtype=torch.int32, device=device).view(SHAPE)


class RemoteSender:
    def __init__(self, device, environment, timeout_ms):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        arguments = theirs, device, environment, timeout_ms
        self._process = context.Process(target=_main, args=arguments, daemon=True)
        self._process.start()
        theirs.close()

    async def offer(self, blocks, *, overwrite_when_freed=False):
        return await self._ask("offer", list(blocks), overwrite_when_freed)

    async def stats(self):
        return await self._ask("stats")

    def block_until_freed(self):
        """Stalls the caller's event loop, as if its process were frozen."""
        self._pipe.send(("freed",))
        self._pipe.recv()

    def signal(self, number):
        os.kill(self._process.pid, number)
        if number == signal.SIGSTOP:
            os.waitpid(self._process.pid, os.WUNTRACED)

    def end(self):
        self._process.kill()
        self._process.join()

    async def _ask(self, *request):
        self._pipe.send(request)
        return await asyncio.to_thread(self._pipe.recv)


def _main(pipe, device, environment, timeout_ms):
    os.environ.update(environment)
    torch.set_num_threads(1)
    asyncio.run(_serve(pipe, device, TransceiverConfig(kv_transfer_timeout_ms=timeout_ms)))


async def _serve(pipe, device, config):
    memory, lease = contents(device), None
    if device == "cuda":
        allocation = torch.empty(GPU_ALLOCATION // 4, dtype=torch.int32, device=device)
        memory = allocation[-memory.numel() :].view(SHAPE)
    sender = await Sender.start(Pool(memory), config=config)
    while True:
        match await asyncio.to_thread(pipe.recv):
            case "offer", blocks, overwrite:
                memory.copy_(contents(device))
                free = memory.neg_ if overwrite else lambda: None
                tokens = len(blocks) * TOKENS
                lease = sender.offer([BlockTable(blocks)], num_tokens=tokens, digest=b"", free=free)
                pipe.send(lease.ticket)
            case ("freed",):
                await asyncio.wait([lease.promise])
                pipe.send(None)
            case ("stats",):
                pipe.send(sender.stats)
