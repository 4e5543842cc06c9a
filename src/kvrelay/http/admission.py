"""Bounds what a process holds for the requests that it has not yet answered."""

from kvrelay.core.errors import Overloaded

MAX_OPEN_BYTES = 256 << 20  # the bodies of all open requests together


class Admission:
    def __init__(self, max_open: int, limit_name: str, max_body_bytes: int) -> None:
        self.open = 0  # choices admitted and not yet answered
        self.refused = 0
        self._max_open = max_open
        self._limit_name = limit_name
        self._max_body_bytes = max_body_bytes
        self._open_bytes = 0

    def admit(self) -> "Admitted":
        """One choice. Call it before the body is read, so that a flood costs no memory."""
        admitted = Admitted(self)
        admitted.add(0, choices=1)
        return admitted

    def take(self, choices: int, size: int) -> None:
        if self.open + choices > self._max_open:
            reason = f"at most {self._max_open} choices may be open ({self._limit_name})"
        elif self._open_bytes + size > (most := max(MAX_OPEN_BYTES, self._max_body_bytes)):
            reason = f"the bodies of open choices may add up to {most} bytes"
        else:
            self.open += choices
            self._open_bytes += size
            return
        self.refused += 1
        raise Overloaded(f"the server is full: {reason}")

    def give_back(self, choices: int, size: int) -> None:
        self.open -= choices
        self._open_bytes -= size


class Admitted:
    """One request's share, which it gives back on leaving its `with` block."""

    def __init__(self, admission: Admission) -> None:
        self.choices = self.size = 0
        self._admission = admission

    def add(self, size: int, choices: int = 0) -> None:
        self._admission.take(choices, size)
        self.choices += choices
        self.size += size

    def __enter__(self) -> "Admitted":
        return self

    def __exit__(self, *_: object) -> None:
        self._admission.give_back(self.choices, self.size)
