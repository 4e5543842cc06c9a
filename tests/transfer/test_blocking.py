"""The sender and the receiver for engines without an event loop."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.transfer import (
    BlockingReceiver,
    BlockingSender,
    BlockTable,
    TransceiverConfig,
    TransferCancelled,
    TransferError,
    TransferTimeout,
)
from tests.transfer.pools import Memory

PROMPT = {"num_tokens": 8, "digest": b"digest"}


def test_many_threads_hand_off_at_once(device):
    source, target, freed = Memory(device=device), Memory(device=device), []

    def hand_off(number):
        table, kv = BlockTable([2 * number, 2 * number + 1]), source.kv(8, seed=number)
        lease = sender.offer(None, free=lambda: freed.append(number), **PROMPT)
        claim = receiver.claim(lease.ticket)
        claim.connected()
        claim.pull([table], free=pytest.fail, **PROMPT)
        source.write(table, kv)
        lease.advance([table], 4)
        lease.finish([table], b"%d" % number)
        assert claim.promise.result().payload == lease.promise.result().payload == b"%d" % number
        return target.holds(table, kv)

    with BlockingSender(source.pools[0]) as sender, BlockingReceiver(target.pools[0]) as receiver:
        with ThreadPoolExecutor(8) as threads:
            assert all(threads.map(hand_off, range(16)))
        assert (sender.stats.completed, len(receiver.links()), sender.transfers()) == (16, 1, [])
    assert sorted(freed) == list(range(16))


def test_a_lease_ends_on_time_while_the_engine_does_something_else():
    freed, config = threading.Event(), TransceiverConfig(kv_transfer_timeout_ms=50)
    with BlockingSender(Memory().pools[0], config=config) as sender:
        lease = sender.offer([BlockTable([0, 1])], free=freed.set, **PROMPT)
        assert freed.wait(30)
        assert isinstance(lease.promise.exception(), TransferTimeout)


def test_mistakes_raise_in_the_caller_and_shutdown_ends_the_rest():
    freed, sender = [], BlockingSender(Memory().pools[0])
    with pytest.raises(ValueError, match="need 2 blocks"):
        sender.offer([BlockTable([0])], free=list, **PROMPT)
    released, left = (sender.offer(None, free=lambda: freed.append(1), **PROMPT) for _ in range(2))
    released.release()
    assert isinstance(released.promise.exception(), TransferCancelled)
    for _ in range(2):
        sender.shutdown()
    assert (freed, type(left.promise.exception())) == ([1, 1], TransferError)
    with pytest.raises(TransferError, match="shut down"):
        sender.offer(None, free=list, **PROMPT)
