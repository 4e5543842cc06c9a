"""A vLLM server as the coordinator sees it: its own port, the side port and the KV events."""

import asyncio
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from kvrelay.coordinator.engines.vllm.events import VllmFeed
from kvrelay.coordinator.engines.vllm.subscriber import follow_events
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.relay.leases import Leases
from kvrelay.coordinator.routing.index.directory import Directory
from kvrelay.core.config import Role
from kvrelay.core.errors import KVRelayError, TransferTimeout
from kvrelay.core.events import HEARTBEAT_SECONDS, WorkerStatus
from kvrelay.core.handoff import Timings
from kvrelay.core.vllm import EngineStatus, Outcome
from kvrelay.http.client import Client, Disconnected, OutOfSockets, Unreachable

log = logging.getLogger(__name__)

T = TypeVar("T")

_MODELS_SECONDS = 2  # between readings of /v1/models. An unknown name brings one forward


class _Card(Struct):
    id: str
    root: str | None = None
    parent: str | None = None  # only an adapter has one


class _Cards(Struct):
    data: list[Raw]


class _Paused(Struct):
    is_paused: bool


class History(NamedTuple):
    """What operators have done to a server."""

    pauses: int
    versions: object  # of its weights and its adapters


class _EngineIsDead(Disconnected):
    pass


class VllmMember(Member):
    """Without an `admin_url` it has another connector: only its health and models are known."""

    def __init__(
        self,
        url: str,
        admin_url: str | None,
        role: Role,
        directory: Directory,
        timeout: float,
        changed: Callable[[], None],
        max_queue_size: int = 1024,
    ) -> None:
        """vLLM would queue without limit, so `max_queue_size` is the coordinator's to say."""
        super().__init__(url, admin_url, role, directory, timeout, changed)
        self.cards: dict[str, Raw] = {}  # its /v1/models, by name
        self.shares_tickets = False
        self.takes_adapters = True
        self.renders = True  # until it refuses to
        self.after_settling: list[Callable[[], None]] = []  # each is called once
        self._max_queue_size = max_queue_size
        self._models_read_at = 0.0
        self._reading_models, self._reading_status = asyncio.Lock(), asyncio.Lock()
        self._unsettled: list[tuple[Leases, Timings]] = []
        self._has_warned = False
        self._pauses = 0
        self._feed: VllmFeed | None = None
        self._subscription: asyncio.Task[None] | None = None
        self._subscribed_to: str | None = None  # an epoch

    async def follow(self) -> None:
        try:
            while True:
                try:
                    await self._poll()
                except OutOfSockets:
                    pass
                except KVRelayError as error:
                    self._unsubscribe("the worker is down")
                    self._lose(error)
                    if isinstance(error, Unreachable | _EngineIsDead):
                        # vLLM keeps the connections of a stopped engine open, with nothing to come.
                        self.client.abort(f"{self.client.name} has stopped")
                due = len(self.after_settling)
                await self._settle()
                self._call_back(due)
                await asyncio.sleep(HEARTBEAT_SECONDS)
        finally:
            self._unsubscribe("the worker has left")
            self._call_back(len(self.after_settling))

    @property
    def history(self) -> History:
        return History(self._pauses, (self.status.weights, self.status.adapters))

    async def history_now(self) -> History:
        """It asks, where the last poll may be behind. For a server that is lost, that must do."""
        with suppress(KVRelayError):
            await self._read_status()
            if self.state != "paused" and await self._is_paused():  # its next step will say so
                self._pauses += 1
                self._become("paused", self.epoch)
            else:
                await self._read_status()  # it may have paused and resumed meanwhile
        return self.history

    async def takes_aborts(self) -> bool:
        """Whether an `abort` was somebody's wish. vLLM also ends its requests so when it stops."""
        try:
            await self._is_paused()  # which an engine that is stopping refuses
            status, _ = await self.client.fetch("GET", "/abort_requests", self._timeout)
        except KVRelayError:
            return False
        return self.state == "serving" and status == HTTPStatus.METHOD_NOT_ALLOWED

    async def read_models(self, since: float) -> None:
        """Learn its models, unless they were asked for after `since`. Callers share a reading."""
        async with self._reading_models:
            if self._models_read_at > since:
                return
            began = monotonic()
            listed = _decode(self.client, await self._get(self.client, "/v1/models"), _Cards).data
            cards = [_decode(self.client, card, _Card) for card in listed]
            self._models_read_at = began
            self.cards = {card.id: raw for card, raw in zip(cards, listed, strict=True)}
            models = {card.id: card.parent and (card.root or card.id) for card in cards}
            if models != self.models:
                self.models = models
                self._changed()

    async def early_params(self, transfer_id: str, patience: float) -> dict[str, Any]:
        """A decoder's `kv_transfer_params` for a prefill, as soon as that has its blocks."""
        status, body = await self.admin.fetch("GET", f"/tickets/{transfer_id}", patience)
        if status != 200:
            raise TransferTimeout(f"{self.client.name} did not begin the prefill in time")
        return _decode(self.admin, body, dict[str, Any])

    async def outcomes(self, transfer_ids: list[str]) -> dict[str, Outcome]:
        """How these loads ended, which vLLM's own replies leave out. Empty if it does not say."""
        if not (self.admin_url and transfer_ids):
            return {}
        try:
            asked = msgspec.json.encode(transfer_ids)
            _, body = await self.admin.fetch("POST", "/outcomes", self._timeout, asked)
            return _decode(self.admin, body, dict[str, Outcome])
        except KVRelayError:
            return {}

    def settle_later(self, leases: Leases, timings: Timings) -> None:
        """For a request that it has answered: note its load's timings, or release what it left.

        One question at each poll covers all requests, where one each would cost half as much again.
        """
        self._unsettled.append((leases.take(), timings))

    async def _settle(self) -> None:
        unsettled, self._unsettled = self._unsettled, []
        can_tell = self.admin_url and self.state != "down"
        outcomes = await self.outcomes([id for leases, _ in unsettled for id in leases.ids])
        loaded = {id: outcome.timings for id, outcome in outcomes.items() if outcome.timings}
        for leases, timings in unsettled:
            if can_tell and not self._has_warned and outcomes.keys().isdisjoint(leases.ids):
                self._has_warned = True
                log.warning(
                    "%s reports no load for a request that it answered: if it computed the prompt, "
                    "check that it has the same chat template as ctx",
                    self.client.name,
                )
            leases.release(but=loaded)
            if leases.ids:
                timings.update(loaded[leases.ids[0]])

    def _call_back(self, count: int) -> None:
        for callback in self.after_settling[:count]:
            callback()
        del self.after_settling[:count]

    async def _poll(self) -> None:
        await self._get(self.client, "/health")  # it is another process than the side port's
        await self._read_status()
        if self.role == "gen" and self.state != "unhealthy":
            self.client.note_progress()  # a reply that is not streamed is silent until its end

    async def _read_status(self) -> None:
        """In turns, or an older answer could be heard last."""
        async with self._reading_status:
            if self.admin_url:
                engine = _decode(self.admin, await self._get(self.admin, "/status"), EngineStatus)
                status, epoch = self._note_engine(engine), engine.epoch
            else:
                status = WorkerStatus(role=self.role, max_queue_size=self._max_queue_size)
                epoch = None
                self.index.degraded = "admin_urls names no side port"
            if is_new := self.state == "down" or epoch != self.epoch:
                self.renders, self._has_warned = True, False
            await self.read_models(since=monotonic() - (0 if is_new else _MODELS_SECONDS))
            self._hear(status, epoch)

    def _note_engine(self, engine: EngineStatus) -> WorkerStatus:
        status, self._pauses = engine.status, engine.pauses
        self.shares_tickets, self.takes_adapters = engine.shares_tickets, engine.takes_adapters
        self._subscribe(engine)
        known = self.status.adapters.items()
        replaced = {name for name, old in known if status.adapters.get(name, old) != old}
        if replaced and self._feed:
            self._feed.forget(replaced)
        legs = min(status.max_batch_size + self._max_queue_size, engine.max_legs or sys.maxsize)
        batch = min(status.max_batch_size, legs)
        role = self.role if engine.has_both_roles else status.role
        return replace(status, role=role, max_batch_size=batch, max_queue_size=legs - batch)

    async def _is_paused(self) -> bool:
        """Only a server that can be paused has the route."""
        status, body = await self.client.fetch("GET", "/is_paused", self._timeout)
        return status != 404 and _decode(self.client, body, _Paused).is_paused

    async def _get(self, client: Client, path: str) -> bytes:
        status, body = await client.fetch("GET", path, self._timeout)
        if status == 401:
            raise KVRelayError(f"{client.name} has another key than KVRELAY_CLUSTER_SECRET")
        if status != 200:
            failure = _EngineIsDead if status == 503 else KVRelayError
            raise failure(f"{client.name} answers GET {path} with {status}")
        return body

    def _subscribe(self, engine: EngineStatus) -> None:
        if engine.epoch != self._subscribed_to:
            self._unsubscribe("vLLM publishes no KV events: give it --kv-events-config")
            self._subscribed_to = engine.epoch
            if publisher := engine.publisher:
                self._feed = VllmFeed(self.index, publisher.tokens_per_block, publisher.group)
                following = follow_events(self.index, self._feed, publisher, self.url)
                self._subscription = asyncio.create_task(following)

    def _unsubscribe(self, reason: str) -> None:
        if self._subscription:
            self._subscription.cancel()
        self._feed = self._subscription = self._subscribed_to = None
        self.index.degrade(reason)


def _decode(client: Client, body: bytes | Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise KVRelayError(f"{client.name} sent a reply that cannot be read: {error}") from None
