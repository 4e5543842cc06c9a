"""Reads a sender's GPU memory through a mapping, where UCX's `cuda_ipc` transport reaches it.

One kernel then copies pool to pool, however scattered or different the two are.
"""

import ctypes
import os
import threading
from collections import Counter
from ctypes import byref, c_int, c_uint64, c_void_p

import torch
from msgspec.structs import replace

from kvrelay.core.errors import TransferError
from kvrelay.kernels import copy_cuda, cuda
from kvrelay.kernels.paged import Pages
from kvrelay.transfer import ucx
from kvrelay.transfer.exposure import Exposure, Region
from kvrelay.transfer.moves import Read
from kvrelay.transfer.plan import Blocks
from kvrelay.transfer.pool import Pool

# Letting a mapping go needs a function that is not in UCX's API: see `_unmap`.
SUPPORTED = ucx.VERSION[:2] == (1, 21)

# UCX maps a region once for the whole process, so links to one sender share it.
_users: Counter[int] = Counter()
_lock = threading.Lock()


class DeviceSource:
    """One sending rank, on a receiver. Creating, preparing and closing it block."""

    def __init__(self, exposure: Exposure, worker: ucx.Worker, rank: int, pool: Pool) -> None:
        self._exposure, self._pool = exposure, pool
        self._mapped: dict[Region, int] = {}
        self._groups: list[Pages] = []
        self._events: list[torch.cuda.Event] = []  # spare ones: a new one costs as much as a launch
        worker.connect(rank, exposure.worker)
        with _lock:
            for region in exposure.regions:
                key, here = c_void_p(worker.unpack(rank, region.key)), c_void_p()
                status = ucx.libucp.ucp_rkey_ptr(key, c_uint64(region.address), byref(here))
                if here.value and not ucx.failed(status):
                    self._mapped[region] = here.value
                    _users[here.value] += 1
        self.readable = len(self._mapped) == len(exposure.regions)

    def prepare(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        for group in self._exposure.groups:
            planes = [self._translate(plane) for plane in group.planes]
            self._groups.append(Pages(replace(group, planes=planes), self._pool.device))
            copy_cuda.prepare(self._groups[-1])
        torch.cuda.current_stream().synchronize()

    def read(self, move: Read, origin: Blocks, blocks: Blocks) -> ucx.Steps:
        ours = self._pool.groups[move.group]
        source = copy_cuda.Selection(self._groups[move.group], origin, move.origin_head)
        target = copy_cuda.Selection(ours.pages, blocks, move.first_head)
        shape = move.heads, len(blocks), ours.tokens_per_block
        copy_cuda.copy(source, target, *shape, move.skip, self._stream)
        copied = self._events.pop() if self._events else torch.cuda.Event()
        copied.record(self._stream)
        while not copied.query():
            yield None
        self._events.append(copied)

    def close(self) -> None:
        """No kernel and no UCX operation may still be reading."""
        with _lock:
            while self._mapped:
                region, here = self._mapped.popitem()
                _users[here] -= 1
                if not _users[here]:
                    del _users[here]
                    self._unmap(region.address, here)

    def _translate(self, address: int) -> int:
        for region, here in self._mapped.items():
            if 0 <= address - region.address < region.nbytes:
                return here + address - region.address
        raise TransferError("the sender's pool lies outside the memory that it exported")

    def _unmap(self, address: int, here: int) -> None:
        """UCX keeps whatever it has mapped until exit, and so a dead sender's pool stays allocated.

        It counts references and never drops some of its own, so drop them until it is gone.
        """
        pid, namespace = self._exposure.pid, self._exposure.pid_namespace
        if pid == os.getpid() and here == address:
            return  # our own memory
        unmap = ctypes.CDLL(ucx.loaded_module("libuct_cuda")).uct_cuda_ipc_unmap_memhandle
        unmap.argtypes = c_int, c_uint64, c_uint64, c_void_p, c_int, c_int
        mapping = cuda.buffer_id(here)
        while mapping and cuda.buffer_id(here) == mapping:
            if ucx.failed(unmap(pid, namespace, address, None, self._pool.device.index, False)):
                raise TransferError("UCX cannot unmap the sender's memory")
