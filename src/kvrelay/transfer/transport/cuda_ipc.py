"""CUDA IPC: another process's GPU memory, mapped into this one.

The calling thread needs a current CUDA context. Closing a connection unmaps the memory, so a dead
peer's pool goes back to the device.
"""

import ctypes
import os
import secrets
import threading
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from kvrelay.core.cuda import checked, driver
from kvrelay.core.errors import TransferError
from kvrelay.transfer.transport import environment
from kvrelay.transfer.transport.interface import (
    MIB,
    Addresses,
    Exposure,
    MappedConnection,
    Pieces,
    Region,
    Regions,
    Transport,
)

_HANDLE_BYTES = 64  # CU_IPC_HANDLE_SIZE
_PackedHandle = Annotated[bytes, msgspec.Meta(min_length=_HANDLE_BYTES)]
_INTERPRETER = secrets.token_hex(8)


class _Allocations(msgspec.Struct, array_like=True):
    process: str
    allocations: list[tuple[Region, _PackedHandle]]  # each with its handle


class IpcExposure(Exposure):
    def __init__(self, regions: Sequence[Region]) -> None:
        allocations = []
        for allocation in {_allocation_of(region) for region in regions}:
            (handle,) = _call("cuIpcGetMemHandle", allocation.address)
            allocations.append((allocation, ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)))
        self.descriptor = msgspec.msgpack.encode(_Allocations(_process(), allocations))

    def close(self) -> None:
        """CUDA cannot take a handle back."""


class IpcConnection(MappedConnection):
    name = "cuda_ipc"

    def __init__(self, descriptor: bytes, ours: Sequence[Region], stop: threading.Event) -> None:
        peer = msgspec.msgpack.decode(descriptor, type=_Allocations)
        handles = dict(peer.allocations)
        self._theirs = Regions(list(handles))
        self._mappings: list[int] = []
        self._shifts = np.zeros(len(handles), np.int64)
        if peer.process == _process():  # CUDA maps no memory into the process that owns it
            return
        try:
            for index, allocation in enumerate(self._theirs.sorted):
                self._mappings.append(here := _map(handles[allocation]))
                self._shifts[index] = here - allocation.address
        except BaseException:
            self.close()
            raise

    def locate(self, theirs: Addresses, nbytes: Addresses) -> Addresses:
        return theirs + self._shifts[self._theirs.holding(theirs, nbytes)]

    def read(self, pieces: Pieces) -> None:
        columns = pieces.ours, self.locate(pieces.theirs, pieces.nbytes), pieces.nbytes
        stream = driver().CU_STREAM_PER_THREAD
        try:
            for copy in np.stack(columns, 1).tolist():
                _call("cuMemcpyDtoDAsync", *copy, stream)
        finally:
            _call("cuStreamSynchronize", stream)

    def close(self) -> None:
        while self._mappings:
            _call("cuIpcCloseMemHandle", self._mappings.pop())


def _allocation_of(region: Region) -> Region:
    """A handle stands for a whole allocation."""
    start, nbytes = _call("cuMemGetAddressRange", region.address)
    return Region(int(start), nbytes, region.gpu)


def _map(packed: bytes) -> int:
    handle = driver().CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), packed, _HANDLE_BYTES)
    flags = driver().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    (address,) = _call("cuIpcOpenMemHandle", handle, flags)
    return int(address)


def _process() -> str:
    return f"{_INTERPRETER}-{os.getpid()}"


def _call(function: str, *arguments: object) -> tuple[Any, ...]:
    try:
        return checked(getattr(driver(), function)(*arguments))
    except RuntimeError as error:
        raise TransferError(f"{function} failed: {error}") from None


TRANSPORT = Transport(
    "cuda_ipc",
    IpcExposure,
    IpcConnection,
    frozenset(["cuda"]),
    crosses_hosts=False,
    shortest_piece=0,  # a kernel reads through the mapping, however short the pieces are
    connections=1,
    read_bytes=128 * MIB,
    is_allowed=lambda: environment.is_allowed("cuda_ipc"),
    maps=True,
)
