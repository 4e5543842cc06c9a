"""`kvrelay bench tenants`: an urgent tenant's waits beside a flood, and two floods' shares."""

import asyncio
import json
import random
import secrets
import statistics
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Annotated, Any

import aiohttp
import msgspec
import typer
import uvloop

from kvrelay.console import tables
from kvrelay.console.options import AsJson, ConfigFile, require_torch
from kvrelay.console.progress import progress
from kvrelay.core.config import load_config
from kvrelay.core.errors import KVRelayError
from kvrelay.core.network import bearer
from kvrelay.loadgen.client import LatencySample, open_session, stream
from kvrelay.loadgen.latency import percentile
from kvrelay.testing import Cluster

_TENANTS = {"urgent": {"priority": -1}, "batch": {}, "heavy": {"weight": 3}, "light": {"weight": 1}}
_SMALL_QUEUE = {"max_batch_size": 8, "max_queue_size": 64}  # which a flood soon fills
_FLOOD = 10  # times the cluster's capacity
_URGENT_SHARE = 0.2  # of that capacity
_SHARE_TOLERANCE = 0.1
_SECONDS_OF_CAPACITY = 8
_HEADINGS = "served", "429", "wait p50, ms", "wait p99, ms", "TTFT p99, ms", "ran, ms"


def command(
    config: ConfigFile = None,
    requests: Annotated[
        int, typer.Option(min=2, help="Urgent requests. The two floods get 4 times as many.")
    ] = 100,
    input_tokens: Annotated[int, typer.Option(min=2, help="In each prompt.")] = 128,
    output_tokens: Annotated[int, typer.Option(min=2, help="In each answer.")] = 64,
    processes: Annotated[
        int | None, typer.Option(min=1, help="The coordinator's. Default: its num_workers.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Flood a cluster that it starts, and check that priorities and weights hold.

    Without a file, the cluster has a tiny model on the CPU. A file's own tenants are left out.
    It exits with 1 if a target is missed.
    """
    require_torch()
    keys = {name: secrets.token_urlsafe() for name in _TENANTS}
    tenants = {name: own | {"api_key_env": f"KEY_OF_{name}"} for name, own in _TENANTS.items()}
    options: dict[str, Any] = {"tenants": tenants, "num_workers": processes, "log_level": "warning"}
    if settings := config and load_config(config):
        settings.tenants = {}
        options |= {role: settings.section(role).num_to_start for role in ("ctx", "gen")}
    else:
        options |= {"generation_servers": _SMALL_QUEUE}
    env = {f"KEY_OF_{name}": key for name, key in keys.items()}
    with progress("starting", 4) as advance, Cluster(settings, env=env, **options) as cluster:
        seats = sum(m["max_batch_size"] for m in cluster.members() if "gen" in m["roles"])
        trial = _FloodTrial(cluster.url, keys, input_tokens, output_tokens)
        figures = uvloop.run(trial.run(seats, requests, advance))
    verdicts = _judge(figures)
    _describe(figures)
    for target, is_met in verdicts.items():
        print(f"{'met' if is_met else 'MISSED'}: {target}")
    if as_json:
        print(json.dumps(figures))
    if not all(verdicts.values()):
        raise typer.Exit(1)


@dataclass
class _Sent:
    """One tenant's requests, as they end."""

    count: int = 0
    served: list[LatencySample] = field(default_factory=list)
    refused: int = 0

    def summary(self) -> dict[str, Any]:
        if not self.served:
            raise KVRelayError("one tenant had no request served")
        return {
            "served": len(self.served),
            "refused": self.refused,
            "wait_p50_ms": statistics.median(map(_wait, self.served)),
            "wait_p99_ms": percentile([*map(_wait, self.served)], 99),
            "ttft_p99_ms": percentile([sample.ttft for sample in self.served], 99),
            "service_ms": statistics.median(map(_service, self.served)),
        }


def _wait(sample: LatencySample) -> float:
    return float(sample.timings.get("coordinator_queue_ms") or 0)


def _service(sample: LatencySample) -> float:
    """From leaving the coordinator's queue to the last token."""
    return sample.ttft + sum(sample.gaps) - _wait(sample)


@dataclass
class _FloodTrial:
    url: str
    keys: dict[str, str]
    input_tokens: int
    output_tokens: int
    session: aiohttp.ClientSession = field(init=False)

    async def run(
        self, seats: int, requests: int, advance: Callable[[str], None]
    ) -> dict[str, Any]:
        async with open_session() as self.session:
            advance("measuring the capacity")
            alone = _Sent()
            for _ in range(7):
                await self._send("batch", alone)
            figures = {"alone_ms": alone.summary()["service_ms"]}
            capacity = figures["capacity"] = await self._capacity(seats)
            advance(f"urgent requests beside a flood of {_FLOOD * capacity:.0f} a second")
            figures |= await self._beside_a_flood(capacity, requests)
            advance("two floods")
            return figures | await self._two_floods(capacity, seats, 4 * requests)

    async def _capacity(self, seats: int) -> float:
        """In requests a second, with enough clients to keep every batch full."""
        sent, started = _Sent(), perf_counter()

        async def client() -> None:
            while perf_counter() < started + _SECONDS_OF_CAPACITY:
                await self._send("batch", sent)

        await asyncio.gather(*(client() for _ in range(2 * seats)))
        return float(sent.summary()["served"] / (perf_counter() - started))

    async def _beside_a_flood(self, capacity: float, requests: int) -> dict[str, Any]:
        started = perf_counter()
        async with self._arrivals("batch", _FLOOD * capacity) as batch:
            await _until(lambda: batch.refused)  # the queue is full
            async with self._arrivals("urgent", _URGENT_SHARE * capacity, most=requests) as urgent:
                await _until(lambda: len(urgent.served) + urgent.refused == requests)
        flood = batch.count / (perf_counter() - started) / capacity
        return {"flood": flood, "urgent": urgent.summary(), "batch": batch.summary()}

    async def _two_floods(self, capacity: float, seats: int, requests: int) -> dict[str, Any]:
        """The heavy one's requests are half as long, so a count of requests would be unfair."""
        rate = _FLOOD * capacity / 2
        async with (
            self._arrivals("heavy", rate, scale=0.5) as heavy,
            self._arrivals("light", rate) as light,
        ):
            # The first are left out, as they found the cluster idle.
            await _until(lambda: len(heavy.served) + len(light.served) >= 3 * seats)
            before = len(heavy.served), len(light.served)
            await _until(lambda: len(heavy.served) + len(light.served) >= sum(before) + requests)
        tokens = [
            sum(sample.prompt_tokens + sample.tokens for sample in sent.served[skipped:])
            for sent, skipped in zip((heavy, light), before, strict=True)
        ]
        return {"heavy_share": tokens[0] / sum(tokens), "light_share": tokens[1] / sum(tokens)}

    @asynccontextmanager
    async def _arrivals(
        self, tenant: str, rate: float, scale: float = 1, most: float = float("inf")
    ) -> AsyncIterator[_Sent]:
        """Requests at random times, which wait for no reply. Those still open at the end leave."""
        sent, tasks = _Sent(), set[asyncio.Task[None]]()

        async def arrive() -> None:
            due = perf_counter()
            while sent.count < most:
                due += random.expovariate(rate)
                await asyncio.sleep(due - perf_counter())
                sent.count += 1
                tasks.add(task := group.create_task(self._send(tenant, sent, scale)))
                task.add_done_callback(tasks.discard)

        try:
            async with asyncio.TaskGroup() as group:
                tasks.add(group.create_task(arrive()))
                yield sent
                for task in tasks:
                    task.cancel()
        except* KVRelayError as failures:
            raise failures.exceptions[0] from None

    async def _send(self, tenant: str, sent: _Sent, scale: float = 1) -> None:
        body = {
            "prompt": random.choices(range(32, 256), k=round(scale * self.input_tokens)),
            "max_tokens": round(scale * self.output_tokens),
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_timings": True,
        }
        url, key = f"{self.url}/v1/completions", bearer(self.keys[tenant])
        sample = await stream(self.session, url, msgspec.json.encode(body), key)
        if not sample.error:
            sent.served.append(sample)
        elif sample.error.startswith("429"):
            sent.refused += 1
        else:
            raise KVRelayError(f"a request of the tenant {tenant} failed: {sample.error}")


async def _until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(0.05)


def _judge(figures: dict[str, Any]) -> dict[str, bool]:
    urgent, weights = figures["urgent"], {n: _TENANTS[n]["weight"] for n in ("heavy", "light")}
    errors = (figures[f"{n}_share"] * sum(weights.values()) / w - 1 for n, w in weights.items())
    return {
        "the urgent tenant's p99 wait is under its requests' service time": (
            urgent["wait_p99_ms"] < urgent["service_ms"]
        ),
        "the urgent tenant gets no 429": not urgent["refused"],
        "each flood gets its share of the tokens, within 10%": (
            max(map(abs, errors)) <= _SHARE_TOLERANCE
        ),
    }


def _describe(figures: dict[str, Any]) -> None:
    print(
        f"One request alone takes {figures['alone_ms']:.0f} ms, and the cluster serves "
        f"{figures['capacity']:.1f} a second. `batch` sent {figures['flood']:.1f} times that."
    )
    table = tables.figures("tenant", *_HEADINGS)
    for name in "urgent", "batch":
        table.add_row(name, *(f"{figure:,.0f}" for figure in figures[name].values()))
    tables.plain_console().print(table)
    print(
        f"With weights of 3 and 1, two floods got {figures['heavy_share']:.1%} and "
        f"{figures['light_share']:.1%} of the tokens."
    )
