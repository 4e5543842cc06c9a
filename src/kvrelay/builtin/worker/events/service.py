"""The cache's changes in other routers' formats, and the routes that go with them."""

from aiohttp import web

from kvrelay.builtin.cache.manager import BlockManager
from kvrelay.builtin.worker.events.publisher import Publisher
from kvrelay.builtin.worker.events.trtllm import TrtllmEvents
from kvrelay.builtin.worker.events.vllm import VllmEvents
from kvrelay.core.config import ClusterConfig, Role, WorkerConfig
from kvrelay.core.errors import BadRequest
from kvrelay.http.server import HttpServer


class ForeignEvents:
    def __init__(
        self, server: HttpServer, manager: BlockManager, config: WorkerConfig, max_seq_len: int
    ) -> None:
        self._group, self._config = manager.logged_group, config
        self._polled: TrtllmEvents | None = None
        self._publisher: Publisher | None = None
        if config.kv_cache_config.event_buffer_max_size:
            self._polled = TrtllmEvents(self._group, config.kv_cache_config, max_seq_len)
        server.route("POST", "/kv_cache_events", self._poll)

    def start(self, port_offset: int) -> None:
        """`port_offset` places the ZMQ publisher's sockets."""
        settings = self._config.kv_cache_config.kv_events_config
        if settings.enable_kv_cache_events:
            self._publisher = Publisher(settings, self._config.hostname, port_offset)
            self._publisher.start()
            VllmEvents(self._group, self._publisher.publish)

    async def shutdown(self) -> None:
        if self._publisher:
            await self._publisher.shutdown()

    async def _poll(self, request: web.Request) -> web.Response:
        if self._polled is None:
            raise BadRequest("events are off: set kv_cache_config.event_buffer_max_size above 0")
        return web.Response(body=await self._polled.drain(), content_type="application/json")


def publisher_offset(config: ClusterConfig, role: Role, port: int) -> int:
    """A worker's place among those whose settings name the same ZMQ endpoint."""
    ctx, section = config.context_servers, config.section(role)
    place = next((i for i, url in enumerate(section.urls) if url.endswith(f":{port}")), 0)
    shared = ctx.kv_cache_config.kv_events_config == section.kv_cache_config.kv_events_config
    return place + len(ctx.urls) if role == "gen" and shared else place
