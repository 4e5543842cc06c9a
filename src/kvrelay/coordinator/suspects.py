"""What one job has learnt from its failures about where not to go next."""

from collections.abc import Iterable

from kvrelay.coordinator.client import Disconnected, Unreachable
from kvrelay.coordinator.fleet import Rotation
from kvrelay.coordinator.members import Member
from kvrelay.core.errors import (
    KVRelayError,
    Overloaded,
    TransferError,
    TransferTimeout,
    Unavailable,
)


class Suspects:
    def __init__(self) -> None:
        self.retries = 0
        self._avoided: set[Member] = set()  # used again only for want of others
        self._excluded: set[Member] = set()
        self._model: str | None = None  # whose tokens the client already has

    def blame(self, error: KVRelayError, worker: Member, pair: Iterable[Member]) -> None:
        """`worker`'s leg has failed. Being turned away costs no retry, and cannot happen twice."""
        self._avoided.add(worker)
        turned_away = isinstance(error, Unavailable | Unreachable) or (
            isinstance(error, Disconnected) and worker.status.state == "draining"
        )
        self.retries += not turned_away
        if turned_away or isinstance(error, Overloaded):
            self._excluded.add(worker)
        elif type(error) in (TransferError, TransferTimeout):  # either end may be at fault
            self._avoided.update(pair)

    def note_output(self, gen: Member) -> None:
        self._model = gen.status.model
        self._excluded.clear()  # by the time that this gen fails, they may be back

    def narrow(self, candidates: list[Member], rotation: Rotation) -> list[Member]:
        if not self._avoided:
            return candidates
        usable = [member for member in candidates if self._is_usable(member, rotation)]
        return [member for member in usable if member not in self._avoided] or usable

    def _is_usable(self, member: Member, rotation: Rotation) -> bool:
        return (
            member not in self._excluded
            and self._model in (None, member.status.model)  # other weights never finish an answer
            # No prefill that every gen would turn away.
            and not (member.role == "ctx" and self._excluded.issuperset(rotation.partners[member]))
        )
