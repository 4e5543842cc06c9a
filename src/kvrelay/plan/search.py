"""Finds the fewest workers that meet the targets, by simulating one layout after another."""

import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kvrelay.coordinator.routing.flexible.harm import Aims
from kvrelay.core.errors import ConfigError
from kvrelay.core.layout import blocks_for
from kvrelay.loadgen.latency import Latency, LatencyTargets
from kvrelay.plan.profile import Profile
from kvrelay.plan.simulation import Layout, Policies, simulate
from kvrelay.plan.traffic import TrafficSample, quantile

MAX_WORKERS = 128  # of one role
_MOST_RATIOS = 5
_PRECISION = 1.05  # of a peak rate
_DOUBLINGS = 6  # how far from the traffic's rate a peak is looked for


class LayoutOutcome(NamedTuple):
    """The times are those that the targets' share of the requests stay within."""

    ttft_ms: float
    tpot_ms: float
    gap_ms: float
    within_targets: float
    goodput: float  # requests a second that meet all targets

    @classmethod
    def of(
        cls, latencies: Iterable[Latency], rate: float, targets: LatencyTargets
    ) -> "LayoutOutcome":
        served = list(latencies)
        within = sum(map(targets.are_met_by, served)) / len(served)
        ttft, tpot, gap = (1000 * quantile(t, targets.share) for t in zip(*served, strict=True))
        return cls(ttft, tpot, gap, within, within * rate)


class Comparison(NamedTuple):
    layout: Layout
    predicted: LayoutOutcome
    real: LayoutOutcome


class Search:
    """It assumes that more workers, or fewer requests, never make the latencies worse."""

    def __init__(
        self,
        traffic: TrafficSample,
        rate: float,
        profile: Profile,
        targets: LatencyTargets,
        on_try: Callable[[str], None],
    ) -> None:
        needed = max(len(a.tokens) + a.output_tokens for a in traffic.arrivals)
        if blocks_for(needed, traffic.block_tokens) > profile.pool_tokens // traffic.block_tokens:
            raise ConfigError(
                f"a request of {needed:,} tokens does not fit in a worker's pool of "
                f"{profile.pool_tokens:,}"
            )
        self.traffic, self.rate, self.targets, self.profile = traffic, rate, targets, profile
        self._on_try = on_try
        gap = targets.gap if targets.gap < math.inf else None
        self.policies = Policies(aims=Aims(targets.ttft, targets.tpot, gap))
        self._meets = functools.cache(self._try)

    def outcome(
        self, layout: Layout, policies: Policies | None = None, rate: float | None = None
    ) -> LayoutOutcome:
        rate, policies = rate or self.rate, policies or self.policies
        served = simulate(self.traffic, rate, layout, self.profile, policies)
        return LayoutOutcome.of(served, rate, self.targets)

    def meets(self, layout: Layout, rate: float | None = None) -> bool:
        return self._meets(layout, rate or self.rate)

    def fewest_plain(self) -> Layout | None:
        count = self._least(lambda n: Layout(0, n))
        return Layout(0, count) if count else None

    def fewest_flexible(self, most: int) -> Layout | None:
        count = self._least(Layout.flexible, most)
        return Layout.flexible(count) if count else None

    def fewest_disaggregated(self) -> Layout | None:
        if not (ample := self._least(lambda n: Layout(n, n))):
            return None
        ctx = self._least(lambda n: Layout(n, ample), ample) or ample
        gen = self._least(lambda n: Layout(ample, n), ample) or ample
        # Each role's least was found beside plenty of the other, so together they may fall short.
        layouts = [Layout(c, g) for c in range(ctx, ample + 1) for g in range(gen, ample + 1)]
        layouts.sort(key=lambda layout: layout.workers)
        return next(filter(self.meets, layouts))

    def peak_rate(self, layout: Layout, near: float = 0, precision: float = _PRECISION) -> float:
        """The most requests a second at which it meets the targets."""
        known, meets = near or self.rate, self.meets(layout, near)
        factor = 2 if meets else 0.5
        for _ in range(_DOUBLINGS):
            if self._meets(layout, known * factor) != meets:
                break
            known *= factor
        else:
            return known if meets else 0
        low, high = sorted([known, known * factor])
        while high > low * precision:
            middle = (low * high) ** 0.5
            low, high = (middle, high) if self._meets(layout, middle) else (low, middle)
        return low

    def _least(self, layout_of: Callable[[int], Layout], most: int = MAX_WORKERS) -> int | None:
        def meets(count: int) -> bool:
            return self.meets(layout_of(count))

        low, high = 1, 1
        while not meets(high):
            if high == most:
                return None
            low, high = high + 1, min(most, 2 * high)
        return bisect_left(range(high), True, lo=low, key=meets)

    def _try(self, layout: Layout, rate: float) -> bool:
        self._on_try(f"{layout} at {rate:.3g} requests/s")
        may_miss = round((1 - self.targets.share) * len(self.traffic.arrivals), 6)
        for latency in simulate(self.traffic, rate, layout, self.profile, self.policies):
            may_miss -= not self.targets.are_met_by(latency)
            if may_miss < 0:
                return False
        return True


def ratios(around: Layout) -> list[Layout]:
    """Ways to split as many workers: all if they are few, or else some on each side."""
    total = around.workers
    stride = max(1, total // (2 * _MOST_RATIOS))
    counts = sorted(
        range(around.ctx % stride or stride, total, stride), key=lambda c: abs(c - around.ctx)
    )
    return [Layout(ctx, total - ctx) for ctx in sorted(counts[:_MOST_RATIOS])]
