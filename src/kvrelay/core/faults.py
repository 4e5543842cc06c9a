"""Fault injection: rules, and the points in a request's life at which they can fire."""

import os
import random
import signal
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvrelay.core.errors import InjectedFault

Point = Literal[
    "coordinator.handoff",
    "ctx.prefill",
    "ctx.send",
    "ctx.chunk",
    "ctx.commit",
    "gen.pull",
    "gen.decode",
    "events.publish",
]
Action = Literal["drop", "delay", "error", "kill"]


class FaultRule(Struct, forbid_unknown_fields=True):
    point: Point
    action: Action
    request_id: str | int | None = None
    probability: Annotated[float, Meta(ge=0, le=1)] = 1.0
    count: Annotated[int, Meta(ge=0)] | None = None  # how often it may fire
    ms: Annotated[float, Meta(ge=0)] = 0  # the length of a delay
    fired: int = 0

    def applies(self, point: Point, request_id: str) -> bool:
        return (
            self.point == point
            and (self.request_id is None or str(self.request_id) == request_id)
            and (self.count is None or self.fired < self.count)
        )

    def error(self) -> InjectedFault:
        return InjectedFault(f"injected fault at {self.point}")


class Faults:
    """One process's rules. While there are none, a point costs a look at an empty list."""

    def __init__(self) -> None:
        self.rules: list[FaultRule] = []
        self._random = random.Random()

    @classmethod
    def configured(cls, enabled: bool) -> "Faults":
        """No rules but, where injection is enabled, those that KVRELAY_FAIL_ONLY stands for."""
        faults = cls()
        if enabled:
            doomed = os.environ.get("KVRELAY_FAIL_ONLY", "").replace(",", " ").split()
            faults.rules += [FaultRule("ctx.send", "drop", request_id) for request_id in doomed]
        return faults

    def add(self, *rules: FaultRule) -> None:
        self.rules += rules

    def watches(self, point: Point, request_id: str = "") -> bool:
        return any(rule.applies(point, request_id) for rule in self.rules)

    def fire(self, point: Point, request_id: str = "") -> FaultRule | None:
        """The rule for the caller to carry out here, if any. A `kill` does not return."""
        for rule in self.rules:
            if rule.applies(point, request_id) and self._random.random() < rule.probability:
                rule.fired += 1
                if rule.action == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                return rule
        return None
