"""Proves that a new lane carries the right bytes, before it carries KV.

A transport may connect and still read something else: with the IOMMU on, a GPU that reads another
over PCIe can get zeros, and no error.
"""

import asyncio
from collections.abc import Callable
from functools import partial

import numpy as np

from kvrelay.core.errors import TransferError
from kvrelay.transfer.data import sample
from kvrelay.transfer.data.choice import Method
from kvrelay.transfer.data.lane import Lane
from kvrelay.transfer.data.mapped import MappedReader
from kvrelay.transfer.data.requests import SenderRank
from kvrelay.transfer.data.sample import CHUNK_BLOCKS, GROUP, ROUTE, TOKENS, Sample
from kvrelay.transfer.geometry.chunks import Chunk
from kvrelay.transfer.geometry.pieces import Pattern
from kvrelay.transfer.transport.interface import MappedConnection

_BLOCKS_READ = 2 * CHUNK_BLOCKS  # so a packed read uses both halves of each slot


class Probe:
    """Reads one sending rank's sample into ours. Every method blocks."""

    def __init__(self, ours: Sample, sender: SenderRank, loop: asyncio.AbstractEventLoop) -> None:
        self._ours, self._theirs, self._loop = ours, sender.groups[GROUP], loop
        self._pattern = sample.pattern(sender.seed)

    def check(self, method: Method, lane: Lane) -> None:
        """Raises TransferError unless each way in which `method` reads gives the sender's bytes."""
        if method.direct:
            self._compare("direct", partial(self._read_direct, lane))
        if method.slot_bytes:
            self._compare("packed", partial(self._read_packed, lane))

    def _compare(self, way: str, read: Callable[[Chunk], None]) -> None:
        # A new order each time, so that what an earlier probe has left in a slot cannot pass.
        order = np.random.default_rng().permutation(sample.BLOCKS).astype(np.int32)
        expected = self._pattern[order]
        self._ours.write(~expected)
        read(Chunk(order[:_BLOCKS_READ], np.arange(_BLOCKS_READ, dtype=np.int32), 0))
        found, expected = self._ours.read()[:_BLOCKS_READ], expected[:_BLOCKS_READ]
        if wrong := np.count_nonzero(found != expected):
            what = f"{wrong} wrong bytes of {found.nbytes}" if found.any() else "only zeros"
            raise TransferError(f"a {way} read of a test pattern gave {what}")

    def _read_direct(self, lane: Lane, chunk: Chunk) -> None:
        pool, connection = self._ours.pool, lane.connection
        if isinstance(connection, MappedConnection):
            mapped = MappedReader(
                pool, {GROUP: self._theirs}, {GROUP: ROUTE}, connection, self._loop
            )
            mapped.read_and_wait(GROUP, chunk)
        else:
            pattern = Pattern(self._theirs, pool.groups[GROUP].addressing, ROUTE)
            connection.read(pattern.pieces(chunk))

    def _read_packed(self, lane: Lane, chunk: Chunk) -> None:
        lane.read_packed(ROUTE, list(chunk.split(CHUNK_BLOCKS, TOKENS, TOKENS)))
