"""The sender's live leases, in memory that receivers can read while its interpreter is busy.

Each live lease has a word, whose value never repeats. A receiver that finds the word unchanged
after it has read the blocks knows that the lease outlived the read. One on the same host maps the
table, and any other reads the word as it reads KV.
"""

import contextlib
import itertools
import mmap
import os
import secrets
import weakref
from pathlib import Path

import msgspec
import numpy as np

from kvrelay.core.errors import TransferError
from kvrelay.transfer.transport.interface import Region

MAX_LEASES = 1 << 18
_SIZE = 8 * MAX_LEASES  # pages that nobody touches cost nothing

Word = tuple[int, int]  # its index, and its value


class _TableFile(msgspec.Struct, array_like=True):
    path: str
    name: str  # tells the table from any other file that gets its path


class _Words:
    def __init__(self, file: int, access: int) -> None:
        self._memory = mmap.mmap(file, _SIZE, access=access)
        self._words = memoryview(self._memory).cast("q")
        _tables.add(self)

    def holds(self, word: Word) -> bool:
        return word[0] < MAX_LEASES and self._words[word[0]] == word[1]

    def close(self) -> None:
        self._words.release()
        self._memory.close()


_tables = weakref.WeakSet[_Words]()


def _close_in_child() -> None:
    """A forked child shares the memory, so it could end its parent's leases."""
    for table in _tables:
        table.close()


os.register_at_fork(after_in_child=_close_in_child)


class LeaseTable(_Words):
    """The sender's own."""

    def __init__(self) -> None:
        name = f"kvrelay-leases-{secrets.token_hex(8)}"
        os.ftruncate(file := os.memfd_create(name), _SIZE)
        self._close_file = weakref.finalize(self, os.close, file)
        super().__init__(file, mmap.ACCESS_WRITE)
        self.descriptor = msgspec.msgpack.encode(_TableFile(f"/proc/{os.getpid()}/fd/{file}", name))
        self.region = Region.of(np.frombuffer(self._memory, np.int64))
        self._values, self._unused = itertools.count(1), iter(range(MAX_LEASES))
        self._freed: list[int] = []

    def add(self) -> Word:
        index = self._freed.pop() if self._freed else next(self._unused, None)
        if index is None:
            raise TransferError(f"a sender holds at most {MAX_LEASES} leases")
        self._words[index] = value = next(self._values)
        return index, value

    def clear(self, word: Word) -> None:
        self._words[word[0]] = 0
        self._freed.append(word[0])

    def close(self) -> None:
        super().close()
        self._close_file()


class MappedLeaseTable(_Words):
    """A sender's, in a receiver, which cannot write to it."""

    @classmethod
    def open(cls, descriptor: bytes) -> "MappedLeaseTable | None":
        """None where the sender is on another host, or hidden from this process."""
        with contextlib.suppress(OSError, msgspec.DecodeError):
            table = msgspec.msgpack.decode(descriptor, type=_TableFile)
            if (path := Path(table.path)).readlink().name.startswith(f"memfd:{table.name}"):
                with path.open("rb") as file:
                    return cls(file.fileno(), mmap.ACCESS_READ)
        return None
