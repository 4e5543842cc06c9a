"""Bounds what a process holds for the requests that it has not yet answered."""

from collections.abc import Callable
from typing import NoReturn

from kvrelay.core.errors import Overloaded

MAX_OPEN_BYTES = 256 << 20  # the bodies of all open requests together
# How far past the limits a process reads requests, to see whether they are more urgent than others.
_SPARE_CHOICES, _SPARE_BYTES = 256, 32 << 20


class Admission:
    def __init__(self, max_open: int, limit_name: str, max_body_bytes: int) -> None:
        self.open = 0  # choices admitted and not yet answered
        self.refused = 0
        # Whether some open request could give way to a more urgent one.
        self.may_displace: Callable[[], bool] = lambda: False
        self._max_open = max_open
        self._limit_name = limit_name
        self._max_bytes = max(MAX_OPEN_BYTES, max_body_bytes)
        self._open_bytes = 0

    def admit(self) -> "Admitted":
        """One choice. Call it before the body is read, so that a flood costs no memory."""
        admitted = Admitted(self)
        admitted.add(0, choices=1)
        return admitted

    def take(self, choices: int, size: int) -> str | None:
        """Returns the limit that it is past, if it must displace another request or be refused."""
        opened, held = self.open + choices, self._open_bytes + size
        if excess := self._excess(opened, held):
            is_spare = not self._excess(opened - _SPARE_CHOICES, held - _SPARE_BYTES)
            if not (is_spare and self.may_displace()):
                self.refuse(excess)
        self.open, self._open_bytes = opened, held
        return excess

    def refuse(self, excess: str) -> NoReturn:
        self.refused += 1
        raise Overloaded(f"the server is full: {excess}")

    def _excess(self, choices: int, size: int) -> str | None:
        if choices > self._max_open:
            return f"at most {self._max_open} choices may be open ({self._limit_name})"
        if size > self._max_bytes:
            return f"the bodies of open choices may add up to {self._max_bytes} bytes"
        return None

    def give_back(self, choices: int, size: int) -> None:
        self.open -= choices
        self._open_bytes -= size


class Admitted:
    """One request's share, which it gives back on leaving its `with` block."""

    def __init__(self, admission: Admission) -> None:
        self.choices = self.size = 0
        self.excess: str | None = None  # as `Admission.take` returns it
        self._admission = admission

    def add(self, size: int, choices: int = 0) -> None:
        self.excess = self._admission.take(choices, size) or self.excess
        self.choices += choices
        self.size += size

    def __enter__(self) -> "Admitted":
        return self

    def __exit__(self, *_: object) -> None:
        self._admission.give_back(self.choices, self.size)
