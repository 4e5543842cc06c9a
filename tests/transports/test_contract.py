"""What the lease protocol assumes of a transport, checked on each of them and on the fake.

scripts/test-rdma runs this over Soft-RoCE, where importing torch would take minutes.
"""

import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from kvrelay.core.errors import TransferError
from kvrelay.transfer.transport import nixl
from kvrelay.transfer.transport.interface import Pieces
from tests.transports.peers import REGION_BYTES, Buffer, FakePeer, ProcessPeer, contents, enter

CANARY = 0xA5
GPU = pytest.mark.gpu
CASES = [
    *("fake", "cma", "tcp", "ucx", "nixl"),
    *(pytest.param(f"{name} cuda", marks=GPU) for name in ("cuda_ipc", "ucx", "nixl")),
]


@pytest.fixture(scope="module", params=CASES)
def peer(request):
    name, _, device = request.param.partition(" ")
    if name == "nixl" and not nixl.package():
        pytest.skip("needs NIXL")
    peer = FakePeer() if name == "fake" else ProcessPeer(name, device or "cpu")
    peer.device = device or "cpu"
    yield peer
    peer.kill()


class Reader:
    def __init__(self, peer):
        self.peer, self.stop = peer, threading.Event()
        self.buffer = Buffer(peer.device, np.full(REGION_BYTES, CANARY, np.uint8))
        self.connection = peer.transport.connect(peer.expose(), [self.buffer.region], self.stop)

    def read(self, theirs, ours, nbytes, regions=0):
        """By offsets."""
        enter(self.peer.device)
        starts = np.array([region.address for region in self.peer.regions])
        columns = starts[regions] + theirs, self.buffer.region.address + np.array(ours), nbytes
        self.connection.read(
            Pieces(*np.array(np.broadcast_arrays(*columns), np.int64, ndmin=2).reshape(3, -1))
        )

    def read_all(self):
        starts = np.arange(0, REGION_BYTES, piece := REGION_BYTES // 64)
        self.read(starts, starts, piece)

    def read_until_it_fails(self, begun):
        """Whenever the peer stops, a read is under way. One that returns must be right."""
        with contextlib.suppress(TransferError):
            while not self.stop.is_set():
                self.read_all()
                begun.set()

    def is_right(self):
        return np.array_equal(self.buffer.values(), contents(0))

    def is_untouched(self):
        return (self.buffer.values() == CANARY).all()


@pytest.fixture
def connect(peer):
    with contextlib.ExitStack() as stack:

        def connect():
            reader = Reader(peer)
            stack.callback(reader.connection.close)
            return reader

        yield connect


def test_a_connection_names_what_carries_it(peer, connect):
    name, allowed = connect().connection.name, os.environ.get("UCX_TLS")
    if peer.transport.name != "ucx":
        assert name == peer.transport.name
    elif allowed:
        assert set(name.split("+")) <= set(allowed.split(","))
    else:
        assert set(name.split("+")) <= {"cma", "cuda_ipc", "posix", "sysv"}


def test_pieces_arrive_and_nothing_around_them_changes(connect):
    """More of them than a system call takes, of odd lengths, from two regions, in any order."""
    reader, random, count = connect(), np.random.default_rng(0), 1500
    room = REGION_BYTES // count
    nbytes, regions = random.integers(1, room, count), random.integers(0, 2, count)
    theirs, ours = (random.permutation(count) * room + 1 for _ in range(2))
    reader.read(theirs, ours, nbytes, regions)
    expected, sources = np.full(REGION_BYTES, CANARY, np.uint8), [contents(0), contents(1)]
    for source, target, length, region in zip(theirs, ours, nbytes, regions, strict=True):
        expected[target : target + length] = sources[region][source : source + length]
    assert np.array_equal(reader.buffer.values(), expected)


def test_a_whole_region_is_one_piece(connect):
    reader = connect()
    reader.read([0], [0], REGION_BYTES)
    assert reader.is_right()


def test_memory_that_the_peer_lacks_is_an_error_that_spares_other_connections(peer, connect):
    mistaken, other = connect(), connect()
    with pytest.raises(TransferError):
        mistaken.read([0, 4096 - peer.regions[0].address], [0, 4096], 4096)
    other.read_all()
    assert other.is_right()


def test_a_stopped_read_ends_and_writes_nothing_when_its_frozen_peer_thaws(peer, connect):
    reader, begun = connect(), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(reader.read_until_it_fails, begun)
        assert begun.wait(120)
        peer.freeze()
        try:
            reader.stop.set()
            reading.result(timeout=60)
            reader.buffer.fill(CANARY)
        finally:
            peer.thaw()
    later = connect()
    later.read_all()  # whatever the peer had left to send has gone out by now
    assert later.is_right()
    assert reader.is_untouched()


def test_a_frozen_peer_gives_the_right_bytes_or_an_error(peer, connect):
    reader = connect()
    peer.freeze()
    try:
        reader.stop.set()
        reader.read_all()
    except TransferError:
        pass
    else:
        assert reader.is_right()
    finally:
        peer.thaw()


def threads():
    return {thread.id for thread in psutil.Process().threads()}


def test_connections_come_and_go_without_leaving_descriptors_or_threads(peer):
    def held_after_a_visit():
        with contextlib.closing((reader := Reader(peer)).connection):
            reader.read([0], [0], 8)
        peer.close_exposures()
        return psutil.Process().num_fds(), threads()

    (descriptors, before), *_, (descriptors_later, _) = (held_after_a_visit() for _ in range(6))
    assert descriptors_later <= descriptors
    # To sleep during a copy, UCX has CUDA call it back. The driver starts a thread for that at the
    # first copy that is slow enough, and keeps it. A leak would leave one for each visit.
    drivers, give_up = int(peer.device == "cuda"), time.monotonic() + 10
    while len(left := threads() - before) > drivers:  # a joined thread is listed a moment longer
        assert time.monotonic() < give_up, [psutil.Process(thread).name() for thread in left]
        time.sleep(0.01)


def test_a_read_ends_and_writes_nothing_later_when_its_peer_is_killed(peer, connect):
    """Last of each transport's tests, since it ends the shared peer."""
    reader, idle, begun = connect(), connect(), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(reader.read_until_it_fails, begun)
        assert begun.wait(120)
        peer.kill()
        reader.stop.set()  # as the loss of the control connection does
        reading.result(timeout=60)
    reader.buffer.fill(CANARY)
    idle.stop.set()
    with contextlib.suppress(TransferError):
        idle.read_all()
        assert idle.is_right()  # a mapping keeps a dead peer's memory
    reader.connection.close()
    assert reader.is_untouched()
