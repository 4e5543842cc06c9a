"""The command, and the servers that stand behind each of its columns."""

import json
import math
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from typing import Annotated, get_args

import typer
import uvloop

from kvrelay.bench.serve.decoders import DecoderWaits
from kvrelay.bench.serve.report import print_table, summarize
from kvrelay.console.options import (
    AsJson,
    BlockTokens,
    ConfigFile,
    Device,
    TraceUnit,
    require_torch,
)
from kvrelay.console.progress import progress
from kvrelay.core.config import ClusterConfig, ScheduleStyle, api_key, load_config
from kvrelay.core.errors import ConfigError
from kvrelay.core.urls import base_url
from kvrelay.launch.engines import engine_of
from kvrelay.loadgen.client import ClientLoad, measure, replay
from kvrelay.loadgen.latency import LatencyTargets
from kvrelay.loadgen.traces import load_trace
from kvrelay.testing import Cluster

_STYLES: dict[str, ScheduleStyle] = {style: style for style in get_args(ScheduleStyle)}
MODES = ("plain", *_STYLES, "no_pulls")

Column = tuple[str, list[str], str | None]  # its name, the URLs that share its load, the key

_URL_HELP = (
    "Measure this OpenAI server, and start none. Repeat it to compare servers; join URLs with "
    "commas to spread one load over them. NAME=URL names the column. The key is KVRELAY_API_KEY."
)
_MODE_HELP = (
    f"Measure only this column of the cluster that is started: {', '.join(MODES)}. Repeatable. "
    "no_pulls is context_first with enable_prefix_pulls off."
)
_TRACE_HELP = (
    "Replay this trace, in any form that `bench router` reads, at the times that it gives."
)
_REQUESTS_HELP = "Requests or conversations for each column. Default: 16, or the whole trace."
_TURNS_HELP = "How many turns a conversation has. Each adds --input-tokens to the talk so far."


def command(
    config: ConfigFile = None,
    url: Annotated[list[str] | None, typer.Option(help=_URL_HELP)] = None,
    model: Annotated[str | None, typer.Option(help="The model to start, or to ask for.")] = None,
    device: Device = None,
    requests: Annotated[int | None, typer.Option(min=1, help=_REQUESTS_HELP)] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="How many clients send at once.")] = 4,
    rate: Annotated[
        float | None,
        typer.Option(
            min=0.001,
            help="Send this many requests a second at random times, and ignore --concurrency.",
        ),
    ] = None,
    input_tokens: Annotated[
        int, typer.Option(min=1, help="How many random tokens each prompt has.")
    ] = 256,
    output_tokens: Annotated[
        int, typer.Option(min=1, help="How many tokens each answer has.")
    ] = 32,
    extensions: Annotated[
        bool, typer.Option(help="Send ignore_eos and return_timings, which OpenAI's API lacks.")
    ] = True,
    as_json: AsJson = False,
    mode: Annotated[list[str] | None, typer.Option(help=_MODE_HELP)] = None,
    turns: Annotated[int, typer.Option(min=1, help=_TURNS_HELP)] = 1,
    trace: Annotated[str | None, typer.Option(help=_TRACE_HELP)] = None,
    speed: Annotated[
        float, typer.Option(min=0.001, help="Replay the trace this many times as fast.")
    ] = 1,
    block_tokens: BlockTokens = None,
    time_unit: TraceUnit = None,
    ttft_ms: Annotated[
        float | None, typer.Option(min=0.001, help="The target for the time to first token.")
    ] = None,
    tpot_ms: Annotated[
        float | None, typer.Option(min=0.001, help="The target for a reply's mean time per token.")
    ] = None,
) -> None:
    """Measure the time to the first token, the gaps between tokens, and the hand-off's time.

    The column "plain" is for the same workers, each serving whole requests. One row gives the part
    of the hand-off that ran after prefill had ended. The row below it adds the HTTP calls and the
    wait in gen's queue. Given a target, it also reports goodput, which is the requests a second
    that meet every target.
    """
    if url and (config or device or mode):
        raise ConfigError("--config, --device and --mode are for a cluster to start, not for --url")
    if trace and (rate or turns > 1):
        raise ConfigError("a trace has its own times and turns: use --speed, not --rate or --turns")
    if turns > 1 and not extensions:
        raise ConfigError("--turns needs return_token_ids, which --no-extensions leaves out")
    recorded = []
    if trace:
        recorded = load_trace(trace, block_tokens=block_tokens, time_unit=time_unit, limit=requests)
    count, asked_for = len(recorded) or requests or 16, model if url else None
    load = ClientLoad(
        count, concurrency, input_tokens, output_tokens, rate, asked_for, extensions, turns
    )
    limits = (ms / 1000 if ms else math.inf for ms in (ttft_ms, tpot_ms))
    targets = LatencyTargets(*limits) if ttft_ms or tpot_ms else None
    columns: Generator[Column, None, None]
    if url:
        columns = (_given(option) for option in url)
    else:
        require_torch()
        cluster = load_config(config, {"model": model, "device": device})
        mode = _modes(cluster, mode or (), shares_prefixes=bool(trace) or turns > 1)
        columns = _own_cluster(cluster, mode)

    rows = []
    with progress("starting", count * len(url or mode or ())) as advance, closing(columns):
        for name, urls, key in columns:
            waits = DecoderWaits(urls, key)
            hooks = partial(advance, name), waits.restart
            if recorded:
                run = replay(urls, key, recorded, speed, load, *hooks)
            else:
                run = measure(urls, key, load, *hooks)
            summary = summarize(*uvloop.run(run), targets)
            rows.append({"mode": name, **summary, **dict(waits.means_ms())})
    print_table(rows)
    if as_json:
        print(json.dumps({"rows": rows}))
    raise typer.Exit(1 if any(row["failed"] for row in rows) else 0)


def _given(option: str) -> Column:
    name, _, urls = option.rpartition("=")
    return name or urls, [base_url(url) for url in urls.split(",")], api_key()


def _modes(config: ClusterConfig, wanted: Sequence[str], shares_prefixes: bool) -> list[str]:
    if unknown := [mode for mode in wanted if mode not in MODES]:
        raise ConfigError(f"there is no mode {unknown[0]!r}: choose from {', '.join(MODES)}")
    if "no_pulls" in wanted and not config.pulls_prefixes:
        raise ConfigError("--mode no_pulls needs pulls to turn off: route ctx by kv_cache_aware")
    engine = engine_of(config)
    if "plain" in wanted and not engine.serves_alone:
        raise ConfigError(f"there is no --mode plain for {engine.title}, whose workers need a pair")
    usual = [*["plain"] * engine.serves_alone, *engine.usual_styles]
    if shares_prefixes and config.pulls_prefixes:
        usual.append("no_pulls")
    return list(wanted) or usual


def _own_cluster(config: ClusterConfig, modes: Sequence[str]) -> Generator[Column, None, None]:
    ctx, gen = config.context_servers.num_to_start, config.generation_servers.num_to_start
    if "plain" in modes:  # in which a ctx decodes too, so it must decode as quickly as a gen
        config.context_servers.enable_cuda_graphs = config.generation_servers.enable_cuda_graphs
    with Cluster(config, ctx=ctx, gen=gen) as cluster:
        pulling, as_given = config.pulls_prefixes, config.context_servers.router.enable_prefix_pulls
        for mode in modes:
            if mode == "plain":
                yield mode, [worker.url for worker in cluster.workers], cluster.ctx[0].secret
                continue
            if config.pulls_prefixes and pulling == (mode == "no_pulls"):
                pulling = not pulling
                router = {"enable_prefix_pulls": pulling and as_given}
                cluster.coordinator.restart(context_servers={"router": router})
                cluster.wait_ready()
            cluster.use_style(_STYLES.get(mode, "context_first"))
            yield mode, [cluster.url], api_key()
