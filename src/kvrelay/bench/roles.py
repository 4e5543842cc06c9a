"""`kvrelay bench roles`: flexible roles beside plain serving and every fixed split, simulated."""

import json
import math
import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated, NamedTuple

import typer
from rich.console import Console
from rich.table import Table

from kvrelay.console.options import AsJson
from kvrelay.console.tables import figures, plain_console
from kvrelay.core.errors import ConfigError
from kvrelay.loadgen.latency import LatencyTargets
from kvrelay.loadgen.request import TraceRequest
from kvrelay.plan.profile import Profile
from kvrelay.plan.search import Search
from kvrelay.plan.simulation import Layout
from kvrelay.plan.traffic import TrafficSample, drawn_length, from_trace


class Mix(NamedTuple):
    """Each request has one of these mean lengths, in and out."""

    lengths: Sequence[tuple[int, int]]
    pace: float = 1  # of its arrivals, beside those of the load's other phases


# A load's phases follow each other, with as many requests in each.
LOADS = {
    "long prompts": [Mix([(8000, 150)])],
    "chat": [Mix([(1500, 400)])],
    "mixed": [Mix([(8000, 150), (300, 500)])],
    "shifting": [Mix([(8000, 100)]), Mix([(1000, 1200)], pace=1.5)],
    "completion": [Mix([(3000, 30)])],
    "reasoning": [Mix([(600, 2000)])],
    "alternating": [Mix([(500, 600)], pace=2), Mix([(12_000, 200)], pace=0.5)] * 2,
    "retrieval": [Mix([(4000, 250)])],
    "assistant": [Mix([(200, 80), (1200, 300), (6000, 700)])],
}
TARGETS = {"tight": LatencyTargets(1, 0.01, 0.9), "loose": LatencyTargets(2, 0.02, 0.9)}
_TRACE_TARGETS = {"tight": LatencyTargets(5, 0.015, 0.9), "loose": LatencyTargets(10, 0.03, 0.9)}
_LEAST_REQUESTS, _REQUESTS_A_WORKER = 1500, 150
_USUAL_REPLY = 700  # tokens. So few longer ones would all fit into the batches at once, at any rate
_PRECISION = 1.01
_OVERLOAD = 1.25  # times the peak rate


class RolesRow(NamedTuple):
    """Rates are in requests a second."""

    load: str
    workers: int
    targets: str
    plain: float
    best: float  # of plain serving and all fixed splits
    best_ctx: int
    flexible: float
    overloaded_goodput: float


def command(
    profile: Annotated[Path, typer.Argument(help="From `kvrelay plan --save-profile`.")],
    load: Annotated[
        list[str] | None,
        typer.Option(
            help=f"{', '.join(LOADS)}, or a trace's path. Repeatable. Default: all those."
        ),
    ] = None,
    workers: Annotated[
        list[int] | None, typer.Option(min=2, max=128, help="Repeatable. Default: 2, 8 and 32.")
    ] = None,
    targets: Annotated[
        list[str] | None, typer.Option(help="tight or loose. Default: both.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the drawn loads.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Simulate the peak rate of flexible roles, of plain serving and of the best fixed split."""
    if unknown := {*(targets or ())} - TARGETS.keys():
        raise ConfigError(f"there are no --targets {min(unknown)!r}: choose tight or loose")
    costs, rows = Profile.load(profile), []
    with Console(stderr=True).status("simulating") as status:
        for count in workers or (2, 8, 32):
            for name in load or LOADS:
                requests = _requests_for(count, LOADS.get(name, []))
                if name in LOADS:
                    traffic = draw_load(LOADS[name], requests, seed)
                else:
                    traffic = from_trace(name, requests, None, None)
                for kind in targets or TARGETS:
                    aims = (TARGETS if name in LOADS else _TRACE_TARGETS)[kind]
                    search = Search(traffic, 1, costs, aims, status.update)
                    rows.append(_compare(search, Path(name).name, count, kind))
    plain_console(width=120).print(_table(rows))
    if as_json:
        print(json.dumps([row._asdict() for row in rows]))


def draw_load(phases: Sequence[Mix], count: int, seed: int) -> TrafficSample:
    rng, now, requests = random.Random(seed), 0.0, []
    for number in range(count):
        lengths, pace = phases[number * len(phases) // count]
        now += 1000 * rng.expovariate(pace)
        prompt, output = (drawn_length(mean, rng) for mean in rng.choice(lengths))
        requests.append(TraceRequest(now, prompt, [], 2048, output))
    return TrafficSample(requests)


def _requests_for(workers: int, phases: Sequence[Mix]) -> int:
    replies = [reply for phase in phases for _, reply in phase.lengths] or [_USUAL_REPLY]
    each = _REQUESTS_A_WORKER * math.ceil(fmean(replies) / _USUAL_REPLY)
    return max(_LEAST_REQUESTS, workers * each)


def _compare(search: Search, load: str, workers: int, targets: str) -> RolesRow:
    peak = partial(search.peak_rate, precision=_PRECISION)
    plain = best = peak(Layout(0, workers), workers)
    best_ctx = 0
    # Most splits fail soon at the best rate so far, so the likely ones go first.
    prompt, output = search.traffic.mean_input, search.traffic.mean_output
    prefill = search.profile.prefill(0, round(prompt))
    decode = output * search.profile.decode(1, prompt + output / 2) * 2  # steps cost too
    share = prefill / (prefill + decode)
    for ctx in sorted(range(1, workers), key=lambda ctx: abs(ctx / workers - share)):
        if search.meets(split := Layout(ctx, workers - ctx), best * _PRECISION):
            best, best_ctx = peak(split, best * _PRECISION), ctx
    flexible = peak(Layout.flexible(workers), best)
    overload = flexible * _OVERLOAD
    goodput = overload and search.outcome(Layout.flexible(workers), rate=overload).goodput
    return RolesRow(load, workers, targets, plain, best, best_ctx, flexible, goodput)


def _table(rows: list[RolesRow]) -> Table:
    rates = "plain", "best fixed", "its ctx", "flexible", "of the best", f"goodput at {_OVERLOAD}x"
    table = figures("load", "workers", "targets", *rates)
    for row in rows:
        table.add_row(
            *map(str, row[:3]),
            *(f"{row.plain:.3g}", f"{row.best:.3g}", str(row.best_ctx), f"{row.flexible:.3g}"),
            f"{row.flexible / row.best:.2f}" if row.best else "-",
            f"{row.overloaded_goodput:.3g}",
        )
    return table
