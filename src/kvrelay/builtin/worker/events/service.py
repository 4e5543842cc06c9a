"""Joins the cache's event log to each of its outlets, and to the routes that serve them."""

from collections.abc import Callable

from aiohttp import web

from kvrelay.builtin.cache.manager import BlockManager
from kvrelay.builtin.worker.events.publisher import Publisher
from kvrelay.builtin.worker.events.stream import EventStream
from kvrelay.builtin.worker.events.trtllm import TrtllmEvents
from kvrelay.builtin.worker.events.vllm import VllmEvents
from kvrelay.core.config import ClusterConfig, KVCacheConfig, Role
from kvrelay.core.errors import BadRequest
from kvrelay.core.events import WorkerStatus
from kvrelay.core.faults import Faults


class EventService:
    def __init__(
        self,
        manager: BlockManager,
        config: KVCacheConfig,
        *,
        epoch: str,
        status: Callable[[], WorkerStatus],
        faults: Faults,
        max_seq_len: int,
        hostname: str = "127.0.0.1",
        port_offset: int = 0,
    ) -> None:
        """`hostname` and `port_offset` place the ZMQ publisher's sockets."""
        self._manager, group = manager, manager.logged_group
        self._stream = EventStream(manager, epoch, status, faults)
        self._polled: TrtllmEvents | None = None
        self._publisher: Publisher | None = None
        if config.event_buffer_max_size:
            self._polled = TrtllmEvents(group, config, max_seq_len)
        if config.kv_events_config.enable_kv_cache_events:
            self._publisher = Publisher(config.kv_events_config, hostname, port_offset)

    async def start(self) -> None:
        if self._publisher:
            self._publisher.start()
            VllmEvents(self._manager.logged_group, self._publisher.publish)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/events", self._stream.serve, allow_head=False),
            web.post("/kv_cache_events", self._poll),
            web.post("/reset_prefix_cache", self._reset),
        ]

    def notify(self) -> None:
        """Send the worker's status now, rather than with the next heartbeat."""
        self._stream.wake()

    async def shutdown(self) -> None:
        self._stream.close()
        if self._publisher:
            await self._publisher.shutdown()

    async def _poll(self, request: web.Request) -> web.Response:
        if self._polled is None:
            raise BadRequest("events are off: set kv_cache_config.event_buffer_max_size above 0")
        return web.Response(body=await self._polled.drain(), content_type="application/json")

    async def _reset(self, request: web.Request) -> web.Response:
        forgotten = self._manager.counts().cached
        self._manager.reset()
        return web.json_response({"freed_blocks": forgotten})


def publisher_offset(config: ClusterConfig, role: Role, port: int) -> int:
    """A worker's place among those whose settings name the same ZMQ endpoint."""
    ctx, section = config.context_servers, config.section(role)
    place = next((i for i, url in enumerate(section.urls) if url.endswith(f":{port}")), 0)
    shared = ctx.kv_cache_config.kv_events_config == section.kv_cache_config.kv_events_config
    return place + len(ctx.urls) if role == "gen" and shared else place
