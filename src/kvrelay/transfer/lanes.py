"""Threads that read side by side, where the CPU does the copying.

One core cannot fill the memory bus, and UCX copies inside its worker's lock. So each lane has a
UCX worker of its own.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from kvrelay.core.errors import TransferError
from kvrelay.transfer import ucx

LANES = min(max(len(os.sched_getaffinity(0)) // 2, 2), 4)  # more only queue for the GIL
_IDLE_TRIES = 100


class Lane:
    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` is called, on the lane's thread, whenever it has finished something."""
        self.worker = ucx.Worker()
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "kvrelay-lane")
        self._stopped = False

    def start(self, steps: ucx.Steps) -> Future[None]:
        outcome = self._thread.submit(self._drive, steps)
        outcome.add_done_callback(lambda _: self._wake())
        return outcome

    def destroy(self) -> None:
        self._stopped = True
        self._thread.shutdown(cancel_futures=True)
        self.worker.destroy()

    def _drive(self, steps: ucx.Steps) -> None:
        idle = 0
        for _ in steps:
            if self._stopped or not threading.main_thread().is_alive():
                raise TransferError("the link was closed")
            # One call for the whole read: with more, each would wait for the other lane's GIL.
            idle = 0 if self.worker.progress_all() else idle + 1
            if idle > _IDLE_TRIES:
                time.sleep(0.001)
