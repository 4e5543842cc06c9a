"""`kvrelay bench coordinator`: what the coordinator costs, beside vllm-router."""

import json
import shutil
from typing import Annotated, Any

import typer

from kvrelay.core.errors import ConfigError


def command(
    vllm_router: Annotated[
        str | None,
        typer.Option(metavar="PROGRAM", help="The router to compare with. Default: vllm-router."),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0.01, help="How long each round of load lasts.")
    ] = 0.5,
    streams: Annotated[
        int, typer.Option(min=1, help="How many streams to hold open at once.")
    ] = 5000,
    workers: Annotated[
        int,
        typer.Option(
            min=2, help="How many mock workers to route over. Half are ctx, and half gen."
        ),
    ] = 256,
    as_json: Annotated[bool, typer.Option("--json", help="End with one line of JSON.")] = False,
) -> None:
    """Measure the request rate, added latency, open streams and routing time, with mock workers."""
    import uvloop

    from kvrelay.bench.coordinator.measure import ROUNDS, measure
    from kvrelay.console.progress import progress

    peer = shutil.which(vllm_router or "vllm-router")
    if vllm_router and not peer:
        raise ConfigError(f"--vllm-router: {vllm_router} is not a program")
    with progress("starting", ROUNDS * (3 if peer else 2) + 3) as advance:
        result = uvloop.run(measure(peer, seconds, streams, workers, advance))
    _show(result)
    if as_json:
        print(json.dumps(result))


def _show(result: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table("router, on one core", "requests/s", "CPU µs each", "added ms, median")
    for row in result["rows"]:
        figures = f"{row['requests_per_s']:,.0f}", f"{row['cpu_us']:.0f}", f"{row['added_ms']:.3f}"
        table.add_row(row["router"], *figures)
    Console().print(table)
    ratio, streams, routing = result["ratio"], result["streams"], result["routing"]
    if ratio:
        passing = result["pass_through_ratio"]
        print(f"rate: {ratio:.2f} x vllm-router, and {passing:.2f} x in front of vLLM")
    else:
        print("vllm-router is not on the PATH; --vllm-router can name it")
    print("streams: {held:,} held of {opened:,}, at {kib_each:.0f} KiB each".format(**streams))
    print(
        "routing {prompt_tokens:,} tokens by cache over {workers} workers: {routing_ms:.2f} ms, "
        "of {request_ms:.2f} ms for the whole request".format(**routing)
    )
    print(
        "a request to a worker: {kvrelay:.0f} µs of CPU with the coordinator's HTTP client, "
        "{aiohttp:.0f} with aiohttp's".format(**result["client_cpu_us"])
    )
