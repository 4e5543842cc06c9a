"""The sender's live leases, in memory that receivers can read while its interpreter is busy.

Each live lease has a word, whose value never repeats. A receiver that finds the word unchanged
after it has read the blocks knows that the lease outlived the read.

A receiver on the same host maps the table, and can also take a lease's grant from it, without a
message. Taking is atomic, under a file lock on the byte whose offset is the word's value. Nobody
ever waits for such a lock, so a receiver that freezes while it holds one holds up nobody.
"""

import contextlib
import ctypes
import fcntl
import heapq
import itertools
import mmap
import os
import secrets
import struct
import weakref
from pathlib import Path

import msgspec

from kvrelay.core.errors import TransferError
from kvrelay.transfer.transport.interface import Region

MAX_LEASES = 1 << 18
KEY_BYTES = 16
# Only so many leases have room for a grant. The others', and longer ones, go by message.
POSTED_LEASES = 1024
POSTED_BYTES = 256 << 10

# The file holds the words, then the keys, then the grants. Pages that nobody touches cost nothing.
_KEYS = 8 * MAX_LEASES
_GRANTS = _KEYS + KEY_BYTES * POSTED_LEASES
_SIZE = _GRANTS + POSTED_BYTES * POSTED_LEASES
_NO_KEY = bytes(KEY_BYTES)
_LENGTH = struct.Struct("q")
_FLOCK = struct.Struct("hhqqi0q")

Word = tuple[int, int]  # its index, and its value


class _Descriptor(msgspec.Struct, array_like=True):
    path: str
    name: str


class _Table:
    def __init__(self, descriptor: int) -> None:
        self._file, self._close_file = descriptor, weakref.finalize(self, os.close, descriptor)
        self._close_file.atexit = False  # leases end later than that
        self._memory = mmap.mmap(descriptor, _SIZE)
        self._words = memoryview(self._memory)[:_KEYS].cast("q")
        _tables.add(self)

    def holds(self, word: Word) -> bool:
        return word[0] < MAX_LEASES and self._words[word[0]] == word[1]

    def close(self) -> None:
        self._words.release()
        self._memory.close()
        self._close_file()

    def _try_lock(self, word: Word) -> bool:
        with contextlib.suppress(BlockingIOError):
            self._set_lock(fcntl.F_WRLCK, word)
            return True
        return False

    def _unlock(self, word: Word) -> None:
        self._set_lock(fcntl.F_UNLCK, word)

    def _set_lock(self, kind: int, word: Word) -> None:
        fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, word[1], 1, 0))


_tables = weakref.WeakSet[_Table]()


def _close_in_child() -> None:
    """A forked child shares the memory and the locks, so it could end its parent's leases."""
    for table in _tables:
        table.close()


os.register_at_fork(after_in_child=_close_in_child)


class LeaseTable(_Table):
    """The sender's own."""

    def __init__(self) -> None:
        name = f"kvrelay-leases-{secrets.token_hex(8)}"
        os.ftruncate(descriptor := os.memfd_create(name), _SIZE)
        super().__init__(descriptor)
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self.descriptor = msgspec.msgpack.encode(_Descriptor(path, name))
        self.region = Region(ctypes.addressof(ctypes.c_char.from_buffer(self._memory)), _KEYS)
        self._values, self._unused = itertools.count(1), iter(range(MAX_LEASES))
        self._freed: list[int] = []  # a heap, so that the places with room for a grant go first
        self._posted: set[Word] = set()
        self._ended: list[Word] = []  # whose places a receiver may still write to

    def add(self) -> Word:
        index = heapq.heappop(self._freed) if self._freed else next(self._unused, None)
        if index is None:
            raise TransferError(f"a sender holds at most {MAX_LEASES} leases")
        self._words[index] = value = next(self._values)
        return index, value

    def post(self, word: Word, key: bytes, grant: bytes) -> None:
        """Let the first receiver that shows `key` take `grant`, if there is room for it."""
        fits = word[0] < POSTED_LEASES and _LENGTH.size + len(grant) <= POSTED_BYTES
        if fits and self._try_lock(word):
            start, record = _GRANTS + POSTED_BYTES * word[0], _LENGTH.pack(len(grant)) + grant
            self._memory[start : start + len(record)] = record
            self._memory[_key_of(word[0])] = key
            self._posted.add(word)
            self._unlock(word)

    def withdraw(self, word: Word) -> bool:
        """Take the grant back. False if a receiver has taken it, or is about to."""
        if word not in self._posted:
            return True
        if not self._try_lock(word):
            return False
        if was_there := self._memory[_key_of(word[0])] != _NO_KEY:
            self._memory[_key_of(word[0])] = _NO_KEY
            self._posted.remove(word)
        self._unlock(word)
        return was_there

    def clear(self, word: Word) -> None:
        self._words[word[0]] = 0
        ended, self._ended = [*self._ended, word], []
        for word in ended:
            if word in self._posted:
                self._memory[_key_of(word[0])] = _NO_KEY
                if not self._try_lock(word):
                    self._ended.append(word)
                    continue
                self._unlock(word)
                self._posted.remove(word)
            heapq.heappush(self._freed, word[0])


class MappedLeaseTable(_Table):
    """A sender's, in a receiver."""

    @classmethod
    def open(cls, descriptor: bytes) -> "MappedLeaseTable | None":
        """None where the sender is on another host, or hidden from this process."""
        with contextlib.suppress(OSError, msgspec.DecodeError):
            table = msgspec.msgpack.decode(descriptor, type=_Descriptor)
            if Path(table.path).readlink().name.startswith(f"memfd:{table.name}"):
                return cls(os.open(table.path, os.O_RDWR))
        return None

    def take(self, key: bytes) -> bytes | None:
        """The grant that was posted under `key`. Nobody else gets it."""
        found = self._memory.find(key, _KEYS, _GRANTS)
        if found < 0:
            return None
        index = (found - _KEYS) // KEY_BYTES
        word = index, self._words[index]
        if not (word[1] and self._try_lock(word)):
            return None
        try:
            if not self.holds(word) or self._memory[_key_of(index)] != key:
                return None
            self._memory[_key_of(index)] = _NO_KEY
            start = _GRANTS + POSTED_BYTES * index + _LENGTH.size
            (length,) = _LENGTH.unpack_from(self._memory, start - _LENGTH.size)
            return self._memory[start : start + length]
        finally:
            self._unlock(word)


def _key_of(index: int) -> slice:
    return slice(_KEYS + KEY_BYTES * index, _KEYS + KEY_BYTES * (index + 1))
