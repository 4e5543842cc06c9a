"""`kvrelay plan`: how many workers of each role, and whether plain serving would do better."""

import json
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from kvrelay.console.options import (
    AsJson,
    BlockTokens,
    ConfigFile,
    Device,
    Model,
    TraceUnit,
    given,
    require_torch,
)
from kvrelay.console.plots import check_plot
from kvrelay.console.tables import plain_console
from kvrelay.core.config import load_config
from kvrelay.core.errors import ConfigError
from kvrelay.loadgen.latency import LatencyTargets
from kvrelay.plan import report
from kvrelay.plan.profile import Profile
from kvrelay.plan.search import Search
from kvrelay.plan.traffic import from_description, from_trace

_MOST_TOKENS = 10_000_000


def _option(panel: str, about: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=about, rich_help_panel=panel, **limits)


def _tokens(about: str, least: int = 1) -> Any:
    return _option("Traffic", about, min=least, max=_MOST_TOKENS, metavar="N")


def plan(
    ttft_ms: Annotated[
        float, _option("Targets", "The target for the time to the first token.", min=0.001)
    ],
    tpot_ms: Annotated[
        float,
        _option("Targets", "The target for the mean time between a reply's tokens.", min=0.001),
    ],
    trace: Annotated[
        str | None, typer.Argument(help="A trace, in any form that `bench router` reads.")
    ] = None,
    gap_ms: Annotated[
        float | None,
        _option("Targets", "A target for the longest time between two tokens.", min=0.001),
    ] = None,
    share: Annotated[
        float,
        _option("Targets", "The share of requests that must meet all targets.", min=0.01, max=1),
    ] = 0.9,
    rate: Annotated[
        float | None,
        _option(
            "Traffic", "Requests a second. A trace is sped up or slowed to it.", min=1e-6, max=1e6
        ),
    ] = None,
    input_tokens: Annotated[
        int | None, _tokens("Without a trace: the mean length of a prompt.")
    ] = None,
    output_tokens: Annotated[
        int | None, _tokens("Without a trace: the mean length of a reply.")
    ] = None,
    prefix_tokens: Annotated[
        int, _tokens("Without a trace: the length of the start that all prompts share.", 0)
    ] = 0,
    max_requests: Annotated[
        int | None,
        _option(
            "Traffic", "How many requests to simulate. Default: 1000 or more.", min=2, max=10**6
        ),
    ] = None,
    block_tokens: BlockTokens = None,
    time_unit: TraceUnit = None,
    config: ConfigFile = None,
    model: Model = None,
    device: Device = None,
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="Measure this idle cluster, and start none."),
    ] = None,
    save_profile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the measurement in this file.")
    ] = None,
    profile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use this saved measurement, and take none.")
    ] = None,
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Also run the traffic for real, and compare it with the plan."
        ),
    ] = False,
    plot: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Draw goodput for each split of ctx and gen in this image."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say how many ctx and gen workers some traffic needs, or that plain serving does better.

    It times one worker and one link, and then simulates clusters of such workers. Give it a trace,
    or describe the traffic with `--rate`, `--input-tokens` and `--output-tokens`. It exits with 1
    if no cluster meets the targets.
    """
    check_plot(plot)
    if url and (model or device):
        raise ConfigError("--model and --device describe a cluster to start, so not with --url")
    targets = LatencyTargets(ttft_ms / 1000, tpot_ms / 1000, share, (gap_ms or math.inf) / 1000)
    if trace and not (input_tokens or output_tokens or prefix_tokens):
        traffic = from_trace(trace, max_requests, block_tokens, time_unit)
    elif not trace and rate and input_tokens and output_tokens:
        longest = targets.ttft + output_tokens * targets.tpot
        traffic = from_description(
            rate, input_tokens, output_tokens, prefix_tokens, max_requests, longest
        )
    else:
        raise ConfigError("give either a trace, or --rate, --input-tokens and --output-tokens")
    rate = rate or traffic.rate
    settings = load_config(config, given(model=model, device=device))
    costs, checks = Profile.load(profile) if profile else None, []

    console = plain_console()
    with Console(stderr=True).status("starting the workers") as status:
        with ExitStack() as held:
            if check or not costs:
                require_torch()
                from kvrelay.plan.measure import compare, measure_profile, reach

                cluster = held.enter_context(reach(url, settings, whole=check))
            costs = costs or measure_profile(cluster, traffic, status.update)
            if save_profile:
                costs.save(save_profile)
            search = Search(traffic, rate, costs, targets, status.update)
            if check:
                checks = list(compare(cluster, search, status.update))
        found = report.Plan.find(search)

    console.print(report.describe_inputs(traffic, rate, costs, share), soft_wrap=True)
    if found.rows:
        console.print(report.table(found.rows, targets))
    console.print(found.verdict(), style="bold", soft_wrap=True)
    if checks:
        console.print(report.comparison(checks, targets))
    if as_json:
        print(json.dumps(report.as_json(found, checks)))
    if plot and found.rows:
        report.draw(found.rows, rate, plot)
    raise typer.Exit(0 if found.rows else 1)
