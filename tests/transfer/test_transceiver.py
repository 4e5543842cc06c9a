"""Sender and Receiver on real sockets and real UCX, inside one process."""

import asyncio
import ctypes
import functools
import gc
import mmap
import socket
import threading
import time

import msgpack
import msgspec
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.core.errors import ConfigError
from kvrelay.kernels.paged import allocate
from kvrelay.transfer import (
    BlockTable,
    Pool,
    Receiver,
    Sender,
    Ticket,
    TransceiverConfig,
    TransferError,
    cma,
    messages,
    serve_rank,
    ucx,
)
from kvrelay.transfer.channel import Channel
from kvrelay.transfer.lanes import Lane
from tests.transfer.pools import Memory
from tests.transfer.simulation import World

CONFIG = TransceiverConfig(staging_mib=16)


def offer(sender, table, num_tokens, free=lambda: None):
    return sender.offer([table], num_tokens=num_tokens, digest=b"", free=free)


def pull(receiver, lease, table, free=lambda: None):
    claim = receiver.claim(lease.ticket)
    claim.pull([table], num_tokens=lease.num_tokens, digest=b"", free=free)
    return claim


async def start(kind, memory):
    """Rank 0, and the tasks that stand for the other ranks' processes."""
    pairs = [socket.socketpair() for _ in memory.pools[1:]]
    tasks = [
        asyncio.create_task(serve_rank(pool, far, config=CONFIG))
        for pool, (_, far) in zip(memory.pools[1:], pairs, strict=True)
    ]
    return await kind.start(memory.pools[0], config=CONFIG, ranks=[n for n, _ in pairs]), tasks


class Pair:
    def __init__(self, source=None, target=None):
        self.source, self.target = source or Memory(), target or Memory()

    async def __aenter__(self):
        self.sender, ranks = await start(Sender, self.source)
        self.receiver, more = await start(Receiver, self.target)
        self.ranks = ranks + more
        return self

    async def __aexit__(self, *_):
        await asyncio.gather(self.sender.shutdown(), self.receiver.shutdown(), *self.ranks)

    async def assert_serves(self):
        kv = self.source.kv(21)
        offered, pulled = BlockTable([9, 2, 3, 4, 0, 7]), BlockTable([5, 1, 8, 6, 7, 11, 3], 3)
        self.source.write(offered, kv)
        await pull(self.receiver, offer(self.sender, offered, 21), pulled).promise
        assert self.target.holds(pulled, kv)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ({}, {}),
        ({"tokens": 16, "nhd": True}, {"tokens": 3}),
        ({"ranks": 2}, {"tokens": 16}),
        ({}, {"ranks": 4, "nhd": True}),
        ({"dim": 4096, "nhd": True}, {"dim": 4096}),
    ],
)
async def test_layouts_and_ranks(source, target):
    async with Pair(Memory(**source), Memory(**target)) as pair:
        await pair.assert_serves()
        assert not pair.receiver.links()[0]["mapped"]


@pytest.mark.parametrize("lane_bytes", [1 << 30, 0], ids=["on the loop", "in lanes"])
@pytest.mark.parametrize(("senders", "receivers"), [(1, 1), (2, 1), (1, 4)])
async def test_long_stretches_are_read_where_they_lie(monkeypatch, lane_bytes, senders, receivers):
    monkeypatch.setattr(cma, "LANE_BYTES", lane_bytes)
    async with Pair(Memory(dim=1024, ranks=senders), Memory(dim=1024, ranks=receivers)) as pair:
        await pair.assert_serves()
        assert pair.receiver.links()[0]["mapped"]


@pytest.mark.parametrize("lane_bytes", [1 << 30, 0], ids=["on the loop", "in lanes"])
@pytest.mark.parametrize("unreadable", [0, 3, 7], ids=["first", "middle", "last"])
async def test_one_piece_that_cannot_be_read_fails_the_transfer(
    monkeypatch, lane_bytes, unreadable
):
    monkeypatch.setattr(cma, "LANE_BYTES", lane_bytes)
    source, target = (allocate((32, 1, 2, 4, 16, 128), torch.float32, "cpu") for _ in range(2))
    table, freed = BlockTable(range(7, -1, -1)), asyncio.Event()
    block = source[table.blocks[unreadable]]
    protect = functools.partial(
        ctypes.CDLL(None).mprotect, ctypes.c_void_p(block.data_ptr()), block.nbytes
    )
    async with (
        await Sender.start(Pool(source), config=CONFIG) as sender,
        await Receiver.start(Pool(target), config=CONFIG) as receiver,
    ):
        await pull(receiver, offer(sender, table, 128), table).promise
        protect(0)
        with pytest.raises(TransferError, match="reset"):
            await pull(receiver, offer(sender, table, 128), table, freed.set).promise
        await freed.wait()
        protect(mmap.PROT_READ | mmap.PROT_WRITE)
        source += 1
        await pull(receiver, offer(sender, table, 128), table).promise
        assert receiver.links()[0]["mapped"]
    assert torch.equal(target[:8], source[:8])


def test_ucx_locks_the_context_that_links_and_lanes_share():
    """Without the lock, large scattered reads corrupt the heap, but only now and then."""
    ucx.configure("127.0.0.1", None)
    attributes = (ctypes.c_uint64 * 16)(0b10)  # ucp_context_attr_t, asking for thread_mode
    assert not ucx.failed(ucx.libucp.ucp_context_query(ucx.context_handle(), attributes))
    assert attributes[2] == 2  # UCS_THREAD_MODE_MULTI


@pytest.mark.parametrize("nhd", [False, True], ids=["read", "sent"])
async def test_a_small_transfer_overtakes_a_large_one(monkeypatch, nhd):
    small_is_done, drive = threading.Event(), Lane._drive

    def drive_late(lane, steps):  # or the system's scheduler would pick the winner
        small_is_done.wait(30)
        drive(lane, steps)

    monkeypatch.setattr(Lane, "_drive", drive_late)
    memories = [Memory(tokens=32, dim=512, blocks=129, nhd=nhd) for _ in range(2)]
    async with Pair(*memories) as pair:
        finished = []
        tables = {"large": BlockTable(range(127, -1, -1)), "small": BlockTable([128])}

        async def transfer(name, table):
            lease = offer(pair.sender, table, 32 * len(table.blocks))
            await pull(pair.receiver, lease, table).promise
            finished.append(name)
            small_is_done.set()

        await asyncio.gather(*map(transfer, tables, tables.values()))
        assert finished == ["small", "large"]
        assert pair.receiver.links()[0]["mapped"] != nhd


async def test_links_come_and_go_without_leaving_descriptors():
    async with Pair() as pair:
        await pair.assert_serves()
    before = psutil.Process().num_fds()
    for _ in range(5):
        async with Pair() as pair:
            await pair.assert_serves()
    await asyncio.sleep(0)
    assert psutil.Process().num_fds() <= before


async def test_shutdown_ends_what_is_in_flight_and_can_be_repeated():
    freed = []
    async with Pair() as pair:
        lease = pair.sender.offer(None, num_tokens=4, digest=b"", free=lambda: freed.append("ctx"))
        claim = pull(pair.receiver, lease, BlockTable([0]), lambda: freed.append("gen"))
        await claim.connected()
    await pair.sender.shutdown()
    assert sorted(freed) == ["ctx", "gen"]
    assert isinstance(claim.promise.exception(), TransferError)
    with pytest.raises(TransferError, match="shutting down"):
        offer(pair.sender, BlockTable([0]), 4)


async def test_shutdown_waits_for_the_slowest_rank_to_hand_the_blocks_back(monkeypatch):
    pair, freed, receiving = Pair(target=Memory(ranks=2)), [], asyncio.Event()
    destroy = Channel.destroy

    def receive_for_ever(channel, task, move):
        task.begun = True
        while True:
            if channel._pool is pair.target.pools[1]:
                receiving.set()
            yield

    def destroy_slowly(channel):
        destroy(channel)
        if channel._pool is pair.target.pools[1]:
            time.sleep(0.2)

    monkeypatch.setattr(Channel, "_receive", receive_for_ever)
    monkeypatch.setattr(Channel, "destroy", destroy_slowly)
    async with pair:
        lease = offer(pair.sender, BlockTable([0]), 4)
        pull(pair.receiver, lease, BlockTable([0]), lambda: freed.append("gen"))
        await receiving.wait()
        await pair.receiver.shutdown()
        assert freed == ["gen"]


async def test_shutdown_outlasts_a_ucx_worker_that_fails_to_end(monkeypatch, caplog):
    destroy = Channel.destroy

    def fail(channel):
        destroy(channel)
        raise TransferError("UCX cannot unmap")

    monkeypatch.setattr(Channel, "destroy", fail)
    async with Pair() as pair:
        await pair.assert_serves()
    assert caplog.text.count("UCX cannot unmap") == 2


def collect_on_another_thread(holder):
    def collect():
        holder.clear()
        gc.collect()

    thread = threading.Thread(target=collect)
    thread.start()
    thread.join()


async def test_a_collected_sender_returns_its_blocks_and_warns(caplog):
    freed = asyncio.Event()
    holder = [await Sender.start(Memory().pools[0], config=CONFIG)]
    offer(holder[0], BlockTable([0]), 4, freed.set)
    collect_on_another_thread(holder)
    await freed.wait()
    assert "Sender was collected without `await shutdown()`" in caplog.text


def test_what_outlives_its_event_loop_is_still_torn_down(device, caplog):
    freed = []

    async def abandon():
        sender = await Sender.start(Pool(torch.zeros(4, 1, 2, 1, 4, 8, device=device)))
        receiver = await Receiver.start(Pool(torch.zeros(4, 1, 2, 1, 4, 8, device=device)))
        lease = sender.offer(None, num_tokens=4, digest=b"", free=lambda: freed.append("ctx"))
        await pull(receiver, lease, BlockTable([0]), lambda: freed.append("gen")).connected()
        queued = offer(sender, BlockTable([1]), 4, lambda: freed.append("queued"))
        await receiver.claim(queued.ticket).connected()
        return [sender, receiver]

    holder = asyncio.run(abandon())
    sides = [transceiver._side for transceiver in holder]
    reserved = torch.cuda.memory_reserved() if device == "cuda" else None
    collect_on_another_thread(holder)
    assert sorted(freed) == ["ctx", "gen", "queued"]
    assert not any(side.jobs or side.links for side in sides)
    assert caplog.text.count("without `await shutdown()`") == 2
    if reserved:
        assert reserved - torch.cuda.memory_reserved() >= 2 * (256 << 20)

    async def later():
        async with Pair() as pair:
            await pair.assert_serves()

    asyncio.run(later())


async def test_a_port_in_use_and_a_sender_that_is_gone_are_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigError, match=f"{port}: Address already in use"):
            await Sender.start(Memory().pools[0], port=port)
    async with Pair() as pair:
        claim = pair.receiver.claim(Ticket("id", "epoch", "127.0.0.1", port, 1000))
        with pytest.raises(TransferError, match=f"127.0.0.1:{port}"):
            await claim.connected()


def hello_of(pair):
    return msgspec.msgpack.encode(pair.receiver._side._hello)


@pytest.mark.parametrize(
    ("garbage", "cause"),
    [
        (lambda _: b"GET / HTTP/1.1\r\n\r\n", "malformed control message"),
        (lambda _: b"\xc1", "malformed control frame"),
        (lambda _: b"\x91" * 5000, "malformed control frame"),
        (lambda _: b"\xdd\xff\xff\xff\xff", "malformed control frame"),
        (lambda _: b"\xc6\xff\xff\xff\xff" + bytes(1 << 20), "is over 1048576 bytes"),
        (lambda _: msgpack.packb(["Hello", 99, {}]), "protocol version differs: 1 and 99"),
        (lambda _: msgpack.packb(["Renew", 1, "id"]), "begins with one Hello"),
        (lambda pair: hello_of(pair) + msgpack.packb(["Attach", 1, []]), "one address for each"),
    ],
)
async def test_garbage_closes_one_connection_and_nothing_else(garbage, cause):
    async with Pair() as pair:
        await pair.assert_serves()
        waiting = offer(pair.sender, BlockTable([0]), 4)
        reader, writer = await asyncio.open_connection(waiting.ticket.host, waiting.ticket.port)
        writer.write(garbage(pair))
        assert cause.encode() in await reader.read()
        writer.close()
        await pull(pair.receiver, waiting, BlockTable([0])).promise


async def test_a_prompt_sent_to_the_control_port_stays_out_of_the_log(caplog):
    async with Pair() as pair:
        ticket = offer(pair.sender, BlockTable([0]), 4).ticket
        reader, writer = await asyncio.open_connection(ticket.host, ticket.port)
        writer.write(b'POST / HTTP/1.1\r\n\r\n{"prompt": "%b"}' % ("ÿ my PIN," + "é" * 30).encode())
        await reader.read()
        writer.close()
    assert "malformed control frame" in caplog.text
    assert "PIN" not in caplog.text


async def test_a_damaged_ucx_address_never_reaches_ucx():
    async with Pair() as pair:
        ticket = offer(pair.sender, BlockTable([0]), 4).ticket
        reader, writer = await asyncio.open_connection(ticket.host, ticket.port)
        writer.write(hello_of(pair) + msgpack.packb(["Attach", 1, [bytes(range(200))]]))
        await reader.readuntil(b"Reset")
        writer.close()
        await pair.assert_serves()


scalars = st.none() | st.booleans() | st.integers(-2, 2**64 - 1) | st.binary(max_size=4)
values = st.recursive(scalars | st.sampled_from(["id", ""]) | st.integers(0, 9), st.lists)
small = st.integers(0, 9)
wants = st.lists(st.tuples(small, st.lists(st.tuples(small, small), max_size=3)), max_size=2)
frames = st.one_of(
    values,
    st.tuples(st.sampled_from(messages.Message.__subclasses__()), st.lists(values)).map(
        lambda drawn: [drawn[0].__name__, *drawn[1]]
    ),
    st.tuples(st.just("Pull"), small, st.just("id"), small, st.just(b""), st.just(8), wants),
    st.tuples(st.just("Chunk"), small, small, small, st.integers(0, 1), small, small),
    st.tuples(st.just("Commit"), small, st.just(b""), st.just("cma"), st.just(0.0)),
)


@given(st.lists(frames, max_size=6), st.booleans())
def test_any_frame_is_handled_or_refused_and_everything_still_ends(drawn, to_sender):
    world, freed = World(), []
    ctx = world.sender(*Memory().pools, config=CONFIG)
    gen = world.receiver(*Memory().pools, config=CONFIG)
    lease = ctx.side.offer([BlockTable([0, 1])], 8, b"", lambda: freed.append(1), transfer_id="id")
    claim = pull(gen.side, lease, BlockTable([0, 1]))
    world.run(until="Pull")
    for frame in drawn:
        (gen if to_sender else ctx).side.links[0].wire.outbox.appendleft(frame or 0)
    world.run_for(400, step=20)
    assert claim.promise.done()
    assert (freed, ctx.side.jobs, gen.side.jobs) == ([1], {}, {})


@given(st.dictionaries(st.sampled_from(Ticket.__struct_fields__), values | st.text()))
def test_a_mangled_ticket_is_refused_by_its_decoder_or_its_signature(changes):
    ticket = Ticket("id", "epoch", "127.0.0.1", 1, 1000).signed("secret")
    try:
        mangled = msgspec.convert({**msgspec.to_builtins(ticket), **changes}, Ticket)
    except msgspec.ValidationError:
        return
    assert mangled.is_authentic("secret") == (mangled == ticket)
