"""Times a vLLM decoder's drain, and what its streams' clients feel of it."""

import asyncio
import json
import os
import time
from dataclasses import asdict, dataclass
from itertools import accumulate
from statistics import median
from typing import Annotated

import typer
import uvloop
from rich import box
from rich.console import Console
from rich.table import Table

from kvrelay.bench.latency.chats import Chats
from kvrelay.bench.latency.command import Tokenizer, chosen
from kvrelay.bench.latency.counters import handed_off
from kvrelay.bench.latency.parts import SHORTEST_PROMPT
from kvrelay.bench.latency.servers import LOOPBACK_ONLY, Setup, check_config
from kvrelay.bench.metrics import read_metrics
from kvrelay.console.options import AsJson, ConfigFile, Device, Model
from kvrelay.core.config import load_config
from kvrelay.core.errors import ConfigError, KVRelayError
from kvrelay.launch.cluster import LocalCluster
from kvrelay.launch.server import ServerProcess, call
from kvrelay.loadgen.client import open_session

WAYS = "pulled", "computed", "killed"  # the last leaves one decoder, so it comes last
_EMPTY_WITHIN_SECONDS, _LONGEST_GAP_MS = 2, 100  # the targets, for 16 streams of 8,192 tokens
_MOVES = "kvrelay_coordinator_moves_total"


@dataclass
class DrainRow:
    way: str
    moved: int  # streams that did so in that way
    empty_after_s: float
    longest_gap_ms: float  # of any client, from the drain on
    usual_gap_ms: float


def command(
    config: ConfigFile = None,
    model: Model = None,
    tokenizer: Tokenizer = None,
    device: Device = None,
    way: Annotated[
        list[str] | None, typer.Option(help=f"Only this: {', '.join(WAYS)}. Repeatable.")
    ] = None,
    streams: Annotated[int, typer.Option(min=1, help="How many the decoder has.")] = 16,
    input_tokens: Annotated[int, typer.Option(min=SHORTEST_PROMPT, help="Of each.")] = 8192,
    output_tokens: Annotated[int, typer.Option(min=2, help="Enough to outlast the drain.")] = 800,
    rounds: Annotated[int, typer.Option(min=1, help="For the way `pulled`.")] = 2,
    as_json: AsJson = False,
) -> None:
    """Measure how soon a vLLM decoder is empty of its streams, and their longest gap.

    It starts a ctx and two gens. The streams' KV is pulled by the other gen, is computed there
    while the first goes on, or is made again after the first has been killed.
    """
    ways = chosen("--way", way, WAYS)
    flags = {"model": model, "tokenizer": tokenizer, "device": device, "hostname": "127.0.0.1"}
    check_config(settings := load_config(config, flags | {"roles": "fixed"}))
    if not settings.pulls_prefixes:
        raise ConfigError("workers lend KV only with `router: {type: kv_cache_aware}` for ctx")
    env, rows = LOOPBACK_ONLY | dict(os.environ), []
    with LocalCluster(ServerProcess, settings, ctx=1, gen=2, env=env, fork=False) as cluster:
        for number, each in enumerate(
            w for w in ways for _ in range(rounds if w == "pulled" else 1)
        ):
            if each == "computed":
                cluster.coordinator.kill()
                cluster.coordinator.start(
                    context_servers={"router": {"enable_prefix_pulls": False}}
                )
                cluster.coordinator.wait_healthy()
            old, new = cluster.gen[number % 2], cluster.gen[1 - number % 2]
            drain = _Drain(cluster, old, new, each)
            rows.append(uvloop.run(drain.measure(streams, input_tokens, output_tokens)))
    _print(rows)
    if as_json:
        print(json.dumps(list(map(asdict, rows))))


@dataclass
class _Drain:
    cluster: LocalCluster[ServerProcess]
    old: ServerProcess
    new: ServerProcess
    way: str

    async def measure(self, streams: int, input_tokens: int, output_tokens: int) -> DrainRow:
        setup = Setup("kvrelay", self.cluster.coordinator, self.old, self.cluster.ctx[0])
        self._rotate(self.old)
        async with open_session() as session:
            await (chats := Chats(session)).learn_model(self.old)

            async def gaps() -> list[tuple[float, float]]:
                """Each with the time at which it ended."""
                question, sent = chats.question(input_tokens), time.perf_counter()
                sample = await chats.send(setup, [question], output_tokens, temperature=1)
                ends = accumulate(sample.gaps, initial=sample.ttft)
                return [
                    (sent + end / 1000, gap)
                    for end, gap in zip(ends, [0, *sample.gaps], strict=True)
                ]

            async with handed_off(setup, streams):
                reading = asyncio.gather(*(gaps() for _ in range(streams)))
                moves = self._moves()
            began, ended = await asyncio.to_thread(self._empty_old)
            clients = await reading
        if min(client[-1][0] for client in clients) < ended:
            raise KVRelayError("a stream ended before the drain: give more --output-tokens")
        felt = [gap for client in clients for end, gap in client if end > began]
        moved = streams if self.way == "killed" else self._moves() - moves
        return DrainRow(self.way, moved, ended - began, max(felt), median(felt))

    def _empty_old(self) -> tuple[float, float]:
        self._rotate(self.old, self.new)
        began = time.perf_counter()
        if self.way == "killed":
            self.old.kill()
        while self.old.running and _drain(self.old, "POST"):
            time.sleep(0.02)
        return began, time.perf_counter()

    def _rotate(self, *serving: ServerProcess) -> None:
        for gen in self.cluster.gen:
            _drain(gen, "DELETE" if gen in serving else "POST")
        self.cluster.wait_in_rotation(*self.cluster.ctx, *serving)

    def _moves(self) -> int:
        samples = read_metrics(self.cluster.coordinator, _MOVES)
        return int(sum(each.value for each in samples if each.labels["outcome"] == self.way))


def _drain(gen: ServerProcess, method: str) -> int:
    """Returns how many requests and transfers it has."""
    left = call(method, f"{gen.admin_url}/drain", gen.secret, timeout=60).json()
    return int(left["requests"] + left["transfers"])


def _print(rows: list[DrainRow]) -> None:
    headers = "KV", "streams", "empty after, s", "longest gap, ms", "median gap, ms", "targets"
    table = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        is_met = (
            row.empty_after_s <= _EMPTY_WITHIN_SECONDS and row.longest_gap_ms <= _LONGEST_GAP_MS
        )
        verdict = (
            f"{_EMPTY_WITHIN_SECONDS} s, {_LONGEST_GAP_MS} ms: {'met' if is_met else 'missed'}"
        )
        figures = f"{row.empty_after_s:.2f}", f"{row.longest_gap_ms:.0f}", f"{row.usual_gap_ms:.1f}"
        table.add_row(row.way, str(row.moved), *figures, verdict if row.way == "pulled" else "")
    Console(markup=False, highlight=False).print(table)
