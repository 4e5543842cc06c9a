import asyncio
import socket
import time

import pytest

from kvrelay.http.client import CannotConnect, Client, Disconnected, Silent
from kvrelay.launch.host import reserve_port
from tests.coordinator.stage import until

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"


@pytest.fixture
async def answering():
    """Gives a client of a server that answers with these bytes, and that server's connections."""
    servers, connections = [], []

    async def start(*replies, hang_up=False):
        async def serve(reader, writer):
            connections.append(writer)
            for reply in replies:
                await reader.readuntil(b"\r\n\r\n")
                writer.write(reply)
            if hang_up:
                writer.close()

        servers.append(await asyncio.start_server(serve, "127.0.0.1", 0))
        port = servers[-1].sockets[0].getsockname()[1]
        return Client(f"127.0.0.1:{port}", "gen x", {}, 30), connections

    yield start
    for closable in servers + connections:
        closable.close()


async def test_a_connection_is_reused_until_it_has_idled(answering, monkeypatch):
    client, connections = await answering(b"HTTP/1.1 102 Processing\r\n\r\n" + OK, OK, OK)
    assert [await client.fetch("GET", "/", 1) for _ in range(2)] == [(200, b"hi")] * 2
    assert len(connections) == 1
    monkeypatch.setattr("kvrelay.http.client.monotonic", lambda: time.monotonic() + 5)
    assert await client.fetch("GET", "/", 1) == (200, b"hi")
    assert len(connections) == 2


async def test_a_body_larger_than_the_buffer_arrives_whole(answering):
    body = bytes(range(256)) * 8192
    reply = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    client, _ = await answering(reply, OK)
    assert [await client.fetch("GET", "/", 1) for _ in range(2)] == [(200, body), (200, b"hi")]


@pytest.mark.parametrize("reply", [b"", OK[:-1], b"SSH-2.0\r\n"])
async def test_a_cut_or_garbled_reply_is_an_error(answering, reply):
    client, _ = await answering(reply, hang_up=True)
    with pytest.raises(Disconnected, match="gen x"):
        await client.fetch("GET", "/", 1)


async def test_silence_is_counted_from_the_last_byte(answering):
    client, connections = await answering(OK[:-2])
    with await client.request("GET", "/", patience=1) as response:
        reading = asyncio.create_task(response.read())
        await until(lambda: response._waiter)
        client.sweep(0.9)
        connections[0].write(b"h")
        assert await reading == b"h"
        client.sweep(60)  # nobody is waiting
        reading = asyncio.create_task(response.read())
        await until(lambda: response._waiter)
        client.sweep(0.9)
        assert response._waiter
        client.sweep(0.2)
        with pytest.raises(Silent):
            await reading


async def test_a_closed_port_is_told_from_a_lost_connection():
    with reserve_port() as holder, pytest.raises(CannotConnect):
        await Client(f"127.0.0.1:{holder.getsockname()[1]}", "x", {}, 30).fetch("GET", "/", 1)


async def test_connecting_is_timed_in_sweeps_so_our_own_stall_is_not_the_servers_fault():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
        port = full.getsockname()[1]
        with socket.create_connection(("127.0.0.1", port)):  # the one that the backlog holds
            client = Client(f"127.0.0.1:{port}", "x", {}, connect_timeout=0.01)
            connecting = asyncio.create_task(client.fetch("GET", "/", 1))
            await asyncio.wait([connecting], timeout=0.05)
            assert not connecting.done()
            client.sweep(0.02)
            with pytest.raises(Silent, match="did not accept"):
                await connecting
