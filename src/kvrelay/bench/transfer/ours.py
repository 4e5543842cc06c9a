"""kvrelay's side of the benchmark: the real protocol, from the first pull to the last commit."""

import asyncio
import statistics
import time
from multiprocessing.connection import Connection

import uvloop

from kvrelay.bench.transfer.case import TOKENS_PER_BLOCK, WARM_UPS, Case, Timing
from kvrelay.bench.transfer.workload import Memory
from kvrelay.transfer import BlockTable, Pool, Receiver, Sender


def run(memory: Memory, case: Case, repeats: int, peer: Connection) -> Timing | None:
    if memory.is_source:
        return uvloop.run(_send(memory, case, repeats, peer))
    return uvloop.run(_receive(memory, case, repeats, peer))


async def _send(memory: Memory, case: Case, repeats: int, peer: Connection) -> None:
    async with await Sender.start(Pool(memory.pool(case))) as sender:
        for _ in range(WARM_UPS + repeats):
            leases = [
                sender.offer(tables, num_tokens=tokens, digest=b"", free=lambda: None)
                for tables, tokens in _transfers(memory, case)
            ]
            peer.send([lease.ticket for lease in leases])
            await asyncio.gather(*(lease.promise for lease in leases))
            await asyncio.to_thread(peer.recv)


async def _receive(memory: Memory, case: Case, repeats: int, peer: Connection) -> Timing:
    samples, transfers = [], _transfers(memory, case)
    async with await Receiver.start(Pool(memory.pool(case))) as receiver:
        for _ in range(WARM_UPS + repeats):
            claims = [receiver.claim(ticket) for ticket in await asyncio.to_thread(peer.recv)]
            await asyncio.gather(*(claim.connected() for claim in claims))
            memory.clear(case)
            await asyncio.sleep(0.005)  # so that the sender is asleep, as an idle worker is

            started = time.perf_counter()
            for claim, (tables, tokens) in zip(claims, transfers, strict=True):
                claim.pull(tables, num_tokens=tokens, digest=b"", free=lambda: None)
            receipts = [await claim.promise for claim in claims]
            samples.append(time.perf_counter() - started)

            memory.check(case)
            peer.send("checked")
    return Timing(statistics.median(samples[WARM_UPS:]), receipts[0].transport)


def _transfers(memory: Memory, case: Case) -> list[tuple[list[BlockTable], int]]:
    return [([BlockTable(b)], len(b) * TOKENS_PER_BLOCK) for b in memory.blocks(case)]
