"""Reads a sender's host memory by UCX's one-sided gets, where its `cma` transport reaches it.

That is one pass however the blocks are scattered, and the sender's CPU does nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrelay.core.errors import TransferError
from kvrelay.kernels.paged import Addressing
from kvrelay.transfer import ucx
from kvrelay.transfer.exposure import Exposure
from kvrelay.transfer.lanes import Lane
from kvrelay.transfer.moves import Read
from kvrelay.transfer.plan import Blocks
from kvrelay.transfer.pool import Pool

SHORTEST_BYTES = 16 << 10  # for shorter stretches, packing is cheaper than a system call each
LANE_BYTES = 16 << 20  # less is read on the event loop: on busy cores, threads only slow it down

Addresses = NDArray[np.int64]


class Stretches(NamedTuple):
    """Memory that is contiguous in both pools."""

    theirs: Addresses
    ours: Addresses
    nbytes: Addresses


def rows(pool: Addressing, blocks: Blocks, first_head: int) -> Addresses:
    """Where each block's heads begin, in each plane."""
    offsets = blocks.astype(np.int64) * pool.block_stride + first_head * pool.head_stride
    return np.add.outer(offsets, pool.planes).ravel()


def stretches(theirs: Addresses, ours: Addresses, nbytes: int) -> Stretches:
    """Joins neighbouring pieces of `nbytes` each."""
    is_edge = np.ones(len(ours) + 1, bool)
    is_edge[1:-1] = (theirs[1:] - theirs[:-1] != nbytes) | (ours[1:] - ours[:-1] != nbytes)
    (edges,) = is_edge.nonzero()
    firsts = edges[:-1]
    return Stretches(theirs[firsts], ours[firsts], (edges[1:] - firsts) * nbytes)


def is_worth_reading(theirs: Addressing, ours: Addressing) -> bool:
    """Only whole heads of equal blocks can be read as they lie."""
    tokens, row, heads = ours.tokens_per_block, ours.row_bytes, min(theirs.heads, ours.heads)
    for pool in theirs, ours:
        in_order = tokens == 1 or pool.token_stride == row
        adjacent = heads == 1 or pool.head_stride == tokens * row
        if not (pool.tokens_per_block == tokens and in_order and adjacent):
            return False
    block = np.zeros(1, np.int32)
    pieces = rows(theirs, block, 0), rows(ours, block, 0)
    return bool(stretches(*pieces, heads * tokens * row).nbytes.mean() >= SHORTEST_BYTES)


class HostSource:
    """One sending rank, on a receiver. Creating and preparing it block."""

    def __init__(self, exposure: Exposure, worker: ucx.Worker, rank: int, pool: Pool) -> None:
        self._exposure, self._worker, self._rank = exposure, worker, rank
        self._ours = [group.pages.addressing for group in pool.groups]
        self._starts = np.array([region.address for region in exposure.regions])
        self._keys: dict[ucx.Worker, Addresses] = {}
        self._lanes: Sequence[Lane] = ()
        self.readable = all(map(is_worth_reading, exposure.groups, self._ours))
        if self.readable:
            self._connect(worker)
            self.readable = worker.has_lane("cma", rank)

    def prepare(self, lanes: Sequence[Lane]) -> None:
        self._lanes = lanes
        for lane in lanes:
            self._connect(lane.worker)

    def read(self, move: Read, origin: Blocks, blocks: Blocks) -> ucx.Steps:
        theirs = rows(self._exposure.groups[move.group], origin, move.origin_head)
        ours = rows(self._ours[move.group], blocks, move.first_head)
        if len(theirs) != len(ours):
            raise TransferError("the sender named too few blocks, or too many")
        nbytes = move.nbytes // len(ours)
        if move.nbytes < LANE_BYTES:
            yield from self._get(self._worker, theirs, ours, nbytes)
            return
        shares = [np.array_split(side, len(self._lanes)) for side in (theirs, ours)]
        outcomes = [
            lane.start(self._get(lane.worker, sources, targets, nbytes))
            for lane, sources, targets in zip(self._lanes, *shares, strict=True)
        ]
        while not all(outcome.done() for outcome in outcomes):
            yield ucx.ELSEWHERE
        for outcome in outcomes:
            outcome.result()

    def _connect(self, worker: ucx.Worker) -> None:
        worker.connect(self._rank, self._exposure.worker)
        keys = [worker.unpack(self._rank, region.key) for region in self._exposure.regions]
        self._keys[worker] = np.array(keys)

    def _get(
        self, worker: ucx.Worker, theirs: Addresses, ours: Addresses, nbytes: int
    ) -> ucx.Steps:
        joined = stretches(theirs, ours, nbytes)
        keys = self._keys[worker][np.searchsorted(self._starts, joined.theirs, "right") - 1]
        columns = joined.ours, joined.nbytes, joined.theirs, keys
        yield from worker.get(self._rank, *(column.tolist() for column in columns))
