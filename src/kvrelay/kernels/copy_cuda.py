"""Launches copy.cu: the GPU's gather and scatter, its copy between two pools, and its checksum."""

import functools
import struct
import threading
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.kernels.cuda import Launcher, compiled, copy_each, upload, zero
from kvrelay.kernels.paged import Pages

Blocks = NDArray[np.int32]

# Block numbers for each side: those that a launch holds itself, and those that are uploaded for it.
FEW_BLOCKS, MANY_BLOCKS = 256, 1 << 16
MAX_UNITS = 1 << 30  # the kernel's indices are 32 bits wide
THREADS = 256
PER_THREAD = 4
SUMMING_GRID = 4096  # thread blocks at most, each of which then takes several tiles
NO_BLOCKS = np.zeros(1, np.int32)  # a packed buffer's

_C_TYPES = {16: "uint4", 8: "uint2", 4: "int", 2: "short", 1: "char"}
# The kernel's `Copy`: what all of a Copier's launches share, then each one's own, then the blocks.
_SHARED, _OWN = struct.Struct("10q15I4x"), struct.Struct("6qI2i4x")
_uploading = threading.Lock()  # threads may share a stream, and so its tables


class Heads(NamedTuple):
    """A pool, from one of its heads on."""

    pages: Pages
    first: int


class Buffer(NamedTuple):
    """Packed blocks, on a GPU or in pinned host memory."""

    address: int
    nbytes: int


def prepare(pages: Pages) -> None:
    """Compile now what a first copy would otherwise wait for."""
    for name in "copy_blocks", "sum_blocks", "copy_and_sum_blocks":
        _kernel(name, pages.addressing.width)


class Copier:
    """Copies between the same two places any number of times, for one thread at a time."""

    def __init__(
        self,
        source: Heads | Buffer,
        target: Heads | Buffer | None,
        heads: int,
        tokens_per_block: int,  # the target's
        stream: torch.cuda.Stream | None = None,
        kernel: str = "copy_blocks",
    ) -> None:
        sides, self._stream = (source, target), stream or torch.cuda.current_stream()
        pools = [side.pages.addressing for side in sides if isinstance(side, Heads)]
        width, planes = min(pool.width for pool in pools), len(pools[0].planes)
        row, size = pools[0].row_bytes // width, pools[0].tokens_per_block
        self._sizes = size, tokens_per_block
        self._block_units = row * tokens_per_block * heads * planes
        self._block_bytes = width * self._block_units
        self._buffers = [side.address if isinstance(side, Buffer) else 0 for side in sides]
        self._room = next((side.nbytes for side in sides if isinstance(side, Buffer)), None)
        self._checksum_at, self._largest_grid = 0, MAX_UNITS
        fitting = (MANY_BLOCKS - 1) * size // tokens_per_block
        self._most_blocks = max(1, min(MANY_BLOCKS, fitting, MAX_UNITS // self._block_units))

        self._argument = bytearray(_SHARED.size + _OWN.size + 8 * FEW_BLOCKS)
        axes = _axes(row, tokens_per_block, heads, planes, size)
        _SHARED.pack_into(self._argument, 0, *_pool(source), *_pool(target), *axes)
        few = np.frombuffer(self._argument, np.int32, offset=_SHARED.size + _OWN.size)
        self._few = few[:FEW_BLOCKS], few[FEW_BLOCKS:]
        self._launch = Launcher(_kernel(kernel, width), THREADS, self._argument, self._stream)

    def copy(self, sources: Blocks, targets: Blocks, count: int, skip: int = 0) -> None:
        """Begin to fill `count` of the target's blocks, from `skip` tokens into `sources`."""
        if self._room is not None and self._room < count * self._block_bytes:
            raise ValueError(f"{count} blocks do not fit in a buffer of {self._room} bytes")
        (size, tokens_per_block), (packed_source, packed_target) = self._sizes, self._buffers
        for done in range(0, count, self._most_blocks):
            blocks, token = min(self._most_blocks, count - done), skip + done * tokens_per_block
            first = min(max(token // size, 0), len(sources) - 1)
            held, offset = sources[first : first + MANY_BLOCKS], done * self._block_bytes
            buffers = (
                packed_source and packed_source + offset,
                packed_target and packed_target + offset,
            )
            sums = self._checksum_at, done * self._block_units
            shape = blocks * self._block_units, token - first * size, len(held) * size - 1
            with _uploading:
                tables = self._place(held, targets[done : done + blocks])
                _OWN.pack_into(self._argument, _SHARED.size, *buffers, *tables, *sums, *shape)
                self._launch(min(-(-shape[0] // (THREADS * PER_THREAD)), self._largest_grid))

    def _place(self, sources: Blocks, targets: Blocks) -> tuple[int, int]:
        """Returns the addresses of their tables, or 0 if they ride in the launch."""
        split, total = len(sources), len(sources) + len(targets)
        if split <= FEW_BLOCKS and total - split <= FEW_BLOCKS:
            self._few[0][:split], self._few[1][: total - split] = sources, targets
            return 0, 0
        table, pinned = _tables(self._stream)
        # Pinned memory uploads sooner, but an earlier upload may need it until the stream is idle.
        both = np.concatenate(
            [sources, targets], out=pinned[:total] if self._stream.query() else None
        )
        upload(table.data_ptr(), both, self._stream)
        return table.data_ptr(), table.data_ptr() + sources.nbytes


class SummingCopier(Copier):
    """Takes the checksum of what it reads, in the same pass. Without a target it only reads."""

    def __init__(
        self,
        source: Heads,
        target: Heads | None,
        heads: int,
        tokens_per_block: int,
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        kernel = "copy_and_sum_blocks" if target else "sum_blocks"
        super().__init__(source, target, heads, tokens_per_block, stream, kernel)
        with torch.cuda.stream(self._stream):
            self._checksum = torch.empty(1, dtype=torch.int64, device=self._stream.device)
        self._checksum_at, self._largest_grid = self._checksum.data_ptr(), SUMMING_GRID
        pinned = torch.empty(1, dtype=torch.int64, pin_memory=True)
        self._download, self._result = (
            ([pinned.data_ptr()], [self._checksum_at], [8]),
            pinned.numpy(),
        )

    def copy(self, sources: Blocks, targets: Blocks, count: int, skip: int = 0) -> None:
        zero(self._checksum, self._stream)
        super().copy(sources, targets, count, skip)
        copy_each(*self._download, self._stream)

    def checksum(self) -> int:
        """Of the last copy, which it waits for."""
        self._stream.synchronize()
        return int(self._result.item()) % 2**64


def _pool(side: Heads | Buffer | None) -> tuple[int, ...]:
    if not isinstance(side, Heads):
        return 0, 0, 0, 0, 0
    pool = side.pages.addressing
    strides = pool.block_stride, pool.head_stride, pool.token_stride
    return side.pages.planes.data_ptr(), side.first * pool.head_stride, *strides


@functools.cache
def _tables(stream: torch.cuda.Stream) -> tuple[torch.Tensor, Blocks]:
    """On the GPU and in pinned memory. They serve all of a stream's launches, which run in turn."""
    pinned = torch.empty(2 * MANY_BLOCKS, dtype=torch.int32, pin_memory=True)
    with torch.cuda.stream(stream):
        return pinned.to(stream.device), pinned.numpy()


@functools.lru_cache(maxsize=256)
def _axes(*sizes: int) -> list[int]:
    """Each size with Granlund and Montgomery's constants, which divide exactly below 2**31."""
    fields = []
    for size in sizes:
        shift = (size - 1).bit_length()
        fields += [size, (((1 << shift) - size) << 32) // size + 1, shift]
    return fields


@functools.cache
def _kernel(name: str, width: int) -> Any:
    macros = {
        "UNIT": _C_TYPES[width],
        "MAX_BLOCKS": FEW_BLOCKS,
        "THREADS": THREADS,
        "PER_THREAD": PER_THREAD,
    }
    source = files("kvrelay.kernels").joinpath("copy.cu").read_text()
    return compiled(source, name, *(f"-D{macro}={value}" for macro, value in macros.items()))
