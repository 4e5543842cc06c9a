"""Streams completions from OpenAI servers and times them as a client sees them."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from kvrelay.bench.router.request import Request
from kvrelay.core.errors import KVRelayError
from kvrelay.launch.polling import bearer

_SILENCE_SECONDS = 600
_TOKENS = range(32, 256)  # any vocabulary has these


@dataclass(frozen=True)
class Load:
    requests: int
    concurrency: int
    input_tokens: int
    output_tokens: int
    rate: float | None = None  # Poisson arrivals a second, which wait for no client to be free
    model: str | None = None  # None asks the server
    extensions: bool = True  # ignore_eos and the like, which OpenAI's API lacks


@dataclass
class Sample:
    """One request. Times are in milliseconds."""

    ttft: float = 0
    gaps: list[float] = field(default_factory=list)
    tokens: int = 0
    timings: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


async def measure(
    urls: Sequence[str],
    key: str | None,
    load: Load,
    on_sample: Callable[[], None],
    on_warm: Callable[[], None] = lambda: None,
) -> tuple[list[Sample], float]:
    """Spread `load` evenly over `urls`, after a warm-up. Returns the samples and the seconds."""
    async with _session(key) as session:
        model = load.model or await _served_model(session, urls[0])
        for url in [*urls, *urls]:
            if error := (await _stream(session, url, _body(model, load))).error:
                raise KVRelayError(f"{url} failed the first request: {error}")

        on_warm()
        clients = asyncio.Semaphore(load.requests if load.rate else load.concurrency)
        bodies = [_body(model, load) for _ in range(load.requests)]
        arrivals = random.Random(0)

        async def send(url: str, body: bytes) -> Sample:
            async with clients:
                sample = await _stream(session, url, body)
            on_sample()
            return sample

        start, tasks = time.perf_counter(), []
        for url, body in zip(itertools.cycle(urls), bodies):
            tasks.append(asyncio.create_task(send(url, body)))
            if load.rate:
                await asyncio.sleep(arrivals.expovariate(load.rate))
        return await asyncio.gather(*tasks), time.perf_counter() - start


async def replay(
    urls: Sequence[str], key: str | None, trace: Sequence[Request], speed: float = 1
) -> list[Sample]:
    """Send each request at its time, to `urls` in turn. Its prompt shares what the trace says."""
    run = random.randbytes(8)  # or a second replay would find its prompts cached

    def prompt(request: Request) -> list[int]:
        blocks = (random.Random(run + b"%d" % id) for id in request.hash_ids)
        named = [t for block in blocks for t in block.choices(_TOKENS, k=request.block_tokens)]
        rest = random.choices(_TOKENS, k=max(0, request.input_length - len(named)))
        return named[: request.input_length] + rest

    async with _session(key) as session:
        model, tasks = await _served_model(session, urls[0]), []
        start = time.perf_counter()
        for url, request in zip(itertools.cycle(urls), trace):
            body = _body(model, Load(1, 1, 0, request.output_length or 1), prompt(request))
            due = (request.timestamp - trace[0].timestamp) / 1000 / speed
            await asyncio.sleep(start + due - time.perf_counter())
            tasks.append(asyncio.create_task(_stream(session, url, body)))
        return await asyncio.gather(*tasks)


def _session(key: str | None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Content-Type": "application/json"} | bearer(key),
        timeout=aiohttp.ClientTimeout(sock_read=_SILENCE_SECONDS, sock_connect=10),
    )


async def _served_model(session: aiohttp.ClientSession, url: str) -> str:
    try:
        async with session.get(f"{url}/v1/models", raise_for_status=True) as response:
            return str((await response.json())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
        raise KVRelayError(f"cannot read {url}/v1/models (--model skips that): {error}") from None


def _body(model: str, load: Load, prompt: list[int] | None = None) -> bytes:
    body = {
        "model": model,
        # Unseeded, or a second run would find its prompts cached.
        "prompt": prompt or random.choices(_TOKENS, k=load.input_tokens),
        "max_tokens": load.output_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if load.extensions:
        body |= {"ignore_eos": True, "return_timings": True}
    return msgspec.json.encode(body)


async def _stream(session: aiohttp.ClientSession, url: str, body: bytes) -> Sample:
    sample, times = Sample(), [time.perf_counter()]
    try:
        async with session.post(f"{url}/v1/completions", data=body) as response:
            if response.status != 200:
                return Sample(error=f"{response.status} {(await response.text())[:300]}")
            async for line in response.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    _note(sample, times, msgspec.json.decode(data))
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
        return Sample(error=f"{type(error).__name__}: {error}")
    if len(times) == 1:
        return Sample(error=sample.error or "the stream held no token")
    sample.ttft, *sample.gaps = (1000 * (b - a) for a, b in itertools.pairwise(times))
    sample.tokens = sample.tokens or len(times) - 1
    return sample


def _note(sample: Sample, times: list[float], event: dict[str, Any]) -> None:
    if "error" in event:
        sample.error = str(event["error"])
    if usage := event.get("usage"):
        sample.tokens = usage["completion_tokens"]
    for choice in event.get("choices") or ():
        sample.timings = choice.get("timings") or sample.timings
        only_finishes = choice.get("finish_reason") and len(times) > 1
        if choice.get("text") or choice.get("token_ids") or not only_finishes:
            times.append(time.perf_counter())
