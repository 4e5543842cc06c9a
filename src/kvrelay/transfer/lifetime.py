"""What becomes of senders and receivers when their process forks or exits.

A forked child has none of their threads, and gives up their sockets, so it can neither keep a port
nor disturb its parent. At exit they are stopped while the interpreter is still whole: a thread
that is inside torch, UCX or uvloop when it goes would crash the process, or write to freed memory.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import weakref
from typing import Protocol

EXIT_SECONDS = 15  # for an event loop on another thread, which may be stuck


class Abortable(Protocol):
    def abort(self) -> None:
        """Stop, and block until its threads have ended. Repeatable."""


class Joinable(Protocol):
    def stop(self) -> None: ...

    def join(self, timeout: float) -> None: ...


class Home:
    """The process in which something was made."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_here(self) -> bool:
        return self._pid == os.getpid()

    def check(self) -> None:
        if not self.is_here:
            raise RuntimeError(
                f"this process was forked from {self._pid}, which keeps the senders and receivers "
                "that it had started: start new ones here"
            )


_sockets: dict[int, os.stat_result] = {}  # by descriptor, which may have been closed and reused
_running = weakref.WeakKeyDictionary[Abortable, asyncio.AbstractEventLoop]()
_threads = weakref.WeakSet[Joinable]()


def keep_from_children(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    _sockets[descriptor] = os.fstat(descriptor)


def abort_at_exit(owner: Abortable) -> None:
    """Call it on the owner's event loop. It does not keep the owner alive."""
    _running[owner] = asyncio.get_running_loop()


def join_at_exit(thread: Joinable) -> None:
    """It is stopped after the owners are aborted, since their event loop may be on it."""
    _threads.add(thread)


def _after_fork() -> None:
    _running.clear()
    _threads.clear()
    for descriptor, known in _sockets.items():
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), known):
                # The number stays taken, since the object that has it will close it one day.
                os.dup2(nothing := os.open(os.devnull, os.O_RDWR), descriptor, inheritable=False)
                os.close(nothing)
    _sockets.clear()


async def _abort(owner: Abortable) -> None:
    owner.abort()


def _at_exit() -> None:
    for reference in _running.keyrefs():
        if owner := reference():
            if (loop := _running[owner]).is_running():
                aborting = asyncio.run_coroutine_threadsafe(_abort(owner), loop)
                concurrent.futures.wait([aborting], EXIT_SECONDS)
            else:
                owner.abort()
    for thread in list(_threads):
        thread.stop()
        thread.join(EXIT_SECONDS)


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)
