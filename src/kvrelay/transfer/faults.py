"""A transfer's fault points. They lie around the state machines, which know nothing of them.

A fault holds back, or loses, what goes into a state machine or comes out of it. The sender does not
see its blocks move, so its connection lets a watched grant out in parts, as a prefill in chunks
would. The receiver's answer to each part brings the transfer to the next point.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from kvrelay.core.errors import TransferError
from kvrelay.core.faults import Action, Faults, Point
from kvrelay.core.layout import KVLayout, blocks_between
from kvrelay.core.ticket import Ticket
from kvrelay.transfer.protocol import messages
from kvrelay.transfer.protocol.clock import Clock
from kvrelay.transfer.protocol.link import Link
from kvrelay.transfer.protocol.messages import Grant, Message
from kvrelay.transfer.protocol.ports import Wire
from kvrelay.transfer.protocol.receiver import FENCED, Claim, ReceiverProtocol
from kvrelay.transfer.protocol.sender import SenderProtocol

Send = Callable[[Struct], None]


class _DivertedWire:
    """What is sent about a claim in `diversions` goes there, and not to the peer."""

    def __init__(self, wire: Wire) -> None:
        self.wire, self.close = wire, wire.close
        self.diversions: dict[int, Send] = {}

    def send(self, message: Struct, /) -> None:
        self.diversions.get(getattr(message, "claim", 0), self.wire.send)(message)


class _Points:
    """The points of one transfer. It reaches each of them once."""

    def __init__(
        self, faults: Faults, clock: Clock, request_id: str, fail: Callable[[TransferError], None]
    ) -> None:
        self.held_by: Action | None = None
        self._faults, self._clock, self._request_id, self._fail = faults, clock, request_id, fail
        self._reached: set[Point] = set()

    def is_ahead(self, point: Point) -> bool:
        return point not in self._reached and self._faults.watches(point, self._request_id)

    def reach(self, point: Point, go_on: Callable[[], None]) -> None:
        """Call `go_on` now, after a delay, or never."""

        def end_delay() -> None:
            self.held_by = None
            go_on()

        self._reached.add(point)
        if not (rule := self._faults.fire(point, self._request_id)):
            go_on()
            return
        self.held_by = rule.action
        if rule.action == "delay":
            self._clock.call_later(rule.ms / 1000, end_delay)
        elif rule.action == "error":  # not at once: the state machine is in the middle of a step
            self._clock.call_later(0, partial(self._fail, TransferError(str(rule.error()))))


class _WatchedGrants:
    """The sender's messages to one claim."""

    def __init__(self, points: _Points, layout: KVLayout, send: Send) -> None:
        self._points, self._layout, self._send = points, layout, send
        self._unsent: deque[Grant | messages.Recall] = deque()  # neither may overtake the other
        self._granted_tokens = self._arrived_tokens = self._arrived_bytes = 0

    def __call__(self, message: Struct) -> None:
        if isinstance(message, Grant | messages.Recall):
            self._unsent.append(message)
            self._flush()
        elif self._points.held_by != "drop":
            self._send(message)

    def on_arrived(self, arrived: messages.Arrived) -> None:
        self._arrived_tokens, self._arrived_bytes = arrived.ready_tokens, arrived.nbytes
        self._flush()

    def _flush(self) -> None:
        while self._unsent and not self._points.held_by:
            message = self._unsent[0]
            if isinstance(message, Grant) and message.tables and self._holds_back(message):
                return
            self._send(self._unsent.popleft())

    def _holds_back(self, grant: Grant) -> bool:
        points, is_complete = self._points, self._arrived_tokens == grant.num_tokens
        if points.is_ahead("ctx.send"):
            points.reach("ctx.send", self._flush)
        elif points.is_ahead("ctx.chunk"):
            if self._arrived_bytes or is_complete:
                points.reach("ctx.chunk", self._flush)
            elif self._arrived_tokens < grant.ready_tokens:
                # The parts double, since the receiver may have cached any prefix.
                self._send_part(grant, 2 * self._arrived_tokens or self._layout.tokens_per_block)
            else:
                return False
        elif points.is_ahead("ctx.commit") and grant.payload is not None:
            if is_complete:
                points.reach("ctx.commit", self._flush)
            else:
                self._send_part(grant, grant.num_tokens)
        else:
            return False
        return True

    def _send_part(self, grant: Grant, tokens: int) -> None:
        if (tokens := min(tokens, grant.ready_tokens)) <= self._granted_tokens:
            return
        self._granted_tokens, tables = tokens, []
        for group, (blocks, start) in enumerate(grant.tables):
            count = blocks_between(start, tokens, self._layout.block_size(group))
            tables.append((blocks[: 4 * count], start))
        self._send(replace(grant, ready_tokens=tokens, tables=tables, payload=None))


class FaultySender(SenderProtocol):
    """With the points `ctx.send`, `ctx.chunk` and `ctx.commit`."""

    def __init__(self, *args: Any, faults: Faults, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._faults = faults

    def accept(self, wire: Wire, name: str) -> Link:
        return super().accept(_DivertedWire(wire), name)

    def on_message(self, link: Link, message: Message) -> None:
        if isinstance(message, messages.AboutClaim) and isinstance(link.wire, _DivertedWire):
            grants = link.wire.diversions.get(message.claim)
            if isinstance(grants, _WatchedGrants) and isinstance(message, messages.Arrived):
                grants.on_arrived(message)
            elif self._faults.rules and not grants:
                self._watch(link.wire, message)
        super().on_message(link, message)

    def _watch(self, wire: _DivertedWire, message: messages.AboutClaim) -> None:
        if lease := self.leases.get(message.transfer_id):
            points = _Points(self._faults, self._clock, lease.request_id, partial(self.fail, lease))
            grants = _WatchedGrants(points, self._memory.layout, wire.wire.send)
            wire.diversions[message.claim] = grants
            lease.promise.add_done_callback(lambda _: wire.diversions.pop(message.claim))


class FaultyReceiver(ReceiverProtocol):
    """With the point `gen.pull`."""

    def __init__(
        self, *args: Any, faults: Faults, dial: Callable[[Ticket], Wire], **kwargs: Any
    ) -> None:
        super().__init__(*args, dial=lambda ticket: _DivertedWire(dial(ticket)), **kwargs)
        self._faults = faults

    def on_fenced(self, claim: Claim) -> None:
        if not (self._faults.rules and claim.state is FENCED):
            super().on_fenced(claim)
            return
        points = _Points(self._faults, self._clock, claim.request_id, partial(self.fail, claim))
        points.reach("gen.pull", partial(super().on_fenced, claim))
        if points.held_by == "drop" and isinstance(wire := claim.link.wire, _DivertedWire):
            wire.diversions[claim.job] = lambda message: None
            claim.promise.add_done_callback(lambda _: wire.diversions.pop(claim.job))
