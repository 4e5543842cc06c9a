from contextlib import AsyncExitStack

import aiohttp
import pytest

from kvrelay.builtin.worker.events.service import serve_foreign_events
from kvrelay.core.config import KVCacheConfig, WorkerConfig
from kvrelay.http.server import HttpServer
from kvrelay.http.sockets import listen


@pytest.fixture
async def serve_events():
    """Serves a manager's events on loopback, and gives a client."""
    async with AsyncExitStack() as stack:

        async def start(manager, **settings):
            config = WorkerConfig(kv_cache_config=KVCacheConfig(**settings))
            server = HttpServer(config)
            if publisher := serve_foreign_events(server, manager.logged_group, config, 4096, 0):
                stack.push_async_callback(publisher.shutdown)
            await server.start(listener := listen(config, 0))
            stack.push_async_callback(server.stop)
            client = aiohttp.ClientSession(f"http://127.0.0.1:{listener.getsockname()[1]}")
            return await stack.enter_async_context(client)

        yield start
