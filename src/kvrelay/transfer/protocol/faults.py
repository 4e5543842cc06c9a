"""The fault points of a transfer. A gate holds a transfer back at each point that a rule watches.

The sender does not see its blocks move. So for a watched transfer it grants them in steps, and the
receiver's answer to each step brings the transfer to the next point.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from kvrelay.core.errors import TransferError
from kvrelay.core.faults import Action, Faults, Point
from kvrelay.transfer.protocol.base import Transfer
from kvrelay.transfer.protocol.clock import Clock
from kvrelay.transfer.protocol.messages import Arrived, Grant

T = TypeVar("T", bound=Transfer)

_SENDER_POINTS: tuple[Point, ...] = "ctx.send", "ctx.chunk", "ctx.commit"


@dataclass
class _Progress:
    passed: set[Point] = field(default_factory=set)
    held_by: Action | None = None


class Gate(Generic[T]):
    def __init__(
        self,
        faults: Faults,
        clock: Clock,
        resume: Callable[[T], None],
        fail: Callable[[T, TransferError], None],
    ) -> None:
        self._faults, self._clock, self._resume, self._fail = faults, clock, resume, fail
        self._progress = WeakKeyDictionary[T, _Progress]()

    def mutes(self, transfer: T) -> bool:
        """After a `drop`, the peer hears nothing more of the transfer."""
        return transfer in self._progress and self._progress[transfer].held_by == "drop"

    def watches(self, transfer: T) -> bool:
        """Whether the sender's points need a pull to come by message."""
        return any(self._faults.watches(point, transfer.request_id) for point in _SENDER_POINTS)

    def passes(self, transfer: T, point: Point) -> bool:
        """Whether the transfer may go on now. A delay ends in `resume`."""
        if not (self._faults.rules or transfer in self._progress):
            return True
        progress = self._progress.setdefault(transfer, _Progress())
        if not progress.held_by and point not in progress.passed:
            progress.passed.add(point)
            if rule := self._faults.fire(point, transfer.request_id):
                progress.held_by = rule.action
                if rule.action == "error":
                    self._fail(transfer, TransferError(str(rule.error())))
                elif rule.action == "delay":
                    self._clock.call_later(rule.ms / 1000, partial(self._end_delay, transfer))
        return not progress.held_by

    def limit(self, transfer: T, grant: Grant, arrived: Arrived | None) -> Grant | None:
        """As much of a pulled lease's grant as may go out now."""
        if not grant.tables:
            return grant
        if not self.passes(transfer, "ctx.send"):
            return None
        is_complete = arrived and arrived.complete
        has_begun = is_complete or (arrived and arrived.nbytes)
        steps: list[tuple[Point, object, int | None]] = [
            ("ctx.chunk", has_begun, 1),
            ("ctx.commit", is_complete and grant.payload is not None, None),
        ]
        for point, is_reached, most_blocks in steps:
            if self._faults.watches(point, transfer.request_id):
                if not is_reached:
                    return replace(grant, payload=None, most_blocks=most_blocks)
                if not self.passes(transfer, point):
                    return None
        return grant

    def _end_delay(self, transfer: T) -> None:
        self._progress[transfer].held_by = None
        self._resume(transfer)
