"""Which layers and heads go from which sending rank to which receiving rank."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from kvrelay.core.layout import GroupLayout, KVLayout, heads_of


class Route(NamedTuple):
    """The part of one group that goes from one sending rank to one receiving rank.

    A first head or layer is counted among those of the group that the rank holds.
    """

    group: int
    source: int
    target: int
    source_head: int
    target_head: int
    heads: int
    block_bytes: int  # in the receiver's block size
    source_layer: int
    target_layer: int
    layers: int


class _Overlap(NamedTuple):
    """What a sending and a receiving side have in common along one axis, heads or layers."""

    source: int  # a rank of its stage, or a stage
    target: int
    source_first: int
    target_first: int
    length: int


def routes(
    theirs: KVLayout, ours: KVLayout, itemsizes: Sequence[int], senders: int, receivers: int
) -> list[Route]:
    """Each head of each layer that a receiving rank holds comes from exactly one sending rank.

    `ours` is the receiver's layout, and `itemsizes` has the bytes of a number in each group. Ranks
    are numbered stage by stage.
    """
    found = []
    sending, receiving = senders // theirs.stages, receivers // ours.stages  # in each stage
    for index in range(ours.common_groups(theirs)):
        group = ours.groups[index]
        row_bytes = group.parts * group.head_dim * itemsizes[index]
        for layers, heads in product(
            _common_layers(theirs.groups[index], group),
            _common_heads(group.heads, sending, receiving),
        ):
            found.append(
                Route(
                    group=index,
                    source=layers.source * sending + heads.source,
                    target=layers.target * receiving + heads.target,
                    source_head=heads.source_first,
                    target_head=heads.target_first,
                    heads=heads.length,
                    block_bytes=layers.length * heads.length * ours.block_size(index) * row_bytes,
                    source_layer=layers.source_first,
                    target_layer=layers.target_first,
                    layers=layers.length,
                )
            )
    return found


def _common_layers(theirs: GroupLayout, ours: GroupLayout) -> Iterator[_Overlap]:
    for (source, held), (target, wanted) in product(
        enumerate(theirs.layers_by_stage()), enumerate(ours.layers_by_stage())
    ):
        yield from _overlap(source, held, target, wanted)


def _common_heads(heads: int, senders: int, receivers: int) -> Iterator[_Overlap]:
    replicas = max(1, senders // heads)
    for target in range(receivers):
        wanted = heads_of(target, receivers, heads)
        # Ranks that hold the same head share the work of sending it.
        for source in range(target % replicas, senders, replicas):
            yield from _overlap(source, heads_of(source, senders, heads), target, wanted)


def _overlap(source: int, held: range, target: int, wanted: range) -> Iterator[_Overlap]:
    first = max(held.start, wanted.start)
    if (length := min(held.stop, wanted.stop) - first) > 0:
        yield _Overlap(source, target, first - held.start, first - wanted.start, length)
