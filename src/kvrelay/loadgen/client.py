"""Streams completions from OpenAI servers and times them as a client sees them."""

import asyncio
import itertools
import random
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import aiohttp
import msgspec

from kvrelay.core.errors import KVRelayError
from kvrelay.core.network import bearer
from kvrelay.http.known_servers import context_for
from kvrelay.loadgen.latency import Latency
from kvrelay.loadgen.request import TraceRequest

_COMPLETIONS = "/v1/completions"
_SILENCE_SECONDS = 600
_TOKENS = range(32, 256)  # any vocabulary has these


@dataclass(frozen=True)
class ClientLoad:
    requests: int
    concurrency: int
    input_tokens: int
    output_tokens: int
    rate: float | None = None  # Poisson arrivals a second, which wait for no client to be free
    model: str | None = None  # None asks the server
    extensions: bool = True  # ignore_eos and the like, which OpenAI's API lacks
    turns: int = 1  # of each request. A later turn has the talk so far, and `input_tokens` more


_SMALL = ClientLoad(requests=1, concurrency=1, input_tokens=16, output_tokens=1)


@dataclass
class LatencySample:
    """One request. Times are in milliseconds."""

    ttft: float = 0
    gaps: list[float] = field(default_factory=list)
    tokens: int = 0
    timings: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    turn: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    token_ids: list[int] = field(default_factory=list)  # if they were asked for
    text: str = ""

    @property
    def tpot(self) -> float:
        """The time per output token, which is right even if several came in one event."""
        return sum(self.gaps) / max(1, self.tokens - 1)

    @property
    def latency(self) -> Latency:
        return Latency(self.ttft / 1000, self.tpot / 1000, max(self.gaps, default=0) / 1000)


async def measure(
    urls: Sequence[str],
    key: str | None,
    load: ClientLoad,
    on_sample: Callable[[], None] = lambda: None,
    on_warm: Callable[[], None] = lambda: None,
) -> tuple[list[LatencySample], float]:
    """Spread `load` evenly over `urls`, after a warm-up. Returns the samples and the seconds."""
    async with _warmed_up(urls, key, load) as (session, load):
        on_warm()
        clients = asyncio.Semaphore(load.requests if load.rate else load.concurrency)
        prompts = [_random_prompt(load) for _ in range(load.requests)]
        arrivals = random.Random(0)

        async def send(url: str, prompt: list[int]) -> list[LatencySample]:
            async with clients:
                samples = await _converse(session, url, load, prompt)
            on_sample()
            return samples

        start, tasks = time.perf_counter(), []
        for url, prompt in zip(itertools.cycle(urls), prompts):
            tasks.append(asyncio.create_task(send(url, prompt)))
            if load.rate:
                await asyncio.sleep(arrivals.expovariate(load.rate))
        samples = [sample for turns in await asyncio.gather(*tasks) for sample in turns]
        return samples, time.perf_counter() - start


async def replay(
    urls: Sequence[str],
    key: str | None,
    trace: Sequence[TraceRequest],
    speed: float = 1,
    load: ClientLoad = _SMALL,
    on_sample: Callable[[], None] = lambda: None,
    on_warm: Callable[[], None] = lambda: None,
) -> tuple[list[LatencySample], float]:
    """Send each request at its time, to `urls` in turn. Its prompt shares what the trace says.

    `load` gives the warm-up, the model, and the length of the replies that the trace leaves out.
    """
    run = random.randbytes(8)  # or a second replay would find its prompts cached

    def prompt(request: TraceRequest) -> list[int]:
        blocks = (random.Random(run + b"%d" % id) for id in request.hash_ids)
        named = [t for block in blocks for t in block.choices(_TOKENS, k=request.block_tokens)]
        rest = random.choices(_TOKENS, k=max(0, request.input_length - len(named)))
        return named[: request.input_length] + rest

    async with _warmed_up(urls, key, load) as (session, load):
        on_warm()
        start, tasks = time.perf_counter(), []
        for url, request in zip(itertools.cycle(urls), trace):
            own = replace(load, output_tokens=request.output_length or load.output_tokens)
            body = _body(own, prompt(request))
            due = (request.timestamp - trace[0].timestamp) / 1000 / speed
            await asyncio.sleep(start + due - time.perf_counter())
            tasks.append(asyncio.create_task(stream(session, url + _COMPLETIONS, body)))
            tasks[-1].add_done_callback(lambda _: on_sample())
        return await asyncio.gather(*tasks), time.perf_counter() - start


def open_session(key: str | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Content-Type": "application/json"} | bearer(key),
        timeout=aiohttp.ClientTimeout(sock_read=_SILENCE_SECONDS, sock_connect=10),
    )


@asynccontextmanager
async def _warmed_up(
    urls: Sequence[str], key: str | None, load: ClientLoad
) -> AsyncIterator[tuple[aiohttp.ClientSession, ClientLoad]]:
    """A session that has been to each server, and `load` with its model.

    Each server gets a second turn too, if the load has one, since that sets up other links.
    """
    async with open_session(key) as session:
        load = replace(load, model=load.model or await _served_model(session, urls[0]))
        brief = replace(load, output_tokens=min(load.output_tokens, 128), turns=min(load.turns, 2))
        for url in [*urls, *urls]:
            for sample in await _converse(session, url, brief, _random_prompt(load)):
                if sample.error:
                    raise KVRelayError(f"{url} failed the first request: {sample.error}")
        yield session, load


async def _converse(
    session: aiohttp.ClientSession, url: str, load: ClientLoad, prompt: list[int]
) -> list[LatencySample]:
    """A conversation stays with one server, and ends at its first failure."""
    samples = []
    for turn in range(load.turns):
        samples.append(sample := await stream(session, url + _COMPLETIONS, _body(load, prompt)))
        sample.turn = turn
        if load.turns > 1 and not (sample.error or sample.token_ids):
            sample.error = "a conversation needs the reply's tokens, but return_token_ids gave none"
        if sample.error:
            break
        prompt = prompt + sample.token_ids + _random_prompt(load)
    return samples


def _random_prompt(load: ClientLoad) -> list[int]:
    """Unseeded, or a second run would find its prompts cached."""
    return random.choices(_TOKENS, k=load.input_tokens)


async def _served_model(session: aiohttp.ClientSession, url: str) -> str:
    try:
        async with session.get(
            f"{url}/v1/models", raise_for_status=True, ssl=context_for(url) or True
        ) as response:
            return str((await response.json())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
        raise KVRelayError(f"cannot read {url}/v1/models (--model skips that): {error}") from None


def _body(load: ClientLoad, prompt: list[int]) -> bytes:
    body = {
        "model": load.model,
        "prompt": prompt,
        "max_tokens": load.output_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if load.extensions:
        body |= {"ignore_eos": True, "return_timings": True}
    if load.turns > 1:
        body["return_token_ids"] = True
    return msgspec.json.encode(body)


async def stream(
    session: aiohttp.ClientSession, url: str, body: bytes, headers: Mapping[str, str] | None = None
) -> LatencySample:
    """Time one streamed completion or chat. `url` includes the route."""
    sample, times = LatencySample(), [time.perf_counter()]
    try:
        async with session.post(
            url, ssl=context_for(url) or True, data=body, headers=headers
        ) as response:
            if response.status != 200:
                return LatencySample(error=f"{response.status} {(await response.text())[:300]}")
            async for line in response.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    _note(sample, times, msgspec.json.decode(data))
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
        return LatencySample(error=f"{type(error).__name__}: {error}")
    if len(times) == 1:
        return LatencySample(error=sample.error or "the stream held no token")
    sample.ttft, *sample.gaps = (1000 * (b - a) for a, b in itertools.pairwise(times))
    sample.tokens = sample.tokens or len(times) - 1
    return sample


def _note(sample: LatencySample, times: list[float], event: dict[str, Any]) -> None:
    if "error" in event:
        sample.error = str(event["error"])
    if usage := event.get("usage"):
        sample.tokens = usage["completion_tokens"]
        sample.prompt_tokens = usage.get("prompt_tokens", 0)
        sample.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    for choice in event.get("choices") or ():
        sample.timings = choice.get("timings") or sample.timings
        sample.token_ids += choice.get("token_ids") or ()
        delta = choice.get("delta") or {}
        sample.text += (text := choice.get("text") or delta.get("content") or "")
        only_opens_or_ends = delta.get("role") or (choice.get("finish_reason") and len(times) > 1)
        if text or choice.get("token_ids") or not only_opens_or_ends:
            times.append(time.perf_counter())
