"""kvrelay's side of the benchmark: the real protocol, from the first pull to the last commit."""

import asyncio
import statistics
import time
from array import array
from multiprocessing.connection import Connection

import uvloop

from kvrelay.bench.transfer.case import TOKENS_PER_BLOCK, WARM_UPS, Case, Timing
from kvrelay.bench.transfer.workload import Memory, blocks
from kvrelay.transfer import BlockTable, Pool, Receiver, Sender, TransceiverConfig


def run(memory: Memory, case: Case, repeats: int, peer: Connection) -> Timing | None:
    if memory.is_source:
        return uvloop.run(_send(memory, case, repeats, peer))
    return uvloop.run(_receive(memory, case, repeats, peer))


async def _send(memory: Memory, case: Case, repeats: int, peer: Connection) -> None:
    async with await Sender.start(Pool(memory.pool(case))) as sender:
        runs = [
            [
                sender.offer(tables, num_tokens=tokens, digest=b"", free=lambda: None).ticket
                for tables, tokens in _transfers(memory, case)
            ]
            for _ in range(WARM_UPS + repeats + 1)
        ]
        peer.send(runs)
        await asyncio.to_thread(peer.recv)


async def _receive(memory: Memory, case: Case, repeats: int, peer: Connection) -> Timing:
    samples, transfers = [], _transfers(memory, case)
    config = TransceiverConfig(allow_mapped_reads=case.mapped)
    async with await Receiver.start(Pool(memory.pool(case)), config=config) as receiver:
        runs = [[receiver.claim(ticket) for ticket in tickets] for tickets in peer.recv()]
        await runs[0][0].connected()
        for claims in runs:
            with memory.checked(case, claims is runs[0] or claims is runs[-1]):
                started = time.perf_counter()
                for claim, (tables, tokens) in zip(claims, transfers, strict=True):
                    claim.pull(tables, num_tokens=tokens, digest=b"", free=lambda: None)
                receipts = [await claim.promise for claim in claims]
                samples.append(time.perf_counter() - started)
        peer.send("done")
    return Timing(statistics.median(samples[WARM_UPS:-1]), receipts[0].transport)


def _transfers(memory: Memory, case: Case) -> list[tuple[list[BlockTable], int]]:
    tables = [array("i", ids.tobytes()) for ids in blocks(case, memory.is_source)]
    return [([BlockTable(ids)], len(ids) * TOKENS_PER_BLOCK) for ids in tables]
