"""Real UCX between two processes, on each transport, with the sender frozen, thawed and killed."""

import asyncio
import gc
import random
import signal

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
TRANSPORTS = {
    "cma": ("cpu", {}),
    "cma unmapped": ("cpu", {}),
    "tcp": ("cpu", {"UCX_TLS": "tcp"}),
    "posix": ("cpu", {"UCX_TLS": "posix"}),
    "cuda_ipc": ("cuda", {}),
    "cuda_ipc unmapped": ("cuda", {}),
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=[pytest.mark.gpu] * ("cuda" in n)) for n in TRANSPORTS],
)
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def sender(transport):
    sender = RemoteSender(*TRANSPORTS[transport], TIMEOUT_MS)
    yield sender
    sender.end()


class Gen:
    def __init__(self, receiver, memory):
        self.receiver, self.memory = receiver, memory

    def pull(self, ticket, blocks):
        claim, freed = self.receiver.claim(ticket), asyncio.Event()
        claim.pull(
            [BlockTable(blocks)], num_tokens=len(blocks) * TOKENS, digest=b"", free=freed.set
        )
        return claim, freed

    async def fetch(self, sender, source=SHUFFLED[:9], target=RUN[:9]):
        claim, _ = self.pull(await sender.offer(source), target)
        receipt = await claim.promise
        assert torch.equal(self.memory[target], contents(self.memory.device)[source])
        return receipt


async def start_gen(transport, **settings):
    device, settings["allow_mapped_reads"] = TRANSPORTS[transport][0], "unmapped" not in transport
    memory = torch.zeros(SHAPE, dtype=torch.int32, device=device)
    config = TransceiverConfig(**{"kv_transfer_timeout_ms": TIMEOUT_MS, **settings})
    return Gen(await Receiver.start(Pool(memory), config=config), memory)


@pytest.fixture
async def gen(transport):
    gen = await start_gen(transport)
    yield gen
    await gen.receiver.shutdown()


async def under_way(claim):
    """Returns at the first moment when a chunk is announced and not yet received."""
    while not claim.open_moves:
        assert not claim.promise.done()
        await asyncio.sleep(0)


@pytest.mark.parametrize("source", [RUN, SHUFFLED], ids=["run", "fragments"])
@pytest.mark.parametrize("target", [RUN, SHUFFLED[::-1]], ids=["run", "fragments"])
async def test_the_bytes_arrive_by_the_expected_transport(sender, gen, transport, source, target):
    receipt = await gen.fetch(sender, source, target)
    assert (receipt.nbytes, receipt.transport) == (gen.memory.nbytes, transport.split()[0])
    (link,) = gen.receiver.links()
    assert (link["transport"], link["mapped"]) == (
        receipt.transport,
        transport in ("cma", "cuda_ipc"),
    )


async def test_nothing_lands_in_freed_blocks_when_a_frozen_sender_thaws(sender, gen):
    await gen.fetch(sender)
    claim, freed = gen.pull(await sender.offer(RUN), RUN)
    await under_way(claim)
    sender.signal(signal.SIGSTOP)
    try:
        with pytest.raises(TransferTimeout):
            await claim.promise
        await freed.wait()
        gen.memory.fill_(CANARY)
    finally:
        sender.signal(signal.SIGCONT)
    await gen.fetch(sender)
    assert (gen.memory[9:] == CANARY).all()
    assert (await sender.stats()).in_flight == gen.receiver.stats.in_flight == 0


async def test_a_read_after_the_lease_ended_is_never_committed(sender, transport):
    gen = await start_gen(transport, kv_transfer_timeout_ms=60_000)
    async with gen.receiver:
        await gen.fetch(sender)
        claim, freed = gen.pull(await sender.offer(RUN, overwrite_when_freed=True), RUN)
        await under_way(claim)
        sender.block_until_freed()
        with pytest.raises(TransferError):
            await claim.promise
        await freed.wait()
        await gen.fetch(sender)


async def test_a_release_in_mid_transfer_touches_no_other_transfer(sender, gen):
    await gen.fetch(sender)
    tickets = [await sender.offer(SHUFFLED[:100]), await sender.offer(SHUFFLED[100:])]
    doomed, freed = gen.pull(tickets[0], RUN[:100])
    await under_way(doomed)
    other, _ = gen.pull(tickets[1], RUN[100:])
    doomed.release()
    await freed.wait()
    gen.memory[:100] = CANARY
    await other.promise
    assert (gen.memory[:100] == CANARY).all()
    assert torch.equal(gen.memory[100:], contents(gen.memory.device)[SHUFFLED[100:]])


async def test_allow_tcp_refuses_tcp_alone(sender, transport):
    gen = await start_gen(transport, allow_tcp=False)
    async with gen.receiver:
        if transport == "tcp":
            with pytest.raises(TransferError, match="allow_tcp is false"):
                await gen.fetch(sender)
            assert not gen.memory.any()
        else:
            assert await gen.fetch(sender)


async def test_a_killed_sender_costs_one_transfer_and_leaves_nothing_behind(sender, gen, transport):
    """Last of each transport's tests, since it ends the shared sender."""
    device = gen.memory.device
    await gen.fetch(sender)
    claim, freed = gen.pull(await sender.offer(RUN), RUN)
    await under_way(claim)
    descriptors = psutil.Process().num_fds()
    free_bytes = torch.cuda.mem_get_info()[0] if device.type == "cuda" else 0
    sender.end()
    with pytest.raises(TransferError):
        await claim.promise
    await freed.wait()
    assert not gen.receiver.links()
    await gen.receiver.shutdown()
    gc.collect()
    assert psutil.Process().num_fds() < descriptors - 2
    if device.type == "cuda":  # the dead sender's pool was mapped here
        assert torch.cuda.mem_get_info()[0] - free_bytes >= GPU_ALLOCATION
