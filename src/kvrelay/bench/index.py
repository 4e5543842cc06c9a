"""`kvrelay bench index`: the cost of a look-up and of a route, beside Dynamo's radix tree."""

import importlib.util
import json
import random
import statistics
import time
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import psutil
import typer

from kvrelay.console.options import AsJson
from kvrelay.console.tables import figures, plain_console
from kvrelay.coordinator.routing.candidate import Candidate
from kvrelay.coordinator.routing.index.directory import Directory
from kvrelay.coordinator.routing.prompt import Prompt
from kvrelay.coordinator.routing.router import Router

BLOCK_TOKENS = 32
PROBES = 200
COLUMNS = {
    "repeated_us": "look-up of one\nprompt, µs",
    "distinct_us": "of distinct\nprompts, µs",  # which miss the processor's caches
    "route_us": "whole\nroute, µs",
    "mib": "memory,\nMiB",
}
Keys = list[int]
Probe = tuple[Keys, int, int]


def command(
    workers: Annotated[int, typer.Option(min=1, help="How many workers the index covers.")] = 8,
    blocks: Annotated[
        int, typer.Option(min=1, help="How many blocks the workers hold in all.")
    ] = 256_000,
    prompt_blocks: Annotated[
        int, typer.Option(min=2, help="How many blocks each prompt has.")
    ] = 430,
    peer: Annotated[bool, typer.Option(help="Run Dynamo too, if it is installed.")] = True,
    as_json: AsJson = False,
) -> None:
    """Time finding how much of a prompt each worker has cached, and measure the index's memory.

    Every worker has the start of every prompt, so none is ruled out early. The peer is
    dynamo.llm.RadixTree, from the package ai-dynamo-runtime.
    """
    stored = partial(_prompts, max(workers, blocks // prompt_blocks), prompt_blocks)
    result = {"workers": workers, **_measure_ours(stored, workers), "dynamo": None}
    if peer and importlib.util.find_spec("dynamo"):
        result["dynamo"] = _measure_dynamo(stored, workers)

    title = f"{result['blocks']:,} blocks, {workers:,} workers"
    table = figures("", *COLUMNS.values(), title=title)
    for name in ("kvrelay", "dynamo"):
        row = result[name] or {}
        table.add_row(name, *(f"{row[key]:,.1f}" if key in row else "-" for key in COLUMNS))
    plain_console().print(table)
    if as_json:
        print(json.dumps(result))


def _prompts(count: int, length: int) -> Iterator[Keys]:
    """Prompts that share a system prompt of a tenth of their length. The same each time."""
    rng = random.Random(0)
    system = [rng.getrandbits(64) for _ in range(length // 10 + 1)]
    for _ in range(count):
        yield system + [rng.getrandbits(64) for _ in range(length - len(system))]


def _probes(stored: Iterator[Keys], workers: int) -> list[Probe]:
    """Prompts that leave a stored one part-way, each with that one's worker and their overlap."""
    rng, probes = random.Random(1), []
    for number, keys in zip(range(PROBES), stored, strict=False):
        depth = rng.randrange(len(keys) // 2, len(keys))
        probe = keys[:depth] + [rng.getrandbits(64) for _ in keys[depth:]]
        probes.append((probe, number % workers, depth))
    return probes


def _measure_ours(stored: Callable[[], Iterator[Keys]], workers: int) -> dict[str, Any]:
    before, directory = _resident_mib(), Directory()
    candidates = [Candidate(str(number), directory) for number in range(workers)]
    indexes = [candidate.index for candidate in candidates]
    for index in indexes:
        index.restart(BLOCK_TOKENS)
    for number, keys in enumerate(stored()):
        indexes[number % workers].store(keys)
    mib = _resident_mib() - before

    class Hashed(Prompt):
        def __init__(self, keys: Keys) -> None:
            super().__init__(())
            self.length, self._hashed = len(keys) * BLOCK_TOKENS, keys

        def keys(self, tokens_per_block: int) -> Keys:
            return self._hashed

    def route(keys: Keys) -> None:
        now = time.monotonic()
        router.pick(candidates, Hashed(keys), now).finish(now)

    router, probes = Router("kv_cache_aware", "ctx"), _probes(stored(), workers)
    look_up = directory.match
    assert all(dict(look_up(keys))[depth] >> worker & 1 for keys, worker, depth in probes)
    timings = {**_time_look_ups(look_up, probes), "route_us": _median_us(route, probes)}
    return {"blocks": sum(map(len, indexes)), "kvrelay": {**timings, "mib": mib}}


def _measure_dynamo(stored: Callable[[], Iterator[Keys]], workers: int) -> dict[str, float]:
    from dynamo.llm import RadixTree

    before, tree = _resident_mib(), RadixTree()
    for number, keys in enumerate(stored()):
        blocks = [{"block_hash": key, "tokens_hash": key} for key in keys]
        event = {"event_id": number, "data": {"stored": {"parent_hash": None, "blocks": blocks}}}
        tree.apply_event(number % workers, json.dumps(event).encode())
    mib = _resident_mib() - before

    def look_up(keys: Keys) -> Any:
        return tree.find_matches(keys).scores

    probes = _probes(stored(), workers)
    assert all(look_up(keys)[worker, 0] == depth for keys, worker, depth in probes)
    return {**_time_look_ups(look_up, probes), "mib": mib}


def _time_look_ups(look_up: Callable[[Keys], object], probes: list[Probe]) -> dict[str, float]:
    return {
        "repeated_us": _median_us(look_up, probes[:1] * len(probes)),
        "distinct_us": _median_us(look_up, probes),
    }


def _median_us(work: Callable[[Keys], object], probes: list[Probe]) -> float:
    seconds = []
    for probe, _, _ in probes * 5:
        keys = array("Q", probe).tolist()  # new objects, as when a prompt has just been hashed
        start = time.perf_counter()
        work(keys)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) * 1e6


def _resident_mib() -> float:
    return psutil.Process().memory_info().rss / 2**20
