"""A sending rank's pool as it describes it to receivers, and as a receiving rank then reads it."""

import msgspec
import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace

from kvrelay.core.errors import TransferError
from kvrelay.kernels.copy_cuda import Selection, copy, prepare
from kvrelay.kernels.paged import Addressing, Pages
from kvrelay.transfer import ucx
from kvrelay.transfer.mapping import Export, Mapping, Region
from kvrelay.transfer.moves import Read
from kvrelay.transfer.pool import Pool


class Exposure(Struct, array_like=True, frozen=True):
    worker: bytes  # its UCX address
    regions: list[Region]
    groups: list[Addressing]


def export(pool: Pool, staging: int) -> Export:
    """Staging too, which UCX maps for packed messages: so that is let go with the rest."""
    return Export([staging, *(slab.data_ptr() for group in pool.groups for slab in group.slabs)])


def expose(pool: Pool, exported: Export, worker: ucx.Worker) -> bytes:
    groups = [group.pages.addressing for group in pool.groups]
    return ucx.sealed(msgspec.msgpack.encode(Exposure(worker.address, exported.regions, groups)))


class Source:
    """One sending rank, on a receiver. Creating and closing it block."""

    def __init__(self, exposed: bytes, worker: ucx.Worker, rank: int, pool: Pool) -> None:
        self._exposure = msgspec.msgpack.decode(ucx.unsealed(exposed), type=Exposure)
        self._pool = pool
        endpoint = worker.connect(rank, self._exposure.worker)
        self.mapping = Mapping(endpoint, self._exposure.regions, pool.device.index)
        self._groups: list[Pages] = []

    def prepare(self) -> bool:
        """Whether its pool can be read from here."""
        if self.mapping.complete:
            for group in self._exposure.groups:
                planes = [self.mapping.translate(plane) for plane in group.planes]
                self._groups.append(Pages(replace(group, planes=planes), self._pool.device))
                prepare(self._groups[-1])
            torch.cuda.current_stream().synchronize()
        return self.mapping.complete

    def read(self, move: Read, stream: torch.cuda.Stream) -> None:
        theirs, ours = self._groups[move.group], self._pool.groups[move.group].pages
        origin, blocks = np.frombuffer(move.origin, np.int32), np.frombuffer(move.blocks, np.int32)
        # A read out of bounds would take the whole CUDA context down.
        if origin.view(np.uint32).max() >= theirs.addressing.blocks:
            raise TransferError("the sender named a block outside its pool")
        copy(
            Selection(theirs, origin, move.origin_head),
            Selection(ours, blocks, move.first_head),
            heads=move.heads,
            count=len(blocks),
            tokens_per_block=ours.addressing.tokens_per_block,
            skip=move.skip,
            stream=stream,
        )
