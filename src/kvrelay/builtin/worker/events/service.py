"""The cache's changes in other routers' formats, and the routes that go with them."""

from aiohttp import web

from kvrelay.builtin.cache.group import BlockGroup
from kvrelay.builtin.worker.events.publisher import Publisher
from kvrelay.builtin.worker.events.trtllm import TrtllmEvents
from kvrelay.builtin.worker.events.vllm import VllmEvents
from kvrelay.core.config import ClusterConfig, Role, WorkerConfig
from kvrelay.core.errors import BadRequest
from kvrelay.http.server import HttpServer


def serve_foreign_events(
    server: HttpServer, group: BlockGroup, config: WorkerConfig, max_seq_len: int, port_offset: int
) -> Publisher | None:
    """The caller shuts the ZMQ publisher down, if there is one. `port_offset` moves its ports."""
    cache = config.kv_cache_config
    polled = TrtllmEvents(group, cache, max_seq_len) if cache.event_buffer_max_size else None

    async def poll(request: web.Request) -> web.Response:
        if polled is None:
            raise BadRequest("events are off: set kv_cache_config.event_buffer_max_size above 0")
        return web.Response(body=await polled.drain(), content_type="application/json")

    server.route("POST", "/kv_cache_events", poll)
    if not cache.kv_events_config.enable_kv_cache_events:
        return None
    publisher = Publisher(cache.kv_events_config, config.hostname, port_offset)
    VllmEvents(group, publisher.publish)
    return publisher


def publisher_offset(config: ClusterConfig, role: Role, port: int) -> int:
    """A worker's place among those whose settings name the same ZMQ endpoint."""
    ctx, section = config.context_servers, config.section(role)
    place = next((i for i, url in enumerate(section.urls) if url.endswith(f":{port}")), 0)
    shared = ctx.kv_cache_config.kv_events_config == section.kv_cache_config.kv_events_config
    return place + len(ctx.urls) if role == "gen" and shared else place
