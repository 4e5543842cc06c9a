"""An exception in a callback or a thread fails its transfers at once, and spares the others.

The timeout is far longer than a test may take, so a transfer that is left to it fails the test.
"""

import asyncio
import sys
import threading

import pytest

from kvrelay.transfer import BlockingSender, BlockTable, TransferError
from kvrelay.transfer.data.lane import Lane
from kvrelay.transfer.data.source import Source
from kvrelay.transfer.protocol.receiver import ReceiverProtocol
from kvrelay.transfer.protocol.sender import SenderProtocol
from tests.transfer.pair import Pair, offer, pull
from tests.transfer.pools import Memory

pytestmark = pytest.mark.timeout(30)

TABLE = BlockTable([30])
PROMPT = {"tables": [TABLE], "num_tokens": 4, "digest": b""}


def fail(*_, **__):
    raise KeyError("unforeseen")


async def assert_fails(pair, cause):
    freed = [asyncio.Event(), asyncio.Event()]
    lease = offer(pair.sender, TABLE, 4, freed[0].set)
    with pytest.raises(TransferError, match=cause):
        await pull(pair.receiver, lease, TABLE, freed[1].set).promise
    for event in freed:
        await event.wait()


@pytest.mark.parametrize(
    ("owner", "method", "dim"),
    [
        (Lane, "read_packed", 8),
        (Source, "_read_direct", 1024),
        (Source, "_split", 1024),
        (Lane, "verify", 8),
        (ReceiverProtocol, "_on_checked", 8),
        (SenderProtocol, "_on_written", 8),
    ],
)
async def test_wherever_it_is_raised(monkeypatch, owner, method, dim):
    memories = Memory(dim=dim, nhd=dim == 8), Memory(dim=dim)
    async with Pair(*memories, gen={"verify_transfers": True}) as pair:
        await pair.assert_serves()
        with monkeypatch.context() as patch:
            patch.setattr(owner, method, fail)
            await assert_fails(pair, "unforeseen")
        await pair.assert_serves()


@pytest.mark.parametrize("name", ["kvrelay-link", "kvrelay-lane", "kvrelay-port"])
async def test_a_thread_that_cannot_be_started(monkeypatch, name):
    start = threading.Thread.start

    def start_unless_named(thread):
        if thread.name == name:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setenv("UCX_TLS", "tcp")
    async with Pair() as pair:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", start_unless_named)
            await assert_fails(pair, "can't start new thread|no transport reaches")
        await pair.assert_serves()


class BrokenEvent:
    def __init__(self, good_answers):
        self._answers = [False] * good_answers

    def query(self):
        return self._answers.pop() if self._answers else fail()


@pytest.mark.parametrize("good_answers", [0, 5])
async def test_an_event_that_raises(good_answers):
    freed = []
    async with Pair() as pair:
        lease = pair.sender.offer(
            **PROMPT, free=lambda: freed.append("ctx"), event=BrokenEvent(good_answers)
        )
        claim = pair.receiver.claim(offer(pair.sender, TABLE, 4).ticket)
        claim.pull(**PROMPT, free=lambda: freed.append("gen"), event=BrokenEvent(good_answers))
        for transfer in lease, claim:
            with pytest.raises(TransferError, match="unforeseen"):
                await transfer.promise
        assert sorted(freed) == ["ctx", "gen"]
        await pair.assert_serves()


@pytest.mark.parametrize("side", ["source", "target"])
async def test_a_rank_that_ends(side):
    pair = await Pair(**{side: Memory(ranks=2)}).__aenter__()
    await pair.assert_serves()
    lease = offer(pair.sender, TABLE, 4)
    await (claim := pair.receiver.claim(lease.ticket)).connected()
    pair.ranks.pop().cancel()
    with pytest.raises(TransferError, match="rank 1 has ended"):
        await claim.promise
    with pytest.raises(TransferError):
        await lease.promise
    await pair.__aexit__()


@pytest.mark.parametrize("raised", [KeyError, asyncio.CancelledError, SystemExit])
def test_whatever_free_raises_the_other_leases_end(raised):
    freed = []

    def free():
        freed.append(raised)
        raise raised

    with BlockingSender(Memory().pools[0]) as sender:
        first, *others = (sender.offer(**PROMPT, free=free) for _ in range(3))
        first.promise.add_done_callback(lambda _: sys.exit())
        first.release()
        assert len(sender.transfers()) == 2
    assert len(freed) == 3
    assert all(isinstance(lease.promise.exception(), TransferError) for lease in others)
