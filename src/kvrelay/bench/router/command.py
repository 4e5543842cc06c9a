"""The router benchmark's command, table and plot."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from kvrelay.bench.router.peers import routers
from kvrelay.bench.router.replay import rate_for_load, replay, round_robin_hit_rate
from kvrelay.console.options import AsJson, BlockTokens, TraceUnit
from kvrelay.console.plots import check_plot, drawing
from kvrelay.console.progress import progress
from kvrelay.console.tables import figures, plain_console
from kvrelay.core.errors import ConfigError
from kvrelay.loadgen.traces import load_trace

_TRACE_HELP = (
    "A trace in Mooncake's or Qwen-Bailian's JSON lines, or in Azure's or BurstGPT's CSV, which "
    "may end in .xz or .gz. Or a synthetic one: agents, documents, hot or unique."
)
_COLUMNS = {
    "hit_rate": "hit rate",
    "pulled": "pulled",
    "ttft_mean_s": "mean TTFT, s",
    "ttft_p99_s": "p99 TTFT, s",
}
_WITH_PULLS = " + pulls"


def command(
    trace: Annotated[str, typer.Argument(help=_TRACE_HELP)],
    workers: Annotated[int, typer.Option(min=1, help="How many ctx workers to simulate.")] = 8,
    capacity_tokens: Annotated[
        int, typer.Option(min=1, help="How many tokens each worker's pool holds.")
    ] = 1_024_000,
    load: Annotated[
        float,
        typer.Option(
            min=0.01, help="Set the workers' speed so that round robin would keep them this busy."
        ),
    ] = 0.8,
    trtllm_block_tokens: Annotated[
        int, typer.Option(min=1, help="The block size that TensorRT-LLM's formula assumes.")
    ] = 32,
    plot: Annotated[Path | None, typer.Option(help="Draw the result in this image file.")] = None,
    as_json: AsJson = False,
    block_tokens: BlockTokens = None,
    time_unit: TraceUnit = None,
    max_requests: Annotated[
        int | None, typer.Option(min=2, help="Replay only this many requests, from the start.")
    ] = None,
    pull_speed: Annotated[
        float,
        typer.Option(min=0, help="How many times as fast as prefill a pull is. 0 turns pulls off."),
    ] = 10,
    policy: Annotated[
        list[str] | None, typer.Option(help="Replay only this policy. Repeatable.")
    ] = None,
) -> None:
    """Replay a trace through the real index, allocator and policy, and through other policies."""
    check_plot(plot)
    requests = load_trace(trace, block_tokens=block_tokens, time_unit=time_unit, limit=max_requests)
    block_tokens = requests[0].block_tokens
    seconds = (requests[-1].timestamp - requests[0].timestamp) / 1000
    print(
        f"read {len(requests):,} requests over {seconds:,.1f} s, in blocks of {block_tokens} tokens"
    )
    longest = max(request.input_length for request in requests)
    if longest > capacity_tokens - capacity_tokens % block_tokens:
        raise ConfigError(f"a prompt of {longest:,} tokens does not fit in --capacity-tokens")

    known = routers(trtllm_block_tokens)
    if unknown := set(policy or ()) - known.keys():
        raise ConfigError(f"there is no policy {min(unknown)!r}: choose from {', '.join(known)}")
    runs = [(name, speed) for speed in sorted({0, pull_speed}) for name in policy or known]
    rows = []
    with progress("finding the rate", len(runs)) as advance:
        rate = rate_for_load(requests, workers, capacity_tokens, load)
        pooled = round_robin_hit_rate(requests, 1, workers * capacity_tokens)
        for name, speed in runs:
            router = routers(trtllm_block_tokens)[name]
            outcome = replay(requests, router, workers, capacity_tokens, rate, speed * rate)
            rows.append({"policy": name + _WITH_PULLS if speed else name, **outcome._asdict()})
            advance(name)
    title = f"{len(requests):,} requests, {workers} workers at {rate:,.0f} tokens/s"
    if pull_speed:
        title += f", pulls at {pull_speed * rate:,.0f}"
    table = figures("policy", *_COLUMNS.values(), title=title)
    for row in rows:
        table.add_row(row["policy"], *(f"{row[key]:.3f}" for key in _COLUMNS))
    plain_console().print(table)
    print(f"one pooled cache of the same size would hit {pooled:.3f}")
    if as_json:
        print(json.dumps({"rows": rows, "tokens_per_second": rate, "pooled_hit_rate": pooled}))
    if plot:
        _draw(rows, title, plot)


def _draw(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    names = [row["policy"] for row in rows]
    colours = ["tab:blue" if name.startswith("kv_cache_aware") else "darkgray" for name in names]
    with drawing(path, 12, 1.2 + 0.32 * len(rows)) as figure:
        figure.suptitle(title)
        panels = figure.subplots(1, len(_COLUMNS), sharey=True)
        for axes, (key, label) in zip(panels, _COLUMNS.items(), strict=True):
            bars = axes.barh(names, [row[key] for row in rows], color=colours)
            axes.bar_label(bars, fmt="%.3g", padding=2)
            axes.set_xlabel(label)
            axes.margins(x=0.2)
