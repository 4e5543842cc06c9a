import asyncio
from contextlib import AsyncExitStack

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from kvrelay.builtin.cache.log import BlocksRemoved, as_event
from kvrelay.coordinator.routing.index.blocks import BlockIndex
from kvrelay.coordinator.routing.index.directory import Directory
from kvrelay.coordinator.routing.index.feed import EventFeed
from kvrelay.core.events import Load, Tier, WorkerStatus
from kvrelay.core.faults import Faults
from kvrelay.core.hashing import block_keys, key_of
from kvrelay.node import events
from tests.builtin.cache.managers import manager_of, prompt, serve


@pytest.fixture
async def serve_events():
    """Serves a manager's events on loopback, and gives the outlet and a client."""
    async with AsyncExitStack() as stack:

        async def start(manager, status=lambda: WorkerStatus(role="ctx")):
            outlet = events.EventOutlet("epoch", manager.snapshot, status, Faults())
            manager.log.listeners.append(lambda change: outlet.publish(as_event(change)))
            app = web.Application()
            app.router.add_get("/events", outlet.serve)
            client = await stack.enter_async_context(TestClient(TestServer(app)))
            stack.callback(outlet.close)
            return outlet, client

        yield start


async def follow(client):
    """An index, and a function that reads the stream until a condition on its status holds."""
    response, feed = await client.get("/events"), EventFeed(index := BlockIndex(Directory()))

    async def until(condition):
        async for data in response.content.iter_any():
            if (status := feed.receive(data)) and condition(status):
                return
        raise EOFError

    return index, until


async def test_a_late_reader_gets_a_snapshot_and_then_changes(serve_events):
    manager = manager_of(blocks=4, host_blocks=2)
    _, client = await serve_events(manager)
    serve(manager, prompt(0, 13)), serve(manager, prompt(100, 9))
    index, until = await follow(client)
    await until(bool)
    assert index.keys == {*block_keys(prompt(0, 13), None, 4), *block_keys(prompt(100, 9), None, 4)}
    serve(manager, prompt(200, 16))
    group = manager.logged_group
    await until(lambda _: index.keys == set(map(key_of, [*group.on_device, *group.on_host])))
    manager.reset()
    await until(lambda _: not index.keys)
    assert index.degraded is None


async def test_an_idle_stream_carries_the_load(serve_events):
    loads = (Load(requests) for requests in range(100))
    _, client = await serve_events(manager_of(), lambda: WorkerStatus(role="gen", load=next(loads)))
    _, until = await follow(client)
    await until(lambda status: status.load.requests >= 1)


async def test_a_reader_that_stops_costs_bounded_memory_and_catches_up(serve_events, monkeypatch):
    monkeypatch.setattr(events, "MAX_BACKLOG_KEYS", 20_000)
    manager = manager_of()
    service, client = await serve_events(manager)
    index, until = await follow(client)
    (reader,) = service._readers
    noise = BlocksRemoved([b"\xff" * 32] * 10_000, Tier.DEVICE)
    while reader.backlog is not None or not reader.backlog_keys:  # until the sockets are full
        assert reader.backlog_keys <= 20_000
        assert reader.transport.get_write_buffer_size() < 1 << 20
        manager.log.append(noise)
        await asyncio.sleep(0.001)
    serve(manager, prompt(0, 9))
    await until(lambda _: index.keys == set(block_keys(prompt(0, 9), None, 4)))


async def test_a_worker_without_reuse_says_so(serve_events):
    _, client = await serve_events(manager_of(enable_block_reuse=False))
    index, until = await follow(client)
    await until(bool)
    assert index.degraded == "enable_block_reuse is off"
