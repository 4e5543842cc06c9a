"""What became of each recent request, for `/perf_metrics` and the log."""

import time
from collections import deque
from typing import TYPE_CHECKING

from msgspec import Struct, field

from kvrelay.api import Timings, Usage
from kvrelay.core.errors import KVRelayError


class Failure(Struct):
    at_ms: float
    ctx: str | None
    gen: str | None
    code: str
    message: str


class Timeline(Struct, dict=True):
    """One choice, from its request's arrival. The workers and stages are its last attempt's."""

    request_id: str
    choice: int
    started: float = 0.0  # Unix time
    outcome: str = "cancelled"  # or "ok", or an error's code
    attempts: int = 0
    ctx: str | None = None
    gen: str | None = None
    ttft_ms: float | None = None
    total_ms: float = 0.0
    usage: Usage | None = None
    timings: Timings = field(default_factory=Timings)
    failures: list[Failure] = []

    if TYPE_CHECKING:  # not a field, since it means nothing to another process
        arrived: float = 0.0

    @classmethod
    def begin(cls, request_id: str, choice: int, arrived: float) -> "Timeline":
        """`arrived` is by the monotonic clock."""
        timeline = cls(request_id, choice)
        timeline.arrived = arrived
        return timeline

    def elapsed_ms(self) -> float:
        return ms_since(self.arrived)

    def fail(self, error: KVRelayError) -> None:
        failure = Failure(self.elapsed_ms(), self.ctx, self.gen, error.code, str(error))
        self.failures.append(failure)

    def succeed(self) -> None:
        self.outcome, self.total_ms = "ok", self.elapsed_ms()
        if self.ttft_ms is None:  # not streamed: only gen saw the first token
            self.ttft_ms = max(0.0, to_microsecond(self.total_ms - (self.timings.decode_ms or 0.0)))

    def __str__(self) -> str:
        tokens = ""
        if usage := self.usage:
            tokens = f", {usage.prompt_tokens} + {usage.completion_tokens} tokens"
        return (
            f"{self.outcome} in {self.total_ms:.0f} ms: ctx {self.ctx or '-'}, "
            f"gen {self.gen or '-'}, attempts {self.attempts}{tokens}"
        )


class Timelines:
    """Failures are kept apart too, where a flood of successes cannot push them out."""

    def __init__(self, size: int) -> None:
        self.recent: deque[Timeline] = deque(maxlen=size)
        self.failed: deque[Timeline] = deque(maxlen=size)

    def add(self, timeline: Timeline) -> None:
        timeline.total_ms = timeline.total_ms or timeline.elapsed_ms()
        timeline.started = time.time() - timeline.total_ms / 1000
        self.recent.append(timeline)
        if timeline.failures:
            self.failed.append(timeline)


def ms_since(start: float) -> float:
    return to_microsecond((time.monotonic() - start) * 1000)


def to_microsecond(ms: float) -> float:
    return round(ms * 1000) / 1000  # `round(ms, 3)` goes through a string, at five times the cost
