"""A sender and a receiver under TLS, on real sockets."""

import asyncio
import contextlib
import socket
import threading

import pytest
from msgspec.structs import replace

from kvrelay.testing.certificates import Authority
from kvrelay.transfer import BlockTable, Receiver, Sender, TransferError, serve_rank
from kvrelay.transfer.data.choice import allowed_transports
from kvrelay.transfer.data.requests import Expose, encode
from kvrelay.transfer.data.server import PoolServer
from kvrelay.transfer.protocol.messages import Terms
from kvrelay.transfer.transport import sealed
from kvrelay.transfer.transport.stream import PlainStream
from kvrelay.transfer.transport.tcp import TcpConnection
from tests.transfer.pair import CONFIG, offer, pull
from tests.transfer.pools import Memory

TOKENS, TABLE = 21, BlockTable([9, 2, 3, 4, 0, 7])
TERMS = Terms("DEFAULT", 1 << 20, True, True, False)


@contextlib.asynccontextmanager
async def side(kind, memory, tls, config=CONFIG):
    pairs = [socket.socketpair() for _ in memory.pools[1:]]
    async with asyncio.TaskGroup() as ranks:
        for pool, (_, far) in zip(memory.pools[1:], pairs, strict=True):
            ranks.create_task(serve_rank(pool, far, config=config, tls=tls))
        near = [near for near, _ in pairs]
        async with await kind.start(memory.pools[0], config=config, ranks=near, tls=tls) as started:
            yield started


@contextlib.asynccontextmanager
async def link(ctx, gen, config=CONFIG, **shape):
    """Gives a function that hands a prompt off, and returns its receipt or its error."""
    source, target = Memory(**shape), Memory(**shape)

    async def hand_off():
        source.write(TABLE, kv := source.kv(TOKENS, seed=receiver.stats.completed))
        lease = offer(sender, TABLE, TOKENS)
        try:
            receipt = await pull(receiver, lease, TABLE).promise
        except TransferError as error:
            lease.release()
            return error
        assert target.holds(TABLE, kv)
        return receipt

    async with (
        side(Sender, source, ctx, config) as sender,
        side(Receiver, target, gen, config) as receiver,
    ):
        yield hand_off


@pytest.fixture
def over_tcp(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp,cuda_copy")
    monkeypatch.setattr(sealed, "RECORD_BYTES", 1000)  # so that a chunk has several


@pytest.mark.parametrize("ranks", [1, 2])
async def test_sealed_kv_arrives(over_tcp, tls, ranks, device):
    async with link(tls, tls, ranks=ranks, device=device) as hand_off:
        assert [(await hand_off()).transport for _ in range(3)] == ["tcp"] * 3


async def test_kv_still_moves_through_memory_on_one_host(tls):
    async with link(tls, tls) as hand_off:
        assert (await hand_off()).transport == "cma"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda first, second: [first, second[:7] + bytes([second[7] ^ 1]) + second[8:]],
        lambda first, second: [first, first],
        lambda first, second: [second, first],
    ],
    ids=["altered", "repeated", "out of order"],
)
async def test_a_spoilt_chunk_fails_its_transfer_alone(over_tcp, tls, monkeypatch, spoil):
    send, held = PlainStream.send_buffer, []

    def send_spoilt(stream, record):
        if len(held) == 2:
            return send(stream, record)
        held.append(bytes(record))
        return len(held) == 2 and send(stream, memoryview(b"".join(spoil(*held))))

    async with link(tls, tls) as hand_off:
        assert (await hand_off()).transport == "tcp"
        monkeypatch.setattr(PlainStream, "send_buffer", send_spoilt)
        assert "altered, repeated or out of order" in str(await hand_off())
        assert (await hand_off()).transport == "tcp"


async def test_each_connection_and_direction_has_its_own_key(over_tcp, tls, monkeypatch):
    cipher, keys = sealed.AESGCM, []
    monkeypatch.setattr(sealed, "AESGCM", lambda key: keys.append(key) or cipher(key))
    async with link(tls, tls, ranks=2) as hand_off:
        await hand_off()
    assert len(set(keys)) >= 4
    assert {(len(key), keys.count(key)) for key in keys} == {(32, 2)}  # once at each end


@pytest.mark.parametrize(
    ("ctx", "gen", "cause"),
    [
        ("ours", None, "refused the link: it speaks only TLS"),
        (None, "ours", "it does not speak TLS"),
        ("stranger", "ours", "its certificate is refused"),
        ("neighbour", "ours", "it is for payroll, and neither for 127.0.0.1 nor"),
    ],
)
async def test_a_peer_that_is_no_member_is_refused_by_name(
    authority, tls, tmp_path, ctx, gen, cause
):
    files = {
        "ours": tls,
        "stranger": Authority().issue(tmp_path / "stranger"),
        "neighbour": authority.issue(tmp_path / "neighbour", ["payroll"]),
    }
    async with link(files.get(ctx), files.get(gen)) as hand_off:
        error = str(await hand_off())
    assert cause in error
    assert "127.0.0.1:" in error


@pytest.mark.parametrize("names", [["127.0.0.1"], ["kvrelay"]], ids=["dialled", "shared"])
async def test_a_member_has_the_dialled_name_or_one_of_ours(
    over_tcp, authority, tls, tmp_path, names
):
    async with link(authority.issue(tmp_path / "ctx", names), tls) as hand_off:
        assert (await hand_off()).transport == "tcp"


async def test_a_rank_that_is_no_member_cannot_join(tls, tmp_path):
    (first, second), (near, far) = Memory(ranks=2).pools, socket.socketpair()
    errors = await asyncio.gather(
        Receiver.start(first, ranks=[near], tls=tls),
        serve_rank(second, far, config=CONFIG, tls=Authority().issue(tmp_path)),
        return_exceptions=True,
    )
    assert "a rank could not join" in str(errors[0])
    assert "cannot join rank 0: its certificate is refused" in str(errors[1])


def test_rdma_takes_a_trusted_fabric(tls, monkeypatch):
    def names(tls):
        return {transport.name for transport in allowed_transports(TERMS, tls)}

    monkeypatch.delenv("UCX_TLS", raising=False)
    assert names(tls) == {"cuda_ipc", "cma", "tcp"} < names(None)
    assert names(replace(tls, trusted_fabric=True)) == names(None)


async def test_a_link_that_only_rdma_could_carry_names_the_setting(over_tcp, tls):
    async with link(tls, tls, replace(CONFIG, allow_tcp=False)) as hand_off:
        assert "tls.trusted_fabric is false" in str(await hand_off())


def test_a_kv_port_serves_neither_the_clear_nor_rdma(tls, monkeypatch):
    monkeypatch.delenv("UCX_TLS", raising=False)
    server = PoolServer(Memory().pools[0], TERMS, "127.0.0.1", range(1), None, tls)
    (endpoint,), token = server.description.port.endpoints, server.description.port.token

    def expose(transport, tls):
        with contextlib.closing(TcpConnection(endpoint, token, threading.Event(), tls)) as peer:
            return peer.ask(encode(Expose(transport, True, 0)))

    with contextlib.closing(server):
        assert expose("tcp", tls)
        with pytest.raises(TransferError, match="failed"):
            expose("tcp", None)
        with pytest.raises(TransferError, match="does not allow ucx"):
            expose("ucx", tls)


def test_a_handshake_with_a_frozen_peer_can_be_stopped(tls):
    stop = threading.Event()
    threading.Timer(0.1, stop.set).start()
    with (
        socket.create_server(("127.0.0.1", 0)) as frozen,
        pytest.raises(TransferError, match="stopped"),
    ):
        TcpConnection(frozen.getsockname(), b"token", stop, tls)
