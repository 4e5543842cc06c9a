"""Made-up KV for a trial hand-off, which the receiving side can check by itself."""

import random

import torch

from kvrelay.core.errors import KVRelayError
from kvrelay.kernels.paged import allocate
from kvrelay.transfer import BlockTable, Pool

_BLOCKS = 64
_TOKENS_PER_BLOCK = 16
_BLOCK_BYTES = 4 << 20
_ODD = 0x2545F4914F6CDD1D  # word i of the pool is i times this, so no two are alike


class TrialPool:
    """A pool with one prompt, whose blocks lie in a different order on each side."""

    num_tokens = _BLOCKS * _TOKENS_PER_BLOCK
    nbytes = _BLOCKS * _BLOCK_BYTES

    def __init__(self, device: str, *, is_source: bool) -> None:
        self._words = allocate([_BLOCKS, _BLOCK_BYTES // 8], torch.int64, device)
        self._order = random.Random(is_source).sample(range(_BLOCKS), _BLOCKS)
        self.tables = [BlockTable(self._order)]
        if is_source:
            for position, block in enumerate(self._order):
                self._words[block] = self._expected(position)
            self._wait()

    def pool(self) -> Pool:
        shape = _BLOCKS, -1, 2, 4, _TOKENS_PER_BLOCK, 128
        return Pool(self._words.view(torch.bfloat16).view(shape))

    def erase(self) -> None:
        self._words.zero_()
        self._wait()

    def check(self) -> None:
        for position, block in enumerate(self._order):
            if not torch.equal(self._words[block], self._expected(position)):
                raise KVRelayError(f"wrong bytes arrived in block {position}")

    def _expected(self, position: int) -> torch.Tensor:
        width = self._words.shape[1]
        first = position * width
        return torch.arange(first, first + width, device=self._words.device).mul_(_ODD)

    def _wait(self) -> None:
        if self._words.is_cuda:
            torch.cuda.synchronize(self._words.device)
