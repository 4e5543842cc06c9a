"""The tally of a chaos run."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from kvrelay.testing.chaos.schedule import KINDS

NO_FAULT = "no fault"
COLUMNS = ("requests", "mid_transfer", "ok", "failed", "abandoned", "wrong", "hung")


@dataclass
class Report:
    seed: int
    min_success: float
    # Requests by the fault that fired for them, then by COLUMNS.
    kinds: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    errors: Counter[str] = field(default_factory=Counter)  # failed requests, by error code
    leaked_blocks: int = 0
    audits: int = 0
    transports: set[str] = field(default_factory=set)
    findings: list[str] = field(default_factory=list)  # each broken promise, in words

    def total(self, column: str) -> int:
        return sum(row[column] for row in self.kinds.values())

    @property
    def faults(self) -> int:
        return sum(row["requests"] for kind, row in self.kinds.items() if kind != NO_FAULT)

    @property
    def waited(self) -> int:
        """Requests whose clients stayed for the answer."""
        return self.total("requests") - self.total("abandoned")

    @property
    def success(self) -> float:
        return self.total("ok") / max(1, self.waited)

    @property
    def successes(self) -> str:
        """In counts, since a rounded share can hide a failure."""
        return f"{self.total('ok')} of {self.waited} succeeded"

    def problems(self) -> list[str]:
        """Why the run failed. Empty if it passed."""
        problems = list(self.findings)
        if not self.faults:
            problems.append("no fault fired, so the run shows nothing")
        if self.success < self.min_success or not self.total("ok"):
            problems.append(f"only {self.successes}; {100 * self.min_success:g}% must")
        return problems

    def summary(self) -> dict[str, Any]:
        return {
            **{column: self.total(column) for column in COLUMNS},
            "faults": self.faults,
            "leaked_blocks": self.leaked_blocks,
            "audits": self.audits,
            "transports": sorted(self.transports),
            "seed": self.seed,
            "errors": dict(self.errors),
            "problems": self.problems(),
            "kinds": {
                kind: {column: self.kinds[kind][column] for column in COLUMNS}
                for kind in (*KINDS, NO_FAULT)
                if kind in self.kinds
            },
        }
