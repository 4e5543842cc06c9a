"""Fetches a ticket from its sender, for a decoder whose router has only told it where to ask."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec

from kvrelay.core.config import WorkerConfig
from kvrelay.core.errors import KVRelayError, TransferError, TransferTimeout
from kvrelay.core.recent import Recent
from kvrelay.core.tasks import spawn
from kvrelay.core.ticket import Ticket
from kvrelay.http.client import Client
from kvrelay.node.admin import proof_for


class TicketFinder:
    """Use it on the node's event loop."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._clients = Recent[str, Client](256)  # by side port

    def find(
        self, side_port: str, transfer_id: str, then: Callable[[Ticket | Exception], None]
    ) -> None:
        async def run() -> None:
            try:
                then(await self._wait_for(side_port, transfer_id))
            except (KVRelayError, ValueError) as error:
                then(error)

        spawn(run())

    async def _wait_for(self, side_port: str, transfer_id: str) -> Ticket:
        """The prefill may queue for long, but its server must not be silent for T meanwhile."""
        settings, name = self._config.cache_transceiver_config, f"the prefill server {side_port}"
        if not side_port.isprintable():
            raise ValueError("the prefill server's address has control characters")
        if not (client := self._clients.get(side_port)):
            client = Client(side_port, name, {}, settings.timeout, tls=self._config.tls)
            self._clients[side_port] = client

        async def get(path: str) -> tuple[int, bytes] | None:
            with suppress(TimeoutError):
                async with asyncio.timeout(settings.timeout / 2):
                    return await client.fetch("GET", path, settings.timeout)
            return None

        loop = asyncio.get_running_loop()
        deadline = loop.time() + settings.queue_timeout_ms / 1000
        while not (answer := await get(f"/tickets/{transfer_id}/{proof_for(transfer_id)}")):
            if not await get("/live"):
                raise TransferTimeout(f"{name} was silent for kv_transfer_timeout_ms")
            if loop.time() > deadline:
                raise TransferTimeout(f"{name} did not begin the prefill in queue_timeout_ms")
        if answer[0] == 401:
            raise TransferError(f"{name} has another KVRELAY_CLUSTER_SECRET")
        if answer[0] != 200:
            raise TransferError(f"{name} has no such prefill, or is not kvrelay's ({answer[0]})")
        return msgspec.json.decode(answer[1], type=Ticket)
