"""Gathers scattered blocks into a packed buffer, and scatters them out of one.

A packed buffer is `[blocks, layers, parts, heads, tokens, dim]`, contiguous, whatever order the
pool is in. Gathering also changes the block size, so a conversion costs no pass of its own.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from kvrelay.kernels.copy_cuda import NO_BLOCKS, Blocks, Buffer, Copier, Heads
from kvrelay.kernels.cuda import copy_each
from kvrelay.kernels.paged import Paged

LONG_RUN_BYTES = 1 << 20  # on average, for a copy each to be as quick as one kernel for all


class _Runs(NamedTuple):
    pool: list[int]
    packed: list[int]
    nbytes: list[int]


class Excerpt(NamedTuple):
    """`length` blocks of `tokens_per_block`, whose first token is `skip` tokens into `blocks`.

    Tokens that fall before or after `blocks` repeat the nearest one, so no stale byte survives.
    """

    paged: Paged
    blocks: Blocks
    heads: range
    length: int
    tokens_per_block: int
    skip: int = 0

    @property
    def nbytes(self) -> int:
        pool = self.paged.addressing
        rows = self.length * self.tokens_per_block * len(self.heads) * len(pool.planes)
        return rows * pool.row_bytes


def gathering(
    excerpt: Excerpt, packed: torch.Tensor, stream: torch.cuda.Stream | None = None
) -> Callable[[], None]:
    """A call that fills the start of `packed`, a tensor of bytes. On a GPU it only begins to."""
    paged, blocks, heads, count, tokens_per_block, skip = excerpt
    size = paged.tokens_per_block
    is_unconverted = (count, tokens_per_block, skip) == (len(blocks), size, 0)
    if paged.device.type == "cuda":
        stream = stream or torch.cuda.current_stream()
        if is_unconverted and (runs := _long_runs(paged, blocks, heads, packed)):
            return partial(copy_each, runs.packed, runs.pool, runs.nbytes, stream)
        source = Heads(paged.pages, heads.start)
        copier = Copier(source, _buffer(packed), len(heads), tokens_per_block, stream)
        return partial(copier.copy, blocks, NO_BLOCKS, count, skip)

    @torch.inference_mode()
    def on_the_cpu() -> None:
        ids = torch.from_numpy(blocks.astype(np.int64))
        pairs = _slabs(paged, heads, packed, count, tokens_per_block)
        if is_unconverted:
            for slab, out in pairs:
                torch.ops.aten.index.Tensor_out(slab, [ids], out=out)
            return
        tokens = (torch.arange(count * tokens_per_block) + skip).clamp(0, len(blocks) * size - 1)
        tokens = tokens.view(count, tokens_per_block)
        where = [ids[tokens // size], None, None, None, tokens % size]
        for slab, out in pairs:
            torch.ops.aten.index.Tensor_out(slab, where, out=out.movedim(4, 1))

    return on_the_cpu


def scattering(
    paged: Paged,
    blocks: Blocks,
    heads: range,
    packed: torch.Tensor,
    *,
    stream: torch.cuda.Stream | None = None,
) -> Callable[[], None]:
    """A call that writes the start of `packed`, in the pool's own block size, to `blocks`."""
    count, size = len(blocks), paged.tokens_per_block
    if paged.device.type == "cuda":
        stream = stream or torch.cuda.current_stream()
        if runs := _long_runs(paged, blocks, heads, packed):
            return partial(copy_each, runs.pool, runs.packed, runs.nbytes, stream)
        target = Heads(paged.pages, heads.start)
        copier = Copier(_buffer(packed), target, len(heads), size, stream)
        return partial(copier.copy, NO_BLOCKS, blocks, count)

    @torch.inference_mode()
    def on_the_cpu() -> None:
        ids = torch.from_numpy(blocks.astype(np.int64))
        for slab, values in _slabs(paged, heads, packed, count, size):
            slab.index_put_((ids,), values)

    return on_the_cpu


def _buffer(packed: torch.Tensor) -> Buffer:
    return Buffer(packed.data_ptr(), packed.nbytes)


def _long_runs(paged: Paged, blocks: Blocks, heads: range, packed: torch.Tensor) -> _Runs | None:
    """Between a GPU and the host, runs that lie alike on both sides need no kernel.

    One would hold the GPU's cores for as long as the bytes take to cross PCIe.
    """
    slab = paged.slabs[0]
    is_packed_alike = len(paged.slabs) == 1 and slab.is_contiguous() and len(heads) == paged.heads
    if not (slab.is_cuda and packed.is_cpu and is_packed_alike):
        return None
    block_bytes = slab.nbytes // paged.blocks
    is_edge = np.ones(len(blocks) + 1, bool)
    is_edge[1:-1] = blocks[1:] - blocks[:-1] != 1
    (edges,) = is_edge.nonzero()
    firsts = edges[:-1]
    if not LONG_RUN_BYTES * len(firsts) <= block_bytes * len(blocks) <= packed.nbytes:
        return None
    return _Runs(
        (slab.data_ptr() + block_bytes * blocks[firsts].astype(np.int64)).tolist(),
        (packed.data_ptr() + block_bytes * firsts).tolist(),
        (block_bytes * (edges[1:] - firsts)).tolist(),
    )


def _slabs(
    paged: Paged, heads: range, packed: torch.Tensor, count: int, tokens_per_block: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each slab of the pool, cut to `heads`, with its layers of the packed buffer."""
    row = paged.slabs[0].shape[-1]
    shape = torch.Size((count, paged.layers, paged.parts, len(heads), tokens_per_block, row))
    view = packed[: shape.numel() * paged.unit.itemsize].view(paged.unit).view(shape)
    for slab, layers in zip(paged.slabs, view.chunk(len(paged.slabs), dim=1), strict=True):
        yield slab.narrow(3, heads.start, len(heads)), layers
