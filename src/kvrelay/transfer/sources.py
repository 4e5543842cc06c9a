"""The sending ranks of one link, where this rank reads their pools itself."""

from collections.abc import Callable

import numpy as np
import torch

from kvrelay.core.errors import TransferError
from kvrelay.transfer import ucx
from kvrelay.transfer.cma import HostSource
from kvrelay.transfer.cuda_ipc import DeviceSource
from kvrelay.transfer.exposure import Exposure
from kvrelay.transfer.lanes import LANES, Lane
from kvrelay.transfer.moves import Read
from kvrelay.transfer.pool import Pool


class Sources:
    """All but `read` block."""

    def __init__(
        self, pool: Pool, stream: torch.cuda.Stream | None, wake: Callable[[], None]
    ) -> None:
        self._pool, self._stream, self._wake = pool, stream, wake
        self._exposures: dict[int, Exposure] = {}
        self._sources: dict[int, HostSource | DeviceSource] = {}
        self._lanes: list[Lane] = []

    def connect(self, worker: ucx.Worker, exposures: list[bytes]) -> bool:
        """Whether all of them can be read from here."""
        if self._sources:
            raise TransferError("the sender exposed its pool twice")
        kind = DeviceSource if self._stream else HostSource
        for rank, exposed in enumerate(exposures):
            if exposed:
                self._exposures[rank] = Exposure.decode(exposed)
                self._sources[rank] = kind(self._exposures[rank], worker, rank, self._pool)
        if not all(source.readable for source in self._sources.values()):
            return False
        for source in self._sources.values():
            if isinstance(source, HostSource):
                self._lanes += (Lane(self._wake) for _ in range(LANES - len(self._lanes)))
                source.prepare(self._lanes)
            elif self._stream:
                source.prepare(self._stream)
        return True

    def read(self, move: Read) -> ucx.Steps:
        origin, blocks = np.frombuffer(move.origin, np.int32), np.frombuffer(move.blocks, np.int32)
        # On a GPU, a read out of bounds would take the whole CUDA context down.
        if origin.view(np.uint32).max() >= self._exposures[move.source].groups[move.group].blocks:
            raise TransferError("the sender named a block outside its pool")
        return self._sources[move.source].read(move, origin, blocks)

    def stop(self) -> None:
        for lane in self._lanes:
            lane.destroy()

    def close(self) -> None:
        """After `stop`, and once the device is idle."""
        for source in self._sources.values():
            if isinstance(source, DeviceSource):
                source.close()
