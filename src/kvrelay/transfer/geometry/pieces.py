"""The stretches of memory that are contiguous in both pools, and so can be read as they lie."""

import numpy as np

from kvrelay.core.layout import Addressing
from kvrelay.transfer.geometry.chunks import Chunk
from kvrelay.transfer.geometry.routes import Route
from kvrelay.transfer.transport.interface import Addresses, Pieces


class Pattern:
    """One route's pieces in block 0. Any other block's are the same, some strides further on.

    Both pools must have the same block size.
    """

    def __init__(self, theirs: Addressing, ours: Addressing, route: Route) -> None:
        sources = _rows(theirs, route.source_head, route.heads)
        targets = _rows(ours, route.target_head, route.heads)
        order = sources.argsort()
        lengths = np.full(len(order), ours.row_bytes)
        self._first = _joined(Pieces(sources[order], targets[order], lengths))
        self._strides = theirs.block_stride, ours.block_stride
        # Then the pieces of neighbouring blocks touch, and a run of blocks is read as one.
        self._runs_join = theirs.block_stride == ours.block_stride == self._first.nbytes[0]

    def is_worth_reading(self, shortest_piece: int) -> bool:
        """Or else gathering the pieces first is quicker."""
        return len(self._first.nbytes) == 1 or self._first.nbytes.mean() >= shortest_piece

    def pieces(self, chunk: Chunk) -> Pieces:
        first, (their_stride, our_stride) = self._first, self._strides
        pieces = Pieces(
            np.add.outer(first.theirs, chunk.theirs.astype(np.int64) * their_stride).ravel(),
            np.add.outer(first.ours, chunk.ours.astype(np.int64) * our_stride).ravel(),
            first.nbytes.repeat(len(chunk.ours)),
        )
        return _joined(pieces, len(chunk.ours)) if self._runs_join else pieces


def _rows(pool: Addressing, first_head: int, heads: int) -> Addresses:
    """Where each token of each head lies, in each plane of block 0."""
    starts = np.add.outer(pool.planes, np.arange(first_head, first_head + heads) * pool.head_stride)
    return np.add.outer(starts, np.arange(pool.tokens_per_block) * pool.token_stride).ravel()


def _joined(pieces: Pieces, apart_every: int | None = None) -> Pieces:
    """Neighbours that touch on both sides become one piece."""
    theirs, ours, nbytes = pieces
    begins = np.ones(len(nbytes), bool)
    begins[1:] = (theirs[1:] - theirs[:-1] != nbytes[:-1]) | (ours[1:] - ours[:-1] != nbytes[:-1])
    if apart_every:  # two layers may touch, and yet be registered apart
        begins[::apart_every] = True
    (firsts,) = begins.nonzero()
    return Pieces(theirs[firsts], ours[firsts], np.add.reduceat(nbytes, firsts))
