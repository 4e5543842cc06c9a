"""Which of a pool's blocks share bytes. One that is filled would overwrite the other.

Within a group none may. Two groups may lie in the same memory, as in vLLM's hybrid cache, whose
allocator then never gives out both of two blocks that meet.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from kvrelay.core.layout import Addressing

Axes = Sequence[tuple[int, int]]  # each with its length, and its stride in bytes

_AXES = "blocks", "heads", "tokens"


class Alias(NamedTuple):
    """Block b of `group` meets block c of `other` if `c * other_stride - b * stride` is a gap."""

    group: int
    other: int
    stride: int
    other_stride: int
    gaps: NDArray[np.int64]

    def blocks_met(self, blocks: NDArray[np.int32], capacity: int) -> NDArray[np.int64]:
        """Those of `other`, which has so many."""
        offsets = np.add.outer(blocks.astype(np.int64) * self.stride, self.gaps)
        met: NDArray[np.int64] = offsets[offsets % self.other_stride == 0] // self.other_stride
        return met[(met >= 0) & (met < capacity)]


def overlapping(group: Addressing) -> str | None:
    """Which of the group's parts share bytes with each other, if any do."""
    axes = _axes(group)
    for index, name in enumerate(_AXES):
        (length, stride), *inner = axes[index:]
        if length > 1 and _meet(inner, [(length - 1, stride), *inner], stride):
            return name
    distances = {abs(a - b) for a, b in combinations(group.planes, 2)}
    return "layers or parts" if any(_meet(axes, axes, each) for each in distances) else None


def aliases(groups: Mapping[int, Addressing]) -> Iterator[Alias]:
    """Two for each pair of groups that share memory: one each way."""
    for (first, ours), (second, theirs) in combinations(groups.items(), 2):
        strides = ours.block_stride or 1, theirs.block_stride or 1  # a single block has none
        # Whether two blocks meet depends on their gap alone, and the gaps repeat with this period.
        period, gaps = math.lcm(*strides), set[int]()
        for distance in {b - a for a, b in product(ours.planes, theirs.planes)}:
            if _meet(_axes(ours), _axes(theirs), distance):
                gaps.update(_gaps(ours, theirs, distance, period))
                gaps.update(-gap for gap in _gaps(theirs, ours, -distance, period))
        if gaps:
            found = np.array(sorted(gaps), np.int64)
            yield Alias(first, second, *strides, found)
            yield Alias(second, first, *strides[::-1], -found)


def _gaps(ours: Addressing, theirs: Addressing, distance: int, period: int) -> Iterator[int]:
    """From each of our blocks in the first period, to each of theirs that it meets."""
    (_, *one_of_ours), (_, *one_of_theirs) = _axes(ours), _axes(theirs)
    for block in range(min(ours.blocks, period // (ours.block_stride or 1))):
        spans = [range(theirs.blocks)]
        while spans:
            span = spans.pop()
            gap = span.start * theirs.block_stride - block * ours.block_stride
            if not _meet(
                one_of_ours, [(len(span), theirs.block_stride), *one_of_theirs], distance + gap
            ):
                continue
            if len(span) == 1:
                yield gap
            else:
                spans += span[: len(span) // 2], span[len(span) // 2 :]


def _axes(group: Addressing) -> Axes:
    """Of one plane."""
    lengths = group.blocks, group.heads, group.tokens_per_block, group.row_bytes
    strides = group.block_stride, group.head_stride, group.token_stride, 1
    return list(zip(lengths, strides, strict=True))


def _meet(first: Axes, second: Axes, distance: int) -> bool:
    """Whether two arrays share a byte, if the second begins so much later.

    NumPy solves that exactly, from the strides. Its views stand for no memory, and are never read.
    """

    def view(axes: Axes, start: int) -> NDArray[np.uint8]:
        lengths, strides = zip((2, start), *axes, strict=True)
        return as_strided(origin, lengths, strides, writeable=False)[1:]

    origin = np.empty(1, np.uint8)
    return np.shares_memory(view(first, 0), view(second, distance))
