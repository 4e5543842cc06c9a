"""Divides a request's time into named stages, which add up to the whole.

The coordinator times the phases that it can see. What workers report then divides those further.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise, starmap
from time import monotonic
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from kvrelay.core.handoff import Timings

# "on gen" lasts until the first output, which for a reply that is not streamed is its end.
Phase = Literal["coordinator queue", "routing", "on ctx", "hand-off", "on gen", "decode"]
_OF_AN_ATTEMPT: tuple[Phase, ...] = "on ctx", "hand-off", "on gen", "decode"

_NO_WAIT_MS = 1  # a shorter wait in the queue is not worth a stage
_ORDER = (
    "pull",
    "ctx queue",
    "prefill",
    "on ctx",
    "gen queue",
    "hand-off",
    "transfer",
    "on gen",
    "decode",
)


class Stage(Struct):
    name: str
    ms: float
    failed: bool = False  # a whole attempt, which has its cause for a name


class StageClock:
    """One request's. It is always in one phase, so no time goes unnamed."""

    __slots__ = "_changes", "overlapped"

    def __init__(self, arrived: float) -> None:
        self.overlapped = False  # ctx answered before it had prefilled
        # When each phase began, and the cause if that was because an attempt had failed.
        self._changes: list[tuple[float, Phase, str | None]] = [(arrived, "routing", None)]

    def enter(self, phase: Phase) -> None:
        self._changes.append((monotonic(), phase, None))

    def fail_attempt(self, cause: str) -> None:
        self._changes.append((monotonic(), "routing", cause))

    def stages(self, total_ms: float, timings: Timings) -> list[Stage]:
        """The phase that it is in gets what is left of `total_ms`."""
        spent, failed = defaultdict[Phase, float](float), []
        for (since, phase, _), (until, _, cause) in pairwise(self._changes):
            spent[phase] += 1000 * (until - since)
            if cause:
                ms = sum(spent.pop(each, 0) for each in _OF_AN_ATTEMPT)
                failed.append(Stage(cause, ms, failed=True))
        (arrived, _, _), (since, phase, _) = self._changes[0], self._changes[-1]
        spent[phase] += max(0, total_ms - 1000 * (since - arrived))
        queued, routing = spent.get("coordinator queue", 0), spent["routing"]
        if queued < _NO_WAIT_MS:
            queued, routing = 0, routing + queued
        stages = [Stage("coordinator queue", queued), Stage("routing", routing), *failed]
        stages += starmap(Stage, divide_attempt(spent, timings, self.overlapped).items())
        return [replace(stage, ms=round(stage.ms, 3)) for stage in stages if stage.ms]


def divide_attempt(
    spent: Mapping[Phase, float], timings: Timings, overlapped: bool
) -> dict[str, float]:
    """`overlapped` if prefill outlasted the ctx leg. Whatever ran beside it counts as prefill."""
    stages = defaultdict[str, float](float)
    left = defaultdict[Phase, float](float, spent)

    def take(name: str, ms: float | None, *phases: Phase) -> None:
        for phase in phases:
            if ms and (part := min(ms, left[phase])):
                stages[name] += part
                left[phase] -= part
                ms -= part

    hands_off, streamed = "hand-off" in spent, "decode" in spent
    transfer_ms = (
        timings.transfer_ms if timings.after_prefill_ms is None else timings.after_prefill_ms
    )
    prefilling: tuple[Phase, ...] = ("on ctx",) if hands_off else ("on gen",)
    if hands_off and overlapped:
        prefilling += "hand-off", "on gen"
    take("pull", timings.pull_ms, "on ctx")
    take("ctx queue", timings.ctx_queue_ms, "on ctx")
    take("prefill", timings.prefill_ms, *prefilling)
    take("transfer", transfer_ms, "on gen")
    take("decode", None if streamed else timings.decode_ms, "on gen")
    take("gen queue", timings.gen_queue_ms, "on gen")
    if hands_off and (streamed or timings.decode_ms is not None):  # the rest was a wait for KV
        take("hand-off", left["on gen"], "on gen")
    for phase in _OF_AN_ATTEMPT:
        take(phase, left[phase], phase)
    return {name: stages[name] for name in _ORDER if name in stages}
