"""Whether a failed request is tried again, and which workers it then keeps away from."""

from collections.abc import Iterable
from typing import NamedTuple

from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.fleet.pairing import Pairing
from kvrelay.coordinator.proxy.dialect import Interrupted
from kvrelay.core.errors import (
    KVRelayError,
    Overloaded,
    TransferError,
    TransferTimeout,
    Unavailable,
)
from kvrelay.http.client import CannotConnect, Disconnected


class Blame(NamedTuple):
    """For an attempt that has failed."""

    error: KVRelayError
    worker: Member  # whose leg it was
    is_excused: bool = False  # it costs no retry, though the worker is still avoided


class RetryPolicy:
    def __init__(self, max_retries: int, model: str | None) -> None:
        self.failure: KVRelayError | None = None  # for the client, if nobody is left to try
        self._model = model
        self._retries_left = max_retries
        self._avoided: set[Member] = set()  # used again only for want of others
        self._excluded: dict[Member, str | None] = {}  # by epoch: a restart lifts it
        self._version: object = None  # of the weights whose tokens the client already has

    def note_failure(self, blame: Blame, pair: Iterable[Member], can_resume: bool) -> None:
        """Raises its error, unless another attempt is to follow."""
        if not isinstance(blame.error, Interrupted):  # which is free, and would hide a later 429
            self.failure = blame.error
            self._charge(blame, pair)
        if self._retries_left < 0 or not can_resume:
            raise blame.error

    def _charge(self, blame: Blame, pair: Iterable[Member]) -> None:
        """Being turned away costs no retry, and cannot happen twice."""
        error, worker, is_excused = blame
        self._avoided.add(worker)
        turned_away = isinstance(error, Unavailable | CannotConnect) or (
            isinstance(error, Disconnected) and worker.status.state == "draining"
        )
        self._retries_left -= not (turned_away or is_excused)
        if turned_away or isinstance(error, Overloaded):
            self._excluded[worker] = worker.epoch
        elif type(error) in (TransferError, TransferTimeout):  # either end may be at fault
            self._avoided.update(pair)

    def note_output(self, version: object) -> None:
        self._version = version
        self._excluded.clear()  # by the time that this gen fails, they may be back

    def narrow(self, candidates: list[Member], pairing: Pairing) -> list[Member]:
        if not (self._avoided or self._version):
            return candidates
        self._excluded = {m: epoch for m, epoch in self._excluded.items() if m.epoch == epoch}
        usable = [member for member in candidates if self._is_usable(member, pairing)]
        return [member for member in usable if member not in self._avoided] or usable

    def _is_usable(self, member: Member, pairing: Pairing) -> bool:
        return (
            member not in self._excluded
            # Other weights never finish an answer.
            and self._version in (None, member.version(self._model))
            # No prefill that every gen would turn away.
            and not (
                member.roles == ("ctx",) and self._excluded.keys() >= {*pairing.partners[member]}
            )
        )
