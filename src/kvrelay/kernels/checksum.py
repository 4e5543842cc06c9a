"""Checksums of KV and of a model's weights, which are the same on every device."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.kernels.copy import Excerpt, gathering
from kvrelay.kernels.copy_cuda import NO_BLOCKS, Heads, SummingCopier
from kvrelay.kernels.paged import Paged

PAGE_WORDS = 64


class Summer:
    """Takes checksums of KV, for one thread and one excerpt at a time.

    The bytes count as pages of 32-bit words. Each word is multiplied by an odd weight for its page
    and one for its place in the page, and all are added modulo 2**64. So a change within one word
    always shows, and any other unless it cancels by chance. The sum is linear in the bytes, so
    copy.cu gets the same one in any order and from units of any width.
    """

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self._copier = lru_cache(16)(partial(_copier, stream))

    def begin(self, excerpt: Excerpt) -> Callable[[], int]:
        """The call gives the checksum of the bytes that `gathering` would pack."""
        paged, blocks, heads, count, tokens_per_block, skip = excerpt
        if paged.device.type != "cuda":
            return partial(_on_the_cpu, excerpt)
        copier = self._copier(paged, heads, tokens_per_block)
        copier.copy(blocks, NO_BLOCKS, count, skip)
        return copier.checksum


def _copier(
    stream: torch.cuda.Stream | None, paged: Paged, heads: range, tokens_per_block: int
) -> SummingCopier:
    with torch.cuda.stream(stream):
        source = Heads(paged.pages, heads.start)
    return SummingCopier(source, None, len(heads), tokens_per_block, stream)


def _on_the_cpu(excerpt: Excerpt) -> int:
    pages = -(-excerpt.nbytes // (4 * PAGE_WORDS))
    packed = torch.empty(pages, 4 * PAGE_WORDS, dtype=torch.uint8)
    packed[-1] = 0
    gathering(excerpt, packed.flatten())()
    weights = _weights(PAGE_WORDS + pages)
    sums = np.einsum("pw,w->p", packed.numpy().view(np.uint32), weights[:PAGE_WORDS])
    return int(sums @ weights[PAGE_WORDS:])


def _weights(count: int) -> NDArray[np.integer]:
    mixed = np.arange(1, count + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93
    return (mixed ^ mixed >> 32) | 1


def page_sums(weight: torch.Tensor) -> bytes:
    """The words' sums along each 4 KiB, and across them all.

    So every bit counts, and its place too, at the speed of the device's memory.
    """
    data = weight.contiguous().flatten().view(torch.uint8)
    whole = len(data) - len(data) % 4096
    if data.storage_offset() % 8:
        data = data.clone()
    words = data[:whole].view(torch.int64).view(-1, 512)
    sums = torch.cat([words.sum(1), words.sum(0)])
    return sums.cpu().numpy().tobytes() + data[whole:].cpu().numpy().tobytes()
