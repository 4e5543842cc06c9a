"""The plan, as a table, a verdict and a plot."""

from pathlib import Path
from typing import Any, NamedTuple

from rich.table import Table

from kvrelay.console.plots import drawing
from kvrelay.console.tables import figures
from kvrelay.loadgen.latency import LatencyTargets
from kvrelay.plan.profile import Profile
from kvrelay.plan.search import MAX_WORKERS, Comparison, LayoutOutcome, Search, ratios
from kvrelay.plan.simulation import Layout
from kvrelay.plan.traffic import TrafficSample


class PlanRow(NamedTuple):
    layout: Layout
    outcome: LayoutOutcome  # at the traffic's rate
    peak_rate: float


class Plan(NamedTuple):
    disaggregated: Layout | None  # the fewest workers that meet the targets, at their best ratio
    plain: Layout | None
    flexible: Layout | None
    rows: list[PlanRow]

    @classmethod
    def find(cls, search: Search) -> "Plan":
        disaggregated, plain = search.fewest_disaggregated(), search.fewest_plain()
        layouts = (
            [*ratios(disaggregated), Layout(0, disaggregated.workers)] if disaggregated else []
        )
        layouts += [plain] if plain and plain not in layouts else []
        # Flexible roles are worth a row only if they need no more workers than the others.
        fewest = min((each.workers for each in (disaggregated, plain) if each), default=0)
        flexible = search.fewest_flexible(fewest) if fewest else None
        counts = {fewest, flexible.workers if flexible else 0} - {0}
        layouts += map(Layout.flexible, sorted(counts))
        rows = [PlanRow(each, search.outcome(each), search.peak_rate(each)) for each in layouts]
        splits = [row for row in rows if row.layout.ctx and search.meets(row.layout)]
        best = max(splits, key=lambda row: row.peak_rate).layout if splits else None
        return cls(best, plain, flexible, rows)

    def verdict(self) -> str:
        if not self.flexible:
            return self._split_or_plain()
        return f"{self._split_or_plain()} Flexible roles need {self.flexible.workers}."

    def _split_or_plain(self) -> str:
        ours, plain = self.disaggregated, self.plain
        if not ours and not plain:
            return f"Not even {MAX_WORKERS} workers of each role meet these targets."
        if not plain:
            return f"Disaggregate: {ours} meet the targets, and not even {MAX_WORKERS} plain do."
        if not ours:
            return f"Serve plainly: {plain} can meet the targets, and no split can."
        if plain.workers < ours.workers:
            return f"Serve plainly: {plain} can meet the targets. A split needs {ours}."
        if ours.workers < plain.workers:
            return f"Disaggregate: {ours} meet the targets. Plain serving needs {plain.gen}."
        peaks = {row.layout: row.peak_rate for row in self.rows}
        choice = "Disaggregate" if peaks[ours] > peaks[plain] else "Serve plainly"
        return (
            f"{choice}: {ours} meet the targets up to {peaks[ours]:.3g} requests/s, "
            f"and {plain} up to {peaks[plain]:.3g}."
        )


def describe_inputs(traffic: TrafficSample, rate: float, profile: Profile, share: float) -> str:
    long, usual = traffic.input_quantile(share), round(traffic.mean_input)
    hand_off = profile.hand_off + long * profile.per_moved_token
    lines = [
        f"Traffic: {len(traffic.arrivals):,} requests at {rate:.3g} a second, with a mean of "
        f"{usual:,} tokens in and {traffic.mean_output:,.0f} out.",
        f"An idle worker prefills {long:,} tokens in {1000 * profile.lone_prefill(long):,.1f} ms, "
        f"hands them off in {1000 * hand_off:,.1f} ms, and decodes a token in "
        f"{1000 * (profile.step + profile.decode(1, usual)):,.1f} ms.",
    ]
    if long > 2 * profile.longest_prompt:
        lines.append(
            f"Warning: the profile was measured only up to {profile.longest_prompt:,} tokens, "
            "so these times are a guess. Measure again with this traffic."
        )
    return "\n".join(lines)


def table(rows: list[PlanRow], targets: LatencyTargets) -> Table:
    result = figures("workers", *_headings(targets), "peak rate")
    for layout, outcome, peak_rate in rows:
        result.add_row(str(layout), *_cells(outcome), f"{peak_rate:.3g}/s")
    return result


def comparison(checks: list[Comparison], targets: LatencyTargets) -> Table:
    result = figures("workers", "", *_headings(targets))
    for layout, predicted, real in checks:
        errors = (f"{p / r - 1:+.0%}" if r else "-" for p, r in zip(predicted, real, strict=True))
        result.add_row(str(layout), "predicted", *_cells(predicted))
        result.add_row("", "real", *_cells(real))
        result.add_row("", "error", *errors)
    return result


def as_json(plan: Plan, checks: list[Comparison]) -> dict[str, Any]:
    split = plan.disaggregated
    return {
        "disaggregated": split and {"ctx": split.ctx, "gen": split.gen},
        "plain": plan.plain and plan.plain.workers,
        "flexible": plan.flexible and plan.flexible.workers,
        "verdict": plan.verdict(),
        "rows": [
            layout._asdict() | outcome._asdict() | {"peak_rate": peak_rate}
            for layout, outcome, peak_rate in plan.rows
        ],
        "checks": [
            layout._asdict() | {"predicted": predicted._asdict(), "real": real._asdict()}
            for layout, predicted, real in checks
        ],
    }


def _headings(targets: LatencyTargets) -> list[str]:
    percentile = f"p{100 * targets.share:g}"
    return [
        f"TTFT {percentile}",
        f"TPOT {percentile}",
        f"gap {percentile}",
        "in targets",
        "goodput",
    ]


def _cells(outcome: LayoutOutcome) -> list[str]:
    ttft, tpot, gap, within, goodput = outcome
    times = f"{ttft:,.0f} ms", f"{tpot:,.1f} ms", f"{gap:,.0f} ms"
    return [*times, f"{within:.1%}", f"{goodput:.3g}/s"]


def draw(rows: list[PlanRow], rate: float, path: Path) -> None:
    layouts = [row.layout for row in rows]
    names = [f"{e.ctx}:{e.gen}" if e.ctx else str(e).replace(" ", "\n") for e in layouts]
    colours = [
        "tab:blue" if e.ctx else "tab:green" if e.is_flexible else "darkgray" for e in layouts
    ]
    panels = {
        f"Goodput at {rate:.3g} requests a second": [row.outcome.goodput for row in rows],
        "Peak rate that meets the targets": [row.peak_rate for row in rows],
    }
    with drawing(path, 10, 3.6) as figure:
        for axes, (title, values) in zip(figure.subplots(1, 2), panels.items(), strict=True):
            axes.bar_label(axes.bar(names, values, color=colours), fmt="%.3g", padding=2)
            axes.set(title=title, xlabel="ctx:gen workers", ylabel="requests a second")
            axes.margins(y=0.12)
