"""What vLLM's own counters say that a set-up did with its requests."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from kvrelay.bench.latency.servers import Setup
from kvrelay.bench.metrics import read_metrics
from kvrelay.core.errors import KVRelayError
from kvrelay.launch.server import ServerProcess

COMPUTED, LOADED = "local_compute", "external_kv_transfer"  # the sources of a prompt's tokens
_BY_SOURCE = "vllm:prompt_tokens_by_source_total"
_BEGUN = "vllm:time_to_first_token_seconds_count"
_RUNNING = "vllm:num_requests_running"
_PATIENCE_SECONDS = 120


@asynccontextmanager
async def handed_off(setup: Setup, requests: int = 1) -> AsyncIterator[Counter[str]]:
    """Waits at the end until the decoder has begun that many answers, and checks their prompts.

    What it gives then holds the tokens that the set-up's servers have `COMPUTED` and `LOADED`
    meanwhile. Under flexible roles a prompt need not be handed off.
    """
    spent: Counter[str] = Counter()
    others = [setup.ctx] if setup.ctx and setup.ctx not in setup.decoders else []
    others_before, before = await _read(others), await _read(setup.decoders)
    yield spent
    what = f"begin {requests} answers at once: is its max_batch_size or its cache too small?"
    gen = await _wait(setup, lambda now: now[_BEGUN] >= before[_BEGUN] + requests, what) - before
    # A decoder may compute the last token of a prompt again, to sample from it.
    if others and (gen[COMPUTED] > requests or gen[LOADED] < requests):
        raise KVRelayError(
            f"{setup.name} did not hand off every request: for {requests}, its decoder loaded "
            f"{gen[LOADED]} tokens and computed {gen[COMPUTED]}"
        )
    spent.update(gen + (await _read(others) - others_before))


async def wait_running(setup: Setup, streams: int) -> None:
    await _wait(setup, lambda now: now[_RUNNING] == streams, f"come to run {streams} streams")


async def _wait(setup: Setup, holds: Callable[[Counter[str]], bool], what: str) -> Counter[str]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not holds(now := await _read(setup.decoders)):
        if time.monotonic() > deadline:
            raise KVRelayError(f"the decoder of {setup.name} did not {what}")
        await asyncio.sleep(0.02)
    return now


async def _read(servers: list[ServerProcess]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for server in servers:
        for sample in await asyncio.to_thread(read_metrics, server, _BY_SOURCE, _BEGUN, _RUNNING):
            counts[sample.labels.get("source", sample.name)] += int(sample.value)
    return counts
