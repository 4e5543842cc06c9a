"""Hands out block numbers in long runs, because a transfer moves a run as one message."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator


class RunAllocator:
    """Best fit over free runs, which merge as soon as they touch."""

    def __init__(self, num_blocks: int) -> None:
        self._count = 0
        self._stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._by_length: list[tuple[int, int]] = []  # (length, start), sorted
        self._add(0, num_blocks)

    def __len__(self) -> int:
        return self._count

    def has_run(self, length: int) -> bool:
        return not length or (bool(self._by_length) and self._by_length[-1][0] >= length)

    def take(self, count: int, after: int | None = None) -> list[int]:
        """`count` free blocks in as few runs as can be, carrying on from block `after` if free."""
        assert count <= self._count
        blocks: list[int] = []
        while wanted := count - len(blocks):
            if not blocks and after is not None and after + 1 in self._stop_of:
                start = after + 1
            else:
                tightest = bisect_left(self._by_length, (wanted, 0))
                _, start = self._by_length[min(tightest, len(self._by_length) - 1)]
            stop = self._remove(start)
            cut = min(stop, start + wanted)
            blocks += range(start, cut)
            self._add(cut, stop)
        return blocks

    def give(self, blocks: Iterable[int]) -> None:
        for run in runs(sorted(blocks)):
            start, stop = self._start_of.get(run.start, run.start), run.stop
            if start < run.start:
                self._remove(start)
            if stop in self._stop_of:
                stop = self._remove(stop)
            self._add(start, stop)

    def _add(self, start: int, stop: int) -> None:
        if start < stop:
            self._stop_of[start], self._start_of[stop] = stop, start
            insort(self._by_length, (stop - start, start))
            self._count += stop - start

    def _remove(self, start: int) -> int:
        stop = self._stop_of.pop(start)
        del self._start_of[stop]
        del self._by_length[bisect_left(self._by_length, (stop - start, start))]
        self._count -= stop - start
        return stop


def runs(blocks: list[int]) -> Iterator[range]:
    """`blocks`, in order, as stretches of consecutive numbers."""
    first = 0
    for index, block in enumerate(blocks, 1):
        if index == len(blocks) or blocks[index] != block + 1:
            yield range(blocks[first], block + 1)
            first = index
