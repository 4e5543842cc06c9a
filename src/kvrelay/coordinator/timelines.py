"""What became of each recent request, for `/perf_metrics` and the log."""

import time
from collections import deque

from msgspec import Struct, field

from kvrelay.api import Delta, Timings, Usage
from kvrelay.core.errors import KVRelayError


class Failure(Struct):
    at_ms: float
    ctx: str | None
    gen: str | None
    code: str
    message: str


class Timeline(Struct):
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

    def fail(self, error: KVRelayError, at_ms: float) -> None:
        self.failures.append(Failure(at_ms, self.ctx, self.gen, error.code, str(error)))

    def finish(self, last: Delta, at_ms: float) -> None:
        if last.timings:
            self.timings.update(last.timings)
        if self.ttft_ms is None:  # not streamed: only gen saw the first token
            self.ttft_ms = max(0.0, round(at_ms - (self.timings.decode_ms or 0.0), 3))
        self.usage, last.timings = last.usage, self.timings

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
        timeline.started = time.time() - timeline.total_ms / 1000
        self.recent.append(timeline)
        if timeline.failures:
            self.failed.append(timeline)
