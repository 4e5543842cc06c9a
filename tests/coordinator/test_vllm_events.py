"""The coordinator's index, fed with events in vLLM's format over real ZMQ sockets."""

import asyncio

import msgspec
import pytest
import zmq
import zmq.asyncio

from kvrelay.coordinator.engines.vllm import subscriber
from kvrelay.coordinator.engines.vllm.events import VllmFeed
from kvrelay.coordinator.engines.vllm.identity import media_token, routing_salt
from kvrelay.coordinator.routing.index.blocks import BlockIndex
from kvrelay.coordinator.routing.index.directory import Directory
from kvrelay.core.hashing import block_keys
from kvrelay.core.vllm import Publisher
from tests.coordinator.stage import until

TOKENS = list(range(12))


def stored(first, stop, **fields):
    return {
        "type": "BlockStored",
        "block_hashes": [2**63 + n for n in range(first, stop)],
        "parent_block_hash": 2**63 + first - 1 if first else None,
        "token_ids": TOKENS[4 * first : 4 * stop],
        "block_size": 4,
        "medium": "GPU",
    } | fields


def removed(block, medium="GPU"):
    return {"type": "BlockRemoved", "block_hashes": [2**63 + block], "medium": medium}


def batch(*events):
    return msgspec.msgpack.encode([1.5, events, 0])


def keys(blocks, salt=None, tokens=TOKENS):
    return set(block_keys(tokens, salt, 4)[:blocks])


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([stored(0, 1), stored(1, 3)], keys(3)),
        ([stored(0, 2, extra_keys=[["salt"], None]), stored(2, 3)], keys(3, "salt")),
        ([stored(0, 3), removed(2)], keys(2)),
        ([stored(0, 3), stored(2, 3), removed(2)], keys(3)),  # a second copy is still there
        ([stored(0, 3), removed(2, "CPU"), removed(7)], keys(3)),
        ([stored(0, 3), {"type": "AllBlocksCleared"}], set()),
        ([stored(1, 3)], set()),
        ([stored(0, 3, group_idx=0), removed(0) | {"group_idx": 1}], keys(3)),  # out of a window
        ([stored(0, 3, group_idx=1)], set()),
        (
            [stored(0, 2, lora_name="sql", extra_keys=[["sql", "salt"], ["sql"]])],
            keys(2, routing_salt("salt", "sql")),
        ),
        (
            [stored(0, 3, extra_keys=[None, [["image", 1]], [["image", -3]]])],
            keys(3, tokens=[*TOKENS[:5], media_token("image"), *TOKENS[6:]]),
        ),
        ([stored(0, 1, extra_keys=[[b"embeddings"]]), stored(1, 2)], set()),
    ],
)
def test_our_keys_are_derived_from_the_tokens(events, expected):
    index = BlockIndex(Directory())
    VllmFeed(index, 4).receive(0, batch(*events))
    assert index.keys == expected


def test_a_repeat_is_skipped_and_a_gap_forgets_what_may_have_been_removed():
    feed = VllmFeed(index := BlockIndex(Directory()), 4)
    for number, event in (0, stored(0, 3)), (1, removed(2)), (0, stored(0, 3)):
        feed.receive(number, batch(event))
    assert index.keys == keys(2)

    feed.receive(5, batch(stored(0, 1)))

    assert index.keys == keys(1)


UNREADABLE = {
    "not MessagePack": b"\xc1",
    "cut short": batch(stored(0, 3))[:-5],
    "another shape": msgspec.msgpack.encode({"events": []}),
    "an unknown event": batch({"type": "BlockMoved"}),
    "a wrong field": batch(removed(1) | {"block_hashes": "x"}),
    "broken text": batch(removed(1, "medium")).replace(
        b"\xa6medium\xa6medium", b"\xa6medium\xa1\xff"
    ),
    "too deep": b"\x92\x01\x91" + b"\x91" * 100_000 + b"\x01",
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_blocks_are_in_doubt_after_an_unreadable_batch_until_they_are_built_on(kind):
    feed = VllmFeed(index := BlockIndex(Directory()), 4)
    feed.receive(0, batch(stored(0, 2)))

    feed.receive(1, UNREADABLE[kind])
    assert (index.keys, "cannot be read" in feed.problem) == (set(), True)

    feed.receive(2, batch(stored(2, 3)))
    assert (index.keys, feed.problem) == (keys(3), None)
    feed.receive(3, batch(removed(2), removed(1)))
    assert index.keys == keys(1)


class Vllm:
    def __init__(self):
        context = zmq.asyncio.Context.instance()
        self.live, self.replay = context.socket(zmq.XPUB), context.socket(zmq.ROUTER)
        ports = [s.bind_to_random_port("tcp://127.0.0.1") for s in (self.live, self.replay)]
        self.publisher = Publisher(*(f"tcp://*:{port}" for port in ports), 4)
        self.batches, self.answered, self.overflowing = [], 0, set()

    async def publish(self, event, lost=False):
        self.batches.append([b"", len(self.batches).to_bytes(8), batch(event)])
        if not lost:
            await self.live.send_multipart(self.batches[-1])

    async def answer(self):
        while True:
            peer, _, start = await self.replay.recv_multipart()
            for number, frames in list(enumerate(self.batches))[int.from_bytes(start) :]:
                if number not in self.overflowing:
                    await self.replay.send_multipart([peer, b"", *frames])
            self.overflowing.clear()
            await self.replay.send_multipart([peer, b"", b"", b"\xff" * 8, b""])
            self.answered += 1


@pytest.fixture
async def vllm():
    vllm = Vllm()
    vllm.index = BlockIndex(Directory())
    feed = VllmFeed(vllm.index, 4)
    following = subscriber.follow_events(vllm.index, feed, vllm.publisher, "127.0.0.1:1")
    tasks = [asyncio.create_task(vllm.answer()), asyncio.create_task(following)]
    await vllm.live.recv()  # the subscription
    await until(lambda: vllm.answered)
    yield vllm
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    vllm.live.close(0)
    vllm.replay.close(0)


async def test_a_gap_is_replayed_even_if_the_replay_has_one(vllm):
    vllm.overflowing = {1}
    await vllm.publish(stored(0, 1), lost=True)
    await vllm.publish(stored(1, 2), lost=True)
    await vllm.publish(stored(2, 3))

    await until(lambda: vllm.index.keys == keys(3))
    assert vllm.index.degraded is None


async def test_the_last_batch_before_silence_is_replayed(vllm):
    await vllm.publish(stored(0, 3))
    await until(lambda: vllm.index.keys == keys(3))

    await vllm.publish(removed(2), lost=True)

    await until(lambda: vllm.index.keys == keys(2))


async def test_routing_is_degraded_only_until_a_batch_can_be_read_again(vllm):
    await vllm.publish({"type": "BlockMoved"})
    await until(lambda: vllm.index.degraded)

    await vllm.publish(stored(0, 3))

    await until(lambda: vllm.index.keys == keys(3) and not vllm.index.degraded)


@pytest.mark.parametrize("frames", [[b"junk"], [b"", b"1", b"junk"], [b"", b"\xfe" * 8, b"junk"]])
async def test_a_batch_without_a_true_number_does_not_end_the_subscription(vllm, frames):
    await vllm.live.send_multipart(frames)

    await vllm.publish(stored(0, 3))

    await until(lambda: vllm.index.keys == keys(3) and not vllm.index.degraded)


@pytest.mark.parametrize(
    ("endpoint", "cause"), [("tcp://127.0.0.1:1", "does not listen"), ("tcp://*:0", "give it one")]
)
async def test_a_publisher_that_cannot_be_reached_degrades_routing(endpoint, cause):
    index = BlockIndex(Directory())
    publisher = Publisher(endpoint, None, 4)
    await subscriber.follow_events(index, VllmFeed(index, 4), publisher, "127.0.0.1:1")
    assert cause in index.degraded


def test_the_blocks_of_an_adapter_that_has_other_weights_leave_the_index():
    feed = VllmFeed(index := BlockIndex(Directory()), 4)
    tuned = stored(0, 2, lora_name="sql", block_hashes=[1, 2])
    feed.receive(0, batch(stored(0, 3), tuned))
    assert len(index) == 5

    feed.forget({"sql"})

    assert len(index) == 3
