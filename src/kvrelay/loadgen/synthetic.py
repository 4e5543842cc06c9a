"""Synthetic traces: an hour of requests, drawn from a seed."""

import itertools
import math
import random
from collections.abc import Callable, Iterator

from kvrelay.core.layout import blocks_for
from kvrelay.loadgen.request import BLOCK_TOKENS, TraceRequest

HOUR_MS = 3_600_000
_REQUESTS = 6000

Ids = Iterator[int]


def draw(name: str) -> list[TraceRequest]:
    drawn = WORKLOADS[name](random.Random(0), itertools.count())
    return list(itertools.islice((r for r in drawn if r.timestamp < HOUR_MS), _REQUESTS))


def _text(rng: random.Random, ids: Ids, median_tokens: int) -> list[int]:
    """New blocks, of a log-normal length."""
    tokens = min(rng.lognormvariate(math.log(median_tokens), 0.8), 8 * median_tokens)
    return list(itertools.islice(ids, blocks_for(int(tokens) + 1, BLOCK_TOKENS)))


def _request(rng: random.Random, time: float, blocks: list[int]) -> TraceRequest:
    return TraceRequest(time, len(blocks) * BLOCK_TOKENS + rng.randrange(1, BLOCK_TOKENS), blocks)


def _popular(rng: random.Random, texts: list[list[int]]) -> list[int]:
    """One of `texts`, by Zipf's law."""
    return texts[int((len(texts) + 1) ** rng.random()) - 1]


def _agents(rng: random.Random, ids: Ids) -> Iterator[TraceRequest]:
    """Long sessions of quick turns, on a few long system prompts."""
    systems = [_text(rng, ids, 6000) for _ in range(10)]
    while True:
        time, blocks = rng.uniform(0, HOUR_MS), _popular(rng, systems)
        for _ in range(rng.randint(2, 24)):
            time, blocks = time + rng.expovariate(1 / 10_000), blocks + _text(rng, ids, 1000)
            yield _request(rng, time, blocks)


def _documents(rng: random.Random, ids: Ids) -> Iterator[TraceRequest]:
    """Single questions about long documents, some of them very popular."""
    documents = [_text(rng, ids, 12_000) for _ in range(3000)]
    while True:
        yield _request(rng, rng.uniform(0, HOUR_MS), _popular(rng, documents))


def _hot(rng: random.Random, ids: Ids) -> Iterator[TraceRequest]:
    """One long prefix for all, which tempts a router to use one worker."""
    prefix = list(itertools.islice(ids, 32))
    while True:
        yield _request(rng, rng.uniform(0, HOUR_MS), prefix + _text(rng, ids, 2000))


def _unique(rng: random.Random, ids: Ids) -> Iterator[TraceRequest]:
    """Nothing to reuse."""
    while True:
        yield _request(rng, rng.uniform(0, HOUR_MS), _text(rng, ids, 6000))


WORKLOADS: dict[str, Callable[[random.Random, Ids], Iterator[TraceRequest]]] = {
    "agents": _agents,
    "documents": _documents,
    "hot": _hot,
    "unique": _unique,
}
