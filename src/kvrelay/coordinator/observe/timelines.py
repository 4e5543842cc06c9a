"""What became of each recent request, for `/perf_metrics` and the log."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from itertools import chain, islice, zip_longest
from typing import TYPE_CHECKING

from msgspec import Struct, field
from msgspec.structs import replace

from kvrelay.coordinator.observe.outcomes import LastMinute, kind_of
from kvrelay.coordinator.observe.stages import Stage, StageClock
from kvrelay.core.errors import KVRelayError
from kvrelay.core.handoff import Timings
from kvrelay.core.usage import Usage
from kvrelay.http.logs import current_tenant

WORKER_LOST = "worker_lost"
_MESSAGE_CHARACTERS = 1000


class Failure(Struct):
    at_ms: float
    ctx: str | None
    gen: str | None
    code: str  # what the client gets, unless a retry does better
    message: str
    cause: str  # the same, or WORKER_LOST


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
    outcome: str = "cancelled"  # or "ok", "running", or an error's code
    attempts: int = 0
    ctx: str | None = None
    gen: str | None = None
    ttft_ms: float | None = None
    total_ms: float = 0.0
    usage: Usage | None = None
    timings: Timings = field(default_factory=Timings)
    failures: list[Failure] = []
    placement: str | None = None  # under flexible roles: "whole" or "split", a colon, and why
    lender: str | None = None  # the worker that was asked for a cached prefix
    prompt_tokens: PromptTokens | None = None
    reply_id: str | None = None  # from an engine that may not make it of the request's
    tenant: str | None = None
    priority: int = 0  # by which it was queued
    stages: list[Stage] = []  # only in a `report`

    if TYPE_CHECKING:  # not fields, since they mean nothing to another process
        arrived: float = 0.0
        clock: StageClock = StageClock(0)
        prefilled: Usage | None = None  # ctx's counts, for a stream in which gen gives none

    @classmethod
    def begin(cls, request_id: str, choice: int, arrived: float, priority: int = 0) -> "Timeline":
        """`arrived` is by the monotonic clock."""
        timeline = cls(request_id, choice, time.time() - (time.monotonic() - arrived))
        timeline.arrived, timeline.clock, timeline.prefilled = arrived, StageClock(arrived), None
        timeline.tenant, timeline.priority = current_tenant.get(), priority
        return timeline

    @property
    def ended(self) -> float:
        return self.started + self.total_ms / 1000

    def elapsed_ms(self) -> float:
        return ms_since(self.arrived)

    @property
    def cause(self) -> str:
        """Of its outcome. A retry that fails after a worker was lost has that loss to blame."""
        if self.failures and kind_of(self.outcome) == "failed":
            return WORKER_LOST if WORKER_LOST in (f.cause for f in self.failures) else self.outcome
        return self.outcome

    def begin_attempt(self) -> None:
        """An earlier one's figures say nothing of it."""
        if self.attempts:
            routing, queued = self.timings.routing_ms, self.timings.coordinator_queue_ms
            self.timings = Timings(routing_ms=routing, coordinator_queue_ms=queued)
            self.lender, self.clock.overlapped = None, False
        self.attempts += 1

    def fail(self, error: KVRelayError, lost: str | None = None) -> None:
        """`lost` names the worker whose loss the error comes from, if there is one."""
        text = f"{lost} was lost: {error}" if lost and lost not in str(error) else str(error)
        message = text[:_MESSAGE_CHARACTERS].encode(errors="backslashreplace").decode()
        cause = WORKER_LOST if lost else error.code
        self.clock.fail_attempt(cause)
        self.failures.append(
            Failure(self.elapsed_ms(), self.ctx, self.gen, error.code, message, cause)
        )

    def count_prefill(self, prompt_tokens: int | None, cached_tokens: int) -> None:
        """It tells what ctx had cached, where gen counts what either of them had."""
        if usage := self.usage:
            self.usage = Usage.of(usage.prompt_tokens, usage.completion_tokens, cached_tokens)
        elif prompt_tokens:
            self.prefilled = Usage.of(prompt_tokens, 0, cached_tokens)

    def succeed(self) -> None:
        self.outcome, self.total_ms = "ok", self.elapsed_ms()
        if usage := self.usage or self.prefilled:
            cached = usage.cached_tokens
            pulled = min(cached, self.timings.pulled_tokens or 0)
            self.prompt_tokens = PromptTokens(cached - pulled, pulled, usage.prompt_tokens - cached)
        if self.ttft_ms is None:  # not streamed: only gen saw the first token
            self.ttft_ms = max(0.0, to_microsecond(self.total_ms - (self.timings.decode_ms or 0.0)))

    def report(self) -> "Timeline":
        """A copy with its stages. They are worked out late, since a worker's timings may be."""
        total_ms = self.total_ms or self.elapsed_ms()
        outcome = self.outcome if self.total_ms else "running"
        stages = self.clock.stages(total_ms, self.timings)
        return replace(self, total_ms=total_ms, outcome=outcome, stages=stages)

    def __str__(self) -> str:
        tokens, whose = "", f", tenant {self.tenant}" if self.tenant else ""
        if usage := self.usage:
            tokens = f", {usage.prompt_tokens} + {usage.completion_tokens} tokens"
        return (
            f"{self.outcome} in {self.total_ms:.0f} ms: ctx {self.ctx or '-'}, "
            f"gen {self.gen or '-'}, attempts {self.attempts}{tokens}{whose}"
        )


class Timelines:
    """Failures are also kept by cause, where no flood of other outcomes can push them out."""

    def __init__(self, size: int) -> None:
        self.recent: deque[Timeline] = deque(maxlen=size)
        self._running: dict[int, Timeline] = {}  # by `id`
        self.last_minute = LastMinute()
        self.failure_counts = Counter[str]()  # by cause, of all that there have been
        self._failed: defaultdict[str, deque[Timeline]] = defaultdict(lambda: deque(maxlen=size))

    @property
    def failed(self) -> Iterable[Timeline]:
        return chain.from_iterable(self._failed.values())

    @property
    def running(self) -> Iterable[Timeline]:
        return self._running.values()

    def open(self, timeline: Timeline) -> None:
        """It is running until it is added."""
        self._running[id(timeline)] = timeline

    def add(self, timeline: Timeline, *, routed: bool = True) -> None:
        """One that never reached routing has no stages to show, and is listed only as a failure."""
        self._running.pop(id(timeline), None)
        timeline.total_ms = timeline.total_ms or timeline.elapsed_ms()
        self.last_minute.count(timeline.outcome, timeline.attempts, time.time(), timeline.cause)
        if routed:
            self.recent.append(timeline)
        if timeline.failures:
            self.failure_counts.update(failure.cause for failure in timeline.failures)
            self._failed[timeline.failures[0].cause].append(timeline)


def newest(timelines: Iterable[Timeline], most: int) -> list[Timeline]:
    """In the order in which they ended."""
    return sorted(timelines, key=lambda timeline: timeline.ended)[-most:] if most else []


def newest_of_each_cause(failed: Iterable[Timeline], most: int) -> list[Timeline]:
    """The causes take turns, so a rare one keeps its place beside a common one."""
    by_cause = defaultdict(list)
    for timeline in sorted(failed, key=lambda timeline: -timeline.ended):
        by_cause[timeline.failures[0].cause].append(timeline)
    in_turns = filter(None, chain.from_iterable(zip_longest(*by_cause.values())))
    return newest(islice(in_turns, most), most)


def ms_since(start: float) -> float:
    return to_microsecond((time.monotonic() - start) * 1000)


def to_microsecond(ms: float) -> float:
    return round(ms * 1000) / 1000  # `round(ms, 3)` goes through a string, at five times the cost
