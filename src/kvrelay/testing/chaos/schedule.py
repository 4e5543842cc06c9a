"""What a seed stands for: the requests, and the fault that each of them meets."""

import fnmatch
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast, get_args

from kvrelay.core.errors import ConfigError
from kvrelay.core.faults import Point
from kvrelay.testing.chaos.traffic import COMMON_SALTS, ChaosRequest, make_traffic

INJECTED = [f"{p}:{action}" for p in get_args(Point) for action in ("drop", "delay", "error")]
OUTAGES = [f"{role}:{what}" for role in ("ctx", "gen") for what in ("kill", "freeze", "restart")]
OUTAGES += ["coordinator:kill", "coordinator:freeze"]
DISCONNECT = "client:disconnect"
BURST, HEAVY, STARVE = LOADS = "load:burst", "load:heavy", "load:starve"
# A gen is given the prompt beforehand, and is struck while a ctx pulls the prefix from it.
LENDER_FAULTS = [f"lender:{action}" for action in ("drop", "delay", "error")]
LENDER_OUTAGES = ["lender:kill", "lender:freeze"]
LEAVES, SWAPS = ["ctx:leave", "gen:leave"], ["ctx:swap", "gen:swap"]
MEMBERSHIP = LEAVES + SWAPS
FEW_DESCRIPTORS = ["ctx:descriptors", "gen:descriptors"]
SLOW_LINK = "link:slow"
MID_STREAM = ["stream:drain", "stream:kill"]  # of a gen that long streams are on
# Each of these weakens a role and sends more requests, which takes several seconds.
ORDEALS = [*SWAPS, *FEW_DESCRIPTORS, SLOW_LINK, *MID_STREAM]
KINDS = [
    *INJECTED,
    DISCONNECT,
    *OUTAGES,
    *LOADS,
    *LENDER_FAULTS,
    *LENDER_OUTAGES,
    *LEAVES,
    *ORDEALS,
]
SIGNALLED = [*OUTAGES, STARVE, *LENDER_OUTAGES, *LEAVES, *ORDEALS]


@dataclass(frozen=True)
class Fault:
    kind: str
    mid_transfer: bool  # for an outage or a disconnect: wait until the KV is moving
    length: float  # 0 to 1: how long it lasts, how long the client stays, or how heavy a body is
    victim: int  # modulo the number of workers, or of the kinds of heavy body

    @property
    def place(self) -> str:
        return self.kind.partition(":")[0]

    @property
    def action(self) -> str:
        return self.kind.partition(":")[2]

    @property
    def is_injected(self) -> bool:
        """Whether a fault rule is all of it."""
        return self.kind in INJECTED or self.kind in LENDER_FAULTS

    @property
    def point(self) -> Point | None:
        """Where it needs a fault rule: its own, or one that pauses the transfer to be struck."""
        if self.kind in INJECTED:
            return cast(Point, self.place)
        if self.place == "lender":
            return "ctx.chunk"  # a sender's points are the same for a loan
        return "ctx.chunk" if self.mid_transfer and self.kind not in (*LOADS, *ORDEALS) else None

    @property
    def role(self) -> str:
        """That of the worker that it strikes, if it strikes one."""
        if self.place in ("ctx", "link"):
            return "ctx"
        return "gen" if self.place in ("gen", "lender", "stream") else ""

    @property
    def targets(self) -> list[str]:
        """What it takes from other requests too: "ctx", "gen" or "cluster"."""
        if self.is_injected or self.kind == DISCONNECT:
            return []
        return [self.role, "cluster"] if self.kind in ORDEALS else [self.role or "cluster"]


Schedule = list[tuple[ChaosRequest, Fault | None]]


def select_kinds(patterns: Sequence[str], *, outages: bool) -> list[str]:
    """The kinds that `patterns` name: in full, by either half, or with wildcards."""
    possible = [kind for kind in KINDS if outages or kind not in SIGNALLED]
    chosen: set[str] = set() if patterns else set(possible)
    for pattern in patterns:
        named = [k for k in KINDS if pattern in k.split(":") or fnmatch.fnmatchcase(k, pattern)]
        if not named:
            raise ConfigError(f"no kind of fault is called {pattern!r}; see {', '.join(KINDS)}")
        if not set(named) & set(possible):
            raise ConfigError(f"{pattern!r} signals processes, so chaos must start the cluster")
        chosen.update(named)
    return [kind for kind in possible if kind in chosen]


def make_schedule(seed: int, requests: int, rate: float, kinds: Sequence[str]) -> Schedule:
    rng = random.Random(seed)
    faults = _deal(rng, kinds)
    struck = set(rng.sample(range(requests), round(rate * requests)))
    schedule: Schedule = []
    for request in make_traffic(rng, requests):
        fault = next(faults) if request.number in struck else None
        # A fault needs blocks that move, and a lender a prefix that no ctx has.
        if fault and (request.salt in COMMON_SALTS or fault.place == "lender"):
            request = replace(request, salt=f"own-{request.number}")
        schedule.append((request, fault))
    return schedule


def _deal(rng: random.Random, kinds: Sequence[str]) -> Iterator[Fault]:
    """From a deck, not by dice, so that even a short run meets every kind.

    An ordeal is never aimed at a transfer, so it is dealt only in every other round.
    """
    while True:
        for mid_transfer in (True, False):
            for kind in rng.sample(kinds, len(kinds)):
                if mid_transfer or kind not in ORDEALS:
                    yield Fault(kind, mid_transfer, rng.random(), rng.getrandbits(16))
