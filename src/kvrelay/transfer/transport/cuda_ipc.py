"""CUDA IPC: another process's GPU memory, mapped into this one.

The calling thread needs a current CUDA context. Closing a connection unmaps the memory, so a dead
peer's pool goes back to the device.
"""

import ctypes
import functools
import os
import secrets
import threading
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p

import msgspec
import numpy as np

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

_LAZY_PEER_ACCESS = 1  # CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
_THIS_THREADS_STREAM = c_void_p(2)  # CU_STREAM_PER_THREAD
_INTERPRETER = secrets.token_hex(8)


class _Handle(ctypes.Structure):
    """CUipcMemHandle."""

    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class _Allocations(msgspec.Struct, array_like=True):
    process: str
    allocations: list[tuple[Region, bytes]]  # each with its handle


class IpcExposure(Exposure):
    def __init__(self, regions: Sequence[Region]) -> None:
        allocations = []
        for allocation in {_allocation_of(region) for region in regions}:
            _call("cuIpcGetMemHandle", byref(handle := _Handle()), c_uint64(allocation.address))
            allocations.append((allocation, bytes(handle)))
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
                here, handle = c_uint64(), _Handle.from_buffer_copy(handles[allocation])
                _call("cuIpcOpenMemHandle_v2", byref(here), handle, _LAZY_PEER_ACCESS)
                self._mappings.append(here.value)
                self._shifts[index] = here.value - allocation.address
        except BaseException:
            self.close()
            raise

    def locate(self, theirs: Addresses, nbytes: Addresses) -> Addresses:
        return theirs + self._shifts[self._theirs.holding(theirs, nbytes)]

    def read(self, pieces: Pieces) -> None:
        columns = pieces.ours, self.locate(pieces.theirs, pieces.nbytes), pieces.nbytes
        try:
            for target, source, nbytes in np.stack(columns, 1).tolist():
                copy = c_uint64(target), c_uint64(source), c_size_t(nbytes)
                _call("cuMemcpyDtoDAsync_v2", *copy, _THIS_THREADS_STREAM)
        finally:
            _call("cuStreamSynchronize", _THIS_THREADS_STREAM)

    def close(self) -> None:
        while self._mappings:
            _call("cuIpcCloseMemHandle", c_uint64(self._mappings.pop()))


def _allocation_of(region: Region) -> Region:
    """A handle stands for a whole allocation."""
    start, nbytes = c_uint64(), c_size_t()
    _call("cuMemGetAddressRange_v2", byref(start), byref(nbytes), c_uint64(region.address))
    return Region(start.value, nbytes.value, region.gpu)


def _process() -> str:
    return f"{_INTERPRETER}-{os.getpid()}"


def _call(function: str, *arguments: object) -> None:
    if status := _driver()[function](*arguments):
        _driver().cuGetErrorString(status, byref(text := ctypes.c_char_p()))
        raise TransferError(f"{function} failed: {(text.value or b'').decode()}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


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
