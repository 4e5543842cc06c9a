"""The program of the ranks above 0. Its arguments are two descriptors for each of them."""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from transformers.utils.logging import disable_progress_bar

from kvrelay.builtin.model.rank import Rank
from kvrelay.builtin.model.ranks import Orders, join_group, wait_for_hangup
from kvrelay.core.errors import KVRelayError

log = logging.getLogger("kvrelay.builtin.model.follower")


class Leader:
    """Rank 0, as a follower sees it."""

    def __init__(self, line: "Connection[Any, Any]", rank: int) -> None:
        self._line, self._rank = line, rank
        self.orders: Orders = line.recv()

    def connect(self, device: torch.device) -> None:
        self.least(0)
        ranks = self.orders.config.tensor_parallel_size
        join_group(self.orders.rendezvous, self._rank, ranks, device)

    def least(self, value: int) -> int:
        least: int | None = self.ask(value)
        if least is None:
            os._exit(0)  # the start was called off
        return least

    def ask(self, report: object) -> Any:
        self._line.send(report)
        return self._line.recv()


def follow(index: int, line: "Connection[Any, Any]", sock: socket.socket) -> None:
    _in_background(_exit_with_leader, line)
    leader = Leader(line, index)
    config, threads, _, serve_rank = leader.orders
    try:
        rank = Rank(config, index, threads, leader)
    except KVRelayError as error:
        line.send(error)
        return
    transfers = serve_rank and _in_background(serve_rank, rank.pool, rank.pool.layout, sock, index)
    while (batch := leader.ask("done")) is not None:
        with rank.working():
            rank.step(batch)
    if transfers:
        transfers.join()
    rank.shutdown()
    dist.destroy_process_group()


def _exit_with_leader(line: "Connection[Any, Any]") -> None:
    """The main thread may not notice: a collective can wait for a dead rank for ever."""
    wait_for_hangup([line])
    os._exit(1)


def _in_background(work: Callable[..., None], *args: object) -> threading.Thread:
    def run() -> None:
        try:
            work(*args)
        except Exception:
            _die()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def _die() -> NoReturn:
    log.exception("a tensor-parallel rank failed")
    os._exit(1)


def main(descriptors: list[int]) -> None:
    # Rank 0 says when to stop, since it needs the others while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    disable_progress_bar()
    ends = list(zip(descriptors[::2], descriptors[1::2], strict=True))
    for index, (line, sock) in enumerate(ends, 1):
        if os.fork() == 0:
            for later in descriptors[2 * index :]:
                os.close(later)
            try:
                with contextlib.suppress(EOFError, ConnectionError):  # rank 0 is gone
                    follow(index, Connection(line), socket.socket(fileno=sock))
            except Exception:
                _die()
            os._exit(0)
        # Only the rank may hold its line, or its death would not close it.
        os.close(line)
        os.close(sock)
    for _ in ends:
        os.wait()
    os._exit(0)  # unloading torch takes a second


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]])
