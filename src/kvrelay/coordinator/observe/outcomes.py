"""How the last minute's requests ended, however many there were."""

from collections import Counter, deque
from collections.abc import Iterable

from msgspec import Struct

from kvrelay.core import errors

WINDOW_SECONDS = 60
CLIENT_ERRORS = frozenset(
    kind.code for kind in (errors.BadRequest, errors.Unauthorized, errors.NotFound, errors.TooLarge)
)
_KINDS = {
    "ok": "ok",
    "cancelled": "cancelled",
    errors.Overloaded.code: "refused",
    **dict.fromkeys(CLIENT_ERRORS, "invalid"),
}


class Outcomes(Struct):
    """Counts of choices. `failed` is for every error that has no field of its own."""

    ok: int = 0
    failed: int = 0
    refused: int = 0  # with 429
    invalid: int = 0  # the client's own mistake
    cancelled: int = 0  # the client left
    retried: int = 0  # those of `ok` that took more than one attempt
    errors: dict[str, int] = {}  # by code
    causes: dict[str, int] = {}  # of those that failed
    last_ok: float = 0.0  # Unix time
    last_failed: float = 0.0

    @classmethod
    def merged(cls, parts: Iterable["Outcomes"]) -> "Outcomes":
        whole = cls()
        for part in parts:
            for name in "ok", "failed", "refused", "invalid", "cancelled", "retried":
                setattr(whole, name, getattr(whole, name) + getattr(part, name))
            whole.errors = dict(Counter(whole.errors) + Counter(part.errors))
            whole.causes = dict(Counter(whole.causes) + Counter(part.causes))
            whole.last_ok = max(whole.last_ok, part.last_ok)
            whole.last_failed = max(whole.last_failed, part.last_failed)
        return whole

    @property
    def total(self) -> int:
        return self.ok + self.failed + self.refused + self.invalid + self.cancelled

    @property
    def are_failing(self) -> bool:
        """More have failed than succeeded, and none has succeeded since."""
        return self.failed > self.ok and self.last_failed > self.last_ok

    def count(self, outcome: str, attempts: int, now: float, cause: str) -> None:
        if outcome == "ok":
            self.ok, self.last_ok = self.ok + 1, now
            self.retried += attempts > 1
            return
        kind = kind_of(outcome)
        setattr(self, kind, getattr(self, kind) + 1)
        if kind != "cancelled":
            self.errors[outcome] = self.errors.get(outcome, 0) + 1
        if kind == "failed":
            self.last_failed, self.causes[cause] = now, self.causes.get(cause, 0) + 1


class LastMinute:
    def __init__(self) -> None:
        self._seconds: deque[tuple[int, Outcomes]] = deque(maxlen=WINDOW_SECONDS + 1)

    def count(self, outcome: str, attempts: int, now: float, cause: str = "") -> None:
        """`cause` is for an error whose code does not say what went wrong."""
        if not self._seconds or self._seconds[-1][0] != int(now):
            self._seconds.append((int(now), Outcomes()))
        self._seconds[-1][1].count(outcome, attempts, now, cause or outcome)

    def read(self, now: float) -> Outcomes:
        return Outcomes.merged(part for at, part in self._seconds if now - at <= WINDOW_SECONDS)


def kind_of(outcome: str) -> str:
    """The field of `Outcomes` that counts it."""
    return _KINDS.get(outcome, "failed")
