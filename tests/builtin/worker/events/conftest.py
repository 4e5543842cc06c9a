from contextlib import AsyncExitStack

import aiohttp
import pytest

from kvrelay.builtin.worker.events.service import ForeignEvents
from kvrelay.core.config import KVCacheConfig, WorkerConfig
from kvrelay.http.server import HttpServer
from kvrelay.http.sockets import listen


@pytest.fixture
async def serve_events():
    """Serves a manager's events on loopback, and gives the service and a client."""
    async with AsyncExitStack() as stack:

        async def start(manager, **settings):
            config = WorkerConfig(kv_cache_config=KVCacheConfig(**settings))
            service = ForeignEvents(server := HttpServer(config), manager, config, 4096)
            service.start(port_offset=0)
            stack.push_async_callback(service.shutdown)
            await server.start(listener := listen(config, 0))
            stack.push_async_callback(server.stop)
            client = aiohttp.ClientSession(f"http://127.0.0.1:{listener.getsockname()[1]}")
            return service, await stack.enter_async_context(client)

        yield start
