"""The measurements. Clients and mocks share one core, and leave the router another."""

import asyncio
import itertools
import os
import random
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import aiohttp
import msgspec

from kvrelay.bench.coordinator import mock, routers
from kvrelay.bench.coordinator.mock import MockWorker
from kvrelay.core.errors import KVRelayError, TransferError
from kvrelay.core.hashing import block_keys
from kvrelay.http.client import Client
from kvrelay.http.sockets import raise_file_limit

Json = dict[str, Any]

ROUNDS = 25
PASS_THROUGH = "kvrelay, in front of vLLM"
_CLIENTS = 64
_PATIENCE = 60
_BODY = {"model": "mock", "prompt": mock.PROMPT, "max_tokens": 16}


async def measure(
    peer: str | None, seconds: float, streams: int, workers: int, advance: Callable[[str], None]
) -> Json:
    raise_file_limit()
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[0]})
    try:
        rounds = await _compare(peer, seconds, cores[-1], advance)
        advance("open streams")
        held = await _hold_streams(streams, cores[-1])
        advance("many workers")
        routing = await _route(workers, seconds, cores[-1])
        advance("HTTP clients")
        clients = await _compare_clients(seconds)
    finally:
        os.sched_setaffinity(0, cores)
    return {
        "rows": [
            {"router": name} | {key: statistics.median(r[key] for r in each) for key in each[0]}
            for name, each in rounds.items()
        ],
        "ratio": _ratio(rounds["kvrelay"], rounds["vllm-router"]) if peer else None,
        "pass_through_ratio": _ratio(rounds[PASS_THROUGH], rounds["vllm-router"]) if peer else None,
        "streams": held,
        "routing": routing,
        "client_cpu_us": clients,
    }


def _ratio(ours: list[Json], theirs: list[Json]) -> float:
    """Taken round by round, since a shared host's speed drifts within one run."""
    return statistics.median(
        float(a["requests_per_s"] / b["requests_per_s"]) for a, b in zip(ours, theirs, strict=True)
    )


async def _compare(
    peer: str | None, seconds: float, core: int, advance: Callable[[str], None]
) -> dict[str, list[Json]]:
    """The routers take turns, so that a noisy moment cannot fall on one alone."""
    bodies = itertools.repeat(msgspec.json.encode(_BODY))
    async with _serving(_pair()) as workers, AsyncExitStack() as stack:
        enter = stack.enter_async_context
        tested = {"kvrelay": await enter(routers.kvrelay(workers, "round_robin", core))}
        if peer:
            tested["vllm-router"] = await enter(routers.vllm_router(peer, workers, core))
        tested[PASS_THROUGH] = await enter(routers.kvrelay(workers, "round_robin", core, "vllm"))
        direct = routers.connect(workers[1].url)
        stack.callback(direct.abort, "finished")
        rounds: dict[str, list[Json]] = {name: [] for name in tested}
        for _, (name, router) in itertools.product(range(ROUNDS), tested.items()):
            advance(name)
            await _load(router.client, bodies, _CLIENTS, seconds / 10)
            cpu, prefills, start = router.cpu_seconds(), workers[0].requests, time.perf_counter()
            count = len(await _load(router.client, bodies, _CLIENTS, seconds))
            elapsed, cpu = time.perf_counter() - start, router.cpu_seconds() - cpu
            if workers[0].requests - prefills != count:
                raise KVRelayError(f"{name} did not send each request to ctx once")
            alone = await _load(router.client, bodies, 1, seconds / 4)
            baseline = await _load(direct, bodies, 1, seconds / 10)
            rounds[name].append(
                {
                    "requests_per_s": count / elapsed,
                    "cpu_us": cpu / count * 1e6,
                    "added_ms": (statistics.median(alone) - statistics.median(baseline)) * 1000,
                }
            )
    return rounds


async def _hold_streams(count: int, core: int) -> Json:
    """A stream is held if it still gets tokens once all of them are open."""
    body = msgspec.json.encode(_BODY | {"stream": True})
    opening, all_open = asyncio.Semaphore(256), asyncio.Barrier(count + 1)
    async with (
        _serving(_pair()) as workers,
        routers.kvrelay(workers, "round_robin", core) as router,
    ):

        async def hold() -> bool:
            async with opening:
                stream = await router.client.request("POST", "/v1/completions", _PATIENCE, body)
            await all_open.wait()
            try:
                reads = [await stream.read() for _ in range(3)]  # the first is the backlog
            except TransferError:
                return False
            return stream.status == 200 and all(b'"text"' in data for data in reads)

        before = router.process.memory_info().rss
        held, _ = await asyncio.gather(
            asyncio.gather(*(hold() for _ in range(count))), all_open.wait()
        )
        growth = router.process.memory_info().rss - before
    return {"opened": count, "held": sum(held), "kib_each": growth / count / 1024}


async def _route(count: int, seconds: float, core: int) -> Json:
    """Both roles are routed by cache. Every worker has a part of each prompt, so none is cheap."""
    rng = random.Random(0)
    shared = [rng.randrange(128_000) for _ in range(1024)]
    keys = block_keys(shared, None, mock.TOKENS_PER_BLOCK)

    def cache() -> list[int]:
        return keys[: rng.randint(1, len(keys))] + [rng.getrandbits(63) for _ in range(4096)]

    prompts = [shared + rng.choices(range(128_000), k=1024) for _ in range(512)]
    bodies = itertools.cycle([msgspec.json.encode(_BODY | {"prompt": p}) for p in prompts])
    mocks = [MockWorker("gen" if number % 2 else "ctx", cache()) for number in range(count)]
    async with _serving(mocks), routers.kvrelay(mocks, "kv_cache_aware", core) as router:

        async def get(path: str) -> Any:
            return msgspec.json.decode((await router.client.fetch("GET", path, _PATIENCE))[1])

        async with asyncio.timeout(_PATIENCE):
            while any(w["degraded"] for w in (await get("/cluster_info"))["workers"]):
                await asyncio.sleep(0.1)
        latencies = await _load(router.client, bodies, 1, 8 * seconds)
        routing = [timeline["timings"]["routing_ms"] for timeline in await get("/perf_metrics")]
    return {
        "workers": count,
        "prompt_tokens": len(prompts[0]),
        "routing_ms": statistics.median(routing),
        "request_ms": statistics.median(latencies) * 1000,
    }


async def _compare_clients(seconds: float) -> Json:
    """The CPU time of one request with the coordinator's HTTP client, and with aiohttp's.

    The mock runs in this process, so its share is in both figures.
    """
    body = msgspec.json.encode(_BODY)
    async with _serving(_pair()) as (_, gen), aiohttp.ClientSession(f"http://{gen.url}") as session:
        client = routers.connect(gen.url)

        async def ours() -> None:
            await client.fetch("POST", "/v1/completions", _PATIENCE, body, "b")

        async def theirs() -> None:
            async with session.post("/v1/completions", data=body) as response:
                await response.read()

        costs: dict[str, list[float]] = {"kvrelay": [], "aiohttp": []}
        for _, (name, send) in itertools.product(
            range(ROUNDS), zip(costs, [ours, theirs], strict=True)
        ):
            cpu, before = time.process_time(), gen.requests
            await _repeat(send, _CLIENTS, seconds / 8)
            costs[name].append((time.process_time() - cpu) / (gen.requests - before) * 1e6)
        client.abort("finished")
    return {name: statistics.median(each) for name, each in costs.items()}


async def _load(
    client: Client, bodies: Iterator[bytes], clients: int, seconds: float
) -> list[float]:
    """The latency of each request. Each client sends its next when it has an answer."""
    latencies: list[float] = []
    answer = mock.ANSWER.encode()

    async def send() -> None:
        start = time.perf_counter()
        status, reply = await client.fetch("POST", "/v1/completions", _PATIENCE, next(bodies), "b")
        latencies.append(time.perf_counter() - start)
        if status != 200 or answer not in reply:
            raise KVRelayError(f"{client.name} answered {status}: {reply[:200]!r}")

    await _repeat(send, clients, seconds)
    return latencies


async def _repeat(send: Callable[[], Awaitable[None]], clients: int, seconds: float) -> None:
    """Each client sends at least once, since a busy host may stall us for all of `seconds`."""
    stop = time.perf_counter() + seconds

    async def client() -> None:
        await send()
        while time.perf_counter() < stop:
            await send()

    async with asyncio.timeout(seconds + _PATIENCE):
        await asyncio.gather(*(client() for _ in range(clients)))


def _pair() -> list[MockWorker]:
    return [MockWorker("ctx", []), MockWorker("gen", [])]


@asynccontextmanager
async def _serving(workers: list[MockWorker]) -> AsyncIterator[list[MockWorker]]:
    servers = [await worker.start() for worker in workers]
    try:
        yield workers
    finally:
        for server in servers:
            server.close()
