import asyncio

import msgpack
import pytest
import zmq
import zmq.asyncio

from kvrelay.builtin.worker.events.publisher import locate
from kvrelay.builtin.worker.events.service import publisher_offset
from kvrelay.core.config import KVEventsConfig, load_config
from kvrelay.core.errors import ConfigError
from kvrelay.core.hashing import block_keys
from kvrelay.launch.host import reserve_port
from tests.builtin.cache.managers import manager_of, prompt, serve


@pytest.fixture
def config():
    with reserve_port() as first, reserve_port() as second:
        live, replay = (f"tcp://127.0.0.1:{s.getsockname()[1]}" for s in (first, second))
        yield KVEventsConfig(
            enable_kv_cache_events=True,
            endpoint=live,
            replay_endpoint=replay,
            topic="kv@a@b",
            buffer_steps=3,
        )


@pytest.fixture
def context():
    context = zmq.asyncio.Context()
    yield context
    context.destroy(linger=0)


async def replay(context, config, start):
    await asyncio.sleep(0)  # a turn's events become a batch when that turn ends
    with context.socket(zmq.DEALER) as socket:
        socket.connect(config.replay_endpoint)
        await socket.send_multipart([b"garbage"])
        await socket.send_multipart([b"", start.to_bytes(8, "big")])
        batches = []
        while (frames := await socket.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
            assert frames[:2] == [b"", b"kv@a@b"]
            batches.append((int.from_bytes(frames[2], "big"), msgpack.unpackb(frames[3])[1]))
        return batches


async def test_events_have_vllms_shape(serve_events, context, config):
    manager = manager_of(blocks=2, host_blocks=1)
    await serve_events(manager, kv_events_config=config)
    serve(manager, prompt(0, 8), "salt"), serve(manager, [0] * 3), manager.reset()
    keys = block_keys(prompt(0, 8), "salt", 4)
    stored = {"type": "BlockStored", "block_size": 4, "lora_id": None, "lora_name": None}
    stored["cache_salt"] = "salt"
    chain = {"block_hashes": keys, "parent_block_hash": None, "token_ids": prompt(0, 8)}
    tail = {"block_hashes": keys[1:], "parent_block_hash": keys[0], "token_ids": prompt(4, 4)}
    events = [
        {**stored, **chain, "medium": "GPU", "extra_keys": [["salt"], None]},
        {**stored, **tail, "medium": "CPU"},
        {"type": "BlockRemoved", "block_hashes": keys[1:], "medium": "GPU"},
        {"type": "AllBlocksCleared"},
    ]
    assert await replay(context, config, 0) == [(0, events)]


async def test_part_of_a_block_is_in_neither_outside_format(serve_events, context, config):
    manager, tokens = manager_of(blocks=2, host_blocks=1, windows=(4,)), prompt(0, 6)
    client = await serve_events(manager, kv_events_config=config, event_buffer_max_size=9)
    manager.log.listeners.append((changes := []).append)
    for salt in "abc":  # so that the first part is offloaded, and then removed
        allocation = manager.reserve_incoming(tokens, salt)
        manager.advance(allocation, tokens, 6), manager.free(allocation)
    assert len(changes) == 6
    assert await replay(context, config, 0) == []
    assert len(await (await client.post("/kv_cache_events")).json()) == 1


async def test_a_subscriber_can_replay_what_it_missed(serve_events, context, config):
    manager = manager_of()
    await serve_events(manager, kv_events_config=config)
    manager.log.listeners.append((changes := []).append)
    with context.socket(zmq.SUB) as socket:
        socket.connect(config.endpoint), socket.subscribe(b"kv@")
        while len(changes) < 5 or not await socket.poll(10):
            manager.reset()
            await asyncio.sleep(0)
        topic, _, payload = await socket.recv_multipart()
    assert (topic, msgpack.unpackb(payload)[1:]) == (b"kv@a@b", [[{"type": "AllBlocksCleared"}], 0])
    last = len(changes) - 1
    assert [n for n, _ in await replay(context, config, 0)] == [last - 2, last - 1, last]
    assert [n for n, _ in await replay(context, config, last)] == [last]


async def test_a_port_in_use_is_named(serve_events, config):
    await serve_events(manager_of(), kv_events_config=config)
    with pytest.raises(ConfigError, match=f"cannot use {config.endpoint}: Address already in use"):
        await serve_events(manager_of(), kv_events_config=config)


@pytest.mark.parametrize(
    ("endpoint", "hostname", "located"),
    [
        ("tcp://*:5557", "localhost", ("tcp://127.0.0.1:5559", True)),
        ("tcp://0.0.0.0:5557", "::1", ("tcp://[::1]:5559", True)),
        ("tcp://127.0.0.1:5557", "0.0.0.0", ("tcp://127.0.0.1:5559", True)),
        ("tcp://router.invalid:5557", "127.0.0.1", ("tcp://router.invalid:5557", False)),
        ("ipc:///run/events", "127.0.0.1", ("ipc:///run/events.2", True)),
    ],
)
def test_a_wildcard_binds_no_more_than_the_workers_own_address(endpoint, hostname, located):
    assert locate(endpoint, hostname, offset=2) == located


def test_workers_that_share_settings_get_ports_of_their_own():
    urls = {
        "context_servers": {"urls": ["127.0.0.1:1", "127.0.0.1:2"]},
        "generation_servers": {"urls": ["127.0.0.1:3"]},
    }
    config, workers = load_config(None, urls), [("ctx", 1), ("ctx", 2), ("gen", 3)]
    assert [publisher_offset(config, role, port) for role, port in workers] == [0, 1, 2]
