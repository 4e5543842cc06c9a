"""Sender and Receiver on real sockets and real transports, inside one process."""

import asyncio
import ctypes
import functools
import gc
import mmap
import socket
import struct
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
    TransferError,
)
from kvrelay.transfer.data.lane import Lane
from kvrelay.transfer.data.sample import GROUP
from kvrelay.transfer.data.source import Source
from kvrelay.transfer.protocol import messages
from kvrelay.transfer.transport import TRANSPORTS, tcp
from tests.transfer.pair import CONFIG, Pair, offer, pull
from tests.transfer.pools import Memory
from tests.transfer.simulation import LINKS, World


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
@pytest.mark.parametrize("tls", ["all", "tcp"])
async def test_layouts_and_ranks(monkeypatch, device, tls, source, target):
    monkeypatch.setenv("UCX_TLS", tls)
    memories = Memory(device=device, **source), Memory(device=device, **target)
    async with Pair(*memories, gen={"verify_transfers": True}) as pair:
        await pair.assert_serves()
        best = "cma" if device == "cpu" else "cuda_ipc"
        assert pair.receiver.links()[0]["transport"] == ("tcp" if tls == "tcp" else best)


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")])
async def test_the_two_sides_may_be_on_different_devices(devices):
    async with Pair(*(Memory(device=d) for d in devices), ctx={"verify_transfers": True}) as pair:
        await pair.assert_serves()


@pytest.mark.parametrize("tls", ["all", "tcp"])
async def test_a_prompt_many_times_as_long_as_the_staging_passes_through_it(
    monkeypatch, device, tls
):
    monkeypatch.setenv("UCX_TLS", tls)
    source = Memory(device=device, tokens=16, dim=64, blocks=600, nhd=True)
    target = Memory(device=device, tokens=12, dim=64, blocks=800)
    kv, tables = source.kv(9600), (BlockTable(range(599, -1, -1)), BlockTable(range(800)))
    source.write(tables[0], kv)
    async with Pair(source, target, ctx={"staging_mib": 1, "allow_mapped_reads": False}) as pair:
        await pull(pair.receiver, offer(pair.sender, tables[0], 9600), tables[1]).promise
    assert target.holds(tables[1], kv)


async def test_groups_may_differ_in_dtype(device):
    def pool(scales=torch.float32):
        data = torch.randint(0, 100, (8, 2, 2, 2, 16, 256), device=device).to(torch.float8_e4m3fn)
        tensors = data, torch.rand(8, 2, 2, 2, 16, 1, device=device).to(scales)
        return Pool(*tensors), [tensor.view(torch.uint8) for tensor in tensors]

    (source, sent), (target, received) = pool(), pool()
    tables = {"tables": [BlockTable([3, 1])] * 2, "num_tokens": 32, "digest": b"", "free": list}
    async with (
        await Sender.start(source) as sender,
        await Receiver.start(target) as receiver,
        await Receiver.start(pool(torch.half)[0]) as other,
    ):
        (claim := receiver.claim(sender.offer(**tables).ticket)).pull(**tables)
        assert (await claim.promise).nbytes == sum(tensor[:2].nbytes for tensor in sent)
        with pytest.raises(TransferError, match="dtype differs: 'float32' and 'float16'"):
            await other.claim(sender.offer(**tables).ticket).connected()
    assert all(torch.equal(a[[3, 1]], b[[3, 1]]) for a, b in zip(sent, received, strict=True))


@pytest.mark.parametrize("side", ["ctx", "gen"])
async def test_without_mapped_reads_on_either_side_no_pool_is_exposed(monkeypatch, device, side):
    name, exposed = "cma" if device == "cpu" else "cuda_ipc", []
    real = TRANSPORTS[name]
    spy = real._replace(expose=lambda regions: exposed.extend(regions) or real.expose(regions))
    monkeypatch.setitem(TRANSPORTS, name, spy)
    memories = [Memory(device=device, dim=1024) for _ in range(2)]
    async with Pair(*memories, **{side: {"allow_mapped_reads": False}}) as pair:
        await pair.assert_serves()
        (link,) = pair.receiver.links()
    assert (link["transport"], link["mapped"]) == (name, False)
    assert exposed
    assert not set(exposed) & set(pair.source.pools[0].regions)


async def test_a_mapping_that_fails_falls_back_and_says_so(monkeypatch, caplog):
    def refuse(*_):
        raise TransferError("Operation not permitted")

    monkeypatch.setitem(TRANSPORTS, "cma", TRANSPORTS["cma"]._replace(connect=refuse))
    async with Pair() as pair:
        await pair.assert_serves()
        assert pair.receiver.links()[0]["transport"] == "tcp"
    assert "using tcp, because cma: Operation not permitted" in caplog.text


@pytest.mark.parametrize("side", ["ctx", "gen"])
async def test_without_tcp_on_either_side_a_link_that_has_nothing_else_fails(monkeypatch, side):
    monkeypatch.setenv("UCX_TLS", "tcp,cuda_copy")
    async with Pair(**{side: {"allow_tcp": False}}) as pair:
        with pytest.raises(TransferError, match="allow_tcp is false"):
            await pair.assert_serves()
    assert not pair.target.written_blocks()


@pytest.mark.parametrize(("name", "cause"), [("MOONCAKE", "no backend"), ("NIXL", "not installed")])
async def test_a_back_end_that_is_not_there_is_a_warning(monkeypatch, caplog, name, cause):
    monkeypatch.setattr("kvrelay.transfer.transport.nixl.package", lambda: None)
    async with Pair(ctx={"backend": name}, gen={"backend": name}) as pair:
        await pair.assert_serves()
        assert pair.receiver.links()[0]["backend"] == "UCX"
    assert cause in caplog.text


@pytest.mark.parametrize("verify", [False, True])
async def test_one_flipped_bit_is_found_if_transfers_are_verified(monkeypatch, device, verify):
    receive_into, flips = tcp.TcpConnection.receive_into, []

    def receive_and_flip(connection, buffer):
        receive_into(connection, buffer)
        buffer[len(buffer) // 2] ^= flips.pop() if flips else 0

    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setattr(tcp.TcpConnection, "receive_into", receive_and_flip)
    memories = Memory(device=device, nhd=True), Memory(device=device)
    async with Pair(*memories, ctx={"verify_transfers": verify}) as pair:
        await pair.receiver.claim(offer(pair.sender, BlockTable([0]), 4).ticket).connected()
        flips.append(16)
        outcome = (TransferError, "checksums differ") if verify else (AssertionError, "holds")
        with pytest.raises(outcome[0], match=outcome[1]):
            await pair.assert_serves()
        await pair.assert_serves()


@pytest.mark.gpu
@pytest.mark.parametrize("tls", ["all", "tcp"])
@pytest.mark.parametrize("own_event", [False, True])
async def test_a_lease_waits_for_its_own_stream_whatever_is_offered_next(
    monkeypatch, tls, own_event
):
    monkeypatch.setenv("UCX_TLS", tls)
    async with Pair(Memory(device="cuda"), Memory(device="cuda")) as pair:
        await pair.assert_serves()
        (source,), (target,) = pair.source.tensors[0], pair.target.tensors[0]
        work, leases = torch.ones(8192, 8192, device="cuda"), []
        torch.cuda.synchronize()
        for block, products in (20, 30), (21, 1):
            arguments = {
                "tables": [BlockTable([block])],
                "num_tokens": 4,
                "digest": b"",
                "free": list,
            }
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                for _ in range(products):
                    work @ work
                source[block].fill_(block)
                if not own_event:
                    leases.append(pair.sender.offer(**arguments))
            if own_event:
                leases.append(pair.sender.offer(**arguments, event=stream.record_event()))
        claims = [
            pull(pair.receiver, lease, BlockTable([20 + i])) for i, lease in enumerate(leases)
        ]
        await asyncio.gather(*(claim.promise for claim in claims))
        assert [target[block].unique().tolist() for block in (20, 21)] == [[20], [21]]


async def test_a_call_from_another_thread_raises_and_leaves_no_lease():
    async with Pair() as pair:
        lease = offer(pair.sender, BlockTable([0]), 4)
        claim = pair.receiver.claim(lease.ticket)
        calls = [
            lambda: offer(pair.sender, BlockTable([1]), 4),
            lambda: pair.receiver.claim(lease.ticket),
            lambda: claim.pull([BlockTable([0])], num_tokens=4, digest=b"", free=list),
            lease.release,
            claim.release,
        ]
        for call in calls:
            with pytest.raises(RuntimeError, match="BlockingSender"):
                await asyncio.to_thread(call)
        assert pair.sender.stats.in_flight == pair.receiver.stats.in_flight == 1


async def test_both_ends_of_the_control_connection_send_at_once():
    async with Pair() as pair:
        await pair.assert_serves()
        for side in pair.sender, pair.receiver:
            sock = side._protocol.links[0].wire._transport.get_extra_info("socket")
            assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


async def test_no_number_of_stalled_receivers_holds_up_a_healthy_one(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    read_packed, stalled, thaw = Lane.read_packed, threading.Semaphore(0), threading.Event()

    async with Pair(Memory(nhd=True), ctx={"staging_mib": 1}) as pair:

        def stall_others(lane, route, chunks):
            if route.group != GROUP and lane._pool.groups[0] is not pair.target.pools[0].groups[0]:
                monkeypatch.setattr(lane._slot, "wait", lambda: (stalled.release(), thaw.wait()))
            return read_packed(lane, route, chunks)

        monkeypatch.setattr(Lane, "read_packed", stall_others)
        others = [await Receiver.start(Memory().pools[0]) for _ in range(8)]
        try:
            for other in others:
                pull(other, offer(pair.sender, BlockTable([0]), 4), BlockTable([0]))
                await asyncio.to_thread(stalled.acquire)
            await pair.assert_serves()
        finally:
            thaw.set()
            await asyncio.gather(*(other.shutdown() for other in others))


@pytest.mark.parametrize(("senders", "receivers"), [(1, 1), (2, 1), (1, 4)])
async def test_long_stretches_are_read_where_they_lie(senders, receivers):
    async with Pair(Memory(dim=1024, ranks=senders), Memory(dim=1024, ranks=receivers)) as pair:
        await pair.assert_serves()
        assert pair.receiver.links()[0]["mapped"]


@pytest.mark.parametrize("unreadable", [0, 3, 7], ids=["first", "middle", "last"])
async def test_one_piece_that_cannot_be_read_fails_the_transfer(unreadable):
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
        with pytest.raises(TransferError, match="UCX cannot read"):
            await pull(receiver, offer(sender, table, 128), table, freed.set).promise
        await freed.wait()
        protect(mmap.PROT_READ | mmap.PROT_WRITE)
        source += 1
        await pull(receiver, offer(sender, table, 128), table).promise
        assert receiver.links()[0]["mapped"]
    assert torch.equal(target[:8], source[:8])


@pytest.mark.parametrize("nhd", [False, True], ids=["direct", "packed"])
async def test_a_small_transfer_overtakes_a_large_one(monkeypatch, nhd):
    """With one lane, their steps can only take turns."""
    monkeypatch.setitem(
        TRANSPORTS, "cma", TRANSPORTS["cma"]._replace(connections=1, read_bytes=1 << 20)
    )
    source, target = (
        Memory(tokens=32, dim=512, blocks=65, nhd=nhd),
        Memory(tokens=32, dim=512, blocks=65),
    )
    async with Pair(source, target, gen={"staging_mib": 1}) as pair:
        finished = []
        tables = {"large": BlockTable(range(63, -1, -1)), "small": BlockTable([64])}

        async def transfer(name, table):
            lease = offer(pair.sender, table, 32 * len(table.blocks))
            await pull(pair.receiver, lease, table).promise
            finished.append(name)

        for _ in range(5):  # the large one takes milliseconds, which a busy host may lose
            await asyncio.gather(*map(transfer, tables, tables.values()))
        assert finished[::2].count("small") > 2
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


async def test_blocks_come_back_only_when_the_slowest_rank_has_stopped_writing(monkeypatch):
    pair, events, reading = Pair(target=Memory(ranks=2)), [], threading.Event()
    read_packed = Lane.read_packed

    def read_slowly(lane, route, chunks):
        if route.target == 1:
            reading.set()
            lane.stop.wait()
            time.sleep(0.2)
            events.append("stopped")
        return read_packed(lane, route, chunks)

    monkeypatch.setattr(Lane, "read_packed", read_slowly)
    async with pair:
        lease = offer(pair.sender, BlockTable([0]), 4)
        pull(pair.receiver, lease, BlockTable([0]), lambda: events.append("freed"))
        await asyncio.to_thread(reading.wait)
        await pair.receiver.shutdown()
        assert events == ["stopped", "freed"]


async def test_shutdown_outlasts_a_link_that_fails_to_close(monkeypatch, caplog):
    close = Source.close

    def fail(source):
        close(source)
        raise TransferError("cannot unmap")

    monkeypatch.setattr(Source, "close", fail)
    async with Pair() as pair:
        await pair.assert_serves()
    assert "cannot unmap" in caplog.text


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
    sides = [transceiver._protocol for transceiver in holder]
    collect_on_another_thread(holder)
    assert sorted(freed) == ["ctx", "gen", "queued"]
    assert not any(side.transfers() or side.links for side in sides)
    assert caplog.text.count("without `await shutdown()`") == 2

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
    return msgspec.msgpack.encode(pair.receiver._protocol._hello)


@pytest.mark.parametrize(
    ("garbage", "cause"),
    [
        (lambda _: b"GET / HTTP/1.1\r\n\r\n", "malformed control message"),
        (lambda _: b"\xc1", "malformed control frame"),
        (lambda _: b"\x91" * 5000, "malformed control frame"),
        (lambda _: b"\xdd\xff\xff\xff\xff", "malformed control frame"),
        (lambda _: b"\xc6\xff\xff\xff\xff" + bytes(1 << 20), "is over 1048576 bytes"),
        (lambda _: msgpack.packb(["Hello", 99, {}]), "protocol version differs: 4 and 99"),
        (lambda _: msgpack.packb(["Renew", 1, "id"]), "begins with one Hello"),
        (lambda pair: hello_of(pair) + msgpack.packb(["Pull", 1, []]), "malformed Pull"),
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


scalars = st.none() | st.booleans() | st.integers(-2, 2**64 - 1) | st.binary(max_size=4)
values = st.recursive(scalars | st.sampled_from(["id", ""]) | st.integers(0, 9), st.lists)
small = st.integers(0, 9)
blocks = st.lists(st.integers(0, 9), max_size=3).map(lambda ids: struct.pack(f"{len(ids)}i", *ids))
about = small, st.just("id")
kinds = [*messages.Message.__subclasses__(), *messages.AboutClaim.__subclasses__()]
frames = st.one_of(
    values,
    st.tuples(st.sampled_from(kinds), st.lists(values)).map(
        lambda drawn: [drawn[0].__name__, *drawn[1]]
    ),
    st.tuples(st.just("Pull"), *about, st.just(b""), st.just(8)),
    st.tuples(st.just("Release"), *about, st.booleans()),
    st.tuples(st.sampled_from(["Renew", "Return"]), *about),
    st.tuples(st.just("Arrived"), *about, small, small),
    st.tuples(st.just("Done"), *about, small, small, small, st.just("cma"), st.booleans()),
    st.tuples(st.sampled_from(["Recall", "Progress"]), small),
    st.tuples(
        st.just("Grant"),
        small,
        st.tuples(small, small),
        st.just(b""),
        st.just(8),
        small,
        st.lists(st.tuples(blocks, small), max_size=2),
        st.none() | st.just(b""),
    ),
)


@given(st.lists(frames, max_size=6), st.booleans(), st.sampled_from(LINKS))
def test_any_frame_is_handled_or_refused_and_everything_still_ends(drawn, to_sender, link):
    world, freed = World(), []
    ctx = world.sender(*Memory().pools, config=CONFIG)
    gen = world.receiver(*Memory().pools, config=CONFIG, link=link)
    lease = ctx.side.offer([BlockTable([0, 1])], 8, b"", lambda: freed.append(1), transfer_id="id")
    claim = pull(gen.side, lease, BlockTable([0, 1]))
    world.run(skip=["Pull", "land"])
    for frame in drawn:
        (gen if to_sender else ctx).side.links[0].wire.outbox.appendleft(frame or 0)
    world.run_for(400, step=20)
    assert claim.promise.done()
    assert (freed, ctx.side.leases, gen.side.claims) == ([1], {}, {})


@given(st.dictionaries(st.sampled_from(Ticket.__struct_fields__), values | st.text()))
def test_a_mangled_ticket_is_refused_by_its_decoder_or_its_signature(changes):
    ticket = Ticket("id", "epoch", "127.0.0.1", 1, 1000).signed("secret")
    try:
        mangled = msgspec.convert({**msgspec.to_builtins(ticket), **changes}, Ticket)
    except msgspec.ValidationError:
        return
    assert mangled.is_authentic("secret") == (mangled == ticket)
