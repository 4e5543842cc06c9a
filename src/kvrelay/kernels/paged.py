"""Paged KV memory: how it is allocated, and a view of it in any stride order."""

import functools
import itertools
import math
import mmap
from collections.abc import Sequence

import torch

from kvrelay.core.layout import Addressing

HUGE_PAGE = 2 << 20

# Copies move opaque units, the widest that the memory's alignment allows.
_UNITS = {16: torch.complex128, 8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    """A zeroed tensor for KV blocks."""
    nbytes = math.prod(shape) * dtype.itemsize
    if torch.device(device).type != "cpu" or nbytes < HUGE_PAGE:
        return torch.zeros(tuple(shape), dtype=dtype, device=device)
    # A copy between processes pins each page that it reads, so larger pages make it faster.
    pages = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    skip = -memory.data_ptr() % HUGE_PAGE
    return memory[skip : skip + nbytes].view(dtype).view(*shape)


class Pages:
    """Addressing with its planes on a GPU. The pool may be another process's, mapped into this."""

    def __init__(self, addressing: Addressing, device: torch.device) -> None:
        self.addressing = addressing
        self.planes = torch.tensor(addressing.planes, device=device)


class Paged:
    """Layers that share their block numbers.

    They come as one tensor `[blocks, layers, parts, heads, tokens, dim]`, or as one
    `[blocks, parts, heads, tokens, dim]` for each layer. Only `dim` must be contiguous, so a
    permuted view describes any order in memory.
    """

    def __init__(self, memory: torch.Tensor | Sequence[torch.Tensor]) -> None:
        slabs = [memory] if isinstance(memory, torch.Tensor) else [m[:, None] for m in memory]
        _check(slabs)
        first = slabs[0]
        self.dtype, self.device = first.dtype, first.device
        self.blocks, _, self.parts, self.heads, self.tokens_per_block, self.head_dim = first.shape
        self._pages: list[Pages] = []
        self.layers = sum(slab.shape[1] for slab in slabs)

        spans = [s.data_ptr() for s in slabs] + [n * first.itemsize for n in _strides(first)[:-1]]
        spans += [int(s.storage_offset()) * first.itemsize for s in slabs]
        self.unit = _UNITS[math.gcd(16, self.head_dim * first.itemsize, *spans)]
        self.slabs = _joined([s.as_strided(s.shape, _strides(s)).view(self.unit) for s in slabs])

    @property
    def pages(self) -> Pages:
        """Kernels keep only the address of its table, so racing threads must all get one."""
        if not self._pages:
            self._pages.append(Pages(self.addressing, self.device))
        return self._pages[0]

    @functools.cached_property
    def addressing(self) -> Addressing:
        planes = [part.data_ptr() for slab in self.slabs for layer in slab[0] for part in layer]
        width, row = self.unit.itemsize, self.head_dim * self.dtype.itemsize
        block, _, _, head, token, _ = (stride * width for stride in self.slabs[0].stride())
        size = self.blocks, self.heads, self.tokens_per_block, row
        return Addressing(planes, *size, block, head, token, width)


def _strides(slab: torch.Tensor) -> list[int]:
    """An axis of length 1 has an arbitrary stride, which must not narrow the unit."""
    outer = zip(slab.shape[:-1], slab.stride(), strict=False)
    return [stride if size > 1 else 0 for size, stride in outer] + [1]


def _check(slabs: list[torch.Tensor]) -> None:
    if not slabs or any(slab.dim() != 6 or not slab.numel() for slab in slabs):
        raise ValueError(
            "KV memory is a tensor [blocks, layers, parts, heads, tokens, dim], or a list with "
            "a tensor [blocks, parts, heads, tokens, dim] for each layer"
        )
    if len({(s.shape, *_strides(s), s.dtype, s.device) for s in slabs}) > 1:
        raise ValueError("the layers of a group differ in shape, strides, dtype or device")
    if any(slab.shape[-1] > 1 and slab.stride(-1) != 1 for slab in slabs):
        raise ValueError("the last axis of KV memory must be contiguous")


def _joined(slabs: list[torch.Tensor]) -> list[torch.Tensor]:
    """One slab in place of many, where they lie evenly spaced in one allocation."""
    first = slabs[0]
    steps = {b.storage_offset() - a.storage_offset() for a, b in itertools.pairwise(slabs)}
    storages = {slab.untyped_storage().data_ptr() for slab in slabs}
    if len(steps) != 1 or len(storages) != 1 or min(steps) < 0:
        return slabs
    shape = (first.shape[0], len(slabs), *first.shape[2:])
    return [first.as_strided(shape, (first.stride(0), *steps, *first.stride()[2:]))]
