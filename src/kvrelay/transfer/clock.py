"""Time, as the state machines see it. An event loop is one clock, and a simulation has another."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    def time(self) -> float: ...

    def call_later(self, delay: float, callback: Callable[[], object], /) -> Timer: ...

    def create_future(self) -> asyncio.Future[Any]: ...

    def is_closed(self) -> bool: ...


class Deadline:
    """A timer that costs one assignment to push back, as each message does."""

    def __init__(self, clock: Clock, seconds: float, expire: Callable[[], object]) -> None:
        self._clock, self._seconds, self._expire = clock, seconds, expire
        self._due = 0.0
        self._timer: Timer | None = None

    def restart(self) -> None:
        self._due = self._clock.time() + self._seconds
        if self._timer is None and not self._clock.is_closed():
            self._timer = self._clock.call_later(self._seconds, self._check)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _check(self) -> None:
        left = self._due - self._clock.time()
        if left >= 0.001:  # uvloop's timers are no finer
            self._timer = self._clock.call_later(left, self._check)
        else:
            self._timer = None
            self._expire()
