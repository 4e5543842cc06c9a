"""Launches copy.cu: the GPU's gather and scatter, and its copy from one pool into another."""

import functools
import struct
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.kernels.cuda import compiled, launch
from kvrelay.kernels.paged import Pages

# Block numbers that one launch holds for each side. Many take longer to pass, so few are the rule.
FEW_BLOCKS, MANY_BLOCKS = 256, 4000
MAX_UNITS = 1 << 30  # the kernel's indices are 32 bits wide
THREADS = 256
PER_THREAD = 4

_C_TYPES = {16: "uint4", 8: "uint2", 4: "int", 2: "short", 1: "char"}
_HEADER = struct.Struct("12q15II2i")  # the kernel's `Copy`, up to its block numbers


class Selection(NamedTuple):
    pages: Pages
    blocks: NDArray[np.int32]
    first_head: int


def prepare(pages: Pages) -> None:
    """Compile now what a first copy would otherwise wait for."""
    for capacity in FEW_BLOCKS, MANY_BLOCKS:
        _kernel(pages.addressing.width, capacity)


def copy(
    source: Selection | torch.Tensor,
    target: Selection | torch.Tensor,
    heads: int,
    count: int,
    tokens_per_block: int,
    skip: int = 0,
    stream: torch.cuda.Stream | None = None,
) -> None:
    """Fill `count` blocks of `tokens_per_block`, from `skip` tokens into the source's blocks."""
    pools = [side.pages.addressing for side in (source, target) if isinstance(side, Selection)]
    width, planes = min(pool.width for pool in pools), len(pools[0].planes)
    size = pools[0].tokens_per_block  # the source's, where that matters
    row = pools[0].row_bytes // width
    axes = _axes(row, tokens_per_block, heads, planes, size)
    block_units = row * tokens_per_block * heads * planes
    for side in source, target:
        if isinstance(side, torch.Tensor) and side.nbytes < count * block_units * width:
            raise ValueError(f"{count} blocks do not fit in a buffer of {side.nbytes} bytes")

    few = max(count, count * tokens_per_block // size + 1) < FEW_BLOCKS
    capacity = FEW_BLOCKS if few else MANY_BLOCKS
    step = max(
        1, min(capacity, (capacity - 1) * size // tokens_per_block, MAX_UNITS // block_units)
    )
    # A launch copies its argument, so one array serves them all.
    argument = np.empty(_HEADER.size // 4 + 2 * capacity, np.int32)
    source_ids, target_ids = argument[_HEADER.size // 4 :].reshape(2, capacity)
    by_value = argument.view(_opaque(argument.nbytes))
    for done in range(0, count, step):
        units = min(step, count - done) * block_units
        token, held = skip + done * tokens_per_block, 1
        if isinstance(source, Selection):
            first = min(max(token // size, 0), len(source.blocks) - 1)
            token, held = token - first * size, _fill(source_ids, source.blocks[first:])
        if isinstance(target, Selection):
            _fill(target_ids, target.blocks[done:])
        offset = done * block_units * width
        sides = *_side(source, offset), *_side(target, offset)
        _HEADER.pack_into(argument.data, 0, *sides, *axes, units, token, held * size - 1)
        grid = -(-units // (THREADS * PER_THREAD))
        launch(_kernel(width, capacity), (grid,), (THREADS,), by_value, stream=stream)


def _fill(ids: NDArray[np.int32], blocks: NDArray[np.int32]) -> int:
    count = min(len(ids), len(blocks))
    ids[:count] = blocks[:count]
    return count


def _side(side: Selection | torch.Tensor, offset: int) -> tuple[int, ...]:
    if isinstance(side, torch.Tensor):
        return side.data_ptr() + offset, 0, 0, 0, 0, 0
    pool = side.pages.addressing
    strides = pool.block_stride, pool.head_stride, pool.token_stride
    return 0, side.pages.planes.data_ptr(), side.first_head * pool.head_stride, *strides


@functools.lru_cache(maxsize=256)
def _axes(*sizes: int) -> list[int]:
    """Each size with Granlund and Montgomery's constants, which divide exactly below 2**31."""
    fields = []
    for size in sizes:
        shift = (size - 1).bit_length()
        fields += [size, (((1 << shift) - size) << 32) // size + 1, shift]
    return fields


@functools.cache
def _opaque(nbytes: int) -> np.dtype[np.void]:
    return np.dtype((np.void, nbytes))


@functools.cache
def _kernel(width: int, capacity: int) -> Any:
    macros = {
        "UNIT": _C_TYPES[width],
        "MAX_BLOCKS": capacity,
        "THREADS": THREADS,
        "PER_THREAD": PER_THREAD,
    }
    source = files("kvrelay.kernels").joinpath("copy.cu").read_text()
    return compiled(source, "copy_blocks", *(f"-D{name}={v}" for name, v in macros.items()))
