"""A vLLM server as the coordinator sees it: its own port, the side port and the KV events."""

import asyncio
from collections.abc import Callable

import msgspec

from kvrelay.api import authorization
from kvrelay.api.vllm import EngineStatus
from kvrelay.coordinator.client import Client, Disconnected
from kvrelay.coordinator.engines.vllm.subscriber import follow_events
from kvrelay.coordinator.index import Directory
from kvrelay.coordinator.members import Member
from kvrelay.core.config import Role
from kvrelay.core.errors import KVRelayError
from kvrelay.core.events import HEARTBEAT_SECONDS, WorkerStatus


class VllmMember(Member):
    """Without an `admin_url` it has another connector, and only its health is known."""

    def __init__(
        self,
        url: str,
        admin_url: str | None,
        role: Role,
        directory: Directory,
        timeout: float,
        changed: Callable[[], None],
    ) -> None:
        super().__init__(url, role, directory, timeout, changed)
        self.admin_url = admin_url
        if admin_url:
            name = f"the side port {admin_url} of {self.client.name}"
            self.admin = Client(admin_url, name, authorization(), timeout)
        self._subscription: asyncio.Task[None] | None = None
        self._subscribed_to: str | None = None  # an epoch

    async def follow(self) -> None:
        try:
            while True:
                try:
                    await self._poll()
                except KVRelayError as error:
                    self._unsubscribe("the worker is down")
                    self._lose(error)
                await asyncio.sleep(HEARTBEAT_SECONDS)
        finally:
            self._unsubscribe("the worker has left")

    async def _poll(self) -> None:
        await self._get(self.client, "/health")  # it is another process than the side port's
        if not self.admin_url:
            self.index.degraded = "admin_urls names no side port"
            self._hear(WorkerStatus(role=self.role), None)
            return
        try:
            engine = msgspec.json.decode(await self._get(self.admin, "/status"), type=EngineStatus)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise KVRelayError(f"{self.admin.name} is not a kvrelay connector's") from None
        if engine.epoch != self._subscribed_to:
            self._unsubscribe("vLLM publishes no KV events: give it --kv-events-config")
            self._subscribed_to = engine.epoch
            if engine.publisher:
                following = follow_events(self.index, engine.publisher, self.url)
                self._subscription = asyncio.create_task(following)
        self._hear(engine.status, engine.epoch)

    async def _get(self, client: Client, path: str) -> bytes:
        status, body = await client.fetch("GET", path, self._timeout)
        if status == 401:
            raise KVRelayError("it has another KVRELAY_CLUSTER_SECRET")
        if status != 200:
            kind = Disconnected if status == 503 else KVRelayError
            raise kind(f"{client.name} answers GET {path} with {status}")
        return body

    def _unsubscribe(self, reason: str) -> None:
        if self._subscription:
            self._subscription.cancel()
        self._subscription = self._subscribed_to = None
        self.index.degrade(reason)
