"""Checks what a caller passes, so that a mistake raises and never moves the wrong bytes."""

import inspect
from collections.abc import Callable, Sequence
from operator import index

import numpy as np
from msgspec import ValidationError, convert

from kvrelay.core.layout import BlockTable, blocks_between
from kvrelay.core.ticket import Id
from kvrelay.transfer.geometry.chunks import Blocks, Table, are_within
from kvrelay.transfer.geometry.overlap import Alias
from kvrelay.transfer.protocol.messages import MAX_GRANTED_BLOCKS
from kvrelay.transfer.protocol.ports import Event, Memory


def checked_id(transfer_id: str) -> str:
    try:
        return convert(transfer_id, Id)
    except ValidationError:
        raise ValueError("a transfer id is up to 128 letters, digits, '.', '_' and '-'") from None


def checked_bytes(name: str, value: bytes, most: int) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"a {name} must be bytes, not {type(value).__name__}")
    if len(value := bytes(value)) > most:
        raise ValueError(f"a {name} is at most {most} bytes")
    return value


def checked_length(num_tokens: int) -> int:
    if not 0 < index(num_tokens) < 2**31:
        raise ValueError("a transfer needs at least one token, and fewer than 2**31")
    return index(num_tokens)


def check_free(free: Callable[[], object]) -> None:
    if not callable(free) or inspect.iscoroutinefunction(free):
        raise TypeError("`free` must be a plain function: it is called, and never awaited")


def check_event(event: Event | None) -> None:
    if event is not None and not hasattr(event, "query"):
        raise TypeError(f"`event` must be a torch.cuda.Event, not {type(event).__name__}")


def checked_tables(tables: Sequence[BlockTable], num_tokens: int, memory: Memory) -> list[Table]:
    """Each must reach `num_tokens`, with blocks of the pool."""
    memory.check_unmoved()
    if len(tables) != len(memory.capacities):
        raise ValueError(f"the pool needs {len(memory.capacities)} tables, one for each group")
    checked, total = [], 0
    for group, (table, capacity) in enumerate(zip(tables, memory.capacities, strict=True)):
        start, size = index(table.start), memory.layout.block_size(group)
        needed = blocks_between(start, num_tokens, size)
        if len(table.blocks) < needed or start < 0:
            raise ValueError(f"tokens {start} to {num_tokens} need {needed} blocks")
        if (total := total + needed) > MAX_GRANTED_BLOCKS:
            raise ValueError(f"a transfer has at most {MAX_GRANTED_BLOCKS} blocks")
        checked.append(Table(_block_numbers(table.blocks[:needed], capacity), start))
    return checked


def _block_numbers(blocks: Sequence[int], capacity: int) -> Blocks:
    numbers = np.asarray(blocks)
    if not numbers.size:
        return np.empty(0, np.int32)
    if numbers.dtype.kind not in "iu" or numbers.ndim != 1:
        raise ValueError("block numbers must be a flat list of integers")
    if not are_within(numbers, capacity):
        raise ValueError(f"a block number is outside the pool's {capacity} blocks")
    return numbers.astype(np.int32)


class Targets:
    """The blocks that live pulls may write to. None may be written twice."""

    def __init__(self, capacities: Sequence[int], aliases: Sequence[Alias]) -> None:
        self._aliases = aliases
        self._taken = [np.zeros(capacity, bool) for capacity in capacities]
        self._pulls: dict[int, list[Table]] = {}
        self._count = 0

    def add(self, job: int, tables: list[Table]) -> None:
        count = self._count + self._mark(tables, True)
        aliased = self._aliased(tables)
        if aliased or sum(map(np.count_nonzero, self._taken)) != count:
            self._mark(tables, False)
            for others in self._pulls.values():
                self._mark(others, True)
            raise ValueError(aliased or self._clash(tables))
        self._pulls[job], self._count = tables, count

    def remove(self, job: int) -> None:
        tables = self._pulls.pop(job)
        if self._pulls:
            self._count -= self._mark(tables, False)
        else:
            self._count = 0
            for taken in self._taken:
                taken.fill(False)

    def _mark(self, tables: list[Table], value: bool) -> int:
        for taken, table in zip(self._taken, tables, strict=True):
            taken[table.blocks.astype(np.intp)] = value
        return sum(len(table.blocks) for table in tables)

    def _aliased(self, tables: list[Table]) -> str | None:
        for alias in self._aliases:
            taken = self._taken[alias.other]
            met = alias.blocks_met(tables[alias.group].blocks, len(taken))
            if len(shared := met[taken[met]]):
                return (
                    f"a block of group {alias.group} shares memory with block {shared[0]} of "
                    f"group {alias.other}, which is being filled too"
                )
        return None

    def _clash(self, tables: list[Table]) -> str:
        for taken, table in zip(self._taken, tables, strict=True):
            if len(shared := table.blocks[taken[table.blocks]]):
                return f"block {shared[0]} is being filled by another pull"
        return "a table names a block twice"
