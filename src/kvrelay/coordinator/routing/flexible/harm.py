"""What a delay does to a client, on a scale where a missed target counts as 1."""

import math
from dataclasses import dataclass
from typing import NamedTuple

_SLOPE = 0.5  # so that sooner is better even far from a target, on either side of it
_FLATTENING = 10  # of that slope for the first token, as its wait grows
_STEEPNESS = 14  # of the chance of a miss, around a target
# What a client is taken to expect where no target says, in the steps of an idle worker.
_TTFT_STEPS, _TPOT_STEPS = 200, 3


class Aims(NamedTuple):
    """In seconds: to the first token, between tokens on average, and between any two of them."""

    ttft: float | None = None
    tpot: float | None = None
    gap: float | None = None


@dataclass(frozen=True, slots=True)
class Harm:
    aims: Aims
    step: float  # of an idle worker

    @property
    def ttft(self) -> float:
        return self.aims.ttft or _TTFT_STEPS * self.step

    @property
    def tpot(self) -> float:
        return self.aims.tpot or _TPOT_STEPS * self.step

    def of_ttft(self, seconds: float) -> float:
        """Past the target there is little left to lose, so overload falls on few requests."""
        ratio = seconds / self.ttft
        if not self.aims.ttft:
            return _unaimed(ratio)
        wait = math.log1p(_FLATTENING * ratio) / _FLATTENING
        return _SLOPE * wait + _chance_of_miss(ratio)

    def of_tpot(self, seconds: float) -> float:
        ratio = seconds / self.tpot
        if not self.aims.tpot:
            return _unaimed(ratio)
        return _SLOPE * ratio + _chance_of_miss(ratio)

    def of_gap(self, seconds: float) -> float:
        return _chance_of_miss(seconds / self.aims.gap) if self.aims.gap else 0


def _unaimed(ratio: float) -> float:
    """It rises ever faster, which spreads a delay evenly."""
    return _SLOPE * ratio * (1 + ratio)


def _chance_of_miss(ratio: float) -> float:
    """A time is only foreseen, so one near its target may go either way."""
    return 1 - 1 / (1 + ratio**_STEEPNESS)
