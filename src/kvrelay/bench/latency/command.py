"""The command's options, and the order of a run."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from typing import Annotated, Any

import aiohttp
import typer
import uvloop

from kvrelay.bench.latency.parts import SHORTEST_PROMPT, LatencyOptions, measure
from kvrelay.bench.latency.report import Measured, print_tables
from kvrelay.bench.latency.servers import CONNECTORS, Lineup, check_config, installed_peers
from kvrelay.console.options import AsJson, ConfigFile, Device, Model
from kvrelay.console.progress import progress
from kvrelay.core.config import ClusterConfig, load_config
from kvrelay.core.errors import ConfigError, KVRelayError

PARTS = "idle", "busy", "turns", "load"
Tokenizer = Annotated[str | None, typer.Option(help="A tokenizer's name, or its folder.")]


def _number(text: str, least: int = 1) -> Any:
    return typer.Option(min=least, help=text)


def command(
    config: ConfigFile = None,
    model: Model = None,
    tokenizer: Tokenizer = None,
    device: Device = None,
    part: Annotated[
        list[str] | None, typer.Option(help=f"Run only this: {', '.join(PARTS)}. Repeatable.")
    ] = None,
    peer: Annotated[
        list[str] | None, typer.Option(help="Only this NIXL connector: pull, push or none.")
    ] = None,
    length: Annotated[
        list[int] | None,
        _number("A prompt's tokens. Repeatable. Default: 256, 2048 and 8192.", SHORTEST_PROMPT),
    ] = None,
    history: Annotated[
        list[int] | None,
        _number("The tokens before a later turn. Repeatable. Default: 2000 and 30000."),
    ] = None,
    turn_tokens: Annotated[
        int, _number("The tokens of a later turn, and of the answer before it.", SHORTEST_PROMPT)
    ] = 512,
    streams: Annotated[int, _number("How many streams a busy decoder has.")] = 16,
    clients: Annotated[int, _number("How many clients make the load.")] = 24,
    input_tokens: Annotated[
        int, _number("The tokens of the load's prompts.", SHORTEST_PROMPT)
    ] = 2048,
    output_tokens: Annotated[int, _number("The tokens of the load's answers.", 2)] = 128,
    rounds: Annotated[int, _number("Each set-up's turns for a row, beside each peer.")] = 11,
    load_rounds: Annotated[int, _number("The same for the load.")] = 2,
    as_json: AsJson = False,
) -> None:
    """Measure the delay that kvrelay and NIXL's connectors add to one plain vLLM server's tokens.

    It starts all the servers with the file's settings, and sends streamed chats to the set-ups in
    turn. The parts are one client on idle servers, the same beside a decoder's streams, a
    conversation's later turn, and a load of many clients. It fails if a request is not handed off.
    """
    parts = chosen("--part", part, PARTS)
    lengths, histories = length or [256, 2048, 8192], history or [2000, 30_000]
    if "turns" in parts and min(histories) < 2 * turn_tokens:
        raise ConfigError("a --history holds a question and an answer, each of --turn-tokens")
    wanted = [name for name in chosen("--peer", peer, [*CONNECTORS, "none"]) if name != "none"]
    flags = {"model": model, "tokenizer": tokenizer, "device": device, "hostname": "127.0.0.1"}
    flags["roles"] = "fixed"  # so that every request is handed off
    check_config(cluster := load_config(config, flags))
    if not find_spec("vllm"):
        raise ConfigError("this needs vLLM installed beside kvrelay")
    load = clients, input_tokens, output_tokens
    options = LatencyOptions(
        parts, lengths, histories, turn_tokens, streams, *load, rounds, load_rounds
    )
    peers, missing = installed_peers(wanted)
    results = Measured(notes=[missing] if missing else [])
    try:
        _run(cluster, peers, options, results)
    except (aiohttp.ClientError, ConnectionError, TimeoutError) as error:
        raise KVRelayError(f"a server stopped answering: {error!r}") from None
    finally:  # what was measured before a failure still holds
        print_tables(results)
    if as_json:
        print(json.dumps({"rows": results.rows(), "notes": results.notes}))


def chosen(flag: str, given: Sequence[str] | None, choices: Sequence[str]) -> list[str]:
    if unknown := [name for name in given or () if name not in choices]:
        raise ConfigError(f"there is no {flag} {unknown[0]!r}: choose from {', '.join(choices)}")
    return [name for name in choices if not given or name in given]


def _run(
    config: ClusterConfig, peers: list[str], options: LatencyOptions, results: Measured
) -> None:
    """One peer's servers run at a time, since a GPU may not hold seven models."""
    beside = [part for part in options.parts if peers and part != "turns"]  # its targets are in ms
    alone = [part for part in options.parts if part not in beside]
    steps = 1 + len(alone) + (len(peers) * (1 + len(beside)) if beside else 0)
    with progress("starting the servers", steps) as advance, ExitStack() as held:
        lineup = Lineup(config, held)
        ours = lineup.start(also_without_pulls="turns" in options.parts and config.pulls_prefixes)
        uvloop.run(measure(ours, replace(options, parts=alone), results, advance))
        for peer in peers if beside else ():
            with lineup.peer(peer) as theirs:
                uvloop.run(measure(ours + theirs, replace(options, parts=beside), results, advance))
