import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.coordinator.routing.index.blocks import BlockIndex, Lookup
from kvrelay.coordinator.routing.index.directory import Directory
from kvrelay.coordinator.routing.index.feed import EventFeed, StreamError
from kvrelay.core.events import Cleared, Removed, Snapshot, Stored, Tier, Update, WorkerStatus
from kvrelay.core.hashing import HASH_VERSION

STATUS = WorkerStatus(role="ctx")


def snapshot(keys, next_id=0, epoch="a", **fields):
    fields = {"hash_version": HASH_VERSION, "tokens_per_block": 4, **fields}
    return msgspec.msgpack.encode(Snapshot(epoch=epoch, next_id=next_id, device=keys, **fields))


def update(next_id, *events, epoch="a"):
    message = Update(epoch=epoch, next_id=next_id, status=STATUS, events=list(events))
    return msgspec.msgpack.encode(message)


def overlap(index, keys):
    return index.overlap(Lookup(lambda _: keys))


@pytest.fixture
def index():
    return BlockIndex(Directory())


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20), st.booleans()), max_size=70))
def test_one_lookup_finds_every_workers_overlap(workers):
    keys, directory, expected = list(range(100, 120)), Directory(), {}
    for stored, kept, leaves in workers:
        index = BlockIndex(directory)
        index.restart(4)
        index.store(keys[:stored]), index.store(keys[:stored]), index.remove(keys[kept:])
        if leaves:  # and the next worker takes its bit
            index.degrade("gone")
        expected[index] = 0 if leaves else min(stored, kept)
    lookup = Lookup(lambda _: keys)
    assert {index: index.overlap(lookup)[0] for index in expected} == expected


def test_follows_a_stream_however_it_is_cut(index):
    feed = EventFeed(index)
    data = snapshot([1, 2], 5, host=[3]) + update(
        8, Stored([3, 4, 5]), Stored([5, 4], Tier.HOST), Removed([5])
    )
    statuses = [feed.receive(bytes([byte])) for byte in data]
    assert (statuses[-1], any(statuses[:-1])) == (STATUS, False)
    assert overlap(index, [1, 2, 3, 4, 5]) == (4, 1)
    feed.receive(update(9, Cleared()))
    assert (len(index), index.degraded) == (0, None)


@given(st.lists(st.integers(0, 5), max_size=10))
def test_dropped_repeated_and_reordered_events_leave_the_index_true_or_degraded(delivered):
    history = [Stored([1, 2]), Removed([2]), Stored([3]), Cleared(), Stored([4, 5]), Removed([5])]
    feed = EventFeed(index := BlockIndex(Directory()))
    feed.receive(snapshot([]) + b"".join(update(n + 1, history[n]) for n in delivered))
    assert feed.receive(update(6)) == STATUS
    if feed.needs_snapshot:
        assert (len(index), bool(index.degraded), index.lag > 0) == (0, True, True)
        feed.close()
        EventFeed(index).receive(snapshot([4], 6))
    assert (index.keys, index.degraded, index.lag) == ({4}, None, 0)


def test_a_repeat_needs_no_snapshot(index):
    feed = EventFeed(index)
    feed.receive(snapshot([]) + update(1, Stored([1])) + update(2, Removed([1])))
    feed.receive(update(1, Stored([1])) + update(3, Removed([1]), Stored([2])))
    assert (index.keys, feed.needs_snapshot) == ({2}, False)


def test_a_restarted_workers_old_events_credit_it_with_nothing(index):
    EventFeed(index).receive(snapshot([1], epoch="old"))
    feed = EventFeed(index)
    feed.receive(snapshot([], epoch="new"))
    feed.receive(update(1, Stored([1, 2]), epoch="old") + snapshot([1], epoch="old"))
    assert (overlap(index, [1, 2]), index.degraded) == ((0, 0), None)


def test_another_hash_version_is_routed_by_load_alone(index):
    feed = EventFeed(index)
    status = feed.receive(snapshot([1], hash_version=99) + update(1, Stored([2])))
    assert (status, len(index), feed.needs_snapshot) == (STATUS, 0, False)
    assert index.degraded == f"hash version differs: 99 and {HASH_VERSION}"


def test_under_a_window_the_end_of_a_prefix_is_enough(index):
    EventFeed(index).receive(snapshot([4, 5, 7], window=8))
    assert [overlap(index, list(range(n)))[0] for n in (5, 6, 8)] == [0, 6, 6]


@pytest.mark.parametrize("data", [b"\xc1", b"<html>", b"\x81\xa4type\xa6update", b"\x81\x90\x01"])
def test_garbage_is_refused(index, data):
    with pytest.raises(StreamError):
        EventFeed(index).receive(data)
