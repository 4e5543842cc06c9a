"""What a new sequence asks of each group, given what the groups have cached. Nothing changes."""

from collections.abc import Sequence
from hashlib import sha256
from itertools import takewhile
from typing import NamedTuple

from kvrelay.builtin.cache.group import BlockGroup
from kvrelay.core.layout import blocks_for


class BlockDemand(NamedTuple):
    """The blocks that cover a sequence from token `start`: reused ones, and then fresh ones."""

    start: int
    reused: list[bytes]
    fresh: int
    head: bytes | None = None  # the name of a first block that is to be filled only from `start`


def cached_prefix(
    groups: Sequence[BlockGroup], digests: list[bytes], length: int, unit: int = 1
) -> int:
    """The last position of a prompt at which every group has the KV to start computing.

    The position, and the start of each window before it, are rounded down to whole `unit`s.
    """
    stop = len(digests)
    for group in groups:
        if group.layout.window is None:
            stop = len(list(takewhile(group.__contains__, digests[:stop])))
    while True:
        size = groups[0].tokens_per_block
        # The last token is computed, for its logits.
        position = min(stop * size, length - 1) // unit * unit
        holes = (
            index
            for group in groups
            if group.layout.window is not None
            for index in range(
                _window_start(group, position, unit) // size, blocks_for(position, size)
            )
            if digests[index] not in group
        )
        if (hole := next(holes, None)) is None:
            return position
        stop = hole


def to_compute(group: BlockGroup, digests: list[bytes], position: int, length: int) -> BlockDemand:
    """For prefill from `position`. Part-way through a block, both it and a fresh one are needed."""
    size, start = group.tokens_per_block, group.layout.first_needed(position)
    fresh = blocks_for(length, size) - position // size
    reused = digests[start // size : blocks_for(position, size)]
    return BlockDemand(start, reused, min(fresh, group.ring or fresh))


def to_receive(group: BlockGroup, digests: list[bytes], length: int, room: int) -> BlockDemand:
    """For a prompt that a transfer brings. Each group lacks what it lacks, whatever the others."""
    size, start = group.tokens_per_block, group.layout.first_needed(length - 1)
    wanted, head = digests[start // size :], None
    if start % size and wanted and wanted[0] not in group:
        # A ctx with smaller blocks may have dropped the tokens before the window. What arrives
        # without them is cached under another name, which only the same window asks for.
        head = wanted[0] = sha256(b"from %d of %b" % (start, wanted[0])).digest()
    reused = list(takewhile(group.__contains__, wanted))
    fresh = blocks_for(length + room, size) - start // size - len(reused)
    return BlockDemand(start, reused, fresh, None if reused else head)


def to_lend(group: BlockGroup, digests: list[bytes], length: int, their_size: int) -> BlockDemand:
    """All that `to_borrow` will ask for, on a worker whose blocks have `their_size` tokens."""
    size, start = group.tokens_per_block, _window_start(group, length, their_size)
    return BlockDemand(start, digests[start // size : blocks_for(length, size)], 0)


def to_borrow(group: BlockGroup, digests: list[bytes], length: int) -> BlockDemand:
    """For a prefix that a transfer brings. A prefill can reuse only whole blocks of it."""
    size = group.tokens_per_block
    start = _window_start(group, len(digests) * size, size)
    reused = list(takewhile(group.__contains__, digests[start // size :]))
    return BlockDemand(start, reused, blocks_for(length, size) - start // size - len(reused))


def _window_start(group: BlockGroup, position: int, unit: int) -> int:
    return group.layout.first_needed(position) // unit * unit
