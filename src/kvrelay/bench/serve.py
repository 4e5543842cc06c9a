"""`kvrelay bench serve`: latency with the hand-off, beside the same workers used plainly."""

import json
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvrelay.core.config import ClusterConfig, api_key, load_config
from kvrelay.core.errors import ConfigError

if TYPE_CHECKING:
    from kvrelay.bench.serve_load import Sample

Target = tuple[str, list[str], str | None]  # the row's name, the URLs that share its load, the key

_MEASURES = {
    "ttft_ms": "time to first token, ms",
    "gap_ms": "gap between tokens, ms",
    "handoff_ms": "hand-off's copy, ms",
    "after_prefill_ms": "hand-off left after prefill, ms",
    "after_prefill_percent": "  as % of time to first token",
    "outside_prefill_ms": "first token less queue and prefill, ms",
}
_URL_HELP = (
    "Measure this OpenAI server, and start none. Repeat it to compare servers; join URLs with "
    "commas to spread one load over them. NAME=URL names the column. The key is KVRELAY_API_KEY."
)


def command(
    config: Annotated[
        Path | None, typer.Option("--config", "-c", help="The cluster to start.")
    ] = None,
    url: Annotated[list[str] | None, typer.Option(help=_URL_HELP)] = None,
    model: Annotated[str | None, typer.Option(help="The model to start, or to ask for.")] = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N.")] = None,
    requests: Annotated[int, typer.Option(min=1, help="For each column.")] = 16,
    concurrency: Annotated[int, typer.Option(min=1, help="Clients at once.")] = 4,
    rate: Annotated[
        float | None, typer.Option(min=0.001, help="Poisson arrivals a second, instead of clients.")
    ] = None,
    input_tokens: Annotated[int, typer.Option(min=1, help="Random tokens a prompt.")] = 256,
    output_tokens: Annotated[int, typer.Option(min=1, help="Tokens an answer.")] = 32,
    extensions: Annotated[
        bool, typer.Option(help="Send ignore_eos and return_timings, which OpenAI's API lacks.")
    ] = True,
    as_json: Annotated[bool, typer.Option("--json", help="End with one line of JSON.")] = False,
) -> None:
    """Time to first token, gaps between tokens and hand-off time, disaggregated and plain.

    "Plain" spreads whole requests over the same workers. The hand-off left after prefill is the
    part of the copy that prefill did not hide. The row below it also counts all HTTP hops, and the
    wait in gen's queue.
    """
    import uvloop

    from kvrelay.bench.serve_load import Load, measure
    from kvrelay.bench.serve_vllm import DecoderWaits
    from kvrelay.testing.progress import progress

    if url and (config or device):
        raise ConfigError("--config and --device describe a cluster to start, so not with --url")
    asked_for = model if url else None
    load = Load(requests, concurrency, input_tokens, output_tokens, rate, asked_for, extensions)
    targets: Generator[Target, None, None]
    if url:
        targets = (_given(option) for option in url)
    else:
        targets = _own_cluster(load_config(config, {"model": model, "device": device}))

    rows = []
    with progress("starting", requests * (len(url) if url else 3)) as advance, closing(targets):
        for name, urls, key in targets:
            waits = DecoderWaits(urls, key)
            run = measure(urls, key, load, partial(advance, name), waits.restart)
            summary = summarize(*uvloop.run(run))
            rows.append({"mode": name, **summary, "vllm_wait_ms": waits.mean_ms()})
    print_table(rows)
    if as_json:
        print(json.dumps({"rows": rows}))
    raise typer.Exit(1 if any(row["failed"] for row in rows) else 0)


def _given(option: str) -> Target:
    name, _, urls = option.rpartition("=")
    return name or urls, [_base(url) for url in urls.split(",")], api_key()


def _base(url: str) -> str:
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def _own_cluster(config: ClusterConfig) -> Generator[Target, None, None]:
    from kvrelay.testing import Cluster

    ctx, gen = config.context_servers.num_to_start, config.generation_servers.num_to_start
    # In the plain run a ctx decodes too, so it must decode as quickly as a gen.
    config.context_servers.enable_cuda_graphs = config.generation_servers.enable_cuda_graphs
    with Cluster(config, ctx=ctx, gen=gen) as cluster:
        yield "plain", [worker.url for worker in cluster.workers], cluster.ctx[0].secret
        for style in ("context_first", "generation_first"):
            cluster.use_style(style)
            yield style, [cluster.url], api_key()
            if config.context_servers.engine == "vllm":  # which has no other style
                return


def summarize(samples: Sequence["Sample"], seconds: float) -> dict[str, Any]:
    """Each measure's median and 99th percentile, or None where the server does not report it."""
    good = [sample for sample in samples if not sample.error]

    def having(key: str) -> list[tuple["Sample", float]]:
        return [(sample, sample.timings[key]) for sample in good if key in sample.timings]

    values = {
        "ttft_ms": [sample.ttft for sample in good],
        "gap_ms": [gap for sample in good for gap in sample.gaps],
        "handoff_ms": [ms for _, ms in having("transfer_ms")],
        "after_prefill_ms": [ms for _, ms in having("after_prefill_ms")],
        "after_prefill_percent": [100 * ms / s.ttft for s, ms in having("after_prefill_ms")],
        "outside_prefill_ms": [
            s.ttft - ms - s.timings.get("ctx_queue_ms", 0) for s, ms in having("prefill_ms")
        ],
    }
    return {
        **{measure: _percentiles(values[measure]) for measure in _MEASURES},
        "tokens_per_second": sum(sample.tokens for sample in good) / seconds,
        "transport": next((s.timings["transport"] for s in good if "transport" in s.timings), None),
        "failed": len(samples) - len(good),
        "first_error": next((sample.error for sample in samples if sample.error), None),
    }


def _percentiles(values: Sequence[float]) -> dict[str, float] | None:
    import numpy

    return {f"p{p}": float(numpy.percentile(values, p)) for p in (50, 99)} if values else None


def print_table(rows: Sequence[dict[str, Any]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(row["mode"], justify="right", overflow="fold") for row in rows)
    table = Table("p50 / p99", *columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for measure, title in _MEASURES.items():
        cells = [row[measure] for row in rows]
        if any(cells):
            table.add_row(title, *(f"{c['p50']:.2f} / {c['p99']:.2f}" if c else "-" for c in cells))
    if any(waits := [row["vllm_wait_ms"] for row in rows]):
        table.add_row("wait in vLLM's decoder, mean ms", *(f"{w:.2f}" if w else "-" for w in waits))
    table.add_row("output tokens a second", *(f"{row['tokens_per_second']:.0f}" for row in rows))
    table.add_row("transport", *(row["transport"] or "-" for row in rows))
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table)
    for row in rows:
        if row["failed"]:
            console.print(f"{row['mode']}: {row['failed']} failed, first {row['first_error']!r}")
