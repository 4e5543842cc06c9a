"""Launches copy.cu, the GPU's version of gather and scatter."""

import functools
import struct
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.kernels.cuda import compiled, launch
from kvrelay.kernels.paged import Paged

MAX_BLOCKS = 960  # what fits in a launch's 4 KiB of arguments
MAX_UNITS = 1 << 30  # the kernel's indices are 32 bits wide
THREADS = 256
PER_THREAD = 4

_C_TYPES = {16: "uint4", 8: "uint2", 4: "int", 2: "short", 1: "char"}
_BLOCKS = np.dtype((np.void, 4 * MAX_BLOCKS))


def copy(
    paged: Paged,
    blocks: NDArray[np.int32],
    heads: range,
    packed: torch.Tensor,
    count: int,
    tokens_per_block: int,
    skip: int,
    gather: bool,
    stream: torch.cuda.Stream | None,
) -> None:
    slab, size, width = paged.slabs[0], paged.tokens_per_block, paged.unit.itemsize
    axes = (slab.shape[-1], tokens_per_block, len(heads), paged.layers * paged.parts, size)
    block_units = axes[0] * axes[1] * axes[2] * axes[3]
    if count * block_units * width > packed.nbytes:
        raise ValueError(f"{count} blocks do not fit in a buffer of {packed.nbytes} bytes")
    shape = _shape(slab.stride(), heads.start, axes)
    function, planes = kernel(width, gather), paged.planes.data_ptr()
    ids = np.empty(MAX_BLOCKS, np.int32)  # a launch copies its arguments, so one array serves all
    step = max(1, min((MAX_BLOCKS - 1) * size // tokens_per_block, MAX_UNITS // block_units))
    for done in range(0, count, step):
        units = min(step, count - done) * block_units
        token = skip + done * tokens_per_block
        first = min(max(token // size, 0), len(blocks) - 1)
        some = blocks[first : first + MAX_BLOCKS]
        ids[: len(some)] = some
        launch(
            function,
            (-(-units // (THREADS * PER_THREAD)),),
            (THREADS,),
            planes,
            packed.data_ptr() + done * block_units * width,
            units,
            token - first * size,
            len(some) * size - 1,
            shape,
            ids.view(_BLOCKS),
            stream=stream,
        )


@functools.cache
def kernel(width: int, gather: bool) -> Any:
    macros = {
        "UNIT": _C_TYPES[width],
        "GATHER": int(gather),
        "MAX_BLOCKS": MAX_BLOCKS,
        "THREADS": THREADS,
        "PER_THREAD": PER_THREAD,
    }
    source = files("kvrelay.kernels").joinpath("copy.cu").read_text()
    return compiled(source, "copy_blocks", *(f"-D{name}={v}" for name, v in macros.items()))


@functools.lru_cache(maxsize=256)
def _shape(strides: tuple[int, ...], first_head: int, axes: tuple[int, ...]) -> NDArray[np.void]:
    """The kernel's `Shape`."""
    block, _, _, head, token, _ = strides
    divisors = [number for size in axes for number in _divisor(size)]
    fields = struct.pack("4q15I4x", block, head, token, first_head * head, *divisors)
    return np.frombuffer(fields, np.dtype((np.void, len(fields))))


def _divisor(size: int) -> tuple[int, int, int]:
    """Granlund and Montgomery's constants, exact for dividends below 2**31."""
    shift = (size - 1).bit_length()
    return size, (((1 << shift) - size) << 32) // size + 1, shift
