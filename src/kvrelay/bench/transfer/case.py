"""One row of the benchmark."""

from typing import Literal, NamedTuple

from kvrelay.core.config import TlsConfig

TOKENS_PER_BLOCK = 16
SMALLEST_PIECE_KIB = 32  # one layer of four heads; a larger piece has more layers
WARM_UPS = 3

Placement = Literal["scattered", "contiguous"]


class Case(NamedTuple):
    total_kib: int
    piece_kib: int
    placement: Placement
    transfers: int  # at once, sharing the total
    mapped: bool = True  # or the sender packs the blocks first
    backend: str = "UCX"
    verify: bool = False
    tls: TlsConfig | None = None
    clock: Literal["pull", "claim"] = "pull"  # where kvrelay's starts
    sender: Literal["idle", "busy"] = "idle"  # busy: another thread runs Python without a pause
    threads: int = 0  # sockets, or in NIXL's pool; with none there, the caller posts each piece

    @property
    def total_mib(self) -> int:
        return self.total_kib // 1024

    @property
    def pieces(self) -> int:
        return self.total_kib // self.piece_kib

    @property
    def nbytes(self) -> int:
        return self.pieces * self.piece_kib * 1024


class Timing(NamedTuple):
    seconds: float  # the median
    how: str  # our transport, or the peer's better operation
