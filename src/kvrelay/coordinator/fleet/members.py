"""One worker as the coordinator sees it, whatever its engine."""

import asyncio
import logging
import sys
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from kvrelay.coordinator.fleet.loads import LoadOutcomes
from kvrelay.coordinator.routing.candidate import Candidate
from kvrelay.coordinator.routing.index.directory import Directory
from kvrelay.core.config import ROLES, Role, TlsConfig
from kvrelay.core.errors import KVRelayError, TransferTimeout
from kvrelay.core.events import Update, WorkerState, WorkerStatus
from kvrelay.core.handoff import Loan, LoanReply, LoanRequest
from kvrelay.core.layout import describe_mismatch
from kvrelay.http.client import CannotConnect, Client, Disconnected, OutOfSockets, Silent
from kvrelay.http.server import authorization

log = logging.getLogger(__name__)

State = Literal[WorkerState, "down"]

T = TypeVar("T")

_NOT_REACHED = "not reached yet"
_TOKENIZING_AT_ONCE = 64  # that comes before the queue, which so cannot bound its connections
_RELEASES_AT_ONCE = 8
_RELEASE_RETRY_SECONDS = 0.05
_ADMIN_IDLE_SECONDS = 3600  # so that a release finds a connection when none can be opened


def workers_at(url: str, admin_url: str | None, ranks: int) -> dict[str, str | None]:
    """Each data-parallel rank of a server is a worker, named `url#rank`, with its own side port."""
    if ranks == 1:
        return {url: admin_url}
    host, _, port = (admin_url or "").rpartition(":")
    return {f"{url}#{rank}": admin_url and f"{host}:{int(port) + rank}" for rank in range(ranks)}


class NotServing(Disconnected):
    """Its engine is starting or stopping, or has died."""


class _Card(Struct):
    id: str
    root: str | None = None
    parent: str | None = None  # only an adapter has one


class _Cards(Struct):
    data: list[Raw]


class Member(Candidate):
    def __init__(
        self,
        url: str,
        admin_url: str | None,
        role: Role,
        directory: Directory,
        timeout: float,
        changed: Callable[[], None],
        max_queue_size: int = 1024,
        is_flexible: bool = False,
        tls: TlsConfig | None = None,
    ) -> None:
        """`admin_url` is its node's. A server with another connector has none.

        It calls `changed` whenever it may have to be paired anew.
        """
        super().__init__(url, directory)
        self.role: Role = role  # of the section that lists it
        self.roles, self._is_flexible = (role,), is_flexible
        self.admin_url = admin_url
        name = f"{role} {url}"
        server, _, rank = url.partition("#")
        headers = authorization() | ({"X-data-parallel-rank": rank} if rank else {})
        self.client = Client(server, name, headers, timeout, tls=tls)
        if admin_url != url:
            name = f"the side port {admin_url} of {name}"
        # Connections of its own, which requests cannot use up.
        self.admin = Client(admin_url or server, name, headers, timeout, _ADMIN_IDLE_SECONDS, tls)
        # The names that it answers to, its model's first. An adapter's has the adapter's path.
        self.models: dict[str, str | None] = {}
        self.cards: dict[str, Raw] = {}  # its /v1/models, by name
        self.absent_routes: set[str] = set()  # optional ones that it has refused since it came up
        self.loads = LoadOutcomes(self.admin if admin_url else None, timeout)
        self.state: State = "down"
        self.why_down = _NOT_REACHED
        self.status = WorkerStatus(role=role)  # the last one heard
        self.epoch: str | None = None
        self.dismissed_at: float | None = None  # when it was taken off the list on purpose
        self.has_left = False  # the fleet has forgotten it
        self.promised_tokens = 0  # of its pool, to prompts that are still being prefilled
        self.is_rendering = False
        self.releases: set[asyncio.Task[None]] = set()
        self.tokenizing_turns = asyncio.Semaphore(_TOKENIZING_AT_ONCE)
        self._release_turns = asyncio.Semaphore(_RELEASES_AT_ONCE)
        self.timeout = timeout
        self._max_queue_size = max_queue_size
        self._models_read_at, self._reading_models = 0.0, asyncio.Lock()
        self._changed = changed

    @property
    def base_model(self) -> str:
        return next(iter(self.models), "")

    @property
    def place(self) -> tuple[Role, str]:
        """In the line of workers with flexible roles. It is the same for every coordinator."""
        return self.role, self.url

    @property
    def longest(self) -> int:
        """The most tokens of a prompt and its reply together."""
        return min(self.status.max_seq_len or sys.maxsize, self.status.pool_tokens or sys.maxsize)

    @property
    def is_new(self) -> bool:
        """Whether the first attempt to reach it has yet to end."""
        return self.why_down == _NOT_REACHED

    @property
    def capacity(self) -> int:
        """The requests that it can run and queue, and so the most legs that it is sent at once."""
        return self.status.max_batch_size + self.status.max_queue_size

    @property
    def room(self) -> int:
        """The requests that are worth prefilling for a gen: those it runs, and their successors.

        Once it is full, any more would only wait there, while holding blocks on ctx.
        """
        status = self.status
        running = status.load.requests - status.waiting
        if status.waiting or running >= status.max_batch_size:
            room = max(1, running + running // 8)
        else:
            room = 2 * status.max_batch_size
        return room + self.client.unread  # a client that is slow to read is no load on it

    def can_spare(self, tokens: int) -> bool:
        """Whether a gen may hold the blocks of a prompt during its prefill, and keep nobody out."""
        has_seat = self.requests + self.foreign.requests <= self.status.max_batch_size
        return has_seat and 2 * (self.promised_tokens + tokens) <= self.status.free_tokens

    def version(self, model: str | None) -> tuple[str | None, ...]:
        """Of the weights that answer for `model`."""
        return self.status.model, self.status.weights, self.status.adapters.get(model or "")

    def mismatch(self, other: "Member", model: str | None = None) -> str | None:
        """Why the two cannot hand off now, or None."""
        return self.lasting_mismatch(other) or describe_mismatch(self._weights(other, model or ""))

    def lasting_mismatch(self, other: "Member") -> str | None:
        """One that no update of their weights could mend."""
        ours, theirs = self.status, other.status
        return (
            describe_mismatch(iter([("protocol version", ours.protocol, theirs.protocol)]))
            # Before the model, whose fingerprint changes with its layout.
            or (ours.layout and theirs.layout and ours.layout.mismatch(theirs.layout))
            or describe_mismatch(iter([("model", ours.model, theirs.model)]))
            or _settings_mismatch(ours.settings, theirs.settings)
        )

    def _weights(self, other: "Member", model: str) -> Iterator[tuple[str, object, object]]:
        ours, theirs = self.status, other.status
        yield "the version of the weights", ours.weights, theirs.weights
        if model in ours.adapters and model in theirs.adapters:
            yield f"the version of {model}", ours.adapters[model], theirs.adapters[model]
        else:
            yield f"the path of {model}", self.models.get(model), other.models.get(model)

    def dismiss(self) -> None:
        """Send it nothing new, whatever it says of itself. Its legs run to their end."""
        self.dismissed_at = monotonic()
        if self.state in ("serving", "paused"):
            self._become("draining", self.epoch)

    def can_pull_from(self, lender: Candidate) -> bool:
        return (
            self.status.borrows_prefixes
            and isinstance(lender, Member)
            and not self.mismatch(lender)
        )

    async def lend(self, request: LoanRequest, request_id: str, patience: float) -> Loan | None:
        asked = msgspec.json.encode(request)
        status, body = await self.admin.fetch("POST", "/loans", patience, asked, request_id)
        check_status(self.admin, "/loans", status)
        return decode_reply(self.admin, body, LoanReply).loan

    def sweep(self, elapsed: float) -> None:
        self.client.sweep(elapsed)
        self.admin.sweep(elapsed)

    def abort(self, reason: str) -> None:
        self.client.abort(reason)
        self.admin.abort(reason)

    def release(self, transfer_id: str, request_id: str, timeout: float) -> None:
        """In a task of its own, since the request's may be the one being cancelled."""
        if self.admin_url:
            task = asyncio.create_task(self._release(transfer_id, request_id, timeout))
            self.releases.add(task)
            task.add_done_callback(self.releases.discard)

    async def _release(self, transfer_id: str, request_id: str, timeout: float) -> None:
        """Try until the lease has ended anyway: with its process, or at its timeout."""
        path, expiry = f"/transfers/{transfer_id}", monotonic() + timeout
        async with self._release_turns:
            while True:
                try:
                    await self.admin.fetch("DELETE", path, self.timeout, request_id=request_id)
                    return
                except KVRelayError as error:
                    if isinstance(error, CannotConnect) or self.has_left or monotonic() > expiry:
                        log.info("transfer %s is left to its timeout: %s", transfer_id, error)
                        return
                await asyncio.sleep(_RELEASE_RETRY_SECONDS)

    async def early_params(self, transfer_id: str, patience: float) -> dict[str, Any]:
        """What a decoder needs to collect a prefill, as soon as that has its blocks."""
        status, body = await self.admin.fetch("GET", f"/tickets/{transfer_id}", patience)
        if status != 200:
            raise TransferTimeout(f"{self.client.name} did not begin the prefill in time")
        return decode_reply(self.admin, body, dict[str, Any])

    async def get(self, client: Client, path: str) -> bytes:
        status, body = await client.fetch("GET", path, self.timeout)
        check_status(client, path, status)
        return body

    async def read_models(self, since: float) -> None:
        """Learn its models, unless they were asked for after `since`. Callers share a reading."""
        async with self._reading_models:
            if self._models_read_at > since:
                return
            began, client = monotonic(), self.client
            listed = decode_reply(client, await self.get(client, "/v1/models"), _Cards).data
            cards = [decode_reply(client, card, _Card) for card in listed]
            self._models_read_at = began
            self.cards = {card.id: raw for card, raw in zip(cards, listed, strict=True)}
            models = {card.id: card.parent and (card.root or card.id) for card in cards}
            if models != self.models:
                self.models = models
                self._changed()

    async def refresh(self) -> None:
        """Ask for its status, where the last that it has sent may be behind."""
        if self.admin_url:
            update = decode_reply(self.admin, await self.get(self.admin, "/status"), Update)
            if self.state != "down" and update.epoch == self.epoch:
                self.hear(update.status, update.epoch)

    def note_pause(self) -> None:
        """Its server has told of one that its node will learn of only at the next step."""
        self.hear(replace(self.status, state="paused", pauses=self.status.pauses + 1), self.epoch)

    def hear(self, status: WorkerStatus, epoch: str | None) -> None:
        if epoch == self.epoch and status.serial < self.status.serial:
            return
        if status.has_both_roles:
            status = replace(status, role=self.role)
        if not status.bounds_queue:
            queue = min(status.max_queue_size, self._max_queue_size)
            status = replace(status, max_queue_size=queue)
        if status.role != self.role:
            raise KVRelayError(f"it is listed as a {self.role} worker, but is a {status.role}")
        before, self.status = self.status, status
        if (status.weights, status.adapters) != (before.weights, before.adapters):
            self._changed()
        self.report(status.load)
        self.workload.hear(status, self.foreign)
        if self._is_flexible:
            self.roles = ROLES if status.has_both_roles else (self.role,)
        is_dismissed = self.dismissed_at is not None and status.state != "unhealthy"
        self._become("draining" if is_dismissed else status.state, epoch)

    def _become(self, state: State, epoch: str | None) -> None:
        if self.state == "down" or epoch != self.epoch:
            self.absent_routes.clear()
        if (state, epoch) != (self.state, self.epoch):
            self.state, self.epoch, self.why_down = state, epoch, ""
            log.info("%s is %s", self.client.name, self.state)
            self._changed()

    def lose(self, error: Exception) -> None:
        if isinstance(error, OutOfSockets):
            return
        if isinstance(error, Silent):  # frozen or cut off: its legs will not end by themselves
            self.abort(f"{self.client.name} stopped answering")
        expected = isinstance(error, Disconnected | Silent) and self.state in ("down", "draining")
        if self.why_down != str(error) and not expected:
            log.warning("%s is down: %s", self.client.name, error)
        is_news = self.state != "down" or self.is_new
        self.state, self.why_down = "down", str(error)
        if is_news:
            self._changed()


def _settings_mismatch(ours: dict[str, str], theirs: dict[str, str]) -> str | None:
    """One flag may change several, so all are named."""
    if ours == theirs:
        return None
    fields = ((name, ours.get(name), theirs.get(name)) for name in sorted(ours | theirs))
    return "; ".join(filter(None, (describe_mismatch(iter([field])) for field in fields)))


def check_status(client: Client, path: str, status: int) -> None:
    if status == 401:
        raise KVRelayError(f"{client.name} has another KVRELAY_CLUSTER_SECRET")
    if status == 426:
        raise KVRelayError(f"{client.name} speaks only TLS, and this coordinator has no `tls`")
    if status == 503:
        raise NotServing(f"{client.name} is starting or stopping")
    if status != 200:
        raise KVRelayError(f"{client.name} answers {path} with {status}")


def decode_reply(client: Client, body: bytes | Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise KVRelayError(f"{client.name} sent a reply that cannot be read: {error}") from None
