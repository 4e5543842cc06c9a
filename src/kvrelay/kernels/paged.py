"""Paged KV memory: how it is allocated, and a view of it in any stride order."""

import math
import mmap
from collections.abc import Sequence

import torch

HUGE_PAGE = 2 << 20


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
