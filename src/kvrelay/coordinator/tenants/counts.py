"""Counts each tenant's open requests across the processes that share the coordinator's port."""

import mmap
from functools import cache
from hashlib import sha256

MAX_TENANTS = 1024
_WORD_BYTES = 8
_TABLE_BYTES = 2 * _WORD_BYTES * (MAX_TENANTS + 2)  # with the operator's row, and an empty last one


class OpenCounts:
    """Made before the processes are forked, each of which then sets its `process`.

    A process writes only its own table, so none takes a lock. A row is a name's hash and count.
    """

    def __init__(self, processes: int = 1) -> None:
        self.process = 0
        memories = (mmap.mmap(-1, _TABLE_BYTES) for _ in range(processes))
        self._tables = [memoryview(memory).cast("Q") for memory in memories]
        # For each table, where the count of each hash is, as far as it has been read.
        self._places: list[dict[int, int]] = [{} for _ in range(processes)]

    def add(self, name: str, change: int) -> None:
        table, places = self._tables[self.process], self._places[self.process]
        if (hashed := _hash(name)) not in places:
            table[2 * len(places)] = hashed
            places[hashed] = 2 * len(places) + 1
        table[places[hashed]] += change

    def own(self, name: str) -> int:
        return self._count(self.process, _hash(name))

    def total(self, name: str) -> int:
        return sum(self._count(process, _hash(name)) for process in range(len(self._tables)))

    def _count(self, process: int, hashed: int) -> int:
        table, places = self._tables[process], self._places[process]
        while hashed not in places and (new := table[2 * len(places)]):
            places[new] = 2 * len(places) + 1
        return table[places[hashed]] if hashed in places else 0


@cache
def _hash(name: str) -> int:
    return int.from_bytes(sha256(name.encode()).digest()[:_WORD_BYTES])
