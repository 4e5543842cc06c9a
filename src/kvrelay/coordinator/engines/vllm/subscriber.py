"""Reads one vLLM server's ZMQ publisher, and asks its replay socket for what was missed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import zmq
import zmq.asyncio

from kvrelay.coordinator.engines.vllm.events import VllmFeed
from kvrelay.coordinator.routing.index.blocks import BlockIndex
from kvrelay.coordinator.routing.index.feed import StreamError
from kvrelay.core.vllm import Publisher
from kvrelay.http.sockets import address

log = logging.getLogger(__name__)

# The publisher has no heartbeat, so only a replay shows that its last batch was lost.
QUIET_MS = 1000
REPLAY_MS = 2000
_END = b"\xff" * 8


async def follow_events(index: BlockIndex, feed: VllmFeed, publisher: Publisher, url: str) -> None:
    """Until cancelled, or until the index says why it is degraded. `url` is the server's."""
    host = urlsplit(f"//{url}").hostname or ""
    try:
        if not ("*" in (bound := publisher.endpoint) or "::" in bound or bound.startswith("ipc:")):
            raise StreamError(f"vLLM connects to {bound} and does not listen: use tcp://*:PORT")
        replay = publisher.replay_endpoint and _reachable(publisher.replay_endpoint, host)
        with _connected(zmq.SUB, _reachable(bound, host)) as live:
            live.subscribe(b"")
            await _follow(live, replay, index, feed)
    except (StreamError, zmq.ZMQError) as error:
        log.warning("cannot route by the cache of %s: %s", url, error)
        index.degrade(str(error))


async def _follow(
    live: zmq.asyncio.Socket, replay: str | None, index: BlockIndex, feed: VllmFeed
) -> None:
    batch, latest, answered = None, -1, True
    while True:
        if batch:
            if batch[0] <= latest:  # the live numbers only rise, so the one before was false
                feed.rewind(batch[0])
            latest = batch[0]
        if replay and (batch is None or batch[0] > feed.next):
            answered = await _replay(replay, feed)
        if batch:
            feed.receive(*batch)
        # Not `degrade`, which would forget blocks that the live socket still accounts for.
        index.degraded = feed.problem or (
            None if answered else f"{replay} does not answer a replay"
        )
        batch = _numbered(await live.recv_multipart()) if await live.poll(QUIET_MS) else None


async def _replay(endpoint: str, feed: VllmFeed) -> bool:
    """On a socket of its own, so that an earlier request's late answer cannot reach it."""
    with _connected(zmq.DEALER, endpoint) as dealer:
        await dealer.send_multipart([b"", min(feed.next, 2**63).to_bytes(8)])
        begun = False
        while await dealer.poll(REPLAY_MS):
            frames = await dealer.recv_multipart()
            if frames[-2:-1] == [_END]:
                return True
            if not (batch := _numbered(frames)):
                continue
            number, payload = batch
            # A gap at the start is gone for good. A later one is vLLM's socket overflowing.
            if begun and number > feed.next:
                break
            feed.receive(number, payload)
            begun = True
    return begun and await _replay(endpoint, feed)


@contextmanager
def _connected(kind: int, endpoint: str) -> Iterator[zmq.asyncio.Socket]:
    with zmq.asyncio.Context.instance().socket(kind) as socket:
        socket.linger, socket.ipv6 = 0, "[" in endpoint
        socket.connect(endpoint)
        yield socket


def _numbered(frames: list[bytes]) -> tuple[int, bytes] | None:
    """A batch without a number is as good as lost, which the next one's number will show."""
    if len(frames) < 2 or len(frames[-2]) != 8:
        return None
    return int.from_bytes(frames[-2]), frames[-1]


def _reachable(endpoint: str, host: str) -> str:
    bound, _, port = endpoint.rpartition(":")
    if bound not in ("tcp://*", "tcp://0.0.0.0", "tcp://[::]"):
        return endpoint
    if not port.isdecimal() or not int(port):
        raise StreamError(f"{endpoint} leaves its port to chance: give it one")
    return f"tcp://{address(host, int(port))}"
