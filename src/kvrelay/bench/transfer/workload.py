"""What is moved, where it lies, and the check that it arrived."""

import contextlib
import itertools
import timeit
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.bench.transfer.case import TOKENS_PER_BLOCK, Case
from kvrelay.core.errors import KVRelayError
from kvrelay.kernels.paged import allocate

_ODD = 0x2545F4914F6CDD1D  # word i of the source is i times this, so no two are alike
_WORDS_AT_ONCE = 1 << 22


class BenchMemory:
    """One process's pool, large enough for every case."""

    def __init__(self, cases: list[Case], device: str, *, is_source: bool) -> None:
        self.is_source = is_source
        self.words = allocate([max(case.nbytes for case in cases) // 8], torch.int64, device)
        if is_source:
            for start in range(0, len(self.words), _WORDS_AT_ONCE):
                part = self.words[start : start + _WORDS_AT_ONCE]
                torch.arange(start, start + len(part), out=part).mul_(_ODD)
        self.wait()

    def pool(self, case: Case) -> torch.Tensor:
        shape = case.pieces, -1, 2, 4, TOKENS_PER_BLOCK, 128
        return self.words[: case.nbytes // 8].view(torch.bfloat16).view(shape)

    @contextlib.contextmanager
    def checked(self, case: Case, wanted: bool) -> Iterator[None]:
        """Around a run: empty the target before it, and compare every byte after it.

        Timed runs follow back to back, so the checks are on the runs around them.
        """
        if wanted := wanted and not self.is_source:
            self.pool(case).zero_()
            self.wait()
        yield
        if wanted:
            self._compare(case)

    def _compare(self, case: Case) -> None:
        pieces = self.words[: case.nbytes // 8].view(case.pieces, -1)
        source, target = (torch.tensor(_order(case, side), device=pieces.device) for side in (1, 0))
        width = pieces.shape[1]
        offsets, step = torch.arange(width, device=pieces.device), max(1, _WORDS_AT_ONCE // width)
        for sent, received in zip(source.split(step), target.split(step), strict=True):
            expected = (sent.long()[:, None] * width + offsets).mul_(_ODD)
            if not torch.equal(pieces[received], expected):
                raise KVRelayError(f"wrong bytes arrived in {case}")

    def wait(self) -> None:
        if self.words.is_cuda:
            torch.cuda.synchronize(self.words.device)


def blocks(case: Case, is_source: bool) -> list[NDArray[np.int32]]:
    """One side's blocks for each of the case's transfers."""
    return np.array_split(_order(case, is_source), case.transfers)


def _order(case: Case, is_source: int) -> NDArray[np.int32]:
    order = np.arange(case.pieces, dtype=np.int32)
    if case.placement == "scattered":
        np.random.default_rng(int(is_source)).shuffle(order)
    return order


def median_seconds(work: Callable[[], object], device: str, repeats: int) -> float:
    """Of work on one device. A GPU is timed by events, with its queue kept full."""
    work()
    if not device.startswith("cuda"):
        return float(np.median(timeit.repeat(work, number=1, repeat=repeats)))
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        work()
        event.record()
    torch.cuda.synchronize()
    return float(np.median([a.elapsed_time(b) for a, b in itertools.pairwise(events)])) / 1000


def copy_seconds(nbytes: int, device: str, repeats: int) -> float:
    """The limit: one contiguous copy inside one process."""
    source, target = (allocate([nbytes // 8], torch.int64, device) for _ in range(2))
    torch.arange(len(source), out=source).mul_(_ODD)
    return median_seconds(lambda: target.copy_(source), device, repeats)
