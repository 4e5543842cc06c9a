"""Maps a sender's GPU memory into a receiver that can reach it by UCX's `cuda_ipc`.

The receiver then copies pool to pool in one kernel, however scattered or different the two are.
UCXX has no remote keys, so this calls UCX itself.
"""

import ctypes
import functools
import os
import threading
from collections import Counter
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from msgspec import Struct

from kvrelay.core.errors import TransferError
from kvrelay.transfer import ucx

# Letting a mapping go needs a function that is not in UCX's API: see `_unmap`.
SUPPORTED = ucx.VERSION[:2] == (1, 21)

_PID_NAMESPACE = 3  # UCS_SYS_NS_TYPE_PID
_BUFFER_ID = 7  # CU_POINTER_ATTRIBUTE_BUFFER_ID

# UCX maps a region once for the whole process, so channels to one sender share it.
_users: Counter[int] = Counter()
_lock = threading.Lock()


class Region(Struct, array_like=True, frozen=True):
    """One CUDA allocation of the sender's."""

    pid: int
    pid_namespace: int
    address: int
    nbytes: int
    key: bytes


class Export:
    """The allocations that contain these addresses, registered with UCX until `close`."""

    def __init__(self, addresses: list[int]) -> None:
        self.regions: list[Region] = []
        self._handles: list[c_void_p] = []
        libucs = ctypes.CDLL("libucs.so.0")
        libucs.ucs_sys_get_ns.restype = c_uint64
        owner = os.getpid(), libucs.ucs_sys_get_ns(_PID_NAMESPACE)
        for address, nbytes in set(map(_allocation, addresses)):
            self.regions.append(Region(*owner, address, nbytes, self._register(address, nbytes)))

    def close(self) -> None:
        while self._handles:
            ucx.libucp.ucp_mem_unmap(ucx.context_handle(), self._handles.pop())

    def _register(self, address: int, nbytes: int) -> bytes:
        context, handle, key, size = ucx.context_handle(), c_void_p(), c_void_p(), c_size_t()
        params = (c_uint64 * 8)(0b11, address, nbytes)  # ucp_mem_map_params_t: address and length
        if _failed(ucx.libucp.ucp_mem_map(context, params, byref(handle))):
            raise TransferError("UCX cannot register the pool")
        self._handles.append(handle)
        if _failed(ucx.libucp.ucp_rkey_pack(context, handle, byref(key), byref(size))):
            raise TransferError("UCX cannot make a key for the pool")
        packed = ctypes.string_at(key, size.value)
        ucx.libucp.ucp_rkey_buffer_release(key)
        return packed


class Mapping:
    """A sender's regions in this process, until `close`. Both ends of its life block."""

    def __init__(self, endpoint: int, regions: list[Region], device: int) -> None:
        self._device = device
        self._mapped: dict[Region, int] = {}
        with _lock:
            for region in regions:
                if here := _map(endpoint, region):
                    self._mapped[region] = here
                    _users[here] += 1
        self.complete = len(self._mapped) == len(regions)

    def translate(self, address: int) -> int:
        for region, here in self._mapped.items():
            if 0 <= address - region.address < region.nbytes:
                return here + address - region.address
        raise TransferError("the sender's pool lies outside the memory that it exported")

    def close(self) -> None:
        """No kernel and no UCX operation may still be reading."""
        with _lock:
            while self._mapped:
                region, here = self._mapped.popitem()
                _users[here] -= 1
                if not _users[here]:
                    del _users[here]
                    _unmap(region, here, self._device)


def _map(endpoint: int, region: Region) -> int | None:
    key, here = c_void_p(), c_void_p()
    if _failed(ucx.libucp.ucp_ep_rkey_unpack(c_void_p(endpoint), region.key, byref(key))):
        return None
    status = ucx.libucp.ucp_rkey_ptr(key, c_uint64(region.address), byref(here))
    ucx.libucp.ucp_rkey_destroy(key)
    return None if _failed(status) else here.value


def _unmap(region: Region, here: int, device: int) -> None:
    """UCX keeps whatever it has mapped until exit, and so a dead sender's pool stays allocated.

    It counts references and never drops some of its own, so drop them until the mapping is gone.
    """
    if region.pid == os.getpid() and here == region.address:
        return  # our own memory
    unmap = ctypes.CDLL(ucx.loaded_module("libuct_cuda")).uct_cuda_ipc_unmap_memhandle
    unmap.argtypes = c_int, c_uint64, c_uint64, c_void_p, c_int, c_int
    mapping = _buffer_id(here)
    while mapping and _buffer_id(here) == mapping:
        if _failed(unmap(region.pid, region.pid_namespace, region.address, None, device, False)):
            raise TransferError("UCX cannot unmap the sender's memory")


def _allocation(address: int) -> tuple[int, int]:
    base, nbytes = c_uint64(), c_size_t()
    if _driver().cuMemGetAddressRange_v2(byref(base), byref(nbytes), c_uint64(address)):
        raise TransferError("the pool is not in memory that CUDA allocated")
    return base.value, nbytes.value


def _buffer_id(address: int) -> int | None:
    """Unlike an address, it is never used again."""
    number = c_uint64()
    failed = _driver().cuPointerGetAttribute(byref(number), _BUFFER_ID, c_uint64(address))
    return None if failed else number.value


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _failed(status: int) -> bool:
    return bool(status & 0xFF)  # ucs_status_t is one byte
