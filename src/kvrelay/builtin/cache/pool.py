"""The tensors that hold one rank's KV, on its device and in the host tier."""

import functools
import logging
import weakref
from collections.abc import Iterable, Sequence

import psutil
import torch

from kvrelay.builtin.cache.ops import Copy, Move, Offload, Onboard, Poison, PoolOp
from kvrelay.builtin.cache.quota import PoolSize
from kvrelay.core.config import KVCacheConfig
from kvrelay.core.errors import ConfigError
from kvrelay.core.layout import KVLayout
from kvrelay.kernels import cuda
from kvrelay.kernels.paged import allocate
from kvrelay.transfer import Pool

log = logging.getLogger(__name__)

DEFAULT_CPU_BUDGET = 1 << 30

_kept: list["_Memory"] = []  # never freed, since the GPU may still be using it


def memory_budget(config: KVCacheConfig, device: torch.device | str) -> int:
    """The bytes that a pool may take now. Ask once the model is loaded."""
    if torch.device(device).type == "cuda":
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info(device)[0] * config.free_gpu_memory_fraction)
    budget = int(psutil.virtual_memory().available * config.free_gpu_memory_fraction)
    # A host's memory has other users, so a pool takes much of it only when asked to.
    return budget if config.max_tokens else min(budget, DEFAULT_CPU_BUDGET)


class KVPool:
    """For each group, `[blocks, layers, parts, heads, tokens_per_block, head_dim]`."""

    def __init__(
        self, layout: KVLayout, size: PoolSize, heads: Sequence[int], device: torch.device | str
    ) -> None:
        self.layout, self.size = layout, size
        self._memory = memory = _Memory(torch.empty(0, device=device).device)
        self.device, self.tensors = memory.device, memory.on_device
        self._finalizer = weakref.finalize(self, memory.release_forgotten)
        self._finalizer.atexit = False
        try:
            for index, (group, count) in enumerate(zip(layout.groups, heads, strict=True)):
                block = (group.layers, group.parts, count, layout.tokens_per_block, group.head_dim)
                dtype = getattr(torch, layout.dtype)
                memory.add(block, dtype, size.blocks[index], size.host_blocks[index])
        except (RuntimeError, OSError) as error:
            self.shutdown()
            raise ConfigError(
                f"cannot allocate the KV cache ({error}): lower max_tokens, "
                "free_gpu_memory_fraction or host_cache_size"
            ) from error

    def apply(self, ops: Iterable[PoolOp]) -> None:
        """Queue `ops`, in order, on the current stream."""
        for op in ops:
            device, host = self.tensors[op.group], self._memory.on_host[op.group]
            match op:
                case Poison(blocks=blocks):
                    device.index_fill_(0, torch.tensor(blocks, device=self.device), torch.nan)
                case Copy():
                    _move(op, device, device)
                case Offload():
                    _move(op, device, host)
                case Onboard():
                    _move(op, host, device)

    def shutdown(self) -> None:
        """Return the memory, but for tensors that someone else still refers to. Repeatable."""
        if self._finalizer.detach():
            self._memory.release()


class _Memory:
    """What a pool owns, apart from the pool so that a finalizer can hold it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_device: list[torch.Tensor] = []
        self.on_host: list[torch.Tensor] = []
        self._pinned: list[torch.Tensor] = []

    def add(self, block: Sequence[int], dtype: torch.dtype, blocks: int, host_blocks: int) -> None:
        self.on_device.append(allocate((blocks, *block), dtype, self.device))
        self.on_host.append(host := allocate((host_blocks, *block), dtype, "cpu"))
        if self.device.type == "cuda" and host_blocks:
            # torch's own pinned allocator rounds up to a power of two, and keeps what is freed.
            with torch.cuda.device(self.device):
                status = torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)
            torch.cuda.check_error(status)
            self._pinned.append(host)

    def release(self) -> bool:
        """False if the driver is gone. Then, and after any other error, the memory is kept."""
        try:
            if self.device.type == "cuda":
                self._release_from_gpu()
        except RuntimeError as error:
            _kept.append(self)
            if not cuda.is_driver_gone(error):
                raise
            _report_driver_gone()
            return False
        self.on_device.clear()
        self.on_host.clear()
        return True

    def release_forgotten(self) -> None:
        try:
            if self.release():
                log.warning("a pool was collected without KVPool.shutdown(); freed its memory")
        except RuntimeError:  # a finalizer has no caller to raise it to
            log.exception("a pool was collected without KVPool.shutdown(), and cannot be freed")

    def _release_from_gpu(self) -> None:
        with cuda.keeping_context(), torch.cuda.device(self.device):
            # This also gives the thread a context, if it has none.
            torch.cuda.synchronize()
            while self._pinned:
                torch.cuda.check_error(
                    torch.cuda.cudart().cudaHostUnregister(self._pinned[-1].data_ptr())
                )
                self._pinned.pop()
            self.on_device.clear()
            torch.cuda.empty_cache()


@functools.cache  # so that it is said once, however many pools there are
def _report_driver_gone() -> None:
    log.warning("the CUDA driver has shut down; keeping the KV cache's memory until exit")


def _move(op: Move, source: torch.Tensor, target: torch.Tensor) -> None:
    """One copy for each stretch of blocks that is consecutive on both sides."""
    reads, writes, first = op.sources, op.targets, 0
    for stop, (read, write) in enumerate(zip(reads, writes, strict=True), 1):
        if stop == len(reads) or (reads[stop], writes[stop]) != (read + 1, write + 1):
            stretch = source[reads[first] : read + 1]
            target[writes[first] : write + 1].copy_(stretch, non_blocking=True)
            first = stop


def transfer_pool(pool: KVPool) -> Pool:
    """The same memory, as the transfer sees it."""
    groups = pool.layout.groups
    return Pool(*pool.tensors, windows=[g.window for g in groups], heads=[g.heads for g in groups])
