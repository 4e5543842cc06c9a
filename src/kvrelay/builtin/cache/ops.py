"""Work on the pool's tensors, which the block manager decides and every rank does in step order."""

from msgspec import Struct


class Move(Struct, frozen=True, array_like=True, tag=True):
    group: int
    sources: list[int]
    targets: list[int]


class Copy(Move, frozen=True):
    """From device blocks to device blocks."""


class Offload(Move, frozen=True):
    """From device blocks to host blocks."""


class Onboard(Move, frozen=True):
    """From host blocks to device blocks."""


class Poison(Struct, frozen=True, array_like=True, tag=True):
    """Fill device blocks with NaN, so that a stale read cannot pass by luck."""

    group: int
    blocks: list[int]


PoolOp = Copy | Offload | Onboard | Poison
