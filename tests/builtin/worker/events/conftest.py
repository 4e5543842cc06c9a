from contextlib import AsyncExitStack

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from kvrelay.builtin.worker.events.service import EventService
from kvrelay.core.config import KVCacheConfig
from kvrelay.core.events import WorkerStatus
from kvrelay.core.faults import Faults


@pytest.fixture
async def serve_events():
    """Serves a manager's events on loopback, and gives the service and a client."""
    async with AsyncExitStack() as stack:

        async def start(manager, status=lambda: WorkerStatus(role="ctx"), **config):
            service = EventService(
                manager,
                KVCacheConfig(**config),
                epoch="epoch",
                status=status,
                faults=Faults(),
                max_seq_len=4096,
            )
            await service.start()
            app = web.Application()
            app.add_routes(service.routes())
            client = await stack.enter_async_context(TestClient(TestServer(app)))
            stack.push_async_callback(service.shutdown)
            return service, client

        yield start
