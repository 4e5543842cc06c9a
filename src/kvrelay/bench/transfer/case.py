"""One row of the benchmark."""

from typing import Literal, NamedTuple

TOKENS_PER_BLOCK = 16
SMALLEST_PIECE_KIB = 32  # one layer of four heads; a larger piece has more layers
WARM_UPS = 3

Placement = Literal["scattered", "contiguous"]


class Case(NamedTuple):
    total_kib: int
    piece_kib: int
    placement: Placement
    transfers: int  # at once, sharing the total
    mapped: bool = True  # or blocks are sent, as between hosts
    nixl_threads: int = 0  # in its pool; with none, the caller posts each piece

    @property
    def pieces(self) -> int:
        return self.total_kib // self.piece_kib

    @property
    def nbytes(self) -> int:
        return self.pieces * self.piece_kib * 1024


class Timing(NamedTuple):
    seconds: float  # the median
    how: str  # our transport, or the peer's better operation
