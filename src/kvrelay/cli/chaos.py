"""`kvrelay chaos`."""

import json
import random
import shlex
import sys
import tempfile
from typing import Annotated, Literal, get_args

import typer
from rich.table import Table

from kvrelay.console.options import AsJson, ConfigFile, Device, Model, given, require_torch
from kvrelay.console.progress import progress
from kvrelay.console.tables import figures, plain_console
from kvrelay.core.config import LegOrder, ScheduleStyle
from kvrelay.core.errors import ConfigError
from kvrelay.testing import Cluster
from kvrelay.testing.chaos import run_chaos
from kvrelay.testing.chaos.report import COLUMNS, Report
from kvrelay.testing.chaos.schedule import select_kinds
from kvrelay.testing.chaos.settings import chaos_cluster

Style = Literal[ScheduleStyle, "both"]

_KINDS_HELP = """The kinds of fault to inject, separated by commas. Default: all. A kind is
PLACE:ACTION. The actions drop, delay and error go with the places coordinator.handoff, ctx.prefill,
ctx.send, ctx.chunk, ctx.commit, gen.pull, gen.decode and events.publish. The actions kill, freeze,
restart, leave, swap and descriptors go with ctx and gen. The other kinds are coordinator:kill,
coordinator:freeze, client:disconnect, link:slow, stream:drain, stream:kill, load:burst, load:heavy
and load:starve. The place lender, a gen from which a ctx is pulling a prefix, takes drop, delay,
error, kill and freeze. A place alone, an action alone or a wildcard selects every kind that it
matches.""".replace("\n", " ")
_SUCCESS_HELP = """The fraction of requests that must succeed. Default: 0.99 if the cluster has
retries, and otherwise 1 minus --rate. Kinds that signal processes take two retries, and a spare
worker of each role.""".replace("\n", " ")
_PATIENCE_HELP = """A request that is silent for this many seconds counts as hung. Default: 60, or
600 with --config or --url.""".replace("\n", " ")
_STYLE_HELP = """auto, context_first, generation_first, or both of the last two. Default: the file's
style, or both.""".replace("\n", " ")
_MARGIN_HELP = """Compare an answer only up to the first token whose logit leads the next best by
less than this, since rounding may decide that token.""".replace("\n", " ")


def chaos(
    config: ConfigFile = None,
    url: Annotated[
        str | None, typer.Option(help="Use the running cluster behind this coordinator.")
    ] = None,
    requests: Annotated[int, typer.Option(min=1, help="How many requests to send.")] = 300,
    seed: Annotated[
        int | None,
        typer.Option(help="Repeat the requests and faults of an earlier run. Default: random."),
    ] = None,
    rate: Annotated[
        float, typer.Option(min=0, max=1, help="The fraction of requests that meet a fault.")
    ] = 0.2,
    kinds: Annotated[str, typer.Option(help=_KINDS_HELP, show_default=False)] = "",
    concurrency: Annotated[int, typer.Option(min=1, help="How many clients send at once.")] = 16,
    burst: Annotated[
        int, typer.Option(min=1, help="How many requests each load:burst sends.")
    ] = 200,
    style: Annotated[Style | None, typer.Option(metavar="NAME", help=_STYLE_HELP)] = None,
    ctx: Annotated[
        int | None, typer.Option(min=1, help="How many prefill workers to start. Default: 2.")
    ] = None,
    gen: Annotated[
        int | None, typer.Option(min=1, help="How many decode workers to start. Default: 2.")
    ] = None,
    max_retries: Annotated[
        int | None,
        typer.Option(min=0, help="The coordinator's max_retries. Default: the file's, or 4."),
    ] = None,
    model: Model = None,
    device: Device = None,
    margin: Annotated[float, typer.Option(min=0, help=_MARGIN_HELP)] = 0.02,
    min_success: Annotated[float | None, typer.Option(min=0, max=1, help=_SUCCESS_HELP)] = None,
    patience: Annotated[float | None, typer.Option(min=1, help=_PATIENCE_HELP)] = None,
    as_json: AsJson = False,
) -> None:
    """Send traffic under faults, check every answer, and audit every pool.

    Exits with 1 if an answer is wrong, a request hangs, a block leaks, a process crashes, no fault
    fires, or too few requests succeed. To drop a tenth of your own cluster's transfers, turn on
    `enable_fault_injection`, set KVRELAY_CLUSTER_SECRET, and run:

    `kvrelay chaos --url 127.0.0.1:8000 --kinds ctx.send:drop --rate 0.1`
    """
    own = given(ctx=ctx, gen=gen, max_retries=max_retries, model=model, device=device)
    if url and (clash := [*given(config=config, style=style), *own]):
        flag = "--" + clash[0].replace("_", "-")
        raise ConfigError(f"{flag} is for a cluster that chaos starts, so not with --url")
    if not url:
        require_torch()
    chosen = select_kinds(kinds.replace(",", " ").split(), outages=not url)
    style = style or (None if url or config else "both")
    replay = [*sys.argv[1:]]
    if seed is None:
        seed = random.randrange(1_000_000)
        replay += ["--seed", str(seed)]
    print(f"seed {seed}; to replay this schedule: kvrelay {shlex.join(replay)}", flush=True)

    with (
        progress("starting", requests) as advance,
        Cluster.attach(url) if url else chaos_cluster(config, **own) as cluster,
    ):
        report = run_chaos(
            cluster,
            requests=requests,
            seed=seed,
            rate=rate,
            kinds=chosen,
            styles=get_args(LegOrder) if style == "both" else [style] if style else [],
            concurrency=concurrency,
            burst=burst,
            patience=patience or (600 if url or config else 60),
            margin=margin,
            min_success=min_success,
            on_progress=lambda report: advance(f"{report.faults} faults"),
        )
        logs = cluster.logs(lines=100_000) if report.problems() else ""

    plain_console(width=120).print(_table(report))  # a narrower one would cut long counts short
    _conclude(report, logs)
    if as_json:
        print(json.dumps(report.summary()))
    raise typer.Exit(1 if report.problems() else 0)


def _table(report: Report) -> Table:
    table = figures("fault", "sent", "in copy", "ok", "429", "failed", "left", "wrong", "hung")
    for kind, row in report.summary()["kinds"].items():
        table.add_row(kind, *(str(row[column]) for column in COLUMNS))
    table.add_row("all", *(str(report.total(column)) for column in COLUMNS), style="bold")
    if report.extra:
        table.add_row("extra traffic", *(str(report.extra[column]) for column in COLUMNS))
    return table


def _conclude(report: Report, logs: str) -> None:
    print(f"KV moved over {', '.join(sorted(report.transports)) or 'no link'}")
    for reason in dict.fromkeys(report.left_out.values()):
        kinds = [kind for kind, why in report.left_out.items() if why == reason]
        print(f"left out {', '.join(kinds)}: {reason}")
    if report.resent:
        print(f"{report.resent} requests were sent again, since their coordinator was killed")
    for failure in report.failures:
        print(f"{failure.id} ({failure.fault}) failed with {failure.error}")
        for number, attempt in enumerate(failure.attempts, 1):
            print(f"  attempt {number} ended {attempt}")
    for error, count in report.errors.most_common():
        print(f"{count} failed with {error}")
    for problem in report.problems():
        print(f"PROBLEM: {problem}")
    if logs:
        with tempfile.NamedTemporaryFile("w", prefix="kvrelay-chaos-", delete=False) as file:
            file.write(logs)
        print(f"the servers' logs are in {file.name}")
    wrong, hung = (report.total(column) + report.extra[column] for column in ("wrong", "hung"))
    print(
        f"{'FAILED' if report.problems() else 'passed'} with seed {report.seed}: "
        f"{report.faults} faults, {report.successes}, {wrong} wrong, {hung} hung, "
        f"{report.leaked_blocks} blocks leaked"
    )
