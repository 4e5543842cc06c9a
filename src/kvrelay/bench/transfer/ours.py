"""kvrelay's side of the benchmark: the real protocol, up to the last receipt."""

import asyncio
import statistics
import time
from array import array
from multiprocessing.connection import Connection

import uvloop

from kvrelay.bench.transfer.case import TOKENS_PER_BLOCK, WARM_UPS, Case, Timing
from kvrelay.bench.transfer.workload import BenchMemory, blocks
from kvrelay.transfer import BlockTable, Pool, Receiver, Sender, TransceiverConfig


def run(memory: BenchMemory, case: Case, repeats: int, peer: Connection) -> Timing | None:
    if memory.is_source:
        return uvloop.run(_send(memory, case, repeats, peer))
    return uvloop.run(_receive(memory, case, repeats, peer))


async def _send(memory: BenchMemory, case: Case, repeats: int, peer: Connection) -> None:
    pool = Pool(memory.pool(case))
    async with await Sender.start(pool, config=_config(case), tls=case.tls) as sender:
        runs = [
            [
                sender.offer(tables, num_tokens=tokens, digest=b"", free=lambda: None).ticket
                for tables, tokens in transfers_of(memory, case)
            ]
            for _ in range(WARM_UPS + repeats + 2)
        ]
        peer.send(runs)
        await asyncio.to_thread(peer.recv)


async def _receive(memory: BenchMemory, case: Case, repeats: int, peer: Connection) -> Timing:
    samples, transfers = [], transfers_of(memory, case)
    pool = Pool(memory.pool(case))
    async with await Receiver.start(pool, config=_config(case), tls=case.tls) as receiver:
        first, *runs = peer.recv()
        await receiver.claim(first[0]).connected()
        early = [list(map(receiver.claim, tickets)) for tickets in runs if case.clock == "pull"]
        for number, tickets in enumerate(runs):
            with memory.checked(case, number in (0, len(runs) - 1)):
                started, promises = time.perf_counter(), []
                claims = early[number] if early else map(receiver.claim, tickets)
                for claim, (tables, tokens) in zip(claims, transfers, strict=True):
                    claim.pull(tables, num_tokens=tokens, digest=b"", free=lambda: None)
                    promises.append(claim.promise)
                receipts = [await promise for promise in promises]
                samples.append(time.perf_counter() - started)
        peer.send("done")
    return Timing(statistics.median(samples[WARM_UPS:-1]), receipts[0].transport)


def _config(case: Case) -> TransceiverConfig:
    return TransceiverConfig(
        allow_mapped_reads=case.mapped, backend=case.backend, verify_transfers=case.verify
    )


def transfers_of(memory: BenchMemory, case: Case) -> list[tuple[list[BlockTable], int]]:
    tables = [array("i", ids.tobytes()) for ids in blocks(case, memory.is_source)]
    return [([BlockTable(ids)], len(ids) * TOKENS_PER_BLOCK) for ids in tables]
