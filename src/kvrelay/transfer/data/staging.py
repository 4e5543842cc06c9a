"""Packing: gathers KV into one stretch of memory, and scatters it from one."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

import numpy as np
import torch

from kvrelay.core.errors import TransferError
from kvrelay.kernels import copy
from kvrelay.kernels.paged import Paged, allocate
from kvrelay.transfer.data.device import side_stream
from kvrelay.transfer.data.requests import Selection
from kvrelay.transfer.geometry.chunks import Blocks, are_within
from kvrelay.transfer.geometry.routes import Route
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.transport.interface import Region, Transport

GPU_CHECKSUM_BYTES = 1 << 30  # at a time. A GPU sums them where they lie, and a CPU gathers them


class Slot:
    """A buffer that one socket has to itself, so a frozen peer can keep only its own.

    It has two halves of `nbytes`, so that the GPU can work on one while the other travels.
    """

    def __init__(self, pool: Pool, transport: Transport, nbytes: int) -> None:
        self._pool, self._stream = pool, side_stream(pool.device)
        if "cpu" not in transport.memory:
            memory = torch.empty(2, nbytes, dtype=torch.uint8, device=pool.device)
            assert self._stream
            # torch hands out memory that kernels on the current stream may still be using.
            self._stream.wait_stream(torch.cuda.current_stream(pool.device))
        elif self._stream:  # kernels reach pinned memory themselves
            memory = torch.empty(2, nbytes, dtype=torch.uint8, pin_memory=True)
        else:
            memory = allocate([2, nbytes], torch.uint8, "cpu")
        self._halves = memory.unbind()
        self.region = Region(memory.data_ptr(), memory.nbytes, pool.gpu if memory.is_cuda else None)

    def gathering(self, half: int, selection: Selection) -> Callable[[], None]:
        packed = self._halves[half]
        return copy.gathering(
            excerpt_of(self._pool, selection, packed.nbytes), packed, self._stream
        )

    def scattering(self, half: int, route: Route, blocks: Blocks) -> Callable[[], None]:
        paged, heads = our_share(self._pool, route)
        return copy.scattering(paged, blocks, heads, self._halves[half], stream=self._stream)

    def buffer(self, half: int, nbytes: int) -> memoryview:
        """Of a slot in host memory."""
        return self._halves[half].numpy().data[:nbytes]

    def stream(self, selections: Sequence[Selection]) -> Iterator[memoryview]:
        """Each selection, packed. The next is being gathered while the caller sends one.

        All is prepared first: after each large copy the caches are cold, and Python is slow.
        """
        gathers, buffers = [], []
        for index, selection in enumerate(selections):
            packed = self._halves[index % 2]
            excerpt = excerpt_of(self._pool, selection, packed.nbytes)
            gathers.append(copy.gathering(excerpt, packed, self._stream))
            buffers.append(self.buffer(index % 2, excerpt.nbytes))

        def fill() -> Iterator[memoryview]:
            gathers[0]()
            for following, buffer in zip_longest(gathers[1:], buffers):
                self.wait()
                if following:
                    following()
                yield buffer

        return fill()

    def wait(self) -> None:
        if self._stream:
            self._stream.synchronize()


def our_share(pool: Pool, route: Route) -> tuple[Paged, range]:
    """The layers and the heads that a route fills."""
    heads = range(route.target_head, route.target_head + route.heads)
    return pool.layers(route.group, route.target_layer, route.layers), heads


def check_blocks(blocks: Blocks, capacity: int) -> None:
    """On a GPU, a read out of bounds would take the whole CUDA context down."""
    if not len(blocks) or not are_within(blocks, capacity):
        raise TransferError("the peer named a block outside the pool")


def excerpt_of(pool: Pool, selection: Selection, most_bytes: int) -> copy.Excerpt:
    paged = pool.layers(selection.group, selection.first_layer, selection.layers)
    blocks = np.frombuffer(selection.blocks, np.int32)
    heads = range(selection.first_head, selection.first_head + selection.heads)
    shape = selection.count, selection.tokens_per_block, selection.skip
    excerpt = copy.Excerpt(paged, blocks, heads, *shape)
    pool.check_unmoved()
    check_blocks(blocks, paged.blocks)
    if heads.stop > paged.heads or excerpt.nbytes > most_bytes:
        raise TransferError("the peer asked for more than the pool or the slot holds")
    return excerpt
