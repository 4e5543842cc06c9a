"""One worker as the coordinator sees it, kept up to date from its event stream."""

import asyncio
import logging
from collections.abc import Callable
from typing import Literal

from kvrelay.api import authorization
from kvrelay.coordinator.client import Client, Disconnected, Silent
from kvrelay.coordinator.index import Directory, EventFeed
from kvrelay.coordinator.routing import Candidate
from kvrelay.core.config import Role
from kvrelay.core.errors import KVRelayError
from kvrelay.core.events import WorkerStatus
from kvrelay.core.layout import describe_mismatch

log = logging.getLogger(__name__)

State = Literal["serving", "draining", "unhealthy", "down"]

_RECONNECT_SECONDS = 0.2


class Member(Candidate):
    def __init__(
        self,
        url: str,
        role: Role,
        directory: Directory,
        timeout: float,
        changed: Callable[[], None],
    ) -> None:
        super().__init__(url, directory)
        self.role: Role = role
        self.client = Client(url, f"{role} {url}", authorization(), timeout)
        self.admin_url: str | None = url  # where /stats, /transfers and /faults are, if anywhere
        self.admin = self.client
        self.state: State = "down"
        self.why_down = "not reached yet"
        self.status = WorkerStatus(role=role)  # the last one heard
        self.epoch: str | None = None
        self._timeout = timeout
        self._changed = changed

    def mismatch(self, other: "Member") -> str | None:
        """Why the two cannot hand off, or None."""
        ours, theirs = self.status, other.status
        return (
            describe_mismatch(iter([("protocol version", ours.protocol, theirs.protocol)]))
            # Before the model, whose fingerprint changes with its layout.
            or (ours.layout and theirs.layout and ours.layout.mismatch(theirs.layout))
            or describe_mismatch(iter([("model", ours.model, theirs.model)]))
        )

    def sweep(self, elapsed: float) -> None:
        self.client.sweep(elapsed)
        if self.admin is not self.client:
            self.admin.sweep(elapsed)

    def abort(self, reason: str) -> None:
        self.client.abort(reason)
        self.admin.abort(reason)

    async def follow(self) -> None:
        """Until cancelled."""
        while True:
            feed = EventFeed(self.index)
            try:
                await self._read_events(feed)
            except Disconnected as error:
                if feed.epoch and self.state != "down":
                    # Only the stream may have ended. If the worker has, connecting says so at once.
                    await asyncio.sleep(0.01)
                    continue
                self._lose(error)
            except KVRelayError as error:
                self._lose(error)
            finally:
                feed.close()
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _read_events(self, feed: EventFeed) -> None:
        with await self.client.request("GET", "/events", self._timeout) as stream:
            if stream.status == 401:
                raise KVRelayError("it has another KVRELAY_CLUSTER_SECRET")
            if stream.status == 503:
                raise Disconnected(f"{self.client.name} is starting or stopping")
            if stream.status != 200:
                raise KVRelayError(f"it answers GET /events with {stream.status}")
            while not feed.needs_snapshot:
                if not (data := await stream.read()):
                    raise Disconnected(f"{self.client.name} ended its event stream")
                if status := feed.receive(data):
                    self._hear(status, feed.epoch)

    def _hear(self, status: WorkerStatus, epoch: str | None) -> None:
        if status.role != self.role:
            raise KVRelayError(f"it is listed as a {self.role} worker, but is a {status.role}")
        self.status = status
        self.report(status.load)
        if (status.state, epoch) != (self.state, self.epoch):
            self.state, self.epoch, self.why_down = status.state, epoch, ""
            log.info("%s is %s", self.client.name, self.state)
            self._changed()

    def _lose(self, error: KVRelayError) -> None:
        if isinstance(error, Silent):  # frozen or cut off: its legs will not end by themselves
            self.abort(f"{self.client.name} stopped answering")
        expected = isinstance(error, Disconnected | Silent) and self.state in ("down", "draining")
        if self.why_down != str(error) and not expected:
            log.warning("%s is down: %s", self.client.name, error)
        self.why_down = str(error)
        if self.state != "down":
            self.state = "down"
            self._changed()
