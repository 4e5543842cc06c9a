"""Hand-offs between two processes, on each transport, with the sender frozen, thawed and killed."""

import asyncio
import contextlib
import gc
import random
import signal
from typing import NamedTuple

import psutil
import pytest
import torch

from kvrelay.transfer import (
    BlockTable,
    Pool,
    Receiver,
    TransceiverConfig,
    TransferError,
    TransferTimeout,
)
from tests.transfer.peer import GPU_ALLOCATION, SHAPE, TOKENS, RemoteSender, contents

TIMEOUT_MS = 1500
CANARY = -7
RUN = list(range(SHAPE[0]))
SHUFFLED = random.Random(0).sample(RUN, len(RUN))


class Way(NamedTuple):
    device: str
    transport: str
    one_sided: bool  # so a frozen sender can still be read
    tls: str = "all"
    backend: str = "UCX"
    mapped: bool = True

    def config(self, **settings):
        ours = {"backend": self.backend, "allow_mapped_reads": self.mapped}
        return TransceiverConfig(**ours | {"kv_transfer_timeout_ms": TIMEOUT_MS} | settings)


WAYS = {
    "cma": Way("cpu", "cma", True),
    "cma packed": Way("cpu", "cma", False, mapped=False),
    "tcp": Way("cpu", "tcp", False, tls="tcp"),
    "ucx": Way("cpu", "posix+sysv", False, tls="posix"),
    "nixl": Way("cpu", "nixl", True, backend="NIXL"),
    "cuda_ipc": Way("cuda", "cuda_ipc", True),
    "cuda_ipc packed": Way("cuda", "cuda_ipc", False, mapped=False),
    "cuda tcp": Way("cuda", "tcp", False, tls="tcp,cuda_copy"),
    "cuda nixl": Way("cuda", "nixl", True, backend="NIXL"),
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=[pytest.mark.gpu] * ("cuda" in n)) for n in WAYS],
)
def way(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UCX_TLS", WAYS[request.param].tls)
        yield WAYS[request.param]


@pytest.fixture(scope="module")
def sender(way):
    sender = RemoteSender(way.device, way.config())
    yield sender
    sender.end()


class Gen:
    def __init__(self, receiver, memory):
        self.receiver, self.memory = receiver, memory

    async def claim(self, ticket):
        await (claim := self.receiver.claim(ticket)).connected()
        return claim

    def pull(self, claim, blocks):
        freed, tokens = asyncio.Event(), len(blocks) * TOKENS
        claim.pull([BlockTable(blocks)], num_tokens=tokens, digest=b"", free=freed.set)
        return freed

    async def fetch(self, sender, source=SHUFFLED[:9], target=RUN[:9]):
        self.pull(claim := await self.claim(await sender.offer(source)), target)
        receipt = await claim.promise
        assert self.holds(source, target)
        return receipt

    def holds(self, source, target):
        return torch.equal(self.memory[target], contents(self.memory.device)[source])


async def start_gen(way, **settings):
    memory = torch.zeros(SHAPE, dtype=torch.int32, device=way.device)
    return Gen(await Receiver.start(Pool(memory), config=way.config(**settings)), memory)


@pytest.fixture
async def gen(way):
    gen = await start_gen(way)
    yield gen
    await gen.receiver.shutdown()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def granted(gen, ticket):
    """A claim whose pull will wait for no message."""
    claim = await gen.claim(ticket)
    await until(lambda: claim.grant)
    return claim


async def test_the_bytes_arrive_by_the_expected_transport(sender, gen, way):
    for source, target in (RUN, RUN), (SHUFFLED, RUN), (RUN, SHUFFLED), (SHUFFLED, SHUFFLED[::-1]):
        receipt = await gen.fetch(sender, source, target)
        assert (receipt.nbytes, receipt.transport) == (gen.memory.nbytes, way.transport)
    (link,) = gen.receiver.links()
    mapped = way.mapped and way.transport != "tcp"
    assert (link["backend"], link["transport"], link["mapped"]) == (
        way.backend,
        way.transport,
        mapped,
    )


async def test_a_frozen_sender_is_read_or_else_nothing_lands_when_it_thaws(sender, gen, way):
    await gen.fetch(sender, RUN, SHUFFLED)
    claim = await granted(gen, await sender.offer(RUN))
    sender.signal(signal.SIGSTOP)
    try:
        freed = gen.pull(claim, RUN)
        if way.one_sided:
            await claim.promise
            assert gen.holds(RUN, RUN)
        else:
            with pytest.raises(TransferTimeout):
                await claim.promise
            await freed.wait()
        gen.memory.fill_(CANARY)
    finally:
        sender.signal(signal.SIGCONT)
    await gen.fetch(sender)
    assert (gen.memory[9:] == CANARY).all()
    await sender.ended()
    assert (await sender.stats()).in_flight == gen.receiver.stats.in_flight == 0


async def test_a_read_after_the_lease_ended_is_never_committed(sender, way, monkeypatch):
    gen, held_back = await start_gen(way, kv_transfer_timeout_ms=60_000), []
    async with gen.receiver:
        claim = await granted(gen, await sender.offer(RUN, overwrite_when_freed=True))
        # The receiver stalls between its grant and its read, and then is slow to see the refusal.
        # By then the blocks have their next owner, though the sender's `free` has yet to return.
        protocol = gen.receiver._protocol
        (rank,), control = protocol._ranks, claim.link.wire._transport
        with monkeypatch.context() as patch:
            patch.setattr(protocol, "_ranks", [held_back.append])
            freed = gen.pull(claim, RUN)
            await until(lambda: held_back)
        control.pause_reading()
        sender.block_until_overwritten()
        try:
            rank(*held_back)
            await until(lambda: not claim.open_reads)
            assert torch.equal(gen.memory, -contents(gen.memory.device))
            await asyncio.wait([claim.promise], timeout=0.2)
        finally:
            sender.resume()
        control.resume_reading()
        with pytest.raises(TransferTimeout):
            await claim.promise
        await freed.wait()
        await gen.fetch(sender)


async def test_a_release_in_mid_transfer_touches_no_other_transfer(sender, gen):
    await gen.fetch(sender, RUN, RUN)
    tickets = [await sender.offer(SHUFFLED[:100]), await sender.offer(SHUFFLED[100:])]
    doomed, other = [await granted(gen, ticket) for ticket in tickets]
    freed = gen.pull(doomed, RUN[:100])
    while not doomed.open_reads:  # without a pause, in which the read could end
        await asyncio.sleep(0)
    doomed.release()
    assert not freed.is_set(), "a read was open"
    gen.pull(other, RUN[100:])
    await freed.wait()
    gen.memory[:100] = CANARY
    await other.promise
    assert (gen.memory[:100] == CANARY).all()
    assert gen.holds(SHUFFLED[100:], RUN[100:])


async def test_allow_tcp_refuses_tcp_alone(sender, way):
    gen = await start_gen(way, allow_tcp=False)
    async with gen.receiver:
        if way.transport == "tcp":
            with pytest.raises(TransferError, match="allow_tcp is false"):
                await gen.fetch(sender)
            assert not gen.memory.any()
        else:
            assert await gen.fetch(sender)


async def test_a_killed_sender_costs_one_transfer_and_leaves_nothing_behind(sender, gen, way):
    """Last of each transport's tests, since it ends the shared sender."""
    await gen.fetch(sender)
    claim = await granted(gen, await sender.offer(RUN))
    descriptors = psutil.Process().num_fds()
    free_bytes = torch.cuda.mem_get_info()[0] if way.device == "cuda" else 0
    sender.end()
    freed = gen.pull(claim, RUN)
    with contextlib.suppress(TransferError):
        await claim.promise
        assert way.device == "cuda", "only a mapping keeps a dead sender's memory"
        assert gen.holds(RUN, RUN)
        freed.set()
    await freed.wait()
    await until(lambda: not gen.receiver.links())
    await gen.receiver.shutdown()
    gc.collect()
    assert psutil.Process().num_fds() < descriptors - 1
    if way == WAYS["cuda_ipc"]:  # the dead sender's pool was mapped here
        assert torch.cuda.mem_get_info()[0] - free_bytes >= GPU_ALLOCATION
