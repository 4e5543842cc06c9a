"""How long a client waits, and how long it should."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Latency(NamedTuple):
    """In seconds. `tpot`, the time per output token, is the mean of a reply's gaps."""

    ttft: float
    tpot: float
    gap: float = 0  # the longest of them


class LatencyTargets(NamedTuple):
    """In seconds. `share` of the requests must meet all."""

    ttft: float
    tpot: float
    share: float = 1
    gap: float = math.inf

    def are_met_by(self, latency: Latency) -> bool:
        return latency.ttft <= self.ttft and latency.tpot <= self.tpot and latency.gap <= self.gap


def percentile(values: Sequence[float], percent: int) -> float:
    if len(values) == 1:
        return values[0]
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]
