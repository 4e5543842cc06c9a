"""A sending rank's pool, as it describes it to receivers that may be able to read it themselves."""

import ctypes
import os
from ctypes import byref, c_size_t, c_uint64, c_void_p

import msgspec
from msgspec import Struct

from kvrelay.core.errors import TransferError
from kvrelay.kernels import cuda
from kvrelay.kernels.paged import Addressing
from kvrelay.transfer import ucx
from kvrelay.transfer.pool import Pool

_PID_NAMESPACE = 3  # UCS_SYS_NS_TYPE_PID


class Region(Struct, array_like=True, frozen=True):
    """One allocation of the sender's, with UCX's key to it."""

    address: int
    nbytes: int
    key: bytes


class Exposure(Struct, array_like=True, frozen=True):
    worker: bytes  # its UCX address
    pid: int
    pid_namespace: int
    regions: list[Region]  # in order of address
    groups: list[Addressing]

    @classmethod
    def decode(cls, exposed: bytes) -> "Exposure":
        return msgspec.msgpack.decode(ucx.unsealed(exposed), type=cls)


def expose(pool: Pool, staging: int, worker: ucx.Worker) -> bytes:
    """Blocks."""
    slabs = [slab for group in pool.groups for slab in group.slabs]
    if pool.device.type == "cuda":
        # Staging too: UCX maps it for packed messages, and so it is let go with the rest.
        spans = set(map(cuda.allocation_of, [staging, *(slab.data_ptr() for slab in slabs)]))
    else:
        spans = {(s.untyped_storage().data_ptr(), s.untyped_storage().nbytes()) for s in slabs}
    libucs = ctypes.CDLL("libucs.so.0")
    libucs.ucs_sys_get_ns.restype = c_uint64
    process = os.getpid(), libucs.ucs_sys_get_ns(_PID_NAMESPACE)
    regions = [Region(*span, _key(*span)) for span in sorted(spans)]
    groups = [group.pages.addressing for group in pool.groups]
    return ucx.sealed(msgspec.msgpack.encode(Exposure(worker.address, *process, regions, groups)))


def _key(address: int, nbytes: int) -> bytes:
    """For `cma` and `cuda_ipc`, whose keys outlast the registration.

    That must not be kept: a failed send would wait for it, and then call into a destroyed worker.
    """
    context, handle, key, size = ucx.context_handle(), c_void_p(), c_void_p(), c_size_t()
    params = (c_uint64 * 8)(0b11, address, nbytes)  # ucp_mem_map_params_t: address and length
    if ucx.failed(ucx.libucp.ucp_mem_map(context, params, byref(handle))):
        raise TransferError("UCX cannot register the pool")
    try:
        if ucx.failed(ucx.libucp.ucp_rkey_pack(context, handle, byref(key), byref(size))):
            raise TransferError("UCX cannot make a key for the pool")
        packed = ctypes.string_at(key, size.value)
        ucx.libucp.ucp_rkey_buffer_release(key)
        return packed
    finally:
        ucx.libucp.ucp_mem_unmap(context, handle)
