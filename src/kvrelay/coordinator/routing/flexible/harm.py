"""What a delay does to a client, on a scale where a missed target counts as 1."""

from dataclasses import dataclass
from typing import NamedTuple

# So that sooner is better even far from a target, on either side of it.
_TTFT_SLOPE, _TPOT_SLOPE = 0.1, 0.3
_TTFT_STEEPNESS, _TPOT_STEEPNESS, _GAP_STEEPNESS = 4, 12, 8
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

    def of_ttft(self, seconds: float) -> float:
        return _harm(seconds, self.aims.ttft, _TTFT_SLOPE, _TTFT_STEEPNESS, _TTFT_STEPS * self.step)

    def of_tpot(self, seconds: float) -> float:
        return _harm(seconds, self.aims.tpot, _TPOT_SLOPE, _TPOT_STEEPNESS, _TPOT_STEPS * self.step)

    def of_gap(self, seconds: float) -> float:
        return _chance_of_miss(seconds / self.aims.gap, _GAP_STEEPNESS) if self.aims.gap else 0


def _harm(
    seconds: float, target: float | None, slope: float, steepness: int, expected: float
) -> float:
    """Past a target there is little left to lose, so overload falls on few and spares the rest.

    Without one it keeps rising, which spreads the delay evenly.
    """
    if target:
        return slope * seconds / target + _chance_of_miss(seconds / target, steepness)
    return slope * seconds / expected * (1 + seconds / expected)


def _chance_of_miss(ratio: float, steepness: int) -> float:
    """A time is only foreseen, so one near its target may go either way."""
    return 1 - 1 / (1 + ratio**steepness)
