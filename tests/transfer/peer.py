"""A sender in a process of its own, so that a test can freeze or kill it."""

import asyncio
import multiprocessing
import os
import signal

import psutil
import torch

from kvrelay.testing import wait_until
from kvrelay.transfer import BlockTable, Pool, Sender

SHAPE = 128, 4, 2, 4, 32, 128  # blocks of 512 KiB
TOKENS = SHAPE[4]
GPU_ALLOCATION = 4 << 30  # around the pool, so that its return cannot be mistaken for a context's


def contents(device):
    return torch.arange(torch.Size(SHAPE).numel(), dtype=torch.int32, device=device).view(SHAPE)


class RemoteSender:
    def __init__(self, device, config):
        context = multiprocessing.get_context("forkserver")  # so torch is imported once
        context.set_forkserver_preload(["kvrelay.transfer.transceiver"])
        self._pipe, theirs = context.Pipe()
        self._overwritten, self._resumed = context.Semaphore(0), context.Semaphore(0)
        arguments = dict(os.environ), theirs, device, config, self._overwritten, self._resumed
        self._process = context.Process(target=_main, args=arguments, daemon=True)
        self._process.start()
        theirs.close()

    async def offer(self, blocks, *, overwrite_when_freed=False):
        """With `overwrite_when_freed`, `free` overwrites the pool and stalls until `resume`."""
        return await self._ask("offer", list(blocks), overwrite_when_freed)

    def block_until_overwritten(self):
        """Stalls the caller's event loop, as if its process were frozen."""
        self._overwritten.acquire()

    def resume(self):
        self._resumed.release()

    async def stats(self):
        return await self._ask("stats")

    async def ended(self):
        """Returns when the last lease has."""
        await self._ask("ended")

    def signal(self, number):
        os.kill(self._process.pid, number)
        if number == signal.SIGSTOP:
            threads = [psutil.Process(t.id) for t in psutil.Process(self._process.pid).threads()]
            wait_until(lambda: all(thread.status() == psutil.STATUS_STOPPED for thread in threads))

    def end(self):
        self._process.kill()
        self._process.join()

    async def _ask(self, *request):
        self._pipe.send(request)
        return await asyncio.to_thread(self._pipe.recv)


def _main(environment, *arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)
    asyncio.run(_serve(*arguments))


async def _serve(pipe, device, config, overwritten, resumed):
    memory, lease = contents(device), None
    if device == "cuda":
        allocation = torch.empty(GPU_ALLOCATION // 4, dtype=torch.int32, device=device)
        memory = allocation[-memory.numel() :].view(SHAPE)

    def overwrite_and_stall():
        memory.neg_().sum().item()  # on a GPU, that waits for the kernel
        overwritten.release()
        resumed.acquire()

    sender = await Sender.start(Pool(memory), config=config)
    while True:
        match await asyncio.to_thread(pipe.recv):
            case "offer", blocks, overwrite:
                memory.copy_(contents(device))
                memory.sum().item()  # so that a GPU has finished, and the grant goes out now
                free = overwrite_and_stall if overwrite else lambda: None
                tokens = len(blocks) * TOKENS
                lease = sender.offer([BlockTable(blocks)], num_tokens=tokens, digest=b"", free=free)
                pipe.send(lease.ticket)
            case ("ended",):
                await asyncio.wait([lease.promise])
                pipe.send(None)
            case ("stats",):
                pipe.send(sender.stats)
