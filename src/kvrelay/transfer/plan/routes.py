"""Which heads go from which sending rank to which receiving rank."""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.core.layout import KVLayout, heads_of


class Route(NamedTuple):
    """The heads of one group that go from one sending rank to one receiving rank."""

    group: int
    source: int
    target: int
    source_head: int  # the first, among those that the rank holds
    target_head: int
    heads: int
    block_bytes: int  # in the receiver's block size


def routes(layout: KVLayout, itemsizes: Sequence[int], senders: int, receivers: int) -> list[Route]:
    """Each head that a receiving rank holds comes from exactly one sending rank.

    `layout` is the receiver's, and `itemsizes` has the bytes of a number in each of its groups.
    """
    found = []
    for index, (group, itemsize) in enumerate(zip(layout.groups, itemsizes, strict=True)):
        replicas = max(1, senders // group.heads)
        head_bytes = group.token_elements(1) * layout.tokens_per_block * itemsize
        for target in range(receivers):
            wanted = heads_of(target, receivers, group.heads)
            # Ranks that hold the same head share the work of sending it.
            for source in range(target % replicas, senders, replicas):
                held = heads_of(source, senders, group.heads)
                first = max(held.start, wanted.start)
                if (heads := min(held.stop, wanted.stop) - first) > 0:
                    offsets = first - held.start, first - wanted.start
                    found.append(Route(index, source, target, *offsets, heads, heads * head_bytes))
    return found
