"""Turns two layouts and two block lists into messages. Pure functions, with no work per block."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrelay.core.layout import heads_of
from kvrelay.transfer.messages import Hello

Blocks = NDArray[np.int32]
Run = tuple[int, int]  # start, stop

MIB = 1 << 20
MAX_ORIGINS = 1 << 16  # block numbers in one Chunk, which must fit in a control frame


class Costs(NamedTuple):
    """What moving bytes costs on one kind of device; docs/performance.md has the method."""

    message_seconds: float  # one more message, in both processes
    copy_bytes_per_second: float  # of a gather or a scatter, between those messages
    slots: int  # that the staging ring is cut into
    packed_bytes: int  # a packed message: large enough to pay for itself, small enough to pipeline
    direct_bytes: int  # the longest message, and so the longest that another transfer waits
    mapped_bytes: int  # the longest read

    @property
    def long_run_bytes(self) -> float:
        """From here on, a message of its own is cheaper than a gather and a scatter."""
        return self.message_seconds * self.copy_bytes_per_second / 2


COSTS = {
    "cpu": Costs(
        70e-6, 5.4e9, slots=16, packed_bytes=4 * MIB, direct_bytes=4 * MIB, mapped_bytes=32 * MIB
    ),
    "cuda": Costs(
        110e-6,
        210e9,
        slots=4,
        packed_bytes=64 * MIB,
        direct_bytes=1024 * MIB,
        mapped_bytes=1024 * MIB,
    ),
}


class Route(NamedTuple):
    """The heads of one group that go from one sending rank to one receiving rank."""

    group: int
    source: int
    target: int
    source_head: int  # the first, among those that the rank holds
    target_head: int
    heads: int
    block_bytes: int  # in the receiver's block size


def routes(sender: Hello, receiver: Hello, itemsize: int) -> list[Route]:
    """Every head that a receiving rank holds comes from exactly one sending rank."""
    found = []
    for index, group in enumerate(receiver.layout.groups):
        replicas = max(1, sender.ranks // group.heads)
        head_bytes = group.token_elements(1) * receiver.layout.tokens_per_block * itemsize
        for target in range(receiver.ranks):
            wanted = heads_of(target, receiver.ranks, group.heads)
            # Ranks that hold the same head share the work of sending it.
            for source in range(target % replicas, sender.ranks, replicas):
                held = heads_of(source, sender.ranks, group.heads)
                first = max(held.start, wanted.start)
                if (heads := min(held.stop, wanted.stop) - first) > 0:
                    offsets = first - held.start, first - wanted.start
                    found.append(Route(index, source, target, *offsets, heads, heads * head_bytes))
    return found


def long_runs(blocks: Blocks, first: int, block_bytes: int, costs: Costs) -> list[Run]:
    """The runs of adjacent blocks that are worth a message each. `blocks[0]` is at `first`."""
    shortest = math.ceil(costs.long_run_bytes / block_bytes)
    if len(blocks) < shortest:
        return []
    edges = np.concatenate(([0], np.flatnonzero(np.diff(blocks) != 1) + 1, [len(blocks)]))
    long = np.flatnonzero(np.diff(edges) >= shortest)
    return list(
        zip((edges[long] + first).tolist(), (edges[long + 1] + first).tolist(), strict=True)
    )


def is_run(blocks: Blocks) -> bool:
    if blocks[-1] - blocks[0] != len(blocks) - 1:
        return False
    return len(blocks) <= 2 or bool((blocks[1:] > blocks[:-1]).all())


def shared_runs(
    ours: list[Run], theirs: list[Run], block_bytes: int, costs: Costs
) -> Iterator[Run]:
    """The long runs that are adjacent in both pools. Both lists are in order."""
    i = j = 0
    while i < len(ours) and j < len(theirs):
        start, stop = max(ours[i][0], theirs[j][0]), min(ours[i][1], theirs[j][1])
        if (stop - start) * block_bytes >= costs.long_run_bytes:
            yield start, stop
        if ours[i][1] == stop:
            i += 1
        else:
            j += 1


def plan(
    span: range, direct: Iterable[Run], block_bytes: int, slot_bytes: int, costs: Costs
) -> Iterator[range]:
    """Cut `span` into messages: the `direct` runs pool to pool, and the rest packed into slots."""
    packed_blocks = max(1, min(costs.packed_bytes, slot_bytes) // block_bytes)
    direct_blocks = max(1, costs.direct_bytes // block_bytes)
    done = span.start
    for start, stop in direct:
        yield from _cut(done, start, packed_blocks)
        yield from _cut(start, stop, direct_blocks)
        done = stop
    yield from _cut(done, span.stop, packed_blocks)


def mapped(span: range, block_bytes: int, origins_per_block: int, costs: Costs) -> Iterator[range]:
    """Cut `span` into mapped reads. Where blocks lie makes no difference to those."""
    most = min(costs.mapped_bytes // block_bytes, MAX_ORIGINS // origins_per_block)
    return _cut(span.start, span.stop, max(1, most))


def _cut(start: int, stop: int, most: int) -> Iterator[range]:
    return (range(at, min(at + most, stop)) for at in range(start, stop, most))
