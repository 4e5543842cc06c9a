"""A node for an engine whose two legs begin together, and whose replies carry no ticket.

The sender announces each ticket on its side port. The receiver is given it, or asks for it there.
"""

from collections import deque
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, Literal, NamedTuple

from kvrelay.core.events import Snapshot
from kvrelay.core.rooms import RoomParams
from kvrelay.core.ticket import Ticket
from kvrelay.node.cache_keys import CacheKeys
from kvrelay.node.dispatch import Tables
from kvrelay.node.engine import Activity, EngineCounts
from kvrelay.node.node import Node
from kvrelay.node.orders import Abandon, Announce, Decline, Expect, Offer
from kvrelay.node.ranks import RankSockets
from kvrelay.node.thread import NodeThread
from kvrelay.node.tickets import TicketFinder


class RoomNews(NamedTuple):
    """Of a request. Once it is done or has failed, its blocks are the engine's again."""

    key: str
    state: Literal["claimed", "done", "failed"]
    payload: bytes = b""
    error: str = "the request was aborted"


class ReportedState:
    """A `NodeEngine` that answers with what the engine's own thread last said."""

    _activity = Activity()

    def __init__(self, keys: CacheKeys) -> None:
        self.keys = keys

    def report(self, activity: Activity, counts: EngineCounts) -> None:
        self._activity, self._counts, self.reported_at = activity, counts, monotonic()

    def activity(self) -> Activity:
        stalled_for = monotonic() - self.reported_at if self._activity.open_requests else 0
        return replace(self._activity, stalled_for=stalled_for)

    def counts(self) -> EngineCounts:
        return self._counts

    def cached(self) -> Snapshot:
        return self.keys.snapshot()


class RoomNode(NodeThread):
    """Its methods are for the engine's thread."""

    def __init__(self, node: Node, ranks: RankSockets, tables: Tables, admin_port: int) -> None:
        super().__init__(node, ranks, tables, admin_port)
        self._finder = TicketFinder(node.abilities.config)
        self._found = deque[tuple[str, RoomParams, Ticket | Exception]]()
        self._wanted: dict[str, RoomParams] = {}  # the loads, until they end
        self._progress: list[RoomNews] = []

    def offer(self, key: str, params: RoomParams, **about: Any) -> None:
        """Once the prefill has its blocks. `about` has the fields of `AboutKV`."""
        offer = Offer(key, params.request_id, params.transfer_id, **about)
        self.submit([offer, self._announcement(params)], None)

    def withdraw(self, params: RoomParams) -> None:
        """At any stage. A receiver that still waits for the ticket will find it refused."""
        self.call_soon(partial(self._node.release, params.transfer_id))
        self.submit([self._announcement(params)], None)

    def expect(self, key: str, params: RoomParams, sender: str) -> None:
        """`sender` is the side port to ask. Reserve no blocks before the ticket is claimed."""

        def note(found: Ticket | Exception) -> None:
            self._found.append((key, params, found))
            self.wake()

        self._wanted[key] = params
        if params.ticket:
            note(params.ticket)
        else:
            self.call_soon(partial(self._finder.find, sender, params.transfer_id, note))

    def abandon(self, key: str, has_fetched: bool) -> None:
        self.submit([Abandon(key)], None)
        if not has_fetched and key in self._wanted:
            del self._wanted[key]
            self._progress.append(RoomNews(key, "failed"))

    def progress(self, wait: float) -> list[RoomNews]:
        """Since the last call. If there is none, it waits up to `wait` seconds for some."""
        progress, self._progress = self._progress, []
        results = self.poll(0 if progress else wait)
        while self._found:
            key, params, found = self._found.popleft()
            if isinstance(found, Exception):
                self._wanted.pop(key, None)
                progress.append(RoomNews(key, "failed", error=str(found)))
            elif key in self._wanted:
                self.submit([Expect(key, params.request_id, found)], None)
                progress.append(RoomNews(key, "claimed"))
            else:
                self.submit([Decline(key, params.request_id, found)], None)
        progress += [RoomNews(key, "done") for key in results.sent]
        for key in results.loaded:
            params_of_load = self._wanted.pop(key, None)
            if key in results.payloads:
                progress.append(RoomNews(key, "done", results.payloads[key]))
            elif params_of_load:
                progress.append(RoomNews(key, "failed", error=self._error_of(params_of_load)))
        return progress

    def publish(self, keys: CacheKeys, events: list[Any]) -> None:
        """The engine's own KV events."""
        self.call_soon(lambda: self._node.events.publish(*keys.follow(events, {})))

    def _announcement(self, params: RoomParams) -> Announce:
        assert self._node.transceivers.sender
        ticket = self._node.transceivers.sender.ticket_for(params.transfer_id)
        return Announce("", params.transfer_id, ticket)

    def _error_of(self, params: RoomParams) -> str:
        """Asked on the node's thread, which notes the outcome just after it frees the blocks."""
        assert self._node.inbound
        outcome = self._thread.call(self._node.inbound.outcomes.get, params.transfer_id)
        return outcome.error.message if outcome and outcome.error else "the transfer failed"
