"""What `kvrelay bench serve` makes of its samples: one column of figures for each server."""

from collections.abc import Sequence
from typing import Any

from kvrelay.bench.serve.decoders import WAITS
from kvrelay.console.tables import figures, plain_console
from kvrelay.loadgen.client import LatencySample
from kvrelay.loadgen.latency import LatencyTargets, percentile

_MEASURES = {
    "ttft_ms": "time to first token, ms",
    "later_ttft_ms": "  of the turns after the first",
    "gap_ms": "gap between tokens, ms",
    "handoff_ms": "hand-off's copy, ms",
    "after_prefill_ms": "hand-off left after prefill, ms",
    "after_prefill_percent": "  as % of time to first token",
    "outside_prefill_ms": "first token less queue and prefill, ms",
    "pull_ms": "pull of a cached prefix, ms",
}
_TRANSPORTS = {"transport": "transport", "pull_transport": "transport of pulls"}


def summarize(
    samples: Sequence[LatencySample], seconds: float, targets: LatencyTargets | None = None
) -> dict[str, Any]:
    """Each measure's median and 99th percentile, or None where the server does not report it."""
    good = [sample for sample in samples if not sample.error]

    def having(key: str) -> list[tuple[LatencySample, Any]]:
        return [(sample, sample.timings[key]) for sample in good if key in sample.timings]

    values = {
        "ttft_ms": [sample.ttft for sample in good],
        "later_ttft_ms": [sample.ttft for sample in good if sample.turn],
        "gap_ms": [gap for sample in good for gap in sample.gaps],
        "handoff_ms": [ms for _, ms in having("transfer_ms")],
        "after_prefill_ms": [ms for _, ms in having("after_prefill_ms")],
        "after_prefill_percent": [100 * ms / s.ttft for s, ms in having("after_prefill_ms")],
        "outside_prefill_ms": [
            s.ttft - ms - s.timings.get("ctx_queue_ms", 0) for s, ms in having("prefill_ms")
        ],
        "pull_ms": [ms for _, ms in having("pull_ms")],
    }
    within = sum(targets.are_met_by(sample.latency) for sample in good) if targets else None
    return {
        **{measure: _percentiles(values[measure]) for measure in _MEASURES},
        "tokens_per_second": sum(sample.tokens for sample in good) / seconds,
        **{key: next((name for _, name in having(key)), None) for key in _TRANSPORTS},
        "prompt_tokens": _prompt_tokens(good),
        "within_targets": within and within / len(samples),
        "goodput": within and within / seconds,
        "failed": len(samples) - len(good),
        "first_error": next((sample.error for sample in samples if sample.error), None),
    }


def _prompt_tokens(samples: Sequence[LatencySample]) -> dict[str, int]:
    """By where their KV came from. A server that does not say is taken to have computed them."""
    cached = sum(sample.cached_tokens for sample in samples)
    pulled = sum(sample.timings.get("pulled_tokens", 0) for sample in samples)
    computed = sum(sample.prompt_tokens for sample in samples) - cached
    return {"reused": cached - pulled, "pulled": pulled, "computed": computed}


def _percentiles(values: Sequence[float]) -> dict[str, float] | None:
    return {f"p{p}": percentile(values, p) for p in (50, 99)} if values else None


def print_table(rows: Sequence[dict[str, Any]]) -> None:
    table = figures("p50 / p99", *(row["mode"] for row in rows))
    for measure, title in _MEASURES.items():
        cells = [row[measure] for row in rows]
        if any(cells):
            table.add_row(title, *(f"{c['p50']:.2f} / {c['p99']:.2f}" if c else "-" for c in cells))
    for key, engine in WAITS.items():
        if any(row[key] for row in rows):
            waits = (f"{row[key]:.2f}" if row[key] else "-" for row in rows)
            table.add_row(f"wait in {engine.title}'s decoder, mean ms", *waits)
    table.add_row("output tokens a second", *(f"{row['tokens_per_second']:.0f}" for row in rows))
    if any(row["prompt_tokens"]["reused"] or row["prompt_tokens"]["pulled"] for row in rows):
        for source in rows[0]["prompt_tokens"]:
            counts = (f"{row['prompt_tokens'][source]:,}" for row in rows)
            table.add_row(f"prompt tokens {source}", *counts)
    if rows[0]["goodput"] is not None:
        table.add_row("requests within the targets", *(f"{r['within_targets']:.1%}" for r in rows))
        table.add_row("goodput, requests a second", *(f"{row['goodput']:.3g}" for row in rows))
    for key, title in _TRANSPORTS.items():
        if any(row[key] for row in rows):
            table.add_row(title, *(row[key] or "-" for row in rows))
    console = plain_console()
    console.print(table)
    for row in rows:
        if row["failed"]:
            console.print(f"{row['mode']}: {row['failed']} failed, first {row['first_error']!r}")
