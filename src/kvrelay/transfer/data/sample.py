"""A few blocks beside a pool, which a new link reads before any KV.

They are one more group of the pool, so whatever exposes, maps, packs or copies KV does the same to
them, and no block of the caller's is touched.
"""

import hashlib
import math

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.transfer.data.device import on_side_stream
from kvrelay.transfer.geometry.routes import Route
from kvrelay.transfer.pool import Pool

GROUP = -1  # the last on both sides, though one may have optional groups that the other lacks
SHAPE = BLOCKS, LAYERS, _, HEADS, TOKENS, _ = 16, 1, 2, 2, 16, 256
BLOCK_BYTES = math.prod(SHAPE[1:])
CHUNK_BLOCKS = 4  # each half of a staging slot has room for so many

ROUTE = Route(
    group=GROUP,
    source=0,
    target=0,
    source_head=0,
    target_head=0,
    heads=HEADS,
    block_bytes=BLOCK_BYTES,
    source_layer=0,
    target_layer=0,
    layers=LAYERS,
)


def pattern(seed: bytes) -> NDArray[np.uint8]:
    """Random bytes for all the blocks, which any process can work out from the seed."""
    data = bytearray(hashlib.shake_128(seed).digest(BLOCKS * BLOCK_BYTES))
    return np.frombuffer(data, np.uint8).reshape(SHAPE)


class Sample:
    """It lies on the pool's device. Every method has waited for the GPU when it returns.

    In host memory NumPy does the work, since torch would start a team of threads for each link.
    """

    def __init__(self, pool: Pool) -> None:
        # It is aligned as the pool is, since the alignment decides which kernel copies it.
        offset = min(group.addressing.width for group in pool.groups) % 16
        with on_side_stream(pool.device):
            memory = torch.empty(
                offset + BLOCKS * BLOCK_BYTES, dtype=torch.uint8, device=pool.device
            )
            self._blocks = memory[offset:].view(SHAPE)
            self.pool = pool.with_group(self._blocks)
            if pool.gpu is not None:
                _ = self.pool.groups[GROUP].pages  # or a copy would wait for the engine's stream

    def write(self, blocks: NDArray[np.uint8]) -> None:
        with on_side_stream(self.pool.device):
            if self._blocks.is_cpu:
                self._blocks.numpy()[:] = blocks
            else:
                self._blocks.copy_(torch.from_numpy(blocks))

    def read(self) -> NDArray[np.uint8]:
        with on_side_stream(self.pool.device):
            return self._blocks.cpu().numpy()
