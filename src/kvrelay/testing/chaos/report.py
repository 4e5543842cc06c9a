"""The tally of a chaos run."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from kvrelay.testing.chaos.schedule import KINDS

NO_FAULT = "no fault"
COLUMNS = ("requests", "mid_transfer", "ok", "refused", "failed", "abandoned", "wrong", "hung")


@dataclass(frozen=True)
class FailedRequest:
    id: str
    fault: str  # its own, though others' may have hit it too
    error: str
    attempts: list[str]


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
    failures: list[FailedRequest] = field(default_factory=list)  # the first few
    extra: Counter[str] = field(default_factory=Counter)  # of bursts and heavy bodies, by COLUMNS
    resent: int = 0  # times that a client sent its request again, its coordinator being killed
    left_out: dict[str, str] = field(default_factory=dict)  # kinds that it cannot have, and why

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
        """The share that was served, or refused with 429 while chaos overloaded the cluster."""
        return (self.total("ok") + self.total("refused")) / max(1, self.waited)

    @property
    def successes(self) -> str:
        """In counts, since a rounded share can hide a failure."""
        return _in_counts(self.total("ok"), self.total("refused"), self.waited)

    def problems(self) -> list[str]:
        """Why the run failed. Empty if it passed."""
        problems, demand = list(self.findings), f"{100 * self.min_success:g}% must"
        if not self.faults:
            problems.append("no fault fired, so the run shows nothing")
        if self.success < self.min_success or not self.total("ok"):
            problems.append(f"only {self.successes}; {demand}")
        # Apart, or a large burst's successes would drown the other requests' failures.
        ok, refused, sent = self.extra["ok"], self.extra["refused"], self.extra["requests"]
        if ok + refused < self.min_success * sent:
            problems.append(f"extra traffic: only {_in_counts(ok, refused, sent)}; {demand}")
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
            "failures": [asdict(failure) for failure in self.failures],
            "extra": {column: self.extra[column] for column in COLUMNS},
            "resent": self.resent,
            "left_out": self.left_out,
            "problems": self.problems(),
            "kinds": {
                kind: {column: self.kinds[kind][column] for column in COLUMNS}
                for kind in (*KINDS, NO_FAULT)
                if kind in self.kinds
            },
        }


def _in_counts(ok: int, refused: int, total: int) -> str:
    return f"{ok} of {total} succeeded" + (f" and {refused} got 429" if refused else "")
