"""Asks a worker how its loads of KV ended, which its engine's replies may leave out."""

import asyncio
import logging
from collections.abc import Callable

import msgspec

from kvrelay.core.errors import KVRelayError
from kvrelay.core.events import HEARTBEAT_SECONDS
from kvrelay.core.handoff import LoadOutcome
from kvrelay.http.client import Client

log = logging.getLogger(__name__)

ByTransfer = dict[str, LoadOutcome]


class LoadOutcomes:
    """A load that the worker does not know, or cannot be asked about, is left out."""

    def __init__(self, admin: Client | None, timeout: float) -> None:
        self._admin, self._timeout = admin, timeout
        self._waiting: list[tuple[list[str], Callable[[ByTransfer], None]]] = []
        self._asking: set[asyncio.Task[None]] = set()
        self._has_warned = False

    async def now(self, transfer_ids: list[str]) -> ByTransfer:
        return await self._ask(transfer_ids) or {}

    def later(self, transfer_ids: list[str], callback: Callable[[ByTransfer], None]) -> None:
        """For a request that it has answered. The callbacks run in order.

        One question covers a heartbeat's requests, where one each would cost half as much again.
        """
        if not self._waiting:
            self._asking.add(task := asyncio.create_task(self._ask_for_all(set(self._asking))))
            task.add_done_callback(self._asking.discard)
        self._waiting.append((transfer_ids, callback))

    async def _ask_for_all(self, earlier: set[asyncio.Task[None]]) -> None:
        await asyncio.gather(asyncio.sleep(HEARTBEAT_SECONDS), *earlier)
        waiting, self._waiting = self._waiting, []
        outcomes = await self._ask([id for ids, _ in waiting for id in ids])
        for ids, callback in waiting:
            own = {id: outcomes[id] for id in ids if id in outcomes} if outcomes else {}
            if ids and not own and outcomes is not None:
                self._warn_once()
            callback(own)

    async def _ask(self, transfer_ids: list[str]) -> ByTransfer | None:
        if not (self._admin and transfer_ids):
            return None
        try:
            asked = msgspec.json.encode(transfer_ids)
            _, body = await self._admin.fetch("POST", "/outcomes", self._timeout, asked)
            return msgspec.json.decode(body, type=ByTransfer)
        except (KVRelayError, msgspec.DecodeError, UnicodeDecodeError):
            return None

    def _warn_once(self) -> None:
        if self._admin and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s reports no load for a request that it answered: if it computed the prompt, "
                "check that it has the same chat template as ctx",
                self._admin.name,
            )
