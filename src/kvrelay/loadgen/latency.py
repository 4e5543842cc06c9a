"""How long a client waits, and how long it should."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Latency(NamedTuple):
    """In seconds. `tpot`, the time per output token, is the mean of a reply's gaps."""

    ttft: float
    tpot: float


class LatencyTargets(NamedTuple):
    """In seconds. `share` of the requests must meet both."""

    ttft: float
    tpot: float
    share: float = 1

    def are_met_by(self, latency: Latency) -> bool:
        return latency.ttft <= self.ttft and latency.tpot <= self.tpot


def percentile(values: Sequence[float], percent: int) -> float:
    if len(values) == 1:
        return values[0]
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]
