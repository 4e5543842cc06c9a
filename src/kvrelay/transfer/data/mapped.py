"""Reads a sender's GPU pool through a mapping. One kernel copies and converts, pool to pool."""

import asyncio
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from kvrelay.core.layout import Addressing
from kvrelay.kernels.copy_cuda import Copier, Heads, SummingCopier
from kvrelay.kernels.paged import Pages
from kvrelay.transfer.data.device import when_done
from kvrelay.transfer.geometry.chunks import Chunk
from kvrelay.transfer.geometry.routes import Route
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.transport.interface import MappedConnection


class _Copy(NamedTuple):
    job: int
    group: int
    chunk: Chunk
    on_end: Callable[[str | None], None]


class MappedReader:
    """Making it and `wait` block. The rest runs on the event loop, where a launch is quickest.

    Reads that come while a kernel runs share the next launch.
    """

    def __init__(
        self,
        pool: Pool,
        theirs: Mapping[int, Addressing],
        routes: Mapping[int, Route],
        connection: MappedConnection,
        loop: asyncio.AbstractEventLoop,
        *,
        sums: bool = False,
    ) -> None:
        self._loop, self._stream = loop, torch.cuda.Stream(pool.device, priority=-1)
        with torch.cuda.stream(self._stream):
            self._theirs = {g: Pages(_located(theirs[g], connection), pool.device) for g in routes}
            ours = {g: pool.layers(g, r.target_layer, r.layers).pages for g, r in routes.items()}
        self._copiers = {
            group: (SummingCopier if sums else Copier)(
                Heads(self._theirs[group], route.source_head),
                Heads(ours[group], route.target_head),
                route.heads,
                pool.layout.block_size(group),
                self._stream,
            )
            for group, route in routes.items()
        }
        self._converts = {
            g for g in routes if theirs[g].tokens_per_block != pool.layout.block_size(g)
        }
        self._check_unmoved = pool.check_unmoved
        self._waiting: list[_Copy] = []
        self._running: list[_Copy] = []
        self._error: str | None = None

    def read(
        self, job: int, group: int, chunk: Chunk, on_end: Callable[[str | None], None]
    ) -> None:
        self._waiting.append(_Copy(job, group, chunk, on_end))
        if not self._running:
            self._launch()

    def read_and_wait(self, group: int, chunk: Chunk) -> None:
        """For a thread that has the reader to itself."""
        try:
            self._copiers[group].copy(chunk.theirs, chunk.ours, len(chunk.ours), chunk.skip)
        finally:
            self._stream.synchronize()

    def read_summing(self, group: int, chunk: Chunk) -> Callable[[], int]:
        """Likewise, but it only begins. The call waits, and gives the checksum of what was read."""
        self._check_unmoved()
        copier = self._copiers[group]
        assert isinstance(copier, SummingCopier)
        try:
            copier.copy(chunk.theirs, chunk.ours, len(chunk.ours), chunk.skip)
        except BaseException:
            self._stream.synchronize()
            raise
        return copier.checksum

    def cancel(self, job: int | None) -> None:
        """Drop the reads of that job, or of all, that have not been launched."""
        waiting, self._waiting = self._waiting, []
        for copy in waiting:
            if job in (None, copy.job):
                copy.on_end("it was cancelled")
            else:
                self._waiting.append(copy)

    def wait(self) -> None:
        self._stream.synchronize()

    def finish(self) -> None:
        """The launch has ended."""
        ended, error, self._running = self._running, self._error, []
        if self._waiting:
            self._launch()
        for copy in ended:
            copy.on_end(error)

    def _launch(self) -> None:
        self._running, self._waiting, self._error = self._waiting, [], None
        try:
            for group, copier in self._copiers.items():
                chunks = [copy.chunk for copy in self._running if copy.group == group]
                if len(chunks) > 1 and group not in self._converts:
                    theirs, ours, _ = zip(*chunks, strict=True)
                    chunks = [Chunk(np.concatenate(theirs), np.concatenate(ours), 0)]
                for chunk in chunks:
                    copier.copy(chunk.theirs, chunk.ours, len(chunk.ours), chunk.skip)
        except Exception as error:  # whatever it was, the blocks must come back
            self._error = str(error)
        when_done(self._loop, self._stream, self.finish, self._fail)

    def _fail(self, error: Exception) -> None:
        """CUDA has given the context up, so none of its kernels runs any more."""
        self._error = str(error)
        self.finish()


def _located(group: Addressing, connection: MappedConnection) -> Addressing:
    last_block = (group.blocks - 1) * group.block_stride
    last_row = (group.heads - 1) * group.head_stride + (
        group.tokens_per_block - 1
    ) * group.token_stride
    lengths = np.full(len(group.planes), last_block + last_row + group.row_bytes)
    return replace(group, planes=connection.locate(np.array(group.planes), lengths).tolist())
