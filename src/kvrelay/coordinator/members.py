"""One worker as the coordinator sees it, whatever its engine."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal

from kvrelay.api import authorization
from kvrelay.coordinator.client import Client, Disconnected, Silent
from kvrelay.coordinator.index import Directory
from kvrelay.coordinator.routing import Candidate
from kvrelay.core.config import Role
from kvrelay.core.errors import KVRelayError
from kvrelay.core.events import WorkerStatus
from kvrelay.core.layout import describe_mismatch

log = logging.getLogger(__name__)

State = Literal["serving", "draining", "unhealthy", "down"]

ROLES: tuple[Role, Role] = ("ctx", "gen")


class Member(Candidate, ABC):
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
        self.releases: set[asyncio.Task[None]] = set()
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

    def release(self, transfer_id: str, request_id: str, timeout: float) -> None:
        """In a task of its own, since the request's may be the one being cancelled."""
        if self.admin_url:
            task = asyncio.create_task(self._release(transfer_id, request_id))
            self.releases.add(task)
            task.add_done_callback(self.releases.discard)

    async def _release(self, transfer_id: str, request_id: str) -> None:
        try:
            path = f"/transfers/{transfer_id}"
            await self.admin.fetch("DELETE", path, self._timeout, request_id=request_id)
        except KVRelayError as error:
            log.info("transfer %s is left to its timeout: %s", transfer_id, error)

    @abstractmethod
    async def follow(self) -> None:
        """Keep the state, the load and the index up to date, until cancelled."""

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
