"""Time, as the state machines see it. An event loop is one clock, and a simulation has another."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

# A timer that is this late shows that our own process was stalled. The peer's messages may be
# waiting unread, so they get this long to be read before the peer is blamed.
STALL_SECONDS = 0.02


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

    def _check(self, after_stall: bool = False) -> None:
        left = self._due - self._clock.time()
        if left >= 0.001:  # uvloop's timers are no finer
            self._timer = self._clock.call_later(left, self._check)
        elif left < -STALL_SECONDS and not after_stall:
            self._timer = self._clock.call_later(STALL_SECONDS, partial(self._check, True))
        else:
            self._timer = None
            self._expire()
