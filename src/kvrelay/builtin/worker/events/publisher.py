"""vLLM's ZMQ publisher: numbered batches on a PUB socket, and a ROUTER that replays them."""

import asyncio
import re
import time
from collections import deque
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from kvrelay.core.config import KVEventsConfig
from kvrelay.core.errors import ConfigError
from kvrelay.core.tasks import cancel, spawn

END_OF_REPLAY = [b"", b"\xff" * 8, b""]
WILDCARDS = ("*", "0.0.0.0", "[::]")


class Publisher:
    def __init__(self, config: KVEventsConfig, hostname: str, port_offset: int) -> None:
        self._config, self._hostname, self._port_offset = config, hostname, port_offset
        self._pending: list[dict[str, Any]] = []
        self._sent: deque[list[bytes]] = deque(maxlen=config.buffer_steps)
        self._sequence = 0
        self._context = zmq.asyncio.Context()
        self._replaying: asyncio.Task[None] | None = None
        self._socket = self._open(zmq.PUB, config.endpoint, config.hwm)
        if endpoint := config.replay_endpoint:
            # A ROUTER drops what passes its high-water mark, and one replay must not.
            socket = self._open(zmq.ROUTER, endpoint, 2 * (config.buffer_steps + 1))
            self._replaying = spawn(self._replay(socket))

    def publish(self, event: dict[str, Any]) -> None:
        """Send `event` in one batch with the others of this turn of the loop."""
        if not self._pending:
            asyncio.get_running_loop().call_soon(self._flush)
        self._pending.append(event)

    async def shutdown(self) -> None:
        if self._replaying:
            await cancel(self._replaying)
        self._context.destroy(linger=0)

    def _open(self, kind: int, endpoint: str, high_water_mark: int) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.sndhwm, socket.maxmsgsize, socket.ipv6 = high_water_mark, 1024, ":" in self._hostname
        address, is_ours = locate(endpoint, self._hostname, self._port_offset)
        try:
            (socket.bind if is_ours or kind == zmq.ROUTER else socket.connect)(address)
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise ConfigError(f"kv_events_config cannot use {address}: {error}") from None
        return socket

    def _flush(self) -> None:
        events, self._pending = self._pending, []
        if self._context.closed:
            return
        payload = msgspec.msgpack.encode([time.time(), events, 0])
        frames = [self._config.topic.encode(), self._sequence.to_bytes(8, "big"), payload]
        self._sequence += 1
        self._sent.append(frames)
        self._socket.send_multipart(frames)  # a PUB socket drops rather than waits

    async def _replay(self, socket: zmq.asyncio.Socket) -> None:
        while True:
            match await socket.recv_multipart():
                case [client, b"", start] if len(start) == 8:
                    # Big-endian numbers compare as their bytes do.
                    batches = [frames for frames in self._sent if frames[1] >= start]
                    for frames in [*batches, END_OF_REPLAY]:
                        await socket.send_multipart([client, b"", *frames])
                        await asyncio.sleep(0)  # such a send never yields by itself


def locate(endpoint: str, hostname: str, offset: int) -> tuple[str, bool]:
    """This worker's address for `endpoint`, and whether it is one to bind rather than dial.

    Events carry prompts, so a wildcard opens no more interfaces than the worker's HTTP port does.
    """
    if not (tcp := re.fullmatch(r"tcp://(.+):(\d+)", endpoint)):
        return f"{endpoint}.{offset}" if offset else endpoint, True
    host, port, own = tcp[1], int(tcp[2]), f"[{hostname}]" if ":" in hostname else hostname
    if host in WILDCARDS:
        host = "127.0.0.1" if own == "localhost" else own
    if host in (own, "127.0.0.1"):
        return f"tcp://{host}:{port + offset}", True
    return endpoint, False
