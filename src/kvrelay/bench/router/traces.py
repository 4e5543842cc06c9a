"""Request traces in Mooncake's format: read from a file, or drawn from a seeded workload."""

import itertools
import lzma
import math
import random
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from kvrelay.core.errors import ConfigError
from kvrelay.core.layout import Positive, blocks_for

BLOCK_TOKENS = 512
HOUR_MS = 3_600_000


class Request(msgspec.Struct, frozen=True):
    timestamp: float  # milliseconds
    input_length: Positive
    hash_ids: list[Annotated[int, msgspec.Meta(ge=0)]]  # equal ids mean an equal prefix

    def __post_init__(self) -> None:
        if len(self.hash_ids) < self.input_length // BLOCK_TOKENS:
            raise ValueError(f"hash_ids must have an id for each {BLOCK_TOKENS} tokens")

    def tokens(self) -> "array[int]":
        """A prompt of the right length, which shares what the ids say that it shares."""
        blocks = (i.to_bytes(16, "little") * (BLOCK_TOKENS // 4) for i in [*self.hash_ids, 0])
        return array("I", b"".join(blocks))[: self.input_length]


def load_trace(name: str) -> list[Request]:
    """The requests of a file, or of one of WORKLOADS, in order of arrival."""
    if name in WORKLOADS:
        drawn = WORKLOADS[name](random.Random(0), itertools.count())
        requests = list(itertools.islice((r for r in drawn if r.timestamp < HOUR_MS), 6000))
    else:
        requests = _read(Path(name))
    if len({request.timestamp for request in requests}) < 2:
        raise ConfigError(f"{name} needs requests at two times or more")
    return sorted(requests, key=lambda request: request.timestamp)


def _read(path: Path) -> list[Request]:
    try:
        with (lzma.open if path.suffix == ".xz" else open)(
            path, "rt", encoding="utf-8-sig"
        ) as file:
            lines = list(file)
    except (OSError, EOFError, UnicodeError, lzma.LZMAError) as error:
        raise ConfigError(f"cannot read the trace {path}: {error}") from None
    requests = []
    for number, line in enumerate(lines, 1):
        try:
            requests += [msgspec.json.decode(line, type=Request)] if line.strip() else []
        except msgspec.DecodeError as error:
            raise ConfigError(f"{path}, line {number}: {error}") from None
    return requests


Ids = Iterator[int]


def _text(rng: random.Random, ids: Ids, median_tokens: int) -> list[int]:
    """New blocks, of a log-normal length."""
    tokens = min(rng.lognormvariate(math.log(median_tokens), 0.8), 8 * median_tokens)
    return list(itertools.islice(ids, blocks_for(int(tokens) + 1, BLOCK_TOKENS)))


def _request(rng: random.Random, time: float, blocks: list[int]) -> Request:
    return Request(time, len(blocks) * BLOCK_TOKENS + rng.randrange(1, BLOCK_TOKENS), blocks)


def _popular(rng: random.Random, texts: list[list[int]]) -> list[int]:
    """One of `texts`, by Zipf's law."""
    return texts[int((len(texts) + 1) ** rng.random()) - 1]


def _agents(rng: random.Random, ids: Ids) -> Iterator[Request]:
    """Long sessions of quick turns, on a few long system prompts."""
    systems = [_text(rng, ids, 6000) for _ in range(10)]
    while True:
        time, blocks = rng.uniform(0, HOUR_MS), _popular(rng, systems)
        for _ in range(rng.randint(2, 24)):
            time, blocks = time + rng.expovariate(1 / 10_000), blocks + _text(rng, ids, 1000)
            yield _request(rng, time, blocks)


def _documents(rng: random.Random, ids: Ids) -> Iterator[Request]:
    """Single questions about long documents, some of them very popular."""
    documents = [_text(rng, ids, 12_000) for _ in range(3000)]
    while True:
        yield _request(rng, rng.uniform(0, HOUR_MS), _popular(rng, documents))


def _hot(rng: random.Random, ids: Ids) -> Iterator[Request]:
    """One long prefix for all, which tempts a router to use one worker."""
    prefix = list(itertools.islice(ids, 32))
    while True:
        yield _request(rng, rng.uniform(0, HOUR_MS), prefix + _text(rng, ids, 2000))


def _unique(rng: random.Random, ids: Ids) -> Iterator[Request]:
    """Nothing to reuse."""
    while True:
        yield _request(rng, rng.uniform(0, HOUR_MS), _text(rng, ids, 6000))


WORKLOADS: dict[str, Callable[[random.Random, Ids], Iterator[Request]]] = {
    "agents": _agents,
    "documents": _documents,
    "hot": _hot,
    "unique": _unique,
}
