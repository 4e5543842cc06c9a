"""What became of each recent request, for `/perf_metrics` and the log."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from itertools import chain, islice, zip_longest
from typing import TYPE_CHECKING

from msgspec import Struct, field

from kvrelay.api import Timings, Usage
from kvrelay.coordinator.outcomes import LastMinute
from kvrelay.core.errors import KVRelayError

_MESSAGE_CHARACTERS = 1000


class Failure(Struct):
    at_ms: float
    ctx: str | None
    gen: str | None
    code: str
    message: str


class PromptTokens(Struct):
    """Where a prompt's KV came from, on the worker that prefilled it."""

    reused: int  # from its own cache
    pulled: int  # from another worker's
    computed: int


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
    lender: str | None = None  # the worker that was asked for a cached prefix
    prompt_tokens: PromptTokens | None = None

    if TYPE_CHECKING:  # not a field, since it means nothing to another process
        arrived: float = 0.0

    @classmethod
    def begin(cls, request_id: str, choice: int, arrived: float) -> "Timeline":
        """`arrived` is by the monotonic clock."""
        timeline = cls(request_id, choice)
        timeline.arrived = arrived
        return timeline

    @property
    def ended(self) -> float:
        return self.started + self.total_ms / 1000

    def elapsed_ms(self) -> float:
        return ms_since(self.arrived)

    def fail(self, error: KVRelayError) -> None:
        message = str(error)[:_MESSAGE_CHARACTERS].encode(errors="backslashreplace").decode()
        self.failures.append(Failure(self.elapsed_ms(), self.ctx, self.gen, error.code, message))

    def succeed(self) -> None:
        self.outcome, self.total_ms = "ok", self.elapsed_ms()
        if usage := self.usage:
            cached = usage.cached_tokens
            pulled = min(cached, self.timings.pulled_tokens or 0)
            self.prompt_tokens = PromptTokens(cached - pulled, pulled, usage.prompt_tokens - cached)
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
    """Failures are also kept by cause, where no flood of other outcomes can push them out."""

    def __init__(self, size: int) -> None:
        self.recent: deque[Timeline] = deque(maxlen=size)
        self.last_minute = LastMinute()
        self.failure_counts = Counter[str]()  # by cause, of all that there have been
        self._failed: defaultdict[str, deque[Timeline]] = defaultdict(lambda: deque(maxlen=size))

    @property
    def failed(self) -> Iterable[Timeline]:
        return chain.from_iterable(self._failed.values())

    def add(self, timeline: Timeline, *, routed: bool = True) -> None:
        """One that never reached routing has no stages to show, and is listed only as a failure."""
        now = time.time()
        timeline.total_ms = timeline.total_ms or timeline.elapsed_ms()
        timeline.started = now - timeline.total_ms / 1000
        self.last_minute.count(timeline.outcome, timeline.attempts, now)
        if routed:
            self.recent.append(timeline)
        if timeline.failures:
            self.failure_counts.update(failure.code for failure in timeline.failures)
            self._failed[timeline.failures[0].code].append(timeline)


def newest(timelines: Iterable[Timeline], most: int) -> list[Timeline]:
    """In the order in which they ended."""
    return sorted(timelines, key=lambda timeline: timeline.ended)[-most:] if most else []


def newest_of_each_cause(failed: Iterable[Timeline], most: int) -> list[Timeline]:
    """The causes take turns, so a rare one keeps its place beside a common one."""
    by_cause = defaultdict(list)
    for timeline in sorted(failed, key=lambda timeline: -timeline.ended):
        by_cause[timeline.failures[0].code].append(timeline)
    in_turns = filter(None, chain.from_iterable(zip_longest(*by_cause.values())))
    return newest(islice(in_turns, most), most)


def ms_since(start: float) -> float:
    return to_microsecond((time.monotonic() - start) * 1000)


def to_microsecond(ms: float) -> float:
    return round(ms * 1000) / 1000  # `round(ms, 3)` goes through a string, at five times the cost
