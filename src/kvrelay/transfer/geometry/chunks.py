"""Which of the sender's blocks fill which of the receiver's, whatever the two block sizes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrelay.core.layout import blocks_for

Blocks = NDArray[np.int32]


class Table(NamedTuple):
    """A BlockTable that has been checked."""

    blocks: Blocks
    start: int  # a token, which lies in blocks[0]


class Chunk(NamedTuple):
    """Consecutive blocks of one sequence."""

    theirs: Blocks
    ours: Blocks
    skip: int  # tokens into `theirs` at which `ours` begins; below 0 if it begins sooner

    def part(self, start: int, stop: int, their_size: int, our_size: int) -> "Chunk":
        """The chunk for `ours[start:stop]`. The sizes are in tokens per block."""
        first = max(self.skip + start * our_size, 0) // their_size
        last = blocks_for(self.skip + stop * our_size, their_size)
        skip = self.skip + start * our_size - first * their_size
        return Chunk(self.theirs[first:last], self.ours[start:stop], skip)

    def split(self, most_blocks: int, their_size: int, our_size: int) -> Iterator["Chunk"]:
        for start in range(0, len(self.ours), most_blocks):
            yield self.part(start, start + most_blocks, their_size, our_size)


def are_within(blocks: NDArray[np.integer], capacity: int) -> bool:
    """`argmin` and `argmax` cost a quarter of `min` and `max` on a short table."""
    return bool(blocks[blocks.argmin()] >= 0 and blocks[blocks.argmax()] < capacity)


def chunk_of(theirs: Table, ours: Table, span: range, their_size: int, our_size: int) -> Chunk:
    """`span` counts the receiver's blocks from the start of the sequence."""
    first = ours.start // our_size
    skip = first * our_size - theirs.start // their_size * their_size
    whole = Chunk(theirs.blocks, ours.blocks, skip)
    return whole.part(span.start - first, span.stop - first, their_size, our_size)
