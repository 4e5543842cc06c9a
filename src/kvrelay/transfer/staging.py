"""The fixed ring of buffers that packed messages pass through, and the stream that fills them."""

from collections import Counter

import numpy as np
import torch

from kvrelay.core.config import TransceiverConfig
from kvrelay.kernels import copy, copy_cuda
from kvrelay.kernels.paged import allocate
from kvrelay.transfer.moves import Receive, Send
from kvrelay.transfer.plan import COSTS, MIB
from kvrelay.transfer.pool import Pool


def slot_bytes(pool: Pool, config: TransceiverConfig) -> int:
    return config.staging_mib * MIB // COSTS[pool.device.type].slots


class Slot:
    def __init__(self, memory: torch.Tensor, stream: torch.cuda.Stream | None) -> None:
        self.memory = memory
        self.address = memory.data_ptr()
        self._stream = stream
        self._event = torch.cuda.Event() if stream else None

    def gather(self, pool: Pool, move: Send) -> None:
        copy.gather(
            pool.groups[move.group],
            *_selection(move),
            self.memory,
            count=move.count,
            tokens_per_block=move.tokens_per_block,
            skip=move.skip,
            stream=self._stream,
        )
        self._record()

    def scatter(self, pool: Pool, move: Receive) -> None:
        copy.scatter(pool.groups[move.group], *_selection(move), self.memory, stream=self._stream)
        self._record()

    def busy(self) -> bool:
        return self._event is not None and not self._event.query()

    def _record(self) -> None:
        if self._event is not None:
            self._event.record(self._stream)


class Staging:
    def __init__(self, pool: Pool, config: TransceiverConfig) -> None:
        self.slot_bytes = slot_bytes(pool, config)
        slots = COSTS[pool.device.type].slots
        memory = allocate((slots, self.slot_bytes), torch.uint8, pool.device)
        # High priority, so that a gather runs between prefill's kernels and not after them.
        stream = torch.cuda.Stream(pool.device, priority=-1) if memory.is_cuda else None
        self.address, self.stream = memory.data_ptr(), stream
        self._free = [Slot(slot, stream) for slot in memory]
        self._held: Counter[int] = Counter()
        if stream:
            for group in pool.groups:
                copy_cuda.prepare(group.pages)
            torch.cuda.current_stream(pool.device).synchronize()

    def take(self, channel: int) -> Slot | None:
        """A channel gets at most half of what the others leave, so a frozen one starves nobody."""
        if self._held[channel] >= len(self._free):
            return None
        self._held[channel] += 1
        return self._free.pop()

    def give_back(self, channel: int, slot: Slot) -> None:
        self._held[channel] -= 1
        if not self._held[channel]:
            del self._held[channel]
        self._free.append(slot)

    def release(self) -> None:
        """Free the ring, but for any slot that may still be written."""
        cuda = any(slot.memory.is_cuda for slot in self._free)
        self._free.clear()
        if cuda:
            torch.cuda.empty_cache()


def _selection(move: Send | Receive) -> tuple[copy.Blocks, range]:
    return np.frombuffer(move.blocks, np.int32), range(
        move.first_head, move.first_head + move.heads
    )
